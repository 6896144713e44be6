"""Each deterministic inference case through ONNX Runtime, against Caffe's record and at another size."""

import numpy as np
import pytest
import torch

from caffe_compat import CaffeCompatError
from tests.layers.golden_cases import CASES, GOLDEN, Case, assert_close
from tests.layers.small_nets import Exported
from tests.layers.test_golden import FORWARD_FAULTS

pytestmark = pytest.mark.slow


def is_deterministic_inference(name):
    with np.load(GOLDEN / name / "case.npz") as recorded:
        return "meta/random" not in recorded and str(recorded["meta/phase"]).upper() == "TEST"


def enlarged(blob, axes):
    """The same values again, so that labels stay labels: one more item, and five or three more rows or columns."""
    for axis in axes:
        blob = blob.index_select(axis, torch.arange(blob.shape[axis] + (1, 0, 5, 3, 2)[axis]) % blob.shape[axis])
    return blob


@pytest.mark.parametrize("name", [name for name in CASES if is_deterministic_inference(name)])
def test_case_passes_through_onnx_runtime(name, tmp_path):
    case = Case(name)
    recorded = {blob: value for blob, value in case.group("out").items() if blob not in case.net.inputs}
    exported = Exported(case.net, tmp_path, list(recorded))
    for blob, found in exported(case.inputs).items() if name not in FORWARD_FAULTS else ():
        assert_close(found, recorded[blob], blob)

    larger = dict(case.inputs)
    for each in exported.session.get_inputs():
        larger[each.name] = enlarged(
            larger[each.name], [n for n, size in enumerate(each.shape) if isinstance(size, str)]
        )
    try:
        case.net.infer_shapes({blob: value.shape for blob, value in larger.items()})
    except CaffeCompatError:
        return  # its inputs must grow in a proportion of their own; the exporter has checked that at two sizes
    exported.assert_like_torch(larger)
