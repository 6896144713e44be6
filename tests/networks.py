"""Small networks with seeded weights, for the tests of passes, exports and engines."""

import numpy as np
import torch
from google.protobuf import text_format

from caffe_compat.converters.weights.fitting import weights_of
from caffe_compat.converters.weights.formats import write_weights
from caffe_compat.models import ModelSource
from caffe_compat.net import Net
from caffe_compat.schema.definition import define
from caffe_compat.schema.messages import pb


def layer(kind, top, *bottoms, settings=""):
    wiring = " ".join(f'bottom: "{name}"' for name in bottoms) + "".join(f' top: "{name}"' for name in top.split())
    return f'layer {{ name: "{kind} {top}" type: "{kind}" {wiring} {settings} }}\n'


def data(*shape, name="data"):
    return layer("Input", name, settings=f"input_param {{ shape {{ dim: {list(shape)} }} }}")


def conv(top, bottom, outputs, kernel=3, pad=None, more="", kind="Convolution"):
    pad = kernel // 2 if pad is None else pad
    fillers = 'weight_filler { type: "msra" } bias_filler { type: "gaussian" std: 0.3 }'
    settings = f"convolution_param {{ num_output: {outputs} kernel_size: {kernel} pad: {pad} {fillers} {more} }}"
    return layer(kind, top, bottom, settings=settings)


def deconv(top, bottom, outputs, kernel, stride, pad=0, more=""):
    return conv(top, bottom, outputs, kernel, pad, f"stride: {stride} {more}", "Deconvolution")


def bilinear(top, bottom, channels, factor, pad=0, kernel=None):
    window = f"kernel_size: {kernel or 2 * factor} stride: {factor} pad: {pad}"
    settings = (
        f'num_output: {channels} group: {channels} {window} bias_term: false weight_filler {{ type: "bilinear" }}'
    )
    return layer("Deconvolution", top, bottom, settings=f"convolution_param {{ {settings} }}")


def pool(top, bottom, kernel=2, stride=2, more=""):
    return layer("Pooling", top, bottom, settings=f"pooling_param {{ kernel_size: {kernel} stride: {stride} {more} }}")


def relu(blob):
    return layer("ReLU", blob, blob)


def norm(blob):
    return layer("BatchNorm", blob, blob) + layer("Scale", blob, blob, settings="scale_param { bias_term: true }")


PICTURE = 'model_info { input { name: "data" mean: [104, 117, 123] scale: 0.02 } }\n' + data(1, 3, 40, 56)

# A wide pad, pooling that rounds up, and enlarged side outputs that are cropped and fused.
SIDES = (
    PICTURE
    + conv("a1", "data", 16, pad=19) + relu("a1") + conv("a2", "a1", 16) + relu("a2") + pool("p1", "a2")
    + conv("b1", "p1", 32) + relu("b1") + pool("p2", "b1")
    + conv("c1", "p2", 64) + relu("c1")
    + conv("s1", "a2", 1, 1) + layer("AutoCrop", "k1", "s1", "data")
    + conv("s2", "b1", 1, 1) + bilinear("u2", "s2", 1, 2) + layer("AutoCrop", "k2", "u2", "data")
    + conv("s3", "c1", 1, 1) + deconv("u3", "s3", 1, 8, 4) + layer("AutoCrop", "k3", "u3", "data")
    + layer("Concat", "all", "k1", "k2", "k3") + conv("logit", "all", 1, 1) + layer("Sigmoid", "edges", "logit")
)  # fmt: skip

# Strided convolutions, BatchNorm, a shortcut, and a decoder with a grouped bilinear Deconvolution.
RESIDUAL = (
    PICTURE
    + conv("stem", "data", 16, 5, more="stride: 2") + norm("stem") + relu("stem")
    + conv("down", "stem", 24, more="stride: 2") + norm("down") + relu("down")
    + conv("r1", "down", 24) + norm("r1") + relu("r1") + conv("r2", "r1", 24) + norm("r2")
    + layer("Eltwise", "block", "down", "r2") + relu("block")
    + conv("thin", "block", 16, 1) + bilinear("up", "thin", 16, 2) + layer("Crop", "cut", "up", "stem")
    + layer("Eltwise", "joined", "cut", "stem") + relu("joined") + conv("mixed", "joined", 16) + relu("mixed")
    + conv("score", "mixed", 1) + bilinear("big", "score", 1, 2) + layer("Crop", "logit", "big", "data")
    + layer("Sigmoid", "edges", "logit")
)  # fmt: skip

# A mask passes from one to another.
UNPOOLING = (
    PICTURE
    + conv("a", "data", 8) + layer("TanH", "a", "a") + pool("small mask", "a") + conv("b", "small", 8) + relu("b")
    + layer("Upsample", "big", "b", "mask", settings="upsample_param { scale: 2 }")
    + conv("logit", "big", 1) + layer("Sigmoid", "edges", "logit")
)  # fmt: skip

# One of each other layer that is written in operations.
EVERYDAY = (
    data(1, 4, 9, 11)
    + "".join(layer(kind, kind, "data") for kind in ("TanH", "ELU", "BNLL", "AbsVal", "Swish", "Exp", "Threshold"))
    + layer("Log", "log", "Exp") + layer("Power", "root", "Exp", settings="power_param { power: 0.5 scale: 3 }")
    + layer("Clip", "clip", "data", settings="clip_param { min: -0.5 max: 0.25 }") + layer("Normalize", "unit", "data")
    + layer("Permute", "turned", "data", settings="permute_param { order: [0, 2, 3, 1] }")
    + layer("Flatten", "flat", "turned") + layer("Softmax", "shares", "flat")
    + layer("Reshape", "rows", "data", settings="reshape_param { shape { dim: [2, 2] } axis: 1 num_axes: 1 }")
    + layer("Tile", "tiled", "data", settings="tile_param { axis: 2 tiles: 2 }")
    + layer("Slice", "top bottom", "tiled", settings="slice_param { axis: 2 }")
    + layer("Reduction", "sums", "data", settings="reduction_param { axis: 2 operation: SUMSQ }")
    + layer("Scale", "scaled", "data", "sums", settings="scale_param { axis: 0 }")
    + layer("ArgMax", "best", "data", settings="argmax_param { axis: 1 }")
    + layer("LRN", "local", "data", settings="lrn_param { norm_region: WITHIN_CHANNEL local_size: 3 }")
    + layer("BatchNorm", "normal", "data", settings="batch_norm_param { use_global_stats: false }")
    + pool("overhanging", "data", 3, 2, "pool: AVE pad: 1") + pool("gaps", "data", 1, 3, "pool: AVE")
    + layer("PriorBox", "priors", "overhanging", "data", settings="prior_box_param { min_size: 4 aspect_ratio: 2 }")
)  # fmt: skip

CLASSIFIER = (
    data(2, 3, 12, 12)
    + conv("a", "data", 16) + relu("a") + pool("p", "a", 3, 2, "pool: AVE")
    + layer("InnerProduct", "fc", "p", settings='inner_product_param { num_output: 5 weight_filler { type: "msra" } }')
    + layer("Softmax", "prob", "fc")
)  # fmt: skip


def built(text):
    net = Net(define(text_format.Parse(text, pb.NetParameter())), fill=False)
    net.fill(seed=0)
    generator = torch.Generator().manual_seed(1)
    for step in net.steps:
        if step.layer.spec.type in ("BatchNorm", "Scale", "Bias", "PReLU"):
            for blob in step.layer.blobs:
                blob.detach().uniform_(0.5, 1.5, generator=generator)
    return net


def seeded(folder, text):
    """The network, with its files written to `folder`, and their ModelSource."""
    net, prototxt, weights = built(text), folder / "net.prototxt", folder / "net.caffemodel"
    prototxt.write_text(text)
    write_weights(weights, weights_of(net))
    return net, ModelSource.find(prototxt, weights)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def layer_by_layer(net, blobs, outputs=None):
    """The reference: the layers themselves, which the golden cases hold to real Caffe."""
    with torch.no_grad():
        tops = net.run({name: torch.tensor(blob) for name, blob in blobs.items()}, outputs)
    return {name: top.numpy() for name, top in tops.items()}


def assert_same(found, expected, tolerance=1e-4):
    assert list(found) == list(expected)
    for name, blob in expected.items():
        assert found[name].shape == blob.shape, name
        np.testing.assert_allclose(
            found[name], blob, rtol=0, atol=tolerance * np.abs(blob).max(initial=1), err_msg=name
        )
