"""Imports run one way, and the parts that must start at once leave torch alone."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "caffe_compat"
# A part may import from its own row and the rows above it, but never in a circle.
ORDER = [
    ["allocation", "errors", "files", "jit", "lanes", "opencv", "terminal", "tf32", "threads"],
    ["disk_cache", "schema"],
    ["media", "models"],
    ["evaluation", "forest", "graph"],
    ["calibration", "layers"],
    ["net"],
    ["lowering", "plugins"],
    ["converters"],
    ["loading"],
    ["backends", "data", "exporting", "summary"],
    ["training", "inference"],
    ["pycaffe", "dnn", "finetuning"],
    ["studies"],
    ["prototxt", "weights", "cli", "__init__", "__main__"],
]
ROW = {part: row for row, parts in enumerate(ORDER) for part in parts}


def parts():
    for entry in sorted(PACKAGE.iterdir()):
        sources = sorted(entry.resolve().rglob("*.py")) if entry.is_dir() else [entry] * (entry.suffix == ".py")
        if sources:
            yield entry.stem, sources


def imported_parts(source):
    """Imports inside functions count too."""
    for node in ast.walk(ast.parse(source.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, *below in (f"{prefix}{alias.name}".split(".") for alias in node.names):
                if package == "caffe_compat":
                    yield below[0] if below and below[0] in ROW else "__init__"


def test_imports_run_one_way():
    uses = {(part, used): source for part, sources in parts() for source in sources for used in imported_parts(source)}
    backwards = [
        f"{source} imports {used}"
        for (part, used), source in uses.items()
        if ROW[used] > ROW[part] or (used != part and (used, part) in uses and "__init__" not in (part, used))
    ]
    assert backwards == []


def modules_after(statement):
    script = f"{statement}\nimport sys\nprint(*sys.modules)"
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()


@pytest.mark.parametrize("part", ["schema", "media", "evaluation", "graph"])
def test_part_starts_without_torch(part):
    names = [f"caffe_compat.{part}.{source.stem}" for source in (PACKAGE / part).glob("[a-z]*.py")]
    assert "torch" not in modules_after(f"import {', '.join(names)}")


def test_help_imports_nothing_heavy():
    loaded = modules_after("from caffe_compat.cli.main import build_app; build_app()")
    assert {"torch", "numpy", "cv2", "onnxruntime", "numba", "matplotlib"}.isdisjoint(loaded)
