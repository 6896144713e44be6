"""Users' layers: plain torch modules and subclasses of Layer."""

import pytest
import torch
from torch import nn

import caffe_compat
from caffe_compat import CaffeCompatError, register_layer
from caffe_compat.converters.weights.caffemodel import write_caffemodel
from caffe_compat.converters.weights.fitting import weights_of
from caffe_compat.layers import registry
from tests.layers.small_nets import Exported, build, inputs_text, layer, noise, run


@pytest.fixture(autouse=True)
def own_registry():
    before = dict(registry.LAYER_TYPES)
    register_layer("Gate")(Gate)
    yield
    registry.LAYER_TYPES.clear()
    registry.LAYER_TYPES.update(before)


class Gate(nn.Module):
    def __init__(self, bottom_shapes, gain=1.0, sizes: tuple[int, ...] = (1, 1)):
        super().__init__()
        self.gain, self.sizes = gain, sizes
        self.mix = nn.Conv2d(bottom_shapes[0][1], 1, 1)
        self.norm = nn.BatchNorm2d(1)

    def forward(self, x):
        return self.gain * x * self.norm(self.mix(x)).sigmoid()


def test_a_modules_arguments_come_from_its_block_and_its_state_is_the_blobs(tmp_path):
    text = layer("Gate", settings="param { lr_mult: 0 } gate_param { gain: 2.5 sizes: 3 }")
    net, x = build(text, "train", x=(2, 3, 4, 5)), noise(2, 3, 4, 5)
    module = net.layers[1].module
    assert (module.gain, module.sizes) == (2.5, [3])
    assert [tuple(param.tensor.shape) for param in net.params] == [(1, 3, 1, 1), *[(1,)] * 5]
    assert [param.lr_mult for param in net.params] == [0, 1, 1, 1, 0, 0]
    assert not module.norm.running_mean.any()  # finding the shapes has left no trace
    net(x=x)["y"].sum().backward()
    assert [param.tensor.grad is not None for param in net.params] == [False, True, True, True, False, False]
    assert module.norm.running_mean.any()

    write_caffemodel(tmp_path / "w.caffemodel", weights_of(net))
    (tmp_path / "net.prototxt").write_text(inputs_text({"x": x.shape}) + text)
    loaded = caffe_compat.load(tmp_path / "net.prototxt", tmp_path / "w.caffemodel")
    torch.testing.assert_close(loaded(x=x)["y"], module.eval()(x))
    torch.testing.assert_close(loaded.double()(x=x.double())["y"].float(), module(x))


def test_modules_share_params():
    net = build("".join(layer("Gate", "x", top, 'param { name: "w" }') for top in "ab"), x=(1, 3, 4, 5))
    assert net.layers[1].module.mix.weight is net.layers[2].module.mix.weight


def test_torchs_own_modules_work_lazy_or_in_place():
    register_layer("Lazy")(nn.LazyConv2d)
    register_layer("Six")(nn.ReLU6)
    x = 9 * noise(1, 3, 4, 5)
    assert run(layer("Lazy", settings="lazy_param { out_channels: 7 kernel_size: 3 }"), x=x).shape == (1, 7, 2, 3)
    assert run(layer("Six", settings="six_param { inplace: true }"), x=x).max() == 6 < x.max()


def test_a_module_may_read_values_and_be_a_loss():
    @register_layer("Peak")
    class Peak(nn.Module):
        default_loss_weight = 2.0

        def forward(self, a, b):
            return (a - b).max() * float(a.sum() >= 0)

    net = build(layer("Peak", "a b"), a=(2,), b=(2,))
    assert net.run_with_losses({"a": torch.tensor([1.0, 5]), "b": torch.ones(2)})[1] == {"y": 8}


def test_a_layer_subclass_reads_its_block():
    @register_layer("Shift")
    class Shift(caffe_compat.Layer):
        def setup(self, shape):
            self.add_blob(shape[1:], self.settings()["start"])

        def forward(self, x):
            return x + self.blobs[0]

    assert run(layer("Shift", settings="shift_param { start: 3 }"), x=torch.ones(1, 2)).tolist() == [[4, 4]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (layer("Gate", settings="gate_param { gian: 2 }"), "line 2: layer 'y'.*no setting 'gian'. Did you mean 'gain'"),
        (layer("Gate", "x x"), "cannot take 2 bottom"),
        (layer("Gate", tops="a b"), r"makes 1 top\(s\), but 2 are named"),
        (layer("Gate", settings='gate_param { gain: "high" }'), "layer 'y'"),
    ],
)
def test_faults_name_the_layer(text, message):
    with pytest.raises(CaffeCompatError, match=message):
        build(text, x=(1, 3, 4, 5))


def test_a_name_is_taken_over_only_on_request():
    register_layer("Gate")(Gate)
    with pytest.raises(CaffeCompatError, match="already registered"):
        register_layer("ReLU")(nn.Tanh)
    with pytest.raises(CaffeCompatError, match="needs the type name"):
        register_layer(Gate)
    register_layer("ReLU", replace=True)(nn.Tanh)
    assert run(layer("ReLU"), x=torch.tensor([-99.0])) == -1


@pytest.mark.slow
def test_a_module_exports_with_free_sizes(tmp_path):
    register_layer("ReLU", replace=True)(nn.Tanh)
    net = build(layer("Gate", "x", "g", "gate_param { gain: 2 }") + layer("ReLU", "g"), x=(1, 3, 4, 5))
    Exported(net, tmp_path).assert_like_torch({"x": noise(3, 3, 9, 1)})
