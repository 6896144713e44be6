"""Whole runs: their files, resuming, signals, stages and processes."""

import csv
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from caffe_compat import CaffeCompatError
from caffe_compat.converters.weights.formats import read_weights
from caffe_compat.training.run import Interrupted, train
from caffe_compat.training.snapshots import read_state
from caffe_compat.training.solver import Solver

EVERYTHING = """type: "AdamW" lr_policy: "plateau" plateau_patience: 1 plateau_threshold: 0.2 gamma: 0.7 warmup_iter: 2
test_iter: 2 test_interval: 2 average_share: 0.6 statistics_iter: 3 graduated_dsn: true iter_size: 2 display: 1"""
TRAIN = [sys.executable, "-m", "caffe_compat", "train", "-solver", "solver.prototxt"]


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def signalling_at(iteration, number=signal.SIGINT, stage=""):
    @contextmanager
    def watch(solver):
        def watcher(record, loss):
            if (record.iteration + 1, solver.settings.stage) == (iteration, stage):
                signal.raise_signal(number)

        solver.journal.watcher = watcher
        yield

    return watch


def test_train_then_test_and_time(project, cli):
    changes = ["--set", "display: 10 test_iter: 2 test_interval: 20 average_loss: 5", "--set", "base_lr=0.001"]
    run = cli("train", "-solver=solver.prototxt", "-iterations", 40, "--workers", 2, *changes)
    assert run.status == 0, run.err
    rows = rows_of("out/run.csv")
    assert [row["iteration"] for row in rows] == ["0", "10", "20", "30", "40"]
    assert float(rows[-1]["test_loss"]) < 0.6 * float(rows[0]["test_loss"])
    names = "run.caffemodel run.csv run_iter_40.caffemodel run_iter_40.solverstate run_loss.png"
    assert sorted(path.name for path in Path("out").iterdir()) == names.split()

    tested = cli("test", "-model", "net.prototxt", "-weights", "out/run.caffemodel", "-iterations", 7, "--json")
    scores = json.loads(tested.out)
    assert scores["loss"] == pytest.approx(sum(scores["outputs"].values()))
    assert scores["loss"] == pytest.approx(float(rows[-1]["test_loss"]), rel=0.3)
    assert "-weights" in cli("test", "-model", "net.prototxt").err

    timed = cli("time", "-model", "net.prototxt", "-iterations", 2).out.splitlines()
    assert timed[2].split()[:2] == ["first", "Convolution"]
    assert min(map(float, timed[2].split()[2:])) > 0


@pytest.mark.parametrize(
    ("number", "changes"), [(signal.SIGINT, "workers=2"), (signal.SIGTERM, "snapshot_format=HDF5")]
)
def test_a_signal_snapshots_and_the_run_resumes_exactly(project, difference, number, changes):
    whole = train(project(EVERYTHING, "snapshot_prefix=whole", middle=["norm", "drop"]))
    settings = project(EVERYTHING, changes, middle=["norm", "drop"])
    with pytest.raises(Interrupted, match="iteration 5"):
        train(settings, watch=signalling_at(5, number))
    assert not Path("out/run.caffemodel").exists()
    assert difference(whole, train(settings, resume=True)) == 0
    for ours, unbroken in zip(rows_of("out/run.csv"), rows_of("whole.csv"), strict=True):
        assert ours | {"seconds": ""} == unbroken | {"seconds": ""}


def test_sighup_snapshots_and_goes_on(project):
    train(project(), watch=signalling_at(3, signal.SIGHUP))
    assert sorted(path.stem for path in Path("out").glob("*.solverstate")) == ["run_iter_3", "run_iter_8"]


def test_the_progress_bar_shows_the_loss(project, cli, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    shown = cli("train", "-solver", "solver.prototxt", "--set", "display=4").err
    assert "iteration 7, loss" in shown
    assert "Iteration 4 " in shown


def test_resuming_a_finished_run_changes_nothing(project, difference):
    settings = project(EVERYTHING, middle=["norm", "drop"])
    train(settings).rename("first.caffemodel")
    assert difference("first.caffemodel", train(settings, resume=True)) == 0


def test_the_seed_decides(project, difference):
    one, same, other = (
        train(project(f"random_seed={seed}", f"snapshot_prefix={n}")) for n, seed in enumerate((1, 1, 2))
    )
    assert difference(one, same) == 0
    assert difference(one, other) > 0.01


def test_nan_stops_the_run_and_spares_the_snapshots(project):
    @contextmanager
    def spoil(solver):
        solver.journal.watcher = lambda record, _: (
            record.iteration == 4 and solver.net.params[0].tensor.data.fill_(np.nan)
        )
        yield

    with pytest.raises(CaffeCompatError, match=r"loss is NaN at iteration 5.*run_iter_4\.solverstate"):
        train(project("snapshot=2"), watch=spoil)
    with pytest.raises(CaffeCompatError, match="weights hold NaN"):
        train(project("snapshot=5"), watch=spoil)
    assert sorted(path.name for path in Path("out").glob("*.caffemodel")) == [
        f"run_iter_{n}.caffemodel" for n in (2, 4)
    ]


def test_the_average_and_its_statistics(project):
    fixed = (
        "data.transform_param.mirror=false",
        "data.transform_param.crop_size=",
        "data.image_data_param.batch_size=7",
    )
    settings = project("average_share: 0.5 snapshot: 1 statistics_iter: 2", *fixed, middle=["norm"])
    result = read_weights(train(settings)).blobs
    steps = [read_weights(f"out/run_iter_{iteration}.caffemodel").blobs for iteration in (5, 6, 7, 8)]
    np.testing.assert_allclose(result["first"][0], np.mean([step["first"][0] for step in steps], 0), atol=1e-6)
    features = torch.conv2d(next(Solver(settings).feed)["data"], *map(torch.tensor, result["first"]), padding=1)
    mean, variance, count = result["norm"]
    np.testing.assert_allclose(mean / count, features.mean((0, 2, 3)), atol=1e-4)
    np.testing.assert_allclose(variance / count, features.var((0, 2, 3)), rtol=1e-4)


def test_segnets_statistics_are_folded_into_the_result(project):
    fixed = (
        "data.transform_param.mirror=false",
        "data.transform_param.crop_size=",
        "data.image_data_param.batch_size=7",
    )
    layer = 'layer { name: "bn" type: "BN" bottom: "first" top: "first" bn_param { scale_filler { value: 1 } } }'
    result = train(project("statistics_iter=2", *fixed, middle=[layer]))
    learning = Solver(project("weights=out/run_iter_8.caffemodel", *fixed, middle=[layer]))
    deployed = Solver(project(f"weights={result}", "bn.bn_param.bn_mode=INFERENCE", *fixed, middle=[layer]))
    batch = next(learning.feed)
    torch.testing.assert_close(*(each.net.run(batch, ["score"]) for each in (learning, deployed)), atol=1e-4, rtol=1e-4)


def test_frozen_layers_keep_weights_and_statistics(project):
    start = read_weights(train(project("snapshot_prefix=start", middle=["norm"]))).blobs
    settings = project('weights: "start.caffemodel" freeze: ["fir*", "norm"] average_share: 0.5', middle=["norm"])
    result = read_weights(train(settings)).blobs
    assert {key for key in start if all(map(np.array_equal, start[key], result[key], strict=True))} == {
        "first",
        "norm",
    }


def test_weights_can_be_given_a_prefix(project):
    start = read_weights(train(project("snapshot_prefix=start"))).blobs
    solver = Solver(project('weights: ["start.caffemodel", "teacher/=start.caffemodel"]', "first.name=teacher/first"))
    np.testing.assert_array_equal(solver.net.params[0].tensor.detach(), start["first"][0])
    np.testing.assert_array_equal(solver.net.params[2].tensor.detach(), start["side"][0])


def test_the_clock_can_bound_a_run(project, monkeypatch):
    settings = project('lr_policy: "cosine" max_seconds: 10 display: 1', "max_iter=")
    solver = Solver(settings)
    monkeypatch.setattr(time, "monotonic", lambda: float(solver.iter))  # a second an iteration
    rates = []
    solver.journal.watcher = lambda record, _: rates.append(record.rate)
    solver.solve()
    assert solver.iter == 11  # the first is not on the clock
    assert rates[6] == pytest.approx(0.001)


CURRICULUM = """snapshot: 2
curriculum { name: "easy" source: "few.txt" max_iter: 3 }
curriculum { name: "hard" base_lr: 0.0005 max_iter: 5 solver { freeze: "first" } }"""


def test_a_curriculum_is_its_stages_one_after_another(project, difference):
    Path("few.txt").write_text("0.png 0_label.png\n1.png 1_label.png\n")
    easy = train(replace(project("max_iter=3", "snapshot_prefix=easy"), data="few.txt"))
    hard = train(project(f'weights: "{easy}" base_lr: 0.0005 max_iter: 5 freeze: "first" random_seed: 1'))
    settings = project(CURRICULUM, "snapshot_prefix=all")
    for stage, iteration in (("easy", 1), ("hard", 3)):
        with pytest.raises(Interrupted):
            train(settings, resume=True, watch=signalling_at(iteration, stage=stage))
    assert difference(hard, train(settings, resume=True)) == 0
    assert difference(hard, train(settings, "all_easy_iter_2.solverstate")) == 0


def test_a_later_stages_missing_data_is_found_first(project):
    with pytest.raises(CaffeCompatError, match=r"stage 'b'.*absent\.txt"):
        train(project('curriculum { name: "a" } curriculum { name: "b" source: "absent.txt" }'))
    assert not Path("out").exists()


def test_tensorboard(project):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(project("tensorboard: true display: 2"))
    logged = EventAccumulator("out/run_tensorboard").Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx([float(row["loss"]) for row in rows_of("out/run.csv")])


def test_fast_precision_stays_close(project, difference):
    exact, fast = (
        train(project(f"precision={name}", f"snapshot_prefix={name}", "base_lr=2e-4")) for name in ("exact", "fast")
    )
    assert difference(exact, fast) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_run_killed_at_a_random_moment_resumes(project, difference, number):
    changes = f"{EVERYTHING} max_iter: 300 snapshot: 7"
    whole = train(project(changes, "snapshot_prefix=whole", middle=["norm", "drop"]))
    with subprocess.Popen(
        [*TRAIN, "--set", changes, "--workers", "2"], stderr=subprocess.PIPE, start_new_session=True
    ) as run:
        moment = f"Iteration {np.random.default_rng(int(number)).integers(10, 200)} ".encode()
        assert any(line.startswith(moment) for line in run.stderr)
        os.killpg(run.pid, number)
        last_words = run.stderr.read().decode()
    assert run.returncode
    assert "Traceback" not in last_words
    assert not Path("out/run.caffemodel").exists()
    assert difference(whole, train(project(changes, middle=["norm", "drop"]), resume=True)) == 0


@pytest.mark.slow
def test_two_processes_equal_twice_the_iter_size(project, difference):
    changes = f"{EVERYTHING} clip_gradients: 20".replace('"AdamW"', '"SGD"')
    alone = train(project(changes, "iter_size=4", "snapshot_prefix=alone", middle=["norm", "drop"]))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launcher, *TRAIN[1:], "--set", changes], check=True, env=environment, timeout=120)
    one, two = (read_weights(path).blobs for path in (alone, "out/run.caffemodel"))
    for key in one.keys() - {"norm"}:  # each process has its own statistics
        for ours, expected in zip(two[key], one[key], strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-5)
    assert read_state("out/run_iter_8.solverstate").run.batches == 32
