"""Running a training or test file: its data layers stand as inputs, and its scoring is pruned."""

import onnx
import pytest

from caffe_compat import CaffeCompatError, load
from tests.layers.small_nets import build, layer

SCORE = layer("Convolution", "data", "score", "convolution_param { num_output: 2 kernel_size: 1 }")
LOSS = layer("SoftmaxWithLoss", "score label", "loss")
SSD_TRANSFORM = "transform_param { mean_value: [1, 2, 3] resize_param { resize_mode: WARP height: 30 width: 40 } }"
SSD_DATA = layer("AnnotatedData", "", "data label", f"{SSD_TRANSFORM} annotated_data_param {{ batch_sampler {{ }} }}")
PYTHON_DATA = layer("Python", "", "data label", 'python_param { module: "six_pixels" layer: "Feeder" }')
FEEDER = """import caffe
class Feeder(caffe.Layer):
    def reshape(self, bottom, top):
        top[0].reshape(1, 3, 6, 6)
        top[1].reshape(1, 1, 6, 6)
"""


def data(settings=""):
    return layer("Data", "", "data label", settings)


@pytest.fixture
def saved(tmp_path):
    def save(text, name="net.prototxt"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


def exported(cli, path, *options):
    done = cli("export", "--model", path, "--random-weights", "-o", path.with_suffix(".onnx"), *options)
    assert done.status == 0, done.err
    graph = onnx.load(path.with_suffix(".onnx")).graph
    return [each.name for each in graph.input], [each.name for each in graph.output]


@pytest.mark.parametrize(
    "text",
    [
        SSD_DATA + SCORE + layer("DetectionEvaluate", "score label", "eval", "detection_evaluate_param { n: 1 }"),
        PYTHON_DATA.replace("six_pixels", "absent") + SCORE + LOSS,
        data("data_param { shuffle: true } include { phase: TRAIN }") + SCORE + layer("Accuracy", "score label", "a"),
        data() + SCORE + layer("SoftmaxWithLoss", "score label", "loss", "loss_param { normalization: PRE_FIXED }"),
        data() + layer("Slice", "label", "a b") + layer("Silence", "b", "") + SCORE + LOSS.replace("label", "a"),
        data() + SCORE + layer("Yolov9", "score label", "cost"),
        data()
        + SCORE
        + layer("Python", "score label", "cost", 'python_param { module: "absent" layer: "DiceLoss" }')
        + layer("Power", "cost", "total"),
        'layers { type: IMAGE_SEG_DATA top: "data" image_data_param { label_type: PIXEL } }\n'
        'layers { type: RELU bottom: "data" top: "score" }',
    ],
    ids=[
        "SSD",
        "Python data",
        "TRAIN only",
        "fork's field",
        "labels that are cut",
        "unknown loss",
        "Python loss",
        "V1",
    ],
)
def test_the_prediction_is_exported(cli, saved, text):
    assert exported(cli, saved(text), "--shape", "8x8") == (["data"], ["score"])


def test_a_python_data_layer_with_its_plugin_becomes_an_input(cli, saved, tmp_path):
    path, plugin = saved(PYTHON_DATA + SCORE + LOSS), ("--plugin", saved(FEEDER, "six_pixels.py"))
    assert exported(cli, path, *plugin, "--blob", "score") == (["data"], ["score"])
    assert cli("export", "--model", path, *plugin, "-o", tmp_path / "plain.prototxt").status == 0
    plain = load(tmp_path / "plain.prototxt")
    assert (plain.inputs, plain.outputs) == ({"data": (1, 3, 6, 6)}, ["score"])


def test_check_shows_the_forks_size_and_mean_and_what_is_left_out(cli, saved):
    out = cli("check", "--model", saved(SSD_DATA + SCORE + layer("MultiBoxLoss", "score label", "loss"))).out
    assert "data 1x3x30x40: image, BGR, 0-255, minus (1, 2, 3)" in out
    assert "loss (MultiBoxLoss)" in out.partition("left out:")[2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (data("transform_param { mean_valu: 104 }") + SCORE, "Did you mean 'mean_value'"),
        (data("transform_param { bgr2rgb: true }") + SCORE, "no field 'bgr2rgb'"),
        (layer("ImageDate", "", "data", "image_data_param { }") + SCORE, "Did you mean 'ImageData'"),
        (data() + SCORE + LOSS.replace("WithLoss", "WithLos"), "Did you mean 'SoftmaxWithLoss'"),
        (data() + SCORE + layer("Mystery", "score", "y") + LOSS.replace("score", "y"), "Mystery"),
        (data() + SCORE + layer("Mystery", "score", "y") + LOSS, "Mystery"),
        (
            data() + layer("Reshape", "data", "y", "reshape_param { shape { dim: 7 } }"),
            "'data' as 1x3x256x256.*--shape",
        ),
    ],
    ids=range(7),
)
def test_what_might_change_a_result_is_an_error(saved, text, message):
    with pytest.raises(CaffeCompatError, match=message):
        load(saved(text))


def test_other_shapes_are_tried_if_the_first_guess_fails(saved):
    net = load(saved(data() + layer("Reshape", "data", "y", "reshape_param { shape { dim: [3, 224, 224] } }")))
    assert net.inputs["data"] == (1, 3, 224, 224)


def test_training_refuses_what_it_cannot_honour(saved):
    with pytest.raises(CaffeCompatError, match=r"'shuffle'.*MultiBoxLoss"):
        build(data("data_param { shuffle: true }") + SCORE + layer("MultiBoxLoss", "score label", "loss"))
    with pytest.raises(CaffeCompatError, match="MultiBoxLoss"):
        load(saved(SSD_DATA + SCORE + layer("MultiBoxLoss", "score label", "loss")), phase="train")


def test_nvcaffes_snapshot_hint_does_not_stop_training(cli, saved, tmp_path):
    dummy = layer("DummyData", "", "data label", "dummy_data_param { shape { dim: [1, 1, 1, 1] } }")
    saved(dummy + SCORE + LOSS)
    solver = 'net: "net.prototxt" base_lr: 0.01 lr_policy: "fixed" max_iter: 1 store_blobs_in_old_format: true'
    assert cli("train", "-solver", saved(solver, "solver.prototxt"), "-o", tmp_path / "run").status == 0
    assert (tmp_path / "run.caffemodel").is_file()
