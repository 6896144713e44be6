"""From files to a network with its weights."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence

from caffe_compat.converters.weights.fitting import Fit, apply_weights, is_spelt_out, misfit
from caffe_compat.converters.weights.formats import read_weights
from caffe_compat.converters.weights.sizing import sized_for
from caffe_compat.converters.weights.stored import Weights
from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.files import PathLike
from caffe_compat.layers.deployment import with_data_layers
from caffe_compat.models import ModelSource
from caffe_compat.net import Net
from caffe_compat.plugins import load_plugins
from caffe_compat.schema.definition import Definition, read_definition
from caffe_compat.schema.messages import describe
from caffe_compat.schema.state import net_state
from caffe_compat.schema.text import read_prototxt

logger = logging.getLogger(__name__)

InputShapes = Mapping[str, Sequence[int]]


def load(
    model: PathLike,
    weights: PathLike | None = None,
    phase: str | None = "test",
    dialect: str | None = None,
    *,
    level: int | None = None,
    stages: Iterable[str] = (),
    input_shapes: InputShapes | None = None,
    partial: bool = False,
    plugins: Iterable[PathLike] = (),
) -> Net:
    """A Caffe network as a torch.nn.Module, for editing and training. For inference, `Detector` is faster.

    Args:
        model: A prototxt, or the name of a built-in model.
        weights: A .caffemodel, .caffemodel.h5, .safetensors or .pt file. With none, a built-in model gets its own and a
            prototxt those of its fillers.
        phase: "test" or "train", or None for the one in the prototxt's `state`.
        dialect: "bvlc", "hed", "rcf" or "segnet". Default: the one that the files show.
        level, stages: What the prototxt's `include` and `exclude` rules see.
        input_shapes: By input name, shapes such as (1, 3, 321, 481) in place of the declared ones.
        partial: Accept weights that cover only part of the network, and log what was left out.
        plugins: Python files with layers of your own.

    Returns:
        A `Net`, which takes and gives tensors by blob name, with no preprocessing.

    Raises:
        CaffeCompatError: A file cannot be read, a layer cannot be built, the weights do not fit, or the files leave the
            dialect open.
    """
    source = ModelSource.find(model, weights, dialect, level=level, stages=stages, plugins=plugins, partial=partial)
    return build_net(source, phase, input_shapes, deploy=False)[0]


def read_source(
    source: ModelSource, download: bool = True, weights: Weights | None = None
) -> tuple[Definition, Weights | None]:
    """The prototxt and its weights, or else the given ones, with the plugins loaded."""
    if source.is_onnx:
        raise CaffeCompatError(f"{source.path}: an ONNX file can only be run; this needs the prototxt")
    read_prototxt(source.path)  # swapped arguments are best explained from this side
    if weights is None and (path := source.weights_file(download)):
        weights = read_weights(path)
    load_plugins(source.plugins)
    definition = read_definition(source.path, source.dialect, weights.types.values() if weights else ())
    if weights and source.built_in and not source.partial:
        _refuse_foreign_weights(definition, weights)
    if weights and source.built_in and definition.proto.model_info.download.trunk:
        _add_trunk(weights, definition, source, download)
    return definition, weights


def _add_trunk(weights: Weights, definition: Definition, source: ModelSource, download: bool) -> None:
    """The trunk's layers are the frozen ones. Weights that have them all need no download."""
    lacking = [layer.name for layer in definition.proto.layer if layer.param and layer.name not in weights.blobs]
    if lacking and (path := source.trunk_file(definition.proto.model_info, download)):
        trunk = read_weights(path).blobs
        weights.blobs |= {name: trunk[name] for name in lacking if name in trunk}


def _refuse_foreign_weights(definition: Definition, weights: Weights) -> None:
    """A built-in model may be there only as the default, and some commands never fit the weights to it."""
    names = {layer.name for layer in definition.proto.layer}
    # A state dict of ours has numbers for names.
    foreign = [key for key in weights.blobs if key.partition("#")[0] not in names and not key.startswith("layers.")]
    if 2 * len(foreign) > len(weights.blobs):
        raise CaffeCompatError(
            f"{weights.origin}: the built-in network {definition.proto.name!r} has no layer "
            f"{listing(map(repr, foreign), 3)}. Name the prototxt that these weights belong to with --model"
        )


def build_net(
    source: ModelSource, phase: str | None = "test", input_shapes: InputShapes | None = None, deploy: bool = True
) -> tuple[Net, Fit | None]:
    """The network, and how its weights fitted. To `deploy` it, it gets random ones only on request."""
    definition, weights = read_source(source)
    net = _unfilled(definition, source, phase, input_shapes or {}, weights, deploy)
    return net, initialise(net, source, weights, needs_weights=deploy)


def initialise(
    net: Net, source: ModelSource, weights: Weights | None, needs_weights: bool = True, widen: bool | Weights = False
) -> Fit | None:
    """Set every blob of an unfilled network: from `weights`, and where that is allowed from its filler."""
    if weights is None:
        if widen:
            raise CaffeCompatError(f"{source.path}: there are no weights to widen; give them with --weights")
        if source.random_weights:
            net.randomize(0)
        elif needs_weights and not all(is_spelt_out(param.layer) for param in net.params):
            raise CaffeCompatError(f"{source.path}: give its weights with --weights, or ask for --random-weights")
        else:
            net.fill()
        return None
    fit = apply_weights(net, weights, source.partial, widen)
    if not fit.loaded and not fit.mismatched and (error := misfit(net, weights, fit)):
        raise error
    net.fill(fit.unset, seed=0)
    if fit.problems:
        logger.warning("%s: %s", weights.origin, fit)
    return fit


def shaped_net(
    definition: Definition,
    source: ModelSource,
    phase: str | None,
    shapes: Iterable[str] = (),
    weights: Weights | None = None,
) -> tuple[Net, list[str]]:
    """An unfilled network with its inputs as `--shape` gives them, and the names of those inputs.

    Each of `shapes` is `[INPUT=]1x3x321x481`, by default for the first input, or `321x481` for the height and width of
    every input that has them.
    """
    whole: dict[str, Sequence[int]] = {}
    size: list[int] = []
    for text in shapes:
        name, _, numbers = text.rpartition("=")
        if not re.fullmatch(r"0*[1-9][0-9]{0,9}(\s*[x,]\s*0*[1-9][0-9]{0,9})*", numbers.strip().lower()):
            raise CaffeCompatError(f"--shape {text}: expected positive sizes such as 321x481 or data=1x3x321x481")
        dims = list(map(int, re.findall("[0-9]+", numbers)))
        if not name and len(dims) == 2:
            earlier, size = size or dims, dims
        else:
            layers = with_data_layers(definition.proto, net_state(definition.proto, phase, source.level, source.stages))
            name = name or next((top for layer in layers if not layer.bottom for top in layer.top), "")
            earlier = list(whole.setdefault(name, dims))
        if earlier != dims:
            raise CaffeCompatError(f"--shape {text}: an earlier --shape gives {'x'.join(map(str, earlier))} instead")
    net = _unfilled(definition, source, phase, whole, weights)
    if size:
        sized = {name: [*shape[:2], *size] for name, shape in net.inputs.items() if len(shape) == 4}
        if not sized:
            raise CaffeCompatError(f"--shape: no input has a height and width; name one of {listing(net.inputs)}")
        whole = sized | whole
        net = _unfilled(definition, source, phase, whole, weights)
    return net, list(whole)


def _unfilled(
    definition: Definition,
    source: ModelSource,
    phase: str | None,
    given: InputShapes,
    weights: Weights | None,
    deploy: bool = True,
) -> Net:
    """The `weights` tell what a data layer leaves open, such as its number of channels."""
    state = (phase, source.level, source.stages)

    def build(shapes: InputShapes) -> Net:
        return Net(definition, *state, {**shapes, **given}, fill=False, deploy=deploy, lenient=True)

    net = sized_for(weights, build)
    if net.left_out and not deploy:
        logger.warning(
            "%s: left out, as they cannot be built: %s", definition.origin, listing(map(describe, net.left_out))
        )
    return net
