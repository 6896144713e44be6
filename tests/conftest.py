import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

ROOT = Path(__file__).parent.parent

if "PYTEST_XDIST_WORKER" in os.environ:  # each has a core
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# Else each of the many processes that tests start would compile all its imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


def _outside(variable, what, default=""):
    """Something kept outside the repository. Without it a test skips, but fails in CI."""
    place = os.environ.get(variable, default)
    if not place or not Path(place).exists():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}: set {variable}")
    return Path(place).absolute()


@pytest.fixture(scope="session")
def shared():
    """The folder of public models and data sets."""
    return _outside("CAFFE_COMPAT_DATA", "the folder of public models and data", ROOT.parent / "shared")


@pytest.fixture(scope="session")
def caffe_python():
    """An interpreter with real BVLC Caffe. For slow tests only."""
    return _outside("CAFFE_PYTHON", "a Python with BVLC Caffe")


@pytest.fixture(scope="session")
def peers_python():
    """An interpreter with OpenCV 4.14, OpenVINO and pyEdgeEval. For slow tests only."""
    return _outside("PEERS_PYTHON", "a Python with OpenCV 4.14, OpenVINO and pyEdgeEval")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAFFE_COMPAT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def cli(capsys):
    """Run the command line in this process; gives its `status`, `out` and `err`."""
    from caffe_compat.cli.main import main

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code or 0, out=out, err=err)

    return run
