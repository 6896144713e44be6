"""Python layers and plugins outside pycaffe."""

import sys
from pathlib import Path

import pytest
import torch

import caffe_compat
import caffe_compat.pycaffe as caffe
from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.python import PLUGIN_MODULES
from caffe_compat.plugins import as_caffe

LAYERS = (Path(__file__).parent / "parity/my_layers.py").read_text()
NET = """
input: "x" input_shape { dim: [4, 2] }
layer { name: "gain" type: "Python" bottom: "x" top: "y" python_param { module: "own" layer: "Gain" param_str: "1.5" } }
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("own.py").write_text(LAYERS + "\nopen('imported', 'w').close()\n")
    Path("net.prototxt").write_text(NET)
    yield
    sys.modules.pop("own", None)
    PLUGIN_MODULES.pop("own", None)


@pytest.mark.parametrize("command", ["check", "export --random-weights -o a.onnx", "time", "draw -o a.dot"])
def test_a_prototxt_alone_imports_nothing(cli, command):
    result = cli(*command.split(), "--model", "net.prototxt")
    assert "--plugin own.py" in result.err and bool(result.status) != command.startswith("draw")
    assert not Path("imported").exists()


def test_nor_can_it_call_what_is_already_imported():
    Path("net.prototxt").write_text(NET.replace('"own"', '"pathlib"').replace('"Gain"', '"Path"'))
    with pytest.raises(CaffeCompatError, match=r"no subclass of caffe\.Layer"):
        caffe_compat.load("net.prototxt")


def test_its_own_backward_serves_autograd_over_two_passes():
    net = caffe_compat.load("net.prototxt", plugins=["own.py"])
    first, second = torch.tensor([[1.0, 2.0]], requires_grad=True), torch.ones(3, 2, requires_grad=True)
    total = net(x=first)["y"].sum() + 2 * net(x=second)["y"].sum()
    total.backward()
    assert total.item() == 1.5 * (3 + 12) and net.params[0].tensor.grad.item() == 3 + 12
    assert first.grad.tolist() == [[1.5, 1.5]] and second.grad.unique().tolist() == [3]


def test_it_trains_from_a_python_data_layer(cli):
    layer = 'layer {{ name: "{}" type: "Python" {} python_param {{ module: "own" layer: "{}" param_str: "1" }} }}\n'
    Path("train.prototxt").write_text(
        layer.format("data", 'top: "x" top: "y"', "Samples")
        + 'layer { name: "cut" type: "Slice" bottom: "x" top: "two" top: "rest" slice_param { slice_point: 2 } }'
        + layer.format("gain", 'bottom: "two" top: "guess"', "Gain")
        + layer.format("loss", 'bottom: "guess" bottom: "y" top: "loss" loss_weight: 1', "SquareLoss")
    )
    Path("solver.prototxt").write_text('net: "train.prototxt" base_lr: 0.2 max_iter: 40')
    result = cli("train", "-solver", "solver.prototxt", "--plugin", "own.py", "-o", "run")
    assert not result.status, result.err
    assert caffe_compat.load("net.prototxt", "run.caffemodel").params[0].tensor.item() == pytest.approx(2, abs=0.01)


def test_export_refuses_it_by_name(cli):
    result = cli("export", "--model", "net.prototxt", "--plugin", "own.py", "--random-weights", "-o", "a.onnx")
    assert result.status == 1 and "'gain'" in result.err and not Path("a.onnx").exists()


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("x = (", "SyntaxError"),
        ("\nimport a_module_that_is_missing", "line 2: ModuleNotFoundError"),
        (LAYERS.replace("float(self.param_str)", "1 / 0"), "line 10: ZeroDivisionError"),
        (LAYERS.replace("class Gain", "class Gains"), "'Gains'?"),
    ],
)
def test_a_fault_in_a_plugin_is_one_line(cli, code, words):
    Path("own.py").write_text(code)
    result = cli("check", "--model", "net.prototxt", "--plugin", "own.py")
    (line,) = result.err.splitlines()
    assert result.status == 1 and words in line


@pytest.mark.parametrize("kind", [RuntimeError, ValueError, KeyError, StopIteration])
@pytest.mark.parametrize("method", ["setup", "reshape", "forward", "backward"])
def test_in_pycaffe_its_exceptions_keep_their_type(method, kind):
    fault = f"\ndef fail(*arguments): raise {kind.__name__}('mine')\nGain.{method} = fail\n"
    Path("own.py").write_text(LAYERS + fault)
    Path("net.prototxt").write_text("force_backward: true" + NET)
    with as_caffe(), pytest.raises(kind, match="mine"):
        net = caffe.Net("net.prototxt", caffe.TEST)
        net.forward()
        net.backward()


def test_the_faster_rcnn_forks_name_for_param_str():
    Path("own.py").write_text(LAYERS.replace("self.param_str", "self.param_str_"))
    assert caffe_compat.load("net.prototxt", plugins=["own.py"])(x=torch.ones(1, 2))["y"].tolist() == [[1.5, 1.5]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_writes_from_both_sides_meet_where_the_array_is_a_copy(device):
    """On a CPU, weights of another type stand in for weights on another device."""
    Path("net.prototxt").write_text(NET.replace("Gain", "Counter"))
    net = caffe_compat.load("net.prototxt", plugins=["own.py"]).to(device, torch.float64)
    user, weights, x = net.steps[1].layer.user, net.params[0].tensor, torch.zeros(1, 1, device=device)
    assert net(x=x)["y"].item() == weights.item() == 1
    weights.data.fill_(10)
    assert net(x=x)["y"].item() == user.held[0] == 11
    user.blobs[0].data[...] = 20
    assert net(x=x)["y"].item() == weights.item() == 21


def test_a_plugin_called_like_a_library_does_not_replace_it():
    Path("plugins").mkdir()
    Path("plugins/json.py").write_text(LAYERS)
    Path("net.prototxt").write_text(NET.replace('"own"', '"json"'))
    assert caffe_compat.load("net.prototxt", plugins=["plugins/json.py"])(x=torch.ones(1, 2))["y"].sum() == 3
    assert hasattr(sys.modules["json"], "loads")
    del PLUGIN_MODULES["json"]
