"""`caffe-compat synthesize`."""

from pathlib import Path
from typing import Annotated, Literal

import typer


def command(
    output: Annotated[str, typer.Option("-o", "--output", help="A new folder for the scenes.")],
    photos: Annotated[
        list[Path] | None,
        typer.Option(help="A folder of photographs, a data set or a list file; may be repeated. Default: patterns."),
    ] = None,
    count: Annotated[int, typer.Option("-n", "--count", help="How many scenes, up to 1,000,000.")] = 100,
    width: Annotated[int, typer.Option(help="From 32 to 2048. A scene of 512x384 takes about 2 MB.")] = 512,
    height: Annotated[int, typer.Option(help="From 32 to 2048.")] = 384,
    motion: Annotated[
        Literal["rigid-2d", "rigid-3d", "non-rigid"],
        typer.Option(help="rigid-3d adds perspective and parallax; non-rigid adds bending and jointed limbs."),
    ] = "non-rigid",
    clean: Annotated[bool, typer.Option("--clean", help="No blur, noise, shadows, haze or compression.")] = False,
    previous: Annotated[bool, typer.Option("--previous", help="Also render the frame before each pair.")] = False,
    subjects: Annotated[
        bool, typer.Option("--subjects", help="Move little else than a few outlined subjects of the photographs.")
    ] = False,
    frame_format: Annotated[Literal["png", "jpg"], typer.Option("--format", help="Of the frames.")] = "png",
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same scenes.")] = 0,
    jobs: Annotated[int | None, typer.Option(min=1, help="Processes. Default: one for each core.")] = None,
) -> None:
    """Make pairs of frames of moving scenes, with exact flow, both kinds of boundaries and a mask of what moves."""
    import logging
    from contextlib import closing

    from rich.console import Console
    from rich.progress import track

    from caffe_compat.data.synthetic.photos import find_photos
    from caffe_compat.data.synthetic.scenes import Synthesizer, write_scenes
    from caffe_compat.files import check_output_folder
    from caffe_compat.media.image_files import warn_of_unreadable

    check_output_folder(output)
    for folder in filter(Path.is_dir, photos or ()):
        warn_of_unreadable(folder)
    library = [find_photos(source) for source in photos or ()]
    synthesizer = Synthesizer(library, (height, width), motion, not clean, seed, previous, subjects)
    with closing(write_scenes(synthesizer, Path(output), count, f".{frame_format}", jobs)) as written:
        for _ in track(written, "Scenes", count, console=Console(stderr=True), transient=True):
            pass
    logging.getLogger(__name__).info("wrote %d scenes to %s", count, output)
