"""docs/layers.md stays in step with the code."""

import re
from pathlib import Path

from caffe_compat.layers.fillers import FILLERS
from caffe_compat.layers.registry import LAYER_TYPES
from tests.layers.test_golden import BACKWARD_FAULTS, FORWARD_FAULTS

PAGE = (Path(__file__).parents[2] / "docs" / "layers.md").read_text(encoding="utf-8")
FIRST_COLUMN = re.findall(r"`([^`]+)`", " ".join(re.findall(r"(?m)^\| ([^|]+)\|", PAGE)))


def test_each_built_in_type_has_one_row():
    built_in = [name for name, layer in LAYER_TYPES.items() if layer.__module__.startswith("caffe_compat.")]
    assert sorted(name for name in FIRST_COLUMN if "/" not in name) == sorted(built_in)


def test_each_exception_to_the_golden_cases_has_its_reason():
    assert {name for name in FIRST_COLUMN if "/" in name} == FORWARD_FAULTS | BACKWARD_FAULTS


def test_each_filler_is_named():
    assert [name for name in FILLERS if f"`{name}`" not in PAGE] == []
