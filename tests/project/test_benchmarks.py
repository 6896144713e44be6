import subprocess
import sys

import pytest

from benchmarks.__main__ import topics
from benchmarks.timing import ROOT, Seconds, race


def test_a_race_takes_turns_and_believes_a_runner_that_times_itself():
    order = []
    seconds = race({"a": lambda: order.append("a"), "b": lambda: order.append("b") or Seconds(7)}, 2, calls=2, pause=0)
    assert "".join(order) == "ab" + "aabb" * 2
    assert seconds["b"] == 7


@pytest.mark.slow
@pytest.mark.parametrize("topic", topics())
def test_smoke_run(topic, shared, peers_python, caffe_python):
    command = [sys.executable, "-m", "benchmarks", topic, "--smoke"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| --- |" in done.stdout or "no CUDA GPU" in done.stdout, done.stdout
