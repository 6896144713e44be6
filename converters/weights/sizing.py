"""The size of a data layer's pictures, which a prototxt leaves to the data, worked out from trained weights instead."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from caffe_compat.converters.weights.stored import Weights
from caffe_compat.errors import CaffeCompatError
from caffe_compat.net import GuessedShapeError, Net, Step
from caffe_compat.schema.shapes import Shape

# Pooling makes several sizes fit the same weights. These are preferred.
_USUAL_SIDES = (28, 32, 224, 227, 256, 299, 64, 96, 128, 48, 112)
_LARGEST_SIDE = 2048
# Channels and sides to try where a network cannot be built with the stand-in shapes. 0 keeps the stand-in's.
_OTHER_GUESSES = ((0, 224), (0, 227), (0, 299), (0, 512), (0, 32), (1, 0), (2, 0), (6, 0), (10, 0), (1, 28))


def sized_for(weights: Weights | None, build: Callable[[Mapping[str, Shape]], Net]) -> Net:
    """`build(input_shapes)`, with the channels and the square size that `weights` need wherever the prototxt is silent.

    If nothing fits, the stand-in shapes stay, and loading the weights explains what is wrong.
    """
    net = _first_that_builds(build)
    guessed = [step for step in net.steps if step.layer.guesses_size or step.layer.guesses_channels]
    if weights is None or not guessed or _fits(net, weights):
        return net
    shapes = partial(_shapes, guessed)
    first = next((blobs[0] for blobs in weights.blobs.values() if blobs and blobs[0].ndim == 4), None)
    for channels in dict.fromkeys((3, 1, 3 if first is None else first.shape[1])):
        with suppress(CaffeCompatError):
            draft = build(shapes(channels, 0))

            def surplus(side: int, draft: Net = draft, channels: int = channels) -> int:
                return _surplus(draft, weights, shapes(channels, side))

            smallest = bisect_left(range(_LARGEST_SIDE), 0, lo=1, key=surplus)
            side = next((side for side in (0, *_USUAL_SIDES) if not surplus(side)), smallest)
            if _fits(sized := build(shapes(channels, side)), weights):
                return sized
    return net


def _first_that_builds(build: Callable[[Mapping[str, Shape]], Net]) -> Net:
    try:
        return build({})
    except GuessedShapeError as error:
        for channels, side in _OTHER_GUESSES:
            with suppress(CaffeCompatError):
                return build(_shapes(error.guesses, channels, side))
        raise


def _shapes(sources: Sequence[Step], channels: int, side: int) -> dict[str, Shape]:
    """Their first tops' shapes, with these in place of what they only guess."""
    found = {}
    for step in sources:
        batch, own_channels, *size = step.top_shapes[0]
        size = [side, side] if step.layer.guesses_size and side else size
        found[step.tops[0]] = (batch, channels if step.layer.guesses_channels and channels else own_channels, *size)
    return found


def _fits(net: Net, weights: Weights) -> bool:
    layers = (step.layer for step in net.steps if step.layer.blobs and weights.blobs.get(step.layer.spec.name))
    return all(layer.blobs[0].numel() == weights.blobs[layer.spec.name][0].size for layer in layers)


def _surplus(net: Net, weights: Weights, inputs: Mapping[str, Shape]) -> int:
    """How many more weights than are stored the first fully connected layer would need; it grows with the inputs."""
    shapes = net.inputs | dict(inputs)
    for step in net.steps:
        layer, bottoms = step.layer, [shapes[name] for name in step.bottoms]
        if (stored := weights.blobs.get(layer.spec.name)) and (needed := layer.weights_needed(*bottoms)):
            return needed - int(stored[0].size)
        try:
            shapes.update(() if step.is_input else zip(step.tops, layer.top_shapes(*bottoms), strict=True))
        except CaffeCompatError:
            return -1  # too small for some kernel
    return 0
