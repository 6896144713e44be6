"""docs/layers.md and the reference stay in step with the code."""

import re
from pathlib import Path

from caffe_compat.layers.fillers import FILLERS
from caffe_compat.layers.registry import LAYER_TYPES
from tests.layers.test_golden import BACKWARD_FAULTS, FORWARD_FAULTS

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "layers.md").read_text(encoding="utf-8")


def first_column(page):
    return re.findall(r"`([^`]+)`", " ".join(re.findall(r"(?m)^\| ([^|]+)\|", page)))


def test_each_built_in_type_has_one_row():
    built_in = [name for name, layer in LAYER_TYPES.items() if layer.__module__.startswith("caffe_compat.")]
    assert sorted(first_column((DOCS / "reference/layers.md").read_text(encoding="utf-8"))) == sorted(built_in)


def test_each_exception_to_the_golden_cases_has_its_reason():
    assert {name for name in first_column(PAGE) if "/" in name} == FORWARD_FAULTS | BACKWARD_FAULTS


def test_each_filler_is_named():
    assert [name for name in FILLERS if f"`{name}`" not in PAGE] == []
