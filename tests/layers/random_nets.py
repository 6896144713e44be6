"""Seeded random networks of BVLC layers that keep four axes, with all the ways to spell a window."""

import random

from caffe_compat import CaffeCompatError
from tests.layers.small_nets import build, layer

FILLER = '{ type: "gaussian" std: 0.5 }'


def _window(rng, pooling):
    kernels = [rng.randint(1, 4) for _ in "hw"]
    pads = [rng.choice([0, rng.randrange(kernel)]) for kernel in kernels]
    # A pooling stride above the kernel leaves windows empty, which the golden cases cover.
    strides = [rng.randint(1, min(kernel, 3) if pooling else 3) for kernel in kernels]
    if rng.random() < 0.5:
        return f"kernel_size: {kernels[0]} pad: {pads[0]} stride: {strides[0]}"
    pairs = {"kernel": kernels, "pad": pads, "stride": strides}
    return " ".join(f"{name}_h: {both[0]} {name}_w: {both[1]}" for name, both in pairs.items())


def _convolution(rng, channels):
    group = rng.choice([n for n in (1, 1, 2, 3, channels) if channels % n == 0])
    return (
        f"convolution_param {{ num_output: {group * rng.randint(1, 3)} group: {group} {_window(rng, False)} "
        f'dilation: {rng.randint(1, 2)} bias_term: {rng.random() < 0.7} weight_filler {{ type: "xavier" }} '
        f"bias_filler {FILLER} }}"
    )


def _single(rng, channels):
    """A layer of one bottom, as its type and settings."""
    method = rng.choice(["MAX", "AVE"])
    region = rng.choice(["ACROSS_CHANNELS", "WITHIN_CHANNEL"])
    return rng.choice(
        [
            *[("Convolution", _convolution(rng, channels))] * 3,
            *[("Deconvolution", _convolution(rng, channels))] * 2,
            *[("Pooling", f"pooling_param {{ pool: {method} {_window(rng, True)} }}")] * 6,
            ("Im2col", f"convolution_param {{ {_window(rng, False)} }}"),
            ("LRN", f"lrn_param {{ local_size: {rng.choice([1, 3, 5])} norm_region: {region} k: 2 beta: 0.6 }}"),
            ("MVN", f"mvn_param {{ across_channels: {rng.random() < 0.5} eps: 0.1 }}"),
            ("ReLU", f"relu_param {{ negative_slope: {rng.choice([0.1, -0.5])} }}"),
            ("PReLU", f"prelu_param {{ channel_shared: {rng.random() < 0.5} filler {FILLER} }}"),
            (
                "Scale",
                f"scale_param {{ num_axes: {rng.randint(0, 1)} bias_term: true filler {FILLER} bias_filler {FILLER} }}",
            ),
            ("Bias", f"bias_param {{ filler {FILLER} }}"),
            ("BatchNorm", f"batch_norm_param {{ use_global_stats: {rng.random() < 0.5} eps: 0.1 }}"),
            ("Power", f"power_param {{ power: {rng.randint(1, 2)} scale: 0.5 shift: -0.3 }}"),
            ("Softmax", f"softmax_param {{ axis: {rng.randint(1, 3)} }}"),
            ("Tile", f"tile_param {{ axis: {rng.randint(1, 3)} tiles: 2 }}"),
            (rng.choice(["ELU", "TanH", "Sigmoid", "BNLL", "AbsVal", "Dropout"]), ""),
        ]
    )


def _next_layers(rng, shapes, top):
    *earlier, last = shapes
    if not earlier or rng.random() < 0.75:
        kind, settings = _single(rng, shapes[last][1])
        return layer(kind, last, top, settings)
    other = rng.choice(earlier)
    cut = layer(
        "Crop", f"{other} {last}", f"{top}_cut", f"crop_param {{ axis: 1 offset: [0, {rng.randint(0, 1)}, 0] }}"
    )
    kind, settings = rng.choice(
        [
            ("Concat", f"concat_param {{ axis: {rng.randint(1, 3)} }}"),
            ("Eltwise", "eltwise_param { coeff: [0.5, -2] }"),
            ("Eltwise", f"eltwise_param {{ operation: {rng.choice(['PROD', 'MAX'])} }}"),
        ]
    )
    return cut + layer(kind, f"{top}_cut {last}", top, settings)


def random_net(seed, shapes, depth=4):
    """The text of layers from `x` to `y` that fit each of `shapes`."""
    rng, text, names = random.Random(seed), "", ["x"]
    net = build(text, x=shapes[0])
    while len(names) <= depth:
        top = "y" if len(names) == depth else f"b{len(names)}"
        longer = text + _next_layers(rng, {name: net.shapes[name] for name in names}, top)
        try:
            candidate = build(longer, x=shapes[0])
            sizes = [candidate.infer_shapes({"x": shape})[top] for shape in shapes]
        except CaffeCompatError:
            continue
        if all(max(size) < 100 for size in sizes):
            net, text, names = candidate, longer, [*names, top]
    return text
