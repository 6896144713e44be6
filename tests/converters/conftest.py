import shutil
from pathlib import Path

import pytest


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A working folder with a small net.prototxt and its weights in each format."""
    shutil.copytree(Path(__file__).parent / "stored", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def refusal(cli):
    """Run a command that must fail, and give its one line of error."""

    def run(*arguments):
        result = cli(*arguments)
        assert result.status == 1
        (line,) = result.err.splitlines()
        assert line.startswith("error: ")
        return line

    return run
