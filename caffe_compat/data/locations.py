"""Where the files that a solver or a data layer names are."""

import os
import re
from pathlib import Path

from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import PathLike
from caffe_compat.media.flow import DIS_METHODS
from caffe_compat.schema.messages import Message

_PATH_FIELDS = ("source", "root_folder", "mean_file", "map_folder")
_DATA_BLOCKS = ("data_param", "image_data_param", "dense_image_data_param", "hdf5_data_param", "scene_data_param")


def locate(name: str, named_in: PathLike) -> str:
    """A path from the working folder, as in Caffe, or else from beside the file that names it. $NAME is expanded."""
    expanded = os.path.expandvars(os.path.expanduser(name))  # noqa: PTH111
    if not expanded or os.path.lexists(expanded):
        return expanded
    if os.path.lexists(beside := Path(named_in).parent / expanded):
        return str(beside)
    if unset := re.search(r"\$\{?([A-Za-z_]\w*)", expanded):
        raise CaffeCompatError(f"{name}: set the environment variable {unset[1]}, or name the data with --data")
    return expanded


def locate_flow(flow: str, named_in: PathLike) -> str:
    """A `flow` is the name of a method, or else a folder."""
    return flow if flow in ("true", *DIS_METHODS) else locate(flow, named_in)


def data_settings(layer: Message) -> Message | None:
    """The block in which a data layer names its source."""
    return next((getattr(layer, name) for name in _DATA_BLOCKS if layer.HasField(name)), None)


def locate_files(layer: Message, named_in: PathLike) -> None:
    """Apply `locate` to every path in a data layer."""
    settings = data_settings(layer)
    for block in (layer.transform_param, settings, *getattr(settings, "mix", ())):
        if block is None:
            continue
        for field, value in block.ListFields():
            if field.name in _PATH_FIELDS:
                setattr(block, field.name, locate(value, named_in))
            elif field.name == "flow":
                block.flow = locate_flow(value, named_in)


def move_data(layer: Message, place: str) -> None:
    """Make a data layer read `place`: a list, a database, a data set, or the folder that holds its own list."""
    settings: Message = data_settings(layer)
    own = Path(place) / Path(settings.source).name
    holds_own = bool(settings.source) and (own.is_file() or (own / "data.mdb").is_file())
    settings.source = str(own) if holds_own else place
    for name in set(settings.DESCRIPTOR.fields_by_name) & {"root_folder", "mix"}:
        settings.ClearField(name)
