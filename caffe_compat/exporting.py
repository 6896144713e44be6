"""What `export` does, for each kind of file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from caffe_compat.converters.bvlc import bvlc_text
from caffe_compat.converters.weights.adapting import input_colours, weighted_steps
from caffe_compat.converters.weights.fitting import weights_of
from caffe_compat.converters.weights.formats import WEIGHT_SUFFIXES, read_weights, write_weights
from caffe_compat.converters.weights.normalisation import IMAGENET, refolded
from caffe_compat.converters.weights.stored import Weights
from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.files import refuse_overwriting, write_text
from caffe_compat.loading import initialise, read_source, shaped_net
from caffe_compat.models import ModelSource, names_weights
from caffe_compat.net import Net

Options = Mapping[str, object]


def kind_of_output(output: Path, onnx: Options, graphs: Options, weights: Options, weighted: Options) -> str:
    """One of "onnx", "prototxt" and "weights", by the suffix. Options that are set must mean something for it.

    They come grouped by the files that they suit: ONNX; ONNX and prototxt; weights; ONNX and weights.
    """
    suffix = output.suffix.lower()
    if suffix not in (known := (".onnx", ".prototxt", *WEIGHT_SUFFIXES)):
        raise CaffeCompatError(f"{output}: the suffix picks the format: one of {listing(known, len(known))}")
    kind = "weights" if suffix in WEIGHT_SUFFIXES else suffix[1:]
    unsuited = {"onnx": [weights], "prototxt": [onnx, weights, weighted], "weights": [onnx, graphs]}[kind]
    if useless := ["--" + name.replace("_", "-") for group in unsuited for name, value in group.items() if value]:
        raise CaffeCompatError(f"{output}: {listing(useless)} cannot be applied to a {suffix} file")
    return kind


def convert_weights(weights: Path, output: Path, layout: str = "caffe", needs_model: bool = False) -> str:
    """From one format to another, with no network. `needs_model` says that options about a network were given."""
    if needs_model:
        raise CaffeCompatError(f"{output}: these options are about a network; name it with --model")
    if names_weights(weights):
        raise CaffeCompatError(f"{weights}: to write a built-in model's weights, name it with --model")
    refuse_overwriting([output], [weights])
    stored = read_weights(weights)
    if layout == "torchvision" and not stored.imagenet_layer:
        raise CaffeCompatError(f"{output}: --layout torchvision needs --model, which says how pictures are prepared")
    write_weights(output, stored, layout=layout)
    return _written(output, stored)


def export_prototxt(source: ModelSource, output: Path, phase: str, shapes: Sequence[str], blobs: Sequence[str]) -> str:
    _protect(source, output)
    definition, stored = read_source(source, download=False)
    net = shaped_net(definition, source, phase, shapes, stored)[0]
    write_text(output, bvlc_text(net, blobs))
    return f"{output}: written for BVLC Caffe and OpenCV 4"


def export_weights(net: Net, stored: Weights | None, output: Path, layout: str = "caffe") -> str:
    """The network's weights, and those in `stored` that belong to its other phases and stages."""
    weights = weights_of(net)
    if stored and not stored.imagenet_layer:
        resting = {spec.name for spec in net.definition.proto.layer} - weights.types.keys()
        weights.blobs |= {key: blobs for key, blobs in stored.blobs.items() if key in resting}
        # A data layer's type can be the only sign of the dialect.
        weights.types |= {name: kind for name, kind in stored.types.items() if name in resting or kind.endswith("Data")}
    if layout == "torchvision" and weights.blobs:
        first, step = next(iter(weighted_steps(net).items()))
        if (colours := input_colours(net, step)) is None:
            raise CaffeCompatError(f"{output}: a torchvision trunk starts from a colour picture; {first!r} does not")
        weights = refolded(weights, first, colours, IMAGENET)
    write_weights(output, weights, net.definition.proto.name, layout)
    return _written(output, weights)


def net_to_export(
    source: ModelSource, output: Path, phase: str, shapes: Sequence[str], widen: bool | Path = False
) -> tuple[Net, Weights | None, list[str]]:
    """The network with its weights, the file's own weights, and the inputs that `shapes` set.

    `widen` may be the weights that supply the filters of added input channels.
    """
    _protect(source, output, *([widen] if isinstance(widen, Path) else []))
    definition, stored = read_source(source)
    net, fixed = shaped_net(definition, source, phase, shapes, stored)
    initialise(net, source, stored, widen=read_weights(widen) if isinstance(widen, Path) else widen)
    return net, stored, fixed


def _protect(source: ModelSource, output: Path, *others: Path) -> None:
    refuse_overwriting([output], filter(None, [source.path, source.weights_file(False), *source.plugins, *others]))


def _written(output: Path, weights: Weights) -> str:
    return f"{output}: the weights of {len(weights.blobs)} layer(s), {output.stat().st_size / 1e6:,.1f} MB"
