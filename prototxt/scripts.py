"""A repetitive family of networks has a script, NAME/write.py, whose `files()` gives each prototxt's text by file name.

`python -m caffe_compat.prototxt.scripts [NAME...]` writes them, and a test checks that they are in step.
"""

import sys
from importlib import import_module
from pathlib import Path

from caffe_compat.files import write_text
from caffe_compat.models import PROTOTXT


def scripted_folders() -> list[str]:
    return sorted(script.parent.name for script in PROTOTXT.glob("*/write.py"))


def heading(folder: str) -> str:
    return f"# Written by prototxt/{folder}/write.py. Edit that script, or a copy of this file.\n"


def scripted_files(folder: str) -> dict[Path, str]:
    files = import_module(f"caffe_compat.prototxt.{folder}.write").files()
    return {PROTOTXT / folder / name: heading(folder) + str(text) for name, text in files.items()}


if __name__ == "__main__":
    for chosen in sys.argv[1:] or scripted_folders():
        for path, content in scripted_files(chosen).items():
            write_text(path, content)
