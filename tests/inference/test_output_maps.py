"""Where an output lies over the picture, and outputs that are no maps."""

import numpy as np
import pytest

from caffe_compat import CaffeCompatError, Detector, Segmenter
from caffe_compat.inference.flow_estimators import open_flow
from caffe_compat.inference.output_maps import place
from caffe_compat.inference.preprocessing import Preprocessing

INPUT = 'input: "data" input_shape { dim: [1, 3, 32, 32] }'


def samples(bottom, pad, stride, channels=3):
    """Every `stride`th pixel of a blob that is padded by `pad`."""
    return f"""layer {{ name: "picked" type: "Convolution" bottom: "{bottom}" top: "picked" convolution_param {{
        num_output: {channels} group: {channels} kernel_size: 1 pad: {pad} stride: {stride} bias_term: false }}
        blobs {{ shape {{ dim: [{channels}, 1, 1, 1] }} data: {[1] * channels} }} }}"""


@pytest.fixture
def unconverted(monkeypatch):
    """Converting these networks takes seconds."""
    monkeypatch.setenv("CAFFE_COMPAT_BACKEND", "torch")


@pytest.fixture(scope="module")
def ramps():
    """Blue is three times the row, green twice the column, and red 61. Linear interpolation restores such a picture."""
    rows, columns = np.mgrid[:41, :65]
    return np.dstack([np.full_like(rows, 61), 2 * columns, 3 * rows]).astype(np.uint8)


@pytest.mark.parametrize(("pad", "stride"), [(0, 4), (8, 8), (32, 8), (5, 1)])
def test_a_blob_is_placed_by_its_stride_and_offset(prototxt, ramps, pad, stride):
    model = prototxt(INPUT + samples("data", pad, stride))
    for channel in (0, 1):
        np.testing.assert_allclose(Detector(model, channel=channel)(ramps), ramps[..., 2 - channel], atol=1e-3)


def test_an_export_knows_its_stride_and_offset(cli, prototxt, ramps, tmp_path):
    pytest.importorskip("onnxruntime")
    assert cli("export", "--model", prototxt(INPUT + samples("data", 8, 8)), "-o", tmp_path / "m.onnx").status == 0
    np.testing.assert_allclose(Detector(tmp_path / "m.onnx", channel=1)(ramps), ramps[..., 1], atol=1e-3)


def test_scores_and_class_numbers_are_placed_alike(prototxt, ramps):
    text = INPUT + samples("data", 8, 8)
    ordered = np.sort(ramps, 2)
    untied = ordered[..., 2] > ordered[..., 1]
    assert np.array_equal(Segmenter(prototxt(text))(ramps)[untied], ramps[..., ::-1].argmax(2)[untied])
    text += 'layer { name: "best" type: "ArgMax" bottom: "picked" top: "best" argmax_param { axis: 1 } }'
    nearest = ramps[np.ix_((np.arange(41) + 4) // 8 * 8, (np.arange(65) + 4) // 8 * 8)]
    untied = np.sort(nearest, 2)[..., 2] > np.sort(nearest, 2)[..., 1]
    assert np.array_equal(Segmenter(prototxt(text))(ramps)[untied], nearest[..., ::-1].argmax(2)[untied])


def test_flow_is_placed_alike(prototxt, ramps):
    text = INPUT + INPUT.replace("data", "next")
    text += """layer { name: "sum" type: "Eltwise" bottom: ["data", "next"] top: "sum" }
        layer { name: "cut" type: "Slice" bottom: "sum" top: ["two", "one"] slice_param { slice_point: 2 } }"""
    flow = open_flow(prototxt(text + samples("two", 8, 8, channels=2)))(ramps, ramps)
    np.testing.assert_allclose(flow, 2.0 * ramps[..., :0:-1], atol=1e-3)


@pytest.mark.parametrize(
    ("size", "picture", "covers"),
    [
        ((41, 61), (321, 481), True),
        ((40, 60), (321, 481), True),
        ((319, 479), (321, 481), True),
        ((25, 35), (321, 481), False),  # HED's score-dsn5
        ((100, 7), (300, 300), False),  # boxes
        ((19, 21), (300, 300), False),  # scores with their channels last
        ((1, 1), (224, 224), False),
    ],
)
def test_without_geometry_only_one_whole_stride_is_a_map(size, picture, covers):
    assert (place(size, picture, None) is not None) == covers


FIXED = """layer {{ name: "r" type: "{0}" bottom: "data" top: "r" {1}_param {{ height: 90 width: 200 }} }}
    layer {{ name: "copy" type: "Power" bottom: "r" top: "copy" }}"""


@pytest.mark.parametrize("kind", ["Interp", "Resample"])
def test_an_output_resized_to_a_fixed_size_is_stretched_over_the_picture(unconverted, prototxt, ramps, kind):
    found = Detector(prototxt(INPUT + FIXED.format(kind, kind.lower())), channel=1)(ramps)
    np.testing.assert_allclose(found, ramps[..., 1], atol=1)  # half a pixel


@pytest.mark.parametrize(
    "ending",
    ['type: "Permute" permute_param { order: [0, 2, 3, 1] }', 'type: "Pooling" pooling_param { global_pooling: true }'],
)
def test_a_resized_map_can_still_be_turned_into_no_map(unconverted, prototxt, ramps, ending):
    text = INPUT + FIXED.format("Interp", "interp") + f'layer {{ name: "end" bottom: "copy" top: "end" {ending} }}'
    with pytest.raises(CaffeCompatError, match="no map"):
        Detector(prototxt(text), channel=1)(ramps)


def test_a_classifier_is_no_segmenter(prototxt, noise):
    pool = 'layer { name: "p" type: "Pooling" bottom: "data" top: "p" pooling_param { global_pooling: true } }'
    with pytest.raises(CaffeCompatError, match="no map"):
        Segmenter(prototxt(INPUT + pool))(noise(0, 32, 32))


def test_a_blob_whose_first_axis_is_not_the_batch_is_no_map(unconverted, prototxt, noise):
    turn = 'layer { name: "t" type: "Permute" bottom: "data" top: "t" permute_param { order: [1, 0, 2, 3] } }'
    with pytest.raises(CaffeCompatError, match="no map"):
        Detector(prototxt(INPUT + turn))(noise())


@pytest.mark.parametrize("command", ["detect", "segment"])
def test_boxes_are_no_map(unconverted, cli, prototxt, noise, save, tmp_path, command):
    text = """
        input: "data" input_shape { dim: [1, 3, 7, 7] }
        layer { name: "priors" type: "PriorBox" bottom: ["data", "data"] top: "priors"
          prior_box_param { min_size: 1 variance: 0.1 } }
        layer { name: "small" type: "Power" bottom: "data" top: "small" power_param { scale: 0.002 } }
        layer { name: "cut" type: "Slice" bottom: "small" top: ["two", "one"] slice_param { slice_point: 2 } }
        layer { name: "conf" type: "Flatten" bottom: "two" top: "conf" }
        layer { name: "loc" type: "Concat" bottom: ["conf", "conf"] top: "loc" }
        layer { name: "out" type: "DetectionOutput" bottom: ["loc", "conf", "priors"] top: "out"
          detection_output_param { num_classes: 2 keep_top_k: 7 nms_param { nms_threshold: 0.9 } } }"""
    picture = save(tmp_path / "a.png", noise(0, 7, 7))
    result = cli(command, picture, "-o", tmp_path / "a.npy", "--model", prototxt(text))
    assert result.status == 1 and "holds boxes" in result.err and not (tmp_path / "a.npy").exists()


@pytest.mark.parametrize("options", [{"scales": [0.1]}, {"scales": [0.1, 0.2]}, {"size": (20, 42)}, {"stride": 10}])
def test_nms_leaves_one_line_however_coarsely_the_network_ran(green, prototxt, options):
    ridge = np.tile(np.uint8(255 * np.exp(-(((np.arange(420) - 204.5) / 40) ** 2))), (200, 1))
    pool = 'layer { name: "p" type: "Pooling" bottom: "green" top: "p" pooling_param { kernel_size: 10 stride: 10 } }'
    model = prototxt(green.read_text() + pool.replace("kernel", "pool: AVE kernel")) if "stride" in options else green
    settings = {"scales": options.get("scales", [1]), "preprocessing": Preprocessing(size=options.get("size"))}
    lines = Detector(model, nms=True, threshold=0.5, **settings)(ridge)[20:-20]
    assert lines.sum(1).tolist() == [1] * 160 and lines[:, 204:206].sum() == 160


@pytest.mark.slow
def test_heds_side_output_lies_where_its_fork_puts_it(shared):
    """The fork's own bilinear Deconvolution and crop are the reference."""
    expected = np.load(shared / "hed/expected/landscape.npz")["sigmoid-dsn5"].squeeze()
    for blob in ("score-dsn5", "score-dsn5-up"):
        logits = Detector("hed", shared / "hed/hed_standin.caffemodel", blob=blob)(
            shared / "hed/expected/landscape.png"
        )
        np.testing.assert_allclose(1 / (1 + np.exp(-logits)), expected, atol=1e-4)
