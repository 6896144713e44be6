"""Forks' spellings, hints and weight files.

The values in spellings/ are OpenCV 4.14's, but NumPy's for Transpose and those of the fork's formula for TSN's BN.
"""

from pathlib import Path

import numpy as np
import pytest
import torch

from caffe_compat import CaffeCompatError, load, register_layer
from caffe_compat.converters.weights.caffemodel import decode_blob
from caffe_compat.converters.weights.fitting import apply_weights
from caffe_compat.converters.weights.stored import Weights
from caffe_compat.errors import suggest
from caffe_compat.layers import registry
from caffe_compat.schema import spellings
from caffe_compat.schema.custom import own_settings
from caffe_compat.schema.messages import pb
from caffe_compat.schema.text import net_text, parse_text
from tests.layers.golden_cases import assert_close
from tests.layers.small_nets import build, inputs_text, layer, noise, run

CASES = sorted(Path(__file__).with_name("spellings").iterdir())
X = 5 * noise(2, 4, 7, 6)


def conv(settings, kind="Convolution"):
    return layer(kind, settings=f"convolution_param {{ {settings} }}")


def stored(*blobs):
    return Weights({"y": [np.asarray(blob, np.float32) for blob in blobs]})


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_recorded_case(case):
    net, expected = load(case / "net.prototxt", *case.glob("*.caffemodel")), np.load(case / "expected.npz")
    assert_close(net(data=expected["in_data"])["out"], expected["out_out"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (layer("ReLU6", settings="relu6_param { negative_slope: 0.5 }"), torch.where(X < 0, X / 2, X).clamp(max=6)),
        (layer("BReLU", settings="brelu_param { minval: -1 maxval: 2 }"), X.clamp(-1, 2)),
        (layer("Dropout", settings="dropout_param { dropout_ratio: 0.25 scale_train: false }"), X * 0.75),
        (layer("Dropout", settings="dropout_param { scale_train: true engine: CUDNN }"), X),
        (layer("BatchNorm", settings="batch_norm_param { eps: 0 }"), X),
        ('default_forward_type: FLOAT16 engine: "MKL"' + layer("ReLU", settings="forward_type: FLOAT,"), X.relu()),
        (layer("ReLU", settings="relu_param { engine: MKL2017 }"), X.relu()),
    ],
    ids=range(7),
)
def test_formula(text, expected):
    assert_close(run(text, x=X), expected)


def test_dropout_that_does_not_scale_in_training_keeps_values():
    y = run(layer("Dropout", settings="dropout_param { scale_train: false }"), "train", x=torch.ones(100))
    assert set(y.tolist()) == {0, 1}


@pytest.mark.parametrize(
    ("text", "groups", "dilation"),
    [
        (conv("num_output: 2 kernel_size: 2 hole_h: 2 hole_w: 3"), 1, (2, 3)),
        (conv("num_output: 2 kernel_size: 2 dilation_w: 3"), 1, (1, 3)),
        (conv("kernel_size: 2", "ConvolutionDepthwise"), 4, 1),
    ],
)
def test_convolution(text, groups, dilation):
    net = build(text, x=X.shape)
    expected = torch.nn.functional.conv2d(X, *net.layers[1].blobs, dilation=dilation, groups=groups)
    assert_close(net(x=X)["y"], expected)


def test_a_kernel_that_overhangs_by_less_than_its_stride_has_one_place():
    net = build(conv("num_output: 1 kernel_size: 2 stride: 2 bias_term: false"), x=(1, 1, 1, 3))
    apply_weights(net, stored([[[[1, 10], [100, 1000]]]]))
    assert net(x=torch.tensor([[[[1.0, 2, 3]]]]))["y"].tolist() == [[[[21]]]]  # from BVLC Caffe 1.0


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (3, 4, 0, 1, 2)], ids=["current", "up to 0.15"])
def test_nvcaffe_batch_norm_never_reads_its_third_blob(order):
    net = build(layer("BatchNorm", settings="batch_norm_param { scale_filler { value: 1 } }"), x=(1, 2))
    blobs = ([1, 2], [4, 16], [7], [10, 100], [0.5, -1])
    apply_weights(net, stored(*(blobs[index] for index in order)))
    assert_close(net(x=torch.tensor([[3.0, 4]]))["y"], [[10.5, 49]])


def test_nvcaffe_batch_norm_trains_with_running_averages():
    settings = "batch_norm_param { scale_bias: true moving_average_fraction: 0.75 }"
    net = build(layer("BatchNorm", settings=settings), "train", x=(2, 1))
    net.fill()
    for batch in ([[0.0], [2]], [[2.0], [8]]):
        assert_close(net(x=torch.tensor(batch))["y"], [[-1], [1]])
    assert [blob.item() for blob in net.layers[1].blobs] == pytest.approx([2, 3, 1, 1, 0])
    assert [param.lr_mult for param in net.params] == [0, 0, 0, 1, 1]


def test_axes_of_length_one_do_not_count_unless_they_turn_a_kernel():
    net = build(conv("num_output: 2 kernel_h: 1 kernel_w: 3"), x=X.shape)
    assert apply_weights(net, stored(np.ones((2, 4, 3)), np.ones((1, 2, 1, 1)))).is_exact
    with pytest.raises(CaffeCompatError, match="2x4x3x1 and 2 in the file"):
        apply_weights(net, stored(np.ones((2, 4, 3, 1)), np.ones(2)))


def test_raw_blobs():
    def raw(number, kind):
        content = np.array([1.5, -2], kind).tobytes()
        return pb.PackedBlob(shape={"dim": [2]}, raw_data_type=number, raw_data=content).SerializeToString()

    for number, kind in enumerate(("<f8", "<f4", "<f2")):
        assert decode_blob(raw(number, kind)).tolist() == [1.5, -2]
    with pytest.raises(CaffeCompatError, match="no kind of float"):
        decode_blob(raw(3, "<i4"))


@pytest.mark.parametrize("filler", ['type: "gabor"', 'type: "xavier" alpha: 0.2'])
def test_a_forks_filler_matters_only_if_it_is_used(filler):
    net = build(conv(f"num_output: 1 kernel_size: 1 bias_term: false weight_filler {{ {filler} }}"), x=X.shape)
    apply_weights(net, stored(np.ones((1, 4, 1, 1))))
    assert_close(net(x=X)["y"], X.sum(1, keepdim=True))
    with pytest.raises(CaffeCompatError, match=r"gabor|alpha"):
        net.fill()


def test_one_error_lists_types_and_fields():
    text = layer("CReLU") + layer("ReLU", "y", "y", "relu_param { leak: 1 }") + layer("Pooling4D", "y", "z")
    text += layer("Eltwise", "y z", "e", "eltwise_param { operation: DIV } other_param { }")
    with pytest.raises(CaffeCompatError, match=r"line 3.*'leak'.*other_param.*DIV.*CReLU.*Pooling4D") as caught:
        build(text, x=X.shape)
    assert "Did you mean" not in str(caught.value)


def test_only_a_likely_typo_gets_a_suggestion():
    known = ["FlowChannels", "Pooling", "Convolution"]
    assert [suggest(name, known) for name in ("ShuffleChannel", "ROIPooling")] == ["", ""]
    assert suggest("Convolutoin", known) == " Did you mean 'Convolution'?"


def test_unknown_fields_survive_writing():
    text = 'layer { name: "a" odd: 1 convolution_param { pad: 1 mine: [1, 2] weight_filler { deep { a: "}" } } } }'
    (written,) = parse_text(net_text(parse_text(text, pb.NetParameter)), pb.NetParameter).layer
    assert own_settings(written) == {"pad": 1, "mine": [1, 2], "weight_filler": {"deep": {"a": "}"}}}
    assert "odd: 1" in [each.text for each in written.unknown_field]


@pytest.mark.parametrize("name", ["ReLU6", "Axpy"])
def test_a_users_layer_for_a_forks_type_is_used(name, monkeypatch, request):
    monkeypatch.setattr(registry, "LAYER_TYPES", dict(registry.LAYER_TYPES))
    request.addfinalizer(lambda: spellings.USERS_TYPES.discard(name))
    register_layer(name)(torch.nn.Tanh)
    assert_close(run(layer(name), x=X), X.tanh())


def test_a_prototxt_may_be_named_pt_but_a_checkpoint_is_none(tmp_path):
    (path := tmp_path / "test.pt").write_text(inputs_text({"x": [2]}) + layer("ReLU"))
    assert load(path).outputs == ["y"]
    torch.save({}, path)
    with pytest.raises(CaffeCompatError, match="swapped"):
        load(path)


@pytest.mark.parametrize("path", [r"C:\Users\someone\net.prototxt", r"D:\xor\net.prototxt"])
def test_a_windows_path_is_explained(path):
    with pytest.raises(CaffeCompatError, match=r"line 1: .*Windows path, write / or \\\\ "):
        parse_text(f'net: "{path}"', pb.SolverParameter)


def test_a_fault_in_a_rule_does_not_drop_its_layer():
    with pytest.raises(CaffeCompatError, match="Did you mean 'TRAIN'"):
        build(layer("ReLU", settings="exclude { phase: train }"), x=[1])


@pytest.mark.parametrize("window", ["kernel_size: [1, 2, 2]", "kernel_size: 1 kernel_size: 2 kernel_size: 2"])
def test_pooling_takes_a_list_of_sizes(window):
    x = noise(1, 2, 3, 4, 6)
    found = run(layer("Pooling", settings=f"pooling_param {{ {window} stride: [1, 2, 2] }}"), x=x)
    assert_close(found, x.reshape(1, 2, 3, 2, 2, 3, 2).amax((4, 6)))
