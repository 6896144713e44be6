"""No option is accepted and then ignored, and the advice on weights that do not fit names the real cause."""

from importlib.metadata import version

import numpy as np
import pytest

import caffe_compat
from caffe_compat import CaffeCompatError, Detector, pycaffe
from caffe_compat.converters.weights.formats import write_weights
from caffe_compat.converters.weights.stored import Weights
from caffe_compat.models import WEIGHTS

INPUT = 'input: "data" input_shape { dim: [1, 3, 8, 8] }'
CONVOLUTION = """layer {{ name: "{}" type: "Convolution" bottom: "{}" top: "{}" {}
    convolution_param {{ num_output: 1 kernel_size: 1 bias_term: false }} }}"""
STAGED = (
    INPUT
    + CONVOLUTION.format("trunk", "data", "trunk", "")
    + CONVOLUTION.format("plain", "trunk", "out", 'exclude { stage: "selection" }')
    + CONVOLUTION.format("chosen", "trunk", "out", 'include { stage: "selection" }')
    + 'layer { name: "twice" type: "Power" bottom: "out" top: "out" include { stage: "double" } }'
)


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch, noise, save):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "a.png", noise())


def weights(path, **layers):
    write_weights(path, Weights({name: list(map(np.float32, blobs)) for name, blobs in layers.items()}))
    return path


@pytest.fixture
def selected(tmp_path):
    return weights(tmp_path / "w.caffemodel", trunk=[np.ones((1, 3, 1, 1))], chosen=[np.ones((1, 1, 1, 1))])


def test_version(cli):
    result = cli("--version")
    assert (result.status, result.out) == (0, f"caffe-compat {version('caffe-compat')}\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("detect a.png -o x.png --blob a --blob=b", "--blob takes one value, but was given a and b"),
        ("detect a.png -o x.png --output y.png", "x.png and y.png"),
        ("check --model edges -model hed", "edges and hed"),
        ("train -solver a -iterations 1 --iterations 2", "1 and 2"),
        ("evaluate a b --nms --no-nms", "--nms and --no-nms"),
        ("check --shape 8x8 --shape 16x16", "earlier --shape gives 8x8"),
        ("check --shape 1x3x8x8 --shape data=2x3x8x8", "earlier --shape gives 1x3x8x8"),
        ("check --level 2", "level 2 would change nothing"),
        ("detect a.png -o x.png --weights w --random-weights", "not both"),
        ("export --random-weights --widen -o x.caffemodel", "no weights to widen"),
        ("export --random-weights -o x.prototxt", "--random-weights cannot be applied"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(cli, line, message):
    result = cli(*line.split())
    assert result.status and message in result.err


def test_scales_add_up_and_one_value_may_be_given_twice(cli, green):
    common = ["detect", "a.png", "--model", green, "--model", green, "--invert", "--invert"]
    assert cli(*common, "-o", "x.npy", "--scales", "0.5", "--scales", "1,2").status == 0
    np.testing.assert_allclose(1 - np.load("x.npy"), Detector(green, scales=[0.5, 1, 2])("a.png"), atol=1e-6)


def test_evaluate_sees_every_repeated_scale(cli):
    result = cli("evaluate", "a", "b", "--model", "edges", "--scales", "0", "--scales", "1")
    assert "not [0.0, 1.0]" in result.err


def test_a_scripts_own_options_may_repeat(cli, tmp_path):
    (tmp_path / "script.py").write_text("import sys; print(*sys.argv[1:])")
    assert cli("run", "script.py", "--device", "a", "--device", "b").out == "--device a --device b\n"


@pytest.mark.parametrize(
    "command",
    [
        "detect a.png -o o",
        "segment a.png -o o",
        "flow a.png a.png -o o",
        "export -o x.onnx",
        "draw -o x.dot",
        "check",
        "test",
        "time",
        "evaluate a b",
    ],
)
def test_a_misspelt_stage_is_refused_by_every_command(cli, prototxt, selected, command):
    result = cli(*command.split(), "--model", prototxt(STAGED), "--weights", selected, "--stage", "selecton")
    assert result.status == 1 and "no rule names the stage 'selecton'. Did you mean 'selection'?" in result.err


def test_stages_from_python(prototxt, green):
    model = prototxt(STAGED)
    for stages in (["selection", "double"], ["selection,double"], "selection, double"):
        assert [step.layer.spec.name for step in caffe_compat.load(model, stages=stages).steps][-2:] == [
            "chosen",
            "twice",
        ]
    with pytest.raises(CaffeCompatError, match="The stages are double, selection"):
        pycaffe.Net(str(model), pycaffe.TEST, stages=["other"])
    with pytest.raises(CaffeCompatError, match="has no stages"):
        caffe_compat.load(green, stages=["selection"])


@pytest.mark.parametrize("command", ["detect a.png -o o", "check", "export -o x.onnx"])
def test_a_forgotten_or_stray_stage_is_named_in_place_of_partial(cli, prototxt, selected, tmp_path, command):
    common = [*command.split(), "--model", prototxt(STAGED), "--weights"]
    error = cli(*common, selected).err
    assert "fit with --stage selection" in error and "partial" not in error
    plain = weights(tmp_path / "p.caffemodel", trunk=[np.ones((1, 3, 1, 1))], plain=[np.ones((1, 1, 1, 1))])
    assert "fit with no --stage" in cli(*common, plain, "--stage", "selection").err
    trunk = weights(tmp_path / "t.caffemodel", trunk=[np.ones((1, 3, 1, 1))])
    assert "leave the rest untrained, use --partial" in cli(*common, trunk).err


@pytest.mark.parametrize(
    "command",
    [
        "export -o x.onnx",
        "export -o x.prototxt",
        "draw -o x.dot",
        "check",
        "detect a.png -o x.png",
        "export -o x.onnx --partial",
        "detect a.png -o x.png --partial",
    ],
)
def test_another_networks_weights_ask_for_their_model(cli, selected, tmp_path, command):
    result = cli(*command.split(), "--weights", selected)
    assert result.status == 1 and "with --model" in result.err and not list(tmp_path.glob("x.*"))


def test_weights_for_edges_need_no_model(cli):
    assert cli("export", "--weights", WEIGHTS / "edges.caffemodel", "-o", "x.prototxt").status == 0


@pytest.mark.parametrize("stated", ["", 'model_info { dialect: "bvlc" }'])
def test_heds_mean_stays_when_its_crops_are_read_as_bvlcs(cli, prototxt, noise, stated):
    model = prototxt(f"""{stated} {INPUT}
        layer {{ name: "padded" type: "Convolution" bottom: "data" top: "padded"
          convolution_param {{ num_output: 1 kernel_size: 1 pad: 2 bias_term: false }}
          blobs {{ shape {{ dim: [1, 3, 1, 1] }} data: [1, 0, 0] }} }}
        layer {{ name: "crop" type: "Crop" bottom: ["padded", "data"] top: "crop" }}""")
    dialect = None if stated else "bvlc"
    shifted = np.pad(noise()[..., 2] - 104.00699, 2)[:12, :17]
    for _ in ("cold", "warm"):
        np.testing.assert_allclose(Detector(model, dialect=dialect)(noise()), shifted, atol=1e-4)
    assert "minus (104.00699" in cli("check", "--model", model, "--dialect", "bvlc").out


@pytest.mark.parametrize(("statistic", "counter", "warns"), [(2, 0, True), (2, 1, False), (0, 0, False)])
def test_statistics_with_a_counter_of_zero_are_pointed_out(cli, prototxt, tmp_path, caplog, statistic, counter, warns):
    model = prototxt(INPUT + 'layer { name: "norm" type: "BatchNorm" bottom: "data" top: "norm" }')
    stored = weights(tmp_path / "w.caffemodel", norm=[[statistic] * 3, [statistic] * 3, [counter]])
    for _ in ("cold", "warm"):
        result = cli("segment", "a.png", "-o", "x.png", "--model", model, "--weights", stored)
        assert result.status == 0 and ("counter of 0" in result.err) == warns
    for load in (caffe_compat.load, lambda *files: pycaffe.Net(*map(str, files), pycaffe.TEST)):
        caplog.clear()
        load(model, stored)
        assert ("counter of 0" in caplog.text) == warns
