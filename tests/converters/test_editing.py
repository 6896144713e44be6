"""`check`, and `export` after a prototxt has changed."""

import logging
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import caffe_compat
from caffe_compat.converters.weights.formats import read_weights, write_weights
from caffe_compat.errors import CaffeCompatError
from caffe_compat.media.images import read_image
from caffe_compat.schema.messages import pb
from caffe_compat.schema.text import read_message

HED = Path(__file__).parents[1] / "golden/hed/five_stage_37x53"
HED_FILES = ("--model", HED / "net.prototxt", "--weights", HED / "weights.caffemodel", "--dialect", "hed")
EDITED = ("--model", "edited.prototxt", "--weights", "weights.caffemodel")


def edit(old, new):
    text = Path("net.prototxt").read_text(encoding="utf-8")
    assert old in text
    Path("edited.prototxt").write_text(text.replace(old, new), encoding="utf-8")
    return "edited.prototxt"


def row(output, layer):
    return next(line.split() for line in output.splitlines() if line.startswith(f"{layer} "))


def test_check_counts_shapes_parameters_and_operations(stored, cli):
    out = cli("check", "--model", "net.prototxt", "--weights", "weights.pt").out
    assert row(out, "conv/1.a")[3:] == ["1x2x5x6", "56", f"{2 * 5 * 6 * 27:,}"]
    assert row(out, "fc")[3:] == ["1x2", "122", "120"]
    assert "4 layers loaded" in out and "BGR, 0-255" in out


def test_check_gives_crop_offsets_and_the_reason_for_the_dialect(cli):
    out = cli("check", "--model", "hed", "--shape", "40x50").out
    assert [row(out, f"crop-dsn{n}")[-1] for n in range(1, 6)] == ["34", "35", "36", "38", "42"]
    assert row(out, "sigmoid-fuse")[3] == "1x1x40x50"
    assert "minus (104.00699, 116.66877, 122.67892)" in out and "none given" in out
    assert "hed, because it was asked for" in cli("check", *HED_FILES).out


def test_check_describes_an_onnx_file(stored, cli):
    assert not cli("export", *HED_FILES, "-o", "a.onnx").status
    assert "image: 0, 2, 3" in cli("check", "--model", "a.onnx").out


def test_layer_names_cannot_drive_the_terminal(stored, cli):
    out = cli("check", "--model", edit('"norm"', r'"[red]\033[2J\nx"')).out
    assert "\x1b" not in out and r"[red]\x1b[2J\nx" in out


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("kernel_size: 3", "kernal_size: 3", ("line 5", "'kernel_size'?")),
        ('"BatchNorm"', '"Batchnorm"', ("line 6", "'BatchNorm'?")),
        ('bottom: "data"', 'bottom: "date"', ("line 4", "'data'?")),
    ],
)
def test_a_typo_gets_its_line_and_the_nearest_name(stored, refusal, old, new, words):
    line = refusal("check", "--model", edit(old, new))
    assert all(word in line for word in ("edited.prototxt", *words))


def test_swapped_arguments(stored, refusal):
    assert "swapped" in refusal("export", "--model", "weights.caffemodel", "--weights", "net.prototxt", "-o", "a.onnx")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('name: "fc"', 'name: "fc2"', "no weights for layer 'fc2'; weights left over for layer 'fc'"),
        ("num_output: 2 w", "num_output: 3 w", "wrong shape for layer 'fc' (2x60 and 2 in the file, 3x60 and 3"),
    ],
)
def test_weights_that_do_not_fit_need_partial(stored, cli, refusal, caplog, old, new, words):
    with pytest.raises(CaffeCompatError, match="partial"):
        caffe_compat.load(edit(old, new), "weights.caffemodel")
    assert words in refusal("export", *EDITED, "-o", "new.caffemodel")
    shown = cli("check", *EDITED)
    assert shown.status == 1 and words in shown.out and not cli("check", *EDITED, "--partial").status

    with caplog.at_level(logging.WARNING):
        assert not cli("export", *EDITED, "--partial", "-o", "new.caffemodel").status
    assert words in caplog.text
    before, after = read_weights("weights.caffemodel").blobs, read_weights("new.caffemodel").blobs
    np.testing.assert_array_equal(after["conv/1.a"][0], before["conv/1.a"][0])
    filled = after.popitem()[1][0]
    assert 0 < np.abs(filled).max() <= (3 / 60) ** 0.5
    caffe_compat.load("edited.prototxt", "new.caffemodel")


def test_nan_weights_are_refused(stored, refusal):
    weights = read_weights("weights.pt")
    weights.blobs["fc"][1][0] = np.nan
    write_weights("nan.caffemodel", weights)
    assert "layer 'fc' has NaN" in refusal("check", "--model", "net.prototxt", "--weights", "nan.caffemodel")


def test_no_weights_are_made_up_unasked(stored, cli, refusal):
    for name in ("a.onnx", "a.caffemodel"):
        assert "--random-weights" in refusal("export", "--model", "net.prototxt", "-o", name)
    for name in ("a.pt", "b.pt"):
        assert not cli("export", "--model", "net.prototxt", "--random-weights", "-o", name).status
    torch.testing.assert_close(torch.load("a.pt"), torch.load("b.pt"))


@pytest.mark.parametrize("channels", [2, 4])
def test_widening_keeps_what_the_network_computes(stored, cli, channels):
    edit("[1, 3, 5, 6]", f"[1, {channels}, 5, 6]")
    assert not cli("export", *EDITED, "--widen", "-o", "wide.caffemodel").status
    grey, extra = torch.rand(2, 1, 1, 5, 6, generator=torch.Generator().manual_seed(0))
    old, new = (torch.cat(x, 1) for x in ([grey] * 3, [grey] * 2 if channels == 2 else [grey] * 3 + [extra]))
    expected = caffe_compat.load("net.prototxt", "weights.caffemodel")(data=old)
    torch.testing.assert_close(caffe_compat.load("edited.prototxt", "wide.caffemodel")(data=new), expected)


def test_the_added_filters_may_come_from_an_earlier_run(stored, cli, refusal):
    assert not cli("export", "--model", edit("[1, 3,", "[1, 4,"), "--random-weights", "-o", "run.pt").status
    assert not cli("export", *EDITED, "--widen-from", "run.pt", "-o", "start.pt").status
    old, run, start = (torch.load(f"{name}.pt")["conv/1.a.weight"] for name in ("weights", "run", "start"))
    torch.testing.assert_close(start, torch.cat([old, run[:, 3:]], 1))
    assert "filters of 2x4x3x3" in refusal("export", *EDITED, "--widen-from", "weights.pt", "-o", "x.pt")


def test_layers_of_the_other_phase_keep_their_weights(stored, cli):
    edit('name: "fc"', 'name: "fc" include { phase: TRAIN }')
    assert not cli("export", *EDITED, "-o", "new.safetensors").status
    assert "fc" in read_weights("new.safetensors").blobs


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-o weights.caffemodel", "overwrite an input"),
        ("-o net.prototxt", "overwrite an input"),
        ("-o a.tflite", "suffix picks"),
        ("-o a.caffemodel --opset 17 --blob fc", "--opset, --blob cannot"),
        ("-o a.onnx --layout torchvision", "--layout cannot"),
        ("-o a.caffemodel --layout pytorch-hed", "is for .safetensors"),
        ("-o a.pt --layout pytorch-hed", "needs HED's layers"),
        ("-o a.onnx --shape 3x-1", "expected positive sizes"),
        ("-o a.onnx --shape date=1x3x5x6", "'data'?"),
        ("-o a.prototxt --blob cnov", "'conv'?"),
    ],
)
def test_export_refuses_and_writes_nothing(stored, refusal, arguments, words):
    before = {path: path.read_bytes() for path in stored.iterdir()}
    assert words in refusal("export", "--model", "net.prototxt", "--weights", "weights.caffemodel", *arguments.split())
    assert {path: path.read_bytes() for path in stored.iterdir()} == before


def test_onnx_options_reach_the_file(stored, cli):
    import onnxruntime

    blob = caffe_compat.load(HED / "net.prototxt", dialect="hed").outputs[-1]
    options = ("--blob", blob, "--shape", "20x30", "--preprocess", "--mean", "1,2,3", "--opset", 18)
    assert not cli("export", *HED_FILES, *options, "-o", "a.onnx").status
    session = onnxruntime.InferenceSession("a.onnx")
    picture = np.random.default_rng(0).integers(0, 8, (1, 20, 30, 3), np.uint8)
    data = torch.tensor(picture[..., ::-1] - np.float32([1, 2, 3])).permute(0, 3, 1, 2)
    expected = caffe_compat.load(HED / "net.prototxt", HED / "weights.caffemodel", dialect="hed")(image=data)[blob]
    assert session.get_inputs()[0].shape == [1, 20, 30, 3]
    np.testing.assert_allclose(session.run([blob], {"image": picture})[0], expected.detach(), atol=1e-4)


def test_plain_bvlc_text_has_the_forks_offsets(stored, cli):
    assert not cli("export", *HED_FILES, "-o", "plain.prototxt").status
    net = read_message("plain.prototxt", pb.NetParameter)
    offsets = [list(layer.crop_param.offset) for layer in net.layer if layer.type == "Crop"]
    assert offsets == np.load(HED / "case.npz")["meta/crop_offsets"].tolist()
    assert len({layer.name for layer in net.layer}) == len(net.layer) and not net.HasField("model_info")


def test_a_layer_that_bvlc_lacks_is_named(stored, refusal):
    assert "'conv1_1_bn' (BN)" in refusal("export", "--model", "segnet/narrow", "-o", "a.prototxt")


def peer_results(inputs, blob, caffe_python, peers_python):
    """What Caffe 1.0 and OpenCV 4 make of a.prototxt and a.caffemodel."""
    np.savez("in.npz", **inputs)
    runs = {
        caffe_python: f"import caffe; y = caffe.Net('a.prototxt', 'a.caffemodel', 1).forward(**x)[{blob!r}]",
        peers_python: "import cv2; net = cv2.dnn.readNetFromCaffe('a.prototxt', 'a.caffemodel'); "
        f"[net.setInput(x[name], name) for name in x]; y = net.forward({blob!r})",
    }
    for python, code in runs.items():
        script = f"import numpy; x = dict(numpy.load('in.npz')); {code}; numpy.save('out.npy', y)"
        subprocess.run([python, "-c", script], check=True)
        yield np.load("out.npy")


@pytest.mark.slow
@pytest.mark.parametrize("model", ["hed", "caffe/wild/s9xie+hed/examples/hed/deploy.prototxt"])
def test_stock_caffe_and_opencv_4_give_aligned_maps(stored, cli, shared, caffe_python, peers_python, model):
    picture = read_image(shared / "hed/expected/small.png")[..., ::-1] - np.float32([104.00699, 116.66877, 122.67892])
    data = picture.transpose(2, 0, 1)[None].copy()
    source = (
        "--model",
        model if model == "hed" else shared / model,
        "--weights",
        shared / "hed/hed_standin.caffemodel",
    )
    for name in ("a.prototxt", "a.caffemodel"):
        assert not cli("export", *source, "--shape", "x".join(map(str, data.shape)), "-o", name).status
    expected = np.load(shared / "hed/expected/small.npz")["sigmoid-fuse"]
    for found in peer_results({"data": data}, "sigmoid-fuse", caffe_python, peers_python):
        np.testing.assert_allclose(found.squeeze(), expected.squeeze(), atol=1e-4)


OURS = """
input: "x" input_shape { dim: [1, 2, 8, 8] }
layer { name: "a" type: "Pooling" bottom: "x" top: "a"
  pooling_param { kernel_size: 3 stride: 2 pad: 1 round_mode: FLOOR } }
layer { name: "b" type: "Pooling" bottom: "x" top: "b"
  pooling_param { kernel_size: 5 stride: 2 pad: 2 ceil_mode: false } }
layer { name: "y" type: "MaxSelection" bottom: "a" bottom: "b" top: "y" }
"""


@pytest.mark.parametrize("size", [(8, 8), (7, 10), (2, 3)])
def test_floor_pooling_and_selection_become_stock_layers(stored, cli, size):
    Path("ours.prototxt").write_text(OURS)
    assert not cli("export", "--model", "ours.prototxt", "-o", "stock.prototxt").status
    assert not any(word in Path("stock.prototxt").read_text() for word in ("_mode", "MaxSelection"))
    x = torch.randn(1, 2, *size, generator=torch.Generator().manual_seed(0))
    expected = (torch.max_pool2d(x, 3, 2, 1) * torch.max_pool2d(x, 5, 2, 2)).amax(1, keepdim=True)
    torch.testing.assert_close(caffe_compat.load("stock.prototxt")(x=x)["y"], expected)


@pytest.mark.slow
def test_a_resnet_of_ours_runs_in_stock_caffe_and_opencv_4(stored, cli, caffe_python, peers_python):
    for name, *weights in (["a.prototxt"], ["a.caffemodel", "--random-weights"]):
        assert not cli("export", "--model", "motion", *weights, "--shape", "36x50", "-o", name).status
    net = caffe_compat.load("motion", "a.caffemodel", input_shapes=caffe_compat.load("a.prototxt").inputs)
    inputs = {name: np.random.default_rng(0).normal(size=shape).astype("f4") for name, shape in net.inputs.items()}
    expected = net({name: torch.tensor(x) for name, x in inputs.items()})[net.outputs[-1]].detach()
    for found in peer_results(inputs, net.outputs[-1], caffe_python, peers_python):
        np.testing.assert_allclose(found, expected, atol=1e-4)
