"""Where the files that a solver or a data layer names are."""

import os
import re
from pathlib import Path

from caffe_compat.data.layouts import has_splits, own_folders
from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import PathLike
from caffe_compat.media.flow import DIS_METHODS
from caffe_compat.schema.messages import Message, describe, pb

# One path, or a folder of pictures and their labels.
Place = str | tuple[str, str]

_LIST_LABELS = {
    "ImageLabelmapData": pb.SceneDataParameter.OBJECT_BOUNDARIES,
    "DenseImageData": pb.SceneDataParameter.CLASSES,
}
_PATH_FIELDS = ("source", "labels", "root_folder", "mean_file", "map_folder")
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


def move_data(layer: Message, place: Place) -> None:
    """Make a data layer read `place`: a list, a database, a data set, the folder that holds its own list, or pictures
    and their labels."""
    source, labels = (place, "") if isinstance(place, str) else place
    settings: Message = data_settings(layer)
    own = Path(source) / Path(settings.source).name
    if settings.source and not labels and (own.is_file() or (own / "data.mdb").is_file()):
        source = str(own)
    if layer.type in _LIST_LABELS and own_folders(Path(source), labels):
        settings = _as_scene_data(layer, settings)
    if labels and layer.type != "SceneData":
        raise CaffeCompatError(f"{describe(layer)} cannot read a folder of pictures and labels; use a SceneData layer")
    settings.source = source
    for name in set(settings.DESCRIPTOR.fields_by_name) & {"root_folder", "mix", "labels"}:
        settings.ClearField(name)
    if labels:
        settings.labels = labels
    if layer.type == "SceneData" and (labels or not has_splits(Path(os.path.expandvars(source)))):
        settings.ClearField("split")  # it was the other data set's


def _as_scene_data(layer: Message, listed: Message) -> Message:
    """Turn HED's or SegNet's list layer into the SceneData layer that gives the same tops."""
    if listed.new_height or listed.new_width or not listed.is_color:
        raise CaffeCompatError(f"{describe(layer)} resizes its pictures or reads them as grey, so it needs a list file")
    scenes, transform, augment = layer.scene_data_param, layer.transform_param, layer.augment_param
    scenes.batch_size = listed.batch_size
    scenes.label.append(_LIST_LABELS[layer.type])
    augment.flip |= transform.mirror or getattr(listed, "mirror", False)
    for name in ("crop_size", "crop_height", "crop_width"):
        if size := getattr(transform, name, 0) or getattr(listed, name, 0):
            setattr(augment, name, size)
    for name in ("mirror", "crop_size"):
        transform.ClearField(name)
    for name in ("image_data_param", "dense_image_data_param"):
        layer.ClearField(name)
    layer.type = "SceneData"
    return scenes
