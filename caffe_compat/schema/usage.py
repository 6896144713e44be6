"""How a model is used: its `model_info`, completed with the defaults for a prototxt that says little or nothing."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from google.protobuf.message import DecodeError

from caffe_compat.errors import CaffeCompatError, suggest
from caffe_compat.files import read_bytes
from caffe_compat.schema.definition import Definition
from caffe_compat.schema.dialects import HED_FORKS
from caffe_compat.schema.messages import Message, copied, enum_name, pb

HED_MEAN = (104.00699, 116.66877, 122.67892)
PICTURE_ROLES = ("IMAGE", "NEXT_IMAGE", "PREVIOUS_IMAGE", "COLOR_FLOW")
_MAX_MEAN_FILE_BYTES = 256 << 20


def default_output(definition: Definition, layers: Sequence[Message]) -> str:
    """`model_info`'s output; else the last top of the active `layers`, or what a closing loss or writer is fed."""
    if definition.proto.model_info.output:
        return str(definition.proto.model_info.output)
    for layer in reversed(layers):
        judges = layer.type.endswith(("Loss", "Accuracy", "Writer", "HDF5Output"))
        if blobs := layer.bottom if judges else layer.top:
            return str(blobs[0])
    raise CaffeCompatError(f"{definition.origin}: no layer makes a blob")


def stated_model_info(definition: Definition, inputs: Collection[str]) -> Message:
    """The prototxt's own ModelInfo, without the inputs that are not among those in use, such as other stages'."""
    info = copied(definition.proto.model_info)
    if definition.written_for in HED_FORKS:
        info.dialect = definition.written_for
    known = {top for layer in definition.proto.layer if not layer.bottom for top in layer.top}
    for each in list(info.input):
        each.name = each.name or next(iter(inputs), "")
        if each.name not in known:
            hint = suggest(each.name, known)
            raise CaffeCompatError(f"{definition.origin}: model_info describes {each.name!r}, which is no input.{hint}")
        if each.name not in inputs:
            info.input.remove(each)
    return info


def complete_model_info(
    definition: Definition, layers: Sequence[Message], inputs: Mapping[str, Sequence[int]]
) -> Message:
    """A ModelInfo with the dialect, the default output, and one InputInfo for each of `inputs` that frames can fill.

    `layers` are the active ones, and `inputs` has the declared shapes of the inputs in use, in order. For an input
    that `model_info` leaves out, see `guess_inputs`; its mean and scale are those of its data layer, or else HED's
    mean if the network was written for the `hed` or `rcf` fork or is read as one of theirs.
    """
    info = stated_model_info(definition, inputs)
    is_heds = definition.dialect in HED_FORKS or info.dialect.lower() in HED_FORKS
    info.dialect, info.output = definition.dialect, default_output(definition, layers)
    makers = {top: layer for layer in layers if not layer.bottom for top in layer.top}
    described = {each.name: copied(each) for each in info.input}
    pictures = {name: shape for name, shape in inputs.items() if name in described or _is_picture(name, makers[name])}
    for guess in guess_inputs(pictures, described.values()):
        described[guess.name] = guess
        if enum_name(guess, "role") in PICTURE_ROLES:
            _adopt_transform(guess, makers[guess.name].transform_param, is_heds)
    del info.input[:]
    info.input.extend(described[name] for name in inputs if name in described)
    for each in info.input:
        _read_mean_file(each, Path(definition.origin).parent)

    readers = [layer.type for layer in layers if layer.bottom[:1] == [info.output]]
    if not definition.proto.model_info.output and any("SigmoidCrossEntropy" in kind for kind in readers):
        info.logits = True
    return info


def guess_inputs(inputs: Mapping[str, Sequence[int]], described: Collection[Message] = ()) -> list[Message]:
    """InputInfos from shapes alone: BGR or grey pictures of this frame and then the next, and flow for two channels."""
    names, taken = {each.name for each in described}, {enum_name(each, "role") for each in described}
    guesses = []
    for name, shape in inputs.items():
        channels = shape[1] if len(shape) == 4 else 0 if shape else 3
        roles = ("IMAGE", "NEXT_IMAGE") if channels in (1, 3) else ("FLOW",) if channels == 2 else ()
        role = next((role for role in roles if role not in taken), None)
        if role and name not in names:
            taken.add(role)
            guesses.append(pb.InputInfo(name=name, role=role, channels="GREY" if channels == 1 else "BGR"))
    return guesses


def describe_input(info: Message) -> str:
    """One InputInfo in words, such as "image, BGR, 0-255, minus (104, 117, 123)"."""
    role = enum_name(info, "role")
    steps = [role.lower().replace("_", " ")]
    if role in PICTURE_ROLES:
        steps += [enum_name(info, "channels").replace("GREY", "grey"), "0-255"]
    if info.normalize:
        steps.append("divided by its largest value")
    if info.mean_file:
        steps.append(f"minus the mean in {info.mean_file}, which was not found")
    for verb, values in (("minus", info.mean), ("times", info.scale)):
        if values:
            numbers = ", ".join(f"{value:.8g}" if value > 100 else f"{value:.7g}" for value in values)
            steps.append(f"{verb} ({numbers})" if len(values) > 1 else f"{verb} {numbers}")
    return ", ".join(steps)


def _is_picture(name: str, maker: Message) -> bool:
    """A data layer's later tops are labels."""
    return bool(maker.type == "Input" or name == maker.top[0])


def _adopt_transform(info: Message, transform: Message, is_heds: bool) -> None:
    info.mean.extend(transform.mean_value)
    if transform.mean_file:
        info.mean_file = transform.mean_file
    if transform.scale != 1:
        info.scale.append(transform.scale)
    if not transform.ListFields() and is_heds and enum_name(info, "channels") == "BGR":
        info.mean.extend(HED_MEAN)


def _read_mean_file(info: Message, folder: Path) -> None:
    """A file that is not there stays named in `info`: that only matters to whoever needs the mean."""
    places = [place for place in (Path(info.mean_file), folder / info.mean_file) if place.is_file()]
    if not places:
        return
    try:
        blob = pb.BlobProto.FromString(read_bytes(places[0], _MAX_MEAN_FILE_BYTES))
    except DecodeError:
        blob = pb.BlobProto()
    values = blob.data or blob.double_data
    channels = blob.shape.dim[-3] if len(blob.shape.dim) >= 3 else blob.channels
    if not values or not 0 < channels <= 4 or len(values) % channels:
        raise CaffeCompatError(f"{places[0]}: not a mean file, which is one picture as a BlobProto")
    area = len(values) // channels
    info.mean[:] = [fmean(values[start : start + area]) for start in range(0, len(values), area)]
    info.ClearField("mean_file")
