"""The layers that detectors add, against plain loops and values recorded from OpenCV 4.14."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from caffe_compat import CaffeCompatError, load
from caffe_compat.layers.python import PLUGIN_MODULES, UserLayer
from tests.layers import detector_references as plain
from tests.layers.detector_samples import SAMPLES, built, detect, priors, python, sample
from tests.layers.golden_cases import assert_close
from tests.layers.small_nets import build, layer, noise, run


def results(name):
    """Each case's inputs as arrays, and then its tops."""
    text, cases = SAMPLES[name]
    net = built(text, cases)
    for inputs in cases:
        with torch.no_grad():
            yield *(blob.numpy() for blob in inputs.values()), *(top.numpy() for top in net(inputs).values())


@pytest.mark.parametrize("name", ["roi_pooling", "textboxes_priors"])
def test_values_recorded_from_opencv(name):
    folder = Path(__file__).parent / "recorded" / name
    recorded = np.load(folder / "expected.npz")
    net = load(folder / "net.prototxt")
    tops = net({blob: torch.tensor(recorded[f"in_{blob}"]) for blob in net.inputs})
    assert_close(tops["out"], recorded["out_out"], name)


def test_roi_pooling():
    for x, regions, y in results("roi"):
        np.testing.assert_array_equal(y, plain.roi_pooling(x, regions, 2, 7, 0.5))


def test_roi_pooling_passes_the_gradient_to_each_maximum():
    x = noise(1, 1, 21, 11).requires_grad_()
    text = layer("ROIPooling", "x regions", "y", "roi_pooling_param { pooled_h: 1 pooled_w: 1 }")
    run(text, x=x, regions=torch.tensor([[0.0, 0, 0, 10, 20]] * 2, requires_grad=True)).sum().backward()
    assert torch.equal(x.grad, 2.0 * (x == x.max()))


def test_position_sensitive_pooling():
    for x, regions, y in results("psroi"):
        assert_close(y, plain.psroi_pooling(x, regions, 3, 0.5), "y")


@pytest.mark.parametrize(("name", "least", "most"), [("proposal", 0, 20), ("rpn", 16, 300)])
def test_proposals(name, least, most):
    for *inputs, y, best in results(name):
        rows = plain.proposals(*inputs, 16, (1, 3), least)[:most]
        assert_close(np.hstack([best, y]), np.insert(rows, 1, 0, axis=1), name)


def test_proposal_fills_up_with_zeros():
    text, cases = SAMPLES["proposal"]
    y = built(text.replace("topn: 20", "topn: 200"), cases)(cases[0])["y"]
    count = len(plain.proposals(*(blob.numpy() for blob in cases[0].values()), 16, (1, 3), 0))
    assert y.any(1).tolist() == [True] * count + [False] * (200 - count)


def test_text_proposals():
    tops = (2, 0, -3, -8, -16, -26, -40, -61, -91, -133)
    bottoms = (12, 15, 18, 23, 31, 41, 55, 76, 106, 148)
    for scores, offsets, picture, y, best in results("text"):
        rows = []
        for i, j, n in np.ndindex(*scores.shape[2:], 10):
            shift, growth = offsets[0, 2 * n : 2 * n + 2, i, j]
            middle, height = 16 * i + (tops[n] + bottoms[n]) / 2, bottoms[n] - tops[n] + 1
            box = plain.moved(16 * j + 7.5, middle, 15, height, (0, shift, 0, growth))
            rows.append([*np.clip(box, 0, picture[0, [1, 0, 1, 0]] - 1), scores[0, 10 + n, i, j]])
        assert_close(np.hstack([y, best]), np.array(rows), "y")


@pytest.mark.parametrize(
    ("name", "anchors", "chances"),
    [
        ("yolo2", [[(1, 2), (3, 1.5)]] * 2, plain.softmax),
        ("yolo3", [[(1, 0.75), (2, 1.5)], [(0.5, 1), (2, 1.5)]], plain.sigmoid),
    ],
)
def test_yolo_outputs(name, anchors, chances):
    for *maps, y in results(name):
        assert_close(y, plain.yolo(maps, anchors, chances, 0.3, 0.45), name)
    text, cases = SAMPLES[name]
    nothing = built(text, cases)({blob: x - 99 for blob, x in cases[1].items()})["y"]
    assert nothing.tolist() == [[[[0] + [-1] * 6, [1] + [-1] * 6]]]


@pytest.mark.parametrize("name", ["reorg", "reorg_back"])
def test_reorg(name):
    for x, y in results(name):
        np.testing.assert_array_equal(y, plain.reorg(x, 2, name == "reorg_back"))


@pytest.mark.parametrize("name", ["region", "region_planar"])
def test_region(name):
    for x, y in results(name):
        x = x.copy()
        for channel in (4,) if name == "region" else (0, 1, 4):
            x[:, channel] = plain.sigmoid(x[:, channel])
        x[:, 5:] = np.apply_along_axis(plain.softmax, 1, x[:, 5:])
        assert_close(y, x.transpose(0, 2, 3, 1).reshape(x.shape) if name == "region" else x, name)


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("shuffle", lambda x: x[:, [0, 4, 1, 5, 2, 6, 3, 7]]),
        ("reverse", lambda x: x.flip(2)),
        ("spread", lambda a, x: a * x),
        ("volume_max", lambda x: functional.max_pool3d(x, (2, 3, 3), (2, 2, 1), (0, 1, 1), ceil_mode=True)),
        ("volume_mean", lambda x: functional.avg_pool3d(x, 3, 2, 1, ceil_mode=True)),
        ("volume_whole", lambda x: x.mean((2, 3, 4), keepdim=True)),
    ],
)
def test_against_torch(name, formula):
    for *inputs, y in results(name):
        assert_close(y, formula(*map(torch.tensor, inputs)), name)


@pytest.mark.parametrize(
    ("convolution", "pooling"),
    [
        (
            (
                "NdConvolution",
                "convolution_param { num_output: 2 kernel_shape { dim: [2, 3, 3] } pad_shape { dim: [1, 0, 0] } }",
            ),
            ("NdPooling", "pooling_param { kernel_shape { dim: [1, 2, 2] } stride_shape { dim: [1, 2, 2] } }"),
        ),
        (
            ("Convolution3D", "convolution3d_param { num_output: 2 kernel_depth: 2 kernel_size: 3 temporal_pad: 1 }"),
            ("Pooling3D", "pooling3d_param { kernel_depth: 1 kernel_size: 2 stride: 2 }"),
        ),
    ],
)
def test_the_video_forks_spellings(convolution, pooling):
    x = noise(2, 3, 4, 7, 8)
    net = build(layer(convolution[0], "x", "a", convolution[1]) + layer(pooling[0], "a", "y", pooling[1]), x=x.shape)
    weight, bias = net.steps[1].layer.blobs
    assert weight.shape == (2, 3, 2, 3, 3)
    expected = functional.max_pool3d(functional.conv3d(x, weight, bias, padding=(1, 0, 0)), (1, 2, 2), ceil_mode=True)
    torch.testing.assert_close(net(x=x)["y"], expected)


def test_a_users_own_proposal_layer_is_preferred(monkeypatch):
    class ProposalLayer(UserLayer):
        def reshape(self, bottom, top):
            top[0].reshape(7)

    monkeypatch.setitem(PLUGIN_MODULES, "proposal_layer", SimpleNamespace(ProposalLayer=ProposalLayer))
    assert built(*SAMPLES["rpn"]).shapes["y"] == (7,)


def test_lstm_against_torchs():
    text, cases = SAMPLES["lstm"]
    net, theirs = built(text, cases), torch.nn.LSTM(5, 3).requires_grad_(False)
    for target, blob in zip(theirs.parameters(), (*net.steps[-1].layer.blobs, torch.zeros(12)), strict=True):
        target.copy_(blob.detach().unflatten(0, (4, 3))[[0, 1, 3, 2]].flatten(0, 1))  # its output gate is last
    for inputs in cases:
        assert_close(net(inputs)["y"].detach(), theirs(inputs["x"])[0], "y")


def test_listed_priors():
    for x, picture, y in results("priors_listed"):
        steps = np.divide(picture.shape[2:], x.shape[2:])
        boxes = [
            plain.moved((j + across) * steps[1], (i + down) * steps[0], *size, [0] * 4)
            for i, j in np.ndindex(x.shape[2:])
            for size in ((4.5, 6), (8, 3))
            for across, down in ((0.5, 0.5), (0.25, 1))
        ]
        assert_close(y[0, 0], np.divide(boxes, picture.shape[:1:-1] * 2).ravel(), "y")


@pytest.mark.parametrize("field", ["denser_prior_boxes", "additional_y_offset"])
def test_denser_priors_have_a_second_centre(field):
    text, cases = priors(f"min_size: 4 aspect_ratio: 2 {field}: true")
    listed, _ = priors("min_size: 4 aspect_ratio: 2 offset_w: [0.5, 0.5] offset_h: [0.5, 1]")
    assert torch.equal(run(text, **cases[1]), run(listed, **cases[1]))


@pytest.mark.parametrize("name", ["detect_unshared", "detect_pixels", "detect_polygons", "detect_refined"])
def test_detection_output(name):
    pixel, variances = int(name == "detect_pixels"), np.array([0.1, 0.15, 0.2, 0.25])

    def decoded(prior, offsets):
        size = np.subtract(prior[2:], prior[:2]) + pixel
        return plain.moved(*(prior[:2] + size / 2), *size, offsets[:4] * variances)

    *_, (offsets, scores, boxes, *others, y), (*_, nothing) = results(name)
    table = []
    for image, label in np.ndindex(3, 3):
        rows = []
        for n, prior in enumerate(boxes[0, 0].reshape(-1, 4)):
            own, score = offsets[image].reshape(80, -1)[n], scores[image, 3 * n + label]
            if name == "detect_refined":
                prior = decoded(prior, others[1][image, 4 * n :])
                score *= others[0][image, 2 * n + 1] >= 0.1
            box = decoded(prior, own[4 * label :] if name == "detect_unshared" else own)
            if name in ("detect_unshared", "detect_pixels"):
                box = np.clip(box, 0, [59, 49] * 2 if pixel else 1)
            if name == "detect_polygons":
                corners = [(prior[0], prior[1]), (prior[2], prior[1]), (prior[2], prior[3]), (prior[0], prior[3])]
                box += list((corners + own[4:].reshape(4, 2) * variances[:2] * (prior[2:] - prior[:2])).ravel())
            rows += [[score, *box]] if label and score > 0.4 else []
        table += [[image, label, *row] for row in plain.survivors(rows, 0.3, pixel)]
    assert_close(y[0, 0], np.array(table), name)
    assert nothing[0, 0].tolist() == [[image] + [-1] * (y.shape[3] - 1) for image in (0, 1)]


FORMULAS = {
    "Identity": torch.clone,
    "Mish": functional.mish,
    "HardSwish": functional.hardswish,
    "HardSigmoid": lambda x: functional.hardsigmoid(1.2 * x),
    "Selu": functional.selu,
    "Celu": functional.celu,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "ThresholdedRelu": lambda x: functional.threshold(x, 1, 0),
    "Shrink": functional.hardshrink,
    "GeluApproximation": lambda x: functional.gelu(x, approximate="tanh"),
} | {
    name: getattr(torch, name.lower())
    for name in [
        "Sign",
        "Sqrt",
        "Reciprocal",
        "Floor",
        "Ceil",
        "Round",
        "Sin",
        "Cos",
        "Tan",
        "Sinh",
        "Cosh",
        "Asin",
        "Acos",
        "Atan",
        "Asinh",
        "Acosh",
        "Atanh",
    ]
}


@pytest.mark.parametrize("kind", FORMULAS)
def test_formula(kind):
    x = torch.linspace(-4.5, 4.5, 37)
    torch.testing.assert_close(run(layer(kind), x=x), FORMULAS[kind](x), equal_nan=True)


@pytest.mark.parametrize(
    ("kind", "formula"),
    [("SoftMax", lambda x: x.softmax(1)), ("ChannelsPReLU", lambda x: x.max(x / 4)), ("SeLu", functional.selu)],
)
def test_other_names(kind, formula):
    x = noise(2, 3, 4, 5)
    torch.testing.assert_close(run(layer(kind), x=x), formula(x))


def changed(name, old, new):
    text, cases = SAMPLES[name]
    return text.replace(old, new), cases


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (changed("psroi", "output_dim: 2", "output_dim: 3"), "27 channels"),
        (changed("rpn", "[1, 3]", "[1, 3, 5]"), "9 anchors need"),
        (changed("rpn", "scales", "sizes"), "no field 'sizes'"),
        (changed("yolo2", "num_classes: 3", "num_classes: 4"), "2 anchors of 9 values"),
        (changed("yolo3", "mask: [1,", "mask: [3,"), "each of 4 anchors"),
        (changed("shuffle", "group: 2", "group: 3"), "into 3 groups"),
        (sample("Reorg", "", {"x": (1, 4, 5, 6)}), "multiples of 1x1x2x2"),
        (
            sample("ROIPooling", "roi_pooling_param { pooled_h: 1 pooled_w: 1 }", {"x": (1, 1, 2, 2), "z": (5, 4)}),
            "5 values",
        ),
        (sample("TextProposal", python("scales: [1]"), *SAMPLES["text"][1]), "scales is not supported"),
        (priors("min_size: 3 width: 2 height: 2"), "replace min_size"),
        (detect("use_polygon: false", SAMPLES["detect"][1]), "use_polygon must be true"),
    ],
)
def test_faults_are_named(case, message):
    with pytest.raises(CaffeCompatError, match=message):
        built(*case)
