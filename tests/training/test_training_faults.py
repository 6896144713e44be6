"""Whatever would spoil a run is refused before it, with the cause and the cure."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from caffe_compat import CaffeCompatError
from caffe_compat.layers.fillers import bilinear_kernel
from caffe_compat.training.run import train
from caffe_compat.training.solver import Solver

UPSAMPLE = """layer { name: "up" type: "Deconvolution" bottom: "first" top: "big" param { lr_mult: 0 }
  convolution_param { num_output: 6 kernel_size: 4 stride: 2 pad: 1 bias_term: false } }"""


@pytest.fixture
def refusal(project, cli):
    def message(*arguments):
        run = cli("train", "-solver", "solver.prototxt", *arguments)
        assert run.status == 1
        assert not list(Path().glob("out/*.caffemodel"))
        return run.err.splitlines()[-1]

    return message


def relabel(change, numbers=range(7)):
    for number in numbers:
        cv2.imwrite(f"{number}_label.png", change(cv2.imread(f"{number}_label.png", 0)))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda: relabel(lambda label: label // 255), ["0 and 1", "multiply the labels by 255"]),
        (lambda: relabel(lambda label: label // 255, [4]), ["pairs.txt:5", "0 and 1"]),
        (lambda: relabel(lambda label: label // 3), ["no label has a positive pixel"]),
        (lambda: relabel(lambda label: label[1:], [6]), ["pairs.txt:7", "sizes differ", "6_label.png"]),
        (lambda: Path("3.png").unlink(), ["pairs.txt:4", "3.png"]),
        (lambda: Path("3.png").write_text("<html>"), ["pairs.txt:4", "not a picture"]),
        (lambda: Path("pairs.txt").write_text("\n"), ["the list is empty"]),
        (lambda: Path("pairs.txt").unlink(), ["line 2", "pairs.txt"]),
    ],
)
def test_bad_data(refusal, spoil, words):
    spoil()
    message = refusal()
    assert all(word in message for word in words), message
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("bas_lr=1", "Did you mean 'base_lr'"),
        ("type=Adan", "Did you mean 'Adam'"),
        ("type=RMSProp", "takes no momentum"),
        ("lr_policy=step", "needs a stepsize"),
        ("lr_policy=plateau", "set test_iter"),
        ("base_lr=nan", "base_lr must be"),
        ("base_lr=0", "nothing would be learned"),
        ("iter_size=2000000000", "iter_size must be"),
        ("max_iter=", "say how long"),
        ("net=", "name the network"),
        ("freeze=*", "every layer is frozen"),
        ("freeze=frist", "Did you mean 'first'"),
        ("snapshot_diff=true", "not supported"),
        ('test_net: "net.prototxt"', "one test_iter"),
        ("nowhere.top=x", "matches no layer"),
        ("data.image_data_parm.batch_size=2", "Did you mean 'image_data_param'"),
        ("data.image_data_param.batch_size=0", "at least 1"),
        ("data.image_data_param.batch_size=2000000000", "over the limit"),
        ("data.image_data_param.source=$UNSET_PLACE/list.txt", "environment variable UNSET_PLACE"),
        ("data.transform_param.crop_size=21", "less than the crop"),
        ("data.transform_param.mean_value=[1, 2]", "2 mean_values"),
        ("*loss.loss_weight=0", "no loss layer"),
        ("*.convolution_param.weight_filler=", "all zero"),
        ("data.transform_param.scale=1e38", "NaN"),
        ("snapshot_prefix=pairs.txt/run", "cannot write"),
    ],
)
def test_bad_settings(refusal, change, words):
    assert words in refusal("--set", change)


def test_a_workers_error_is_one_line(refusal):
    cv2.imwrite("5.png", np.zeros((30, 30, 3), np.uint8))
    cv2.imwrite("5_label.png", np.zeros((30, 30), np.uint8))
    assert "sizes differ within a batch" in refusal("--set", "data.transform_param.crop_size=", "--workers", 1)


def test_labels_that_the_loss_does_not_know(refusal):
    changes = ["data.type=DenseImageData", "data.dense_image_data_param={ source: 'pairs.txt' batch_size: 1 }"]
    message = refusal(*(word for change in (*changes, "loss.type=SoftmaxWithLoss") for word in ("--set", change)))
    assert "ignore_label: 255" in message


def test_devices(refusal):
    assert "torchrun" in refusal("-gpu", "0,1")
    assert "no device" in refusal("-gpu", "99")


def test_frozen_zero_upsampling_is_made_bilinear(project, caplog):
    caplog.set_level("INFO", "caffe_compat")
    (solver := Solver(project(middle=[UPSAMPLE]))).step()
    filters = solver.net.params[2].tensor.numpy()
    np.testing.assert_array_equal(filters, np.eye(6)[..., None, None] * bilinear_kernel(4).numpy())
    assert "'up' with bilinear weights" in caplog.text
    with pytest.raises(CaffeCompatError, match="all zero and frozen"):
        Solver(project("up.convolution_param.num_output=4", middle=[UPSAMPLE])).step()


def test_starting_weights_must_fit_and_are_never_overwritten(project, refusal, cli):
    start = train(project("snapshot_prefix=start"))
    assert "wrong shape" in refusal("-weights", start, "--set", "first.convolution_param.num_output=5")
    assert "none of its layers" in refusal("-weights", f"other/={start}")
    assert "would overwrite" in refusal("-weights", start, "-o", "start")
    assert "would overwrite" in refusal("-weights", "start_iter_8.caffemodel", "-o", "start")
    assert "another network or solver" in refusal("-snapshot", "start_iter_8.solverstate", "--set", "type=Nesterov")
    assert "these are weights" in refusal("-snapshot", start)
    Path("pairs.txt").rename("pairs.csv")
    assert "would overwrite" in refusal("--data", "pairs.csv", "-o", "pairs")
    narrower = ("--set", "side.convolution_param.kernel_size=3", "--set", "side.convolution_param.pad=1")
    assert (
        cli(
            "train", "-solver", "solver.prototxt", "-weights", start, "--data", "pairs.csv", "--partial", *narrower
        ).status
        == 0
    )


@pytest.mark.parametrize("suffix", ["", ".h5"])
def test_damaged_solverstates(project, suffix):
    (solver := Solver(project(f"snapshot_format={'HDF5' if suffix else 'BINARYPROTO'}"))).step(2)
    whole, damaged = solver.snapshot().read_bytes(), Path(f"out/damaged.solverstate{suffix}")

    @settings(suppress_health_check=list(HealthCheck))
    @given(st.integers(0, len(whole) - 1), st.binary(max_size=0 if suffix else 4), st.booleans())
    def restore(at, noise, cut):
        damaged.write_bytes(whole[:at] + noise + (b"" if cut else whole[at + len(noise) :]))
        try:
            solver.restore(damaged)
        except CaffeCompatError as error:
            assert "damaged.solverstate" in str(error)
        else:
            solver.feed.read()

    restore()


def test_a_forks_filler_is_not_needed_with_weights(project, cli, difference, tmp_path):
    assert cli("train", "-solver", "solver.prototxt", "-iterations", 1, "-o", "start").status == 0
    net = tmp_path / "net.prototxt"
    net.write_text(net.read_text().replace("msra", "gabor"))
    assert "gabor" in cli("train", "-solver", "solver.prototxt", "-o", "fresh").err
    tested = ["--set", "test_iter: 1 test_interval: 1 base_lr: 1e-9", "-iterations", 1, "-o", "tuned"]
    assert cli("train", "-solver", "solver.prototxt", "-weights", "start.caffemodel", *tested).status == 0
    assert difference("start.caffemodel", "tuned.caffemodel") < 1e-5
    assert cli("test", "-model", net, "-weights", "start.caffemodel", "-iterations", 1).status == 0
