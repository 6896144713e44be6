import pytest

from caffe_compat import CaffeCompatError
from caffe_compat.schema.definition import define
from caffe_compat.schema.messages import pb
from caffe_compat.schema.text import parse_text


def layer(kind, settings="", bottoms=("x",), top="x"):
    return f'layer {{ name: "{top}" type: "{kind}" bottom: {list(bottoms)} top: "{top}" {settings} }}\n'


def padded(pad):
    return layer("Convolution", f"convolution_param {{ kernel_size: 3 pad: {pad} }}", top="wide")


def defined(text, dialect=None, weight_types=()):
    return define(parse_text(layer("Input", bottoms=()) + text, pb.NetParameter), "net", dialect, weight_types)


CROP = layer("Crop", bottoms=("wide", "x"), top="y")
LABELMAP = layer("ImageLabelmapData", bottoms=(), top="d")
LOSS = layer("SigmoidCrossEntropyLoss", "loss_param { ignore_label: 0 }", ("x", "x"), "loss")


@pytest.mark.parametrize(
    ("text", "dialect"),
    [
        (layer("ReLU"), "bvlc"),
        ('model_info { dialect: "HED" }' + layer("BN"), "hed"),
        (layer("BN"), "segnet"),
        (layer("BN", "bn_param { frozen: true }"), "bvlc"),
        (layer("Upsample", bottoms=("x", "x")), "segnet"),
        (layer("Upsample"), "bvlc"),
        (layer("Dropout", "dropout_param { sample_weights_test: true }"), "segnet"),
        (LABELMAP + layer("AutoCrop") + LOSS, "rcf"),
        (LABELMAP + LOSS, "hed"),
        (padded(35) + CROP, "hed"),
        (padded(1) + CROP, "bvlc"),
        (padded(0) + CROP, "bvlc"),
        (padded(3) + CROP + layer("Crop", "crop_param { offset: 1 }", ("wide", "x"), "z"), "bvlc"),
    ],
)
def test_the_first_rule_that_applies_decides(text, dialect):
    assert defined(text).dialect == dialect


def test_an_ambiguous_crop_shows_both_offsets_until_something_decides():
    with pytest.raises(CaffeCompatError, match=r"line 3: layer 'y'.*\(0, 0\).*\(2, 2\).*--dialect"):
        defined(padded(3) + CROP)
    assert defined(padded(3) + CROP, weight_types=["ImageLabelmapData"]).proto.layer[-1].type == "AutoCrop"
    assert defined(padded(3) + CROP, "bvlc").proto.layer[-1].type == "Crop"


def test_a_wrong_dialect_gets_the_nearest():
    with pytest.raises(CaffeCompatError, match="Did you mean 'segnet'"):
        defined("", "segnt")


def test_rcf_weights_its_negatives_and_ignores_loss_param():
    loss = defined(LOSS, "rcf").proto.layer[-1]
    assert (loss.type, loss.loss_param) == ("WeightedSigmoidCrossEntropyLoss", pb.LossParameter(negative_weight=1.1))


def test_the_two_bn_layers_are_told_apart():
    kinds = [defined(layer("BN", text)).proto.layer[-1].type for text in ("", "param {} " * 4, "bn_param { eps: 1 }")]
    assert kinds == ["BN", "PSPNetBN", "PSPNetBN"]
    with pytest.raises(CaffeCompatError, match="mixes bn_mode"):
        defined(layer("BN", "bn_param { bn_mode: LEARN frozen: true }"))


def test_enets_python_layer_needs_no_plugin():
    def replaced(settings):
        source = f'python_param {{ module: "spatial_dropout" layer: "SpatialDropoutLayer" param_str: "{settings}" }}'
        return defined(layer("Python", source), "segnet").proto.layer[-1]

    training, testing = replaced("{'phase': 'TRAIN', 'p': '0.2'}"), replaced("{'p': .2, 'phase': 'TEST'}")
    assert (training.type, training.dropout_param.dropout_ratio) == ("SpatialDropout", pytest.approx(0.2))
    assert (testing.type, testing.power_param.scale) == ("Power", 1.25)
    with pytest.raises(CaffeCompatError, match="param_str"):
        replaced("{'phase': 'TEST', 'p': '1.5'}")
