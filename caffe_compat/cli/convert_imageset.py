"""`caffe-compat convert_imageset`."""

from pathlib import Path
from typing import Annotated

import typer

from caffe_compat.cli.gflags import Backend, flag, switch


def command(
    root: Annotated[str, typer.Argument(metavar="ROOTFOLDER/", help="What the list's names are relative to.")],
    listfile: Annotated[Path, typer.Argument(help="A picture and its class number on each line.")],
    db_name: Annotated[Path, typer.Argument(help="The new database.")],
    resize_height: Annotated[int, flag("resize_height", "The height to resize to.", min=0)] = 0,
    resize_width: Annotated[int, flag("resize_width", "The width to resize to.", min=0)] = 0,
    gray: Annotated[bool, switch("gray", "Store one channel.")] = False,
    shuffle: Annotated[bool, switch("shuffle", "Store the pictures in a random order.")] = False,
    check_size: Annotated[bool, switch("check_size", "Stop if the pictures differ in size.")] = False,
    encoded: Annotated[bool, switch("encoded", "Store compressed pictures, each in its own format.")] = False,
    encode_type: Annotated[str, flag("encode_type", "Store pictures in this format, such as png or jpg.")] = "",
    backend: Backend = "lmdb",
) -> None:
    """Make an LMDB database from a list of pictures, as Caffe's tool does.

    Unlike in Caffe, a missing or damaged picture is an error that names its line, and the database appears only once it
    is complete. --shuffle gives the same order every time. With --encoded, a file is stored as it is only if it has the
    channels that were asked for.
    """
    from caffe_compat.data.database_tools import RecordFormat, convert_imageset

    records = RecordFormat(resize_height, resize_width, gray, encoded, encode_type)
    print(f"Wrote {convert_imageset(root, listfile, db_name, records, shuffle, check_size)} pictures to {db_name}")
