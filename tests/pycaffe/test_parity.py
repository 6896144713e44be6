"""One unchanged script under `caffe-compat run` and under real pycaffe."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

PARITY = Path(__file__).parent / "parity"


def differences(found, expected):
    with np.load(found) as ours, np.load(expected) as theirs:
        assert ours.keys() == theirs.keys()
        pairs = {key: (ours[key], theirs[key]) for key in theirs}
    return {
        key: (a, b)
        for key, (a, b) in pairs.items()
        if a.shape != b.shape or not (np.allclose(a, b, 1e-4, 1e-5) if a.dtype.kind == "f" else (a == b).all())
    }


def test_a_script_sees_what_it_sees_under_real_caffe(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("run", PARITY / "script.py", "ours.npz")
    sys.modules.pop("my_layers", None)
    assert not result.status, result.err
    assert not differences("ours.npz", PARITY / "real_caffe.npz")
    assert "caffe" not in sys.modules


@pytest.mark.gpu
def test_and_so_it_does_on_a_gpu(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("run", "--device", "cuda", PARITY / "script.py", "ours.npz")
    sys.modules.pop("my_layers", None)
    assert not result.status, result.err
    assert not differences("ours.npz", PARITY / "real_caffe.npz")


@pytest.mark.slow
def test_the_record_is_real_caffes(caffe_python, tmp_path):
    subprocess.run(
        [caffe_python, "-B", PARITY / "script.py", "real.npz"], cwd=tmp_path, check=True, capture_output=True
    )
    assert not differences(tmp_path / "real.npz", PARITY / "real_caffe.npz")
