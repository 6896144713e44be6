"""The networks of a solver: their definitions for training and testing, edited as the settings say."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import torch

from caffe_compat.converters.weights.fitting import parameters_of, weighted_layers
from caffe_compat.data.loader import Feed
from caffe_compat.data.locations import Place, data_settings, locate, move_data
from caffe_compat.errors import CaffeCompatError, listing, located, suggest
from caffe_compat.net import Net
from caffe_compat.schema.definition import Definition, define, read_definition
from caffe_compat.schema.messages import Message, copied, describe, pb
from caffe_compat.schema.shapes import show_shape
from caffe_compat.schema.state import active_layers
from caffe_compat.training import native_convolution
from caffe_compat.training.settings import NET_FIELDS, RunSettings, assign

logger = logging.getLogger(__name__)

_HELD_OUT = 0.2


@dataclass
class FedNet:
    """A network with the data for it."""

    net: Net
    feed: Feed


def matching(patterns: Iterable[str], names: Collection[str], what: str) -> set[str]:
    """The names that any pattern matches. A pattern that matches none is a mistake."""
    found: set[str] = set()
    for pattern in patterns:
        if not (matches := {name for name in names if name == pattern or fnmatchcase(name, pattern)}):
            raise CaffeCompatError(
                f"{pattern!r} matches no {what}.{suggest(pattern, names) or f' See {listing(names)}.'}"
            )
        found |= matches
    return found


def definitions(settings: RunSettings, weight_types: Collection[str] = ()) -> list[Definition]:
    """The training network and then each test network, in Caffe's order. Each holds its `state`."""
    solver = settings.proto

    def read(source: str | Message) -> Definition:
        if isinstance(source, str):
            return read_definition(locate(source, settings.origin), settings.dialect, weight_types)
        return define(source, settings.origin, settings.dialect, weight_types)

    field = next(filter(solver.HasField, NET_FIELDS))
    train = read(getattr(solver, field))
    tests = [read(source) for source in (*solver.test_net_param, *solver.test_net)]
    if field in ("net", "net_param") or (settings.test_data and not tests):
        tests += [train] * (len(solver.test_iter) - len(tests))
    with located(settings.origin):
        if len(tests) != len(solver.test_iter) or len(solver.test_state) not in (0, len(tests)):
            raise CaffeCompatError(
                f"give one test_iter, and one test_state or none, for each of {len(tests)} test nets"
            )
        states = [solver.train_state, *(solver.test_state or [pb.NetState()] * len(tests))]
        phases = [pb.TRAIN, *[pb.TEST] * len(tests)]
        found = [_in_state(*each) for each in zip((train, *tests), phases, states, strict=True)]
        if settings.test_data and found[1:] and not any(map(data_layers, found[1:])):
            found[1] = _as_test_net(found[0])
        found[0].proto.debug_info |= solver.debug_info
        apply_changes(found, solver.set)
        _move_data(found, settings)
        _freeze_behaviour(found[0], solver.freeze)
    return found


def _in_state(definition: Definition, phase: int, given: Message) -> Definition:
    proto = copied(definition.proto)
    proto.state.CopyFrom(pb.NetState(phase=phase))
    proto.state.MergeFrom(definition.proto.state)
    proto.state.MergeFrom(given)
    return replace(definition, proto=proto)


def _as_test_net(training: Definition) -> Definition:
    """For a network that has no test layers: its training layers in the TEST phase, on whole, unchanged pictures."""
    proto = copied(training.proto)
    layers = active_layers(proto, proto.state)
    for layer in layers:
        for name in ("include", "exclude", "phase"):
            layer.ClearField(name)
    for layer in (layer for layer in layers if layer.type == "SceneData"):
        layer.ClearField("augment_param")
        layer.scene_data_param.batch_size = layer.scene_data_param.crop_sizes = 1
        layer.scene_data_param.hold_out = 0
    del proto.layer[:]
    proto.layer.extend(layers)
    proto.state.phase = pb.TEST
    return replace(training, proto=proto)


def apply_changes(nets: Sequence[Definition], changes: Iterable[str]) -> None:
    """Each change is "LAYER.field.field=value", and applies to the layers of that name in every phase."""
    layers = [layer for net in nets for layer in net.proto.layer]
    for change in changes:
        with located(f"set {change!r}"):
            target, equals, value = change.partition("=")
            parts = target.strip().split(".")
            # A layer's name may hold dots too.
            cut = next((at for at in range(1, len(parts)) if parts[at] in layers[0].DESCRIPTOR.fields_by_name), None)
            if not equals or cut is None:
                hint = suggest(parts[1], layers[0].DESCRIPTOR.fields_by_name) if parts[1:] else ""
                raise CaffeCompatError(f"expected LAYER.field=value, as in data.scene_data_param.batch_size=8.{hint}")
            names = matching([".".join(parts[:cut])], dict.fromkeys(layer.name for layer in layers), "layer")
            for layer in layers:
                if layer.name in names:
                    assign(layer, parts[cut:], value)


def data_layers(net: Definition) -> list[Message]:
    """The data layers that take part, themselves and not copies."""
    candidates = (layer for layer in net.proto.layer if not layer.bottom and data_settings(layer) is not None)
    return [layer for layer in candidates if active_layers(pb.NetParameter(layer=[layer]), net.proto.state)]


def source_of(layer: Message) -> str:
    return str(getattr(data_settings(layer), "source", ""))


def relocate(layers: Sequence[Message], place: Place) -> None:
    if not layers:
        raise CaffeCompatError(f"the network has no data layer that could read {place}")
    sources = {source_of(layer) for layer in layers}
    for layer in layers:
        move_data(layer, place)
    if len({source_of(layer) for layer in layers}) < len(sources):
        raise CaffeCompatError(f"the data layers read {listing(sorted(sources))}; change each with --set")


def _move_data(nets: Sequence[Definition], settings: RunSettings) -> None:
    training, testing = data_layers(nets[0]), [layer for net in nets[1:] for layer in data_layers(net)]
    if settings.data:
        shared = {source_of(layer) for layer in training}
        sharing = [layer for layer in testing if source_of(layer) in shared and not settings.test_data]
        had_split = [scenes for scenes in _scene_settings(sharing) if scenes.split]
        for layers in [training, *([layer] for layer in sharing)]:
            relocate(layers, settings.data)
        # Without their splits, the tests would read what is being learned.
        if unsplit := [scenes for scenes in had_split if not scenes.split and not scenes.hold_out]:
            logger.info("The data has no splits, so a fifth is held out for the tests; --test-data names other data")
            for scenes in (*_scene_settings(training), *unsplit):
                scenes.hold_out = _HELD_OUT
    if settings.test_data:
        relocate(testing, settings.test_data)
    # A layer that holds scenes out validates on the set being learned from, and so follows a stage to its own.
    followers = [layer for layer in testing if layer.scene_data_param.hold_out]
    training, testing = training + followers, [layer for layer in testing if layer not in followers]
    if settings.stage_data:
        relocate(training, settings.stage_data)
        for scenes in _scene_settings(training):
            scenes.ClearField("split")  # it was the other data set's
    for field, layers in (("split", training), ("flow", training + testing)):
        if (value := getattr(settings, field)) is not None:
            if not _scene_settings(layers):
                raise CaffeCompatError(f"{field} is a setting of SceneData layers, and the network has none")
            for scenes in _scene_settings(layers):
                setattr(scenes, field, value)


def _scene_settings(layers: Sequence[Message]) -> list[Message]:
    return [layer.scene_data_param for layer in layers if layer.HasField("scene_data_param")]


def frozen_names(net: Definition, patterns: Sequence[str]) -> set[str]:
    return matching(patterns, dict.fromkeys(layer.name for layer in net.proto.layer), "layer to freeze")


def _freeze_behaviour(net: Definition, patterns: Sequence[str]) -> None:
    """Frozen layers act as in testing: statistics stay as they are, and nothing drops out."""
    frozen = frozen_names(net, patterns)
    for layer in net.proto.layer:
        if layer.name in frozen and layer.bottom:
            layer.phase = pb.TEST
            if layer.HasField("batch_norm_param"):
                layer.batch_norm_param.use_global_stats = True


def freeze_weights(net: Net, patterns: Sequence[str]) -> None:
    frozen = frozen_names(net.definition, patterns)
    blobs = {blob for step in net.steps if step.layer.spec.name in frozen for blob in step.layer.blobs}
    for param in net.params:
        if param.tensor in blobs:
            param.lr_mult = 0
            param.tensor.requires_grad_(False)


def check_sources(settings: RunSettings) -> None:
    """Open a later stage's data now, so that a wrong path does not wait for hours to be found."""
    definition = definitions(settings)[0]
    with located(f"stage {settings.stage!r}"):
        Feed(definition, definition.proto.state)


def build(definition: Definition, feed: Feed) -> FedNet:
    """The network at its data's shapes, with its weights unset."""
    return FedNet(Net(definition, phase=None, input_shapes=feed.shapes, fill=False), feed)


def move(net: Net, device: torch.device) -> None:
    net.to(device)
    if device.type == "cpu":
        for step in net.steps:
            step.layer.tune_for_cpu_training(native_convolution.convolve)
    for param in net.params if device.type == "cuda" else ():
        if param.tensor.ndim == 4:  # cuDNN's fast kernels would otherwise reorder them at every step
            param.tensor.data = param.tensor.data.contiguous(memory_format=torch.channels_last)


def share_weights(net: Net, trained: Net) -> None:
    """Make `net` use the very weights of `trained`, in the layers whose names they have in common."""
    theirs, shared = weighted_layers(trained), dict[torch.Tensor, torch.nn.Parameter]()
    layers = weighted_layers(net)
    for key in layers.keys() & theirs.keys():
        shapes = [" and ".join(show_shape(blob.shape) for blob in each[key].blobs) for each in (layers, theirs)]
        if shapes[0] != shapes[1]:
            raise CaffeCompatError(
                f"{net.definition.origin}: {describe(layers[key].spec)}: its weights are {shapes[0]} in testing but "
                f"{shapes[1]} in training; do the two data layers give the same size?"
            )
        shared.update(zip(parameters_of(layers[key]), parameters_of(theirs[key]), strict=True))
    for layer in layers.values():
        for index, blob in enumerate(parameters_of(layer)):
            if blob in shared:
                layer.share_blob(index, shared[blob])
