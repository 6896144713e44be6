import pytest
import torch

from tests.layers.golden_cases import CASES, Case, assert_close

# Where Caffe is at fault. test_caffe_faults.py says what we do instead, and docs/layers.md why.
FORWARD_FAULTS = {"segnet/upsample_width_mismatch"}
BACKWARD_FAULTS = {"hed/balanced_loss_other_labels", "segnet/mvn_mean_only"}


@pytest.mark.parametrize("name", [name for name in CASES if name not in FORWARD_FAULTS])
def test_case_matches_caffe(name):
    case = Case(name)
    for key, expected in case.group("param").items():
        assert_close(case.blob(key), expected, f"filled {key}")
    inputs = {blob: value.requires_grad_() for blob, value in case.inputs.items()}
    outputs, losses = case.net.run_with_losses(inputs, case.group("out"))
    for blob, expected in case.group("out").items():
        assert case.net.shapes[blob] == expected.shape or name == "bvlc/filter"
        if not case.is_random:
            assert_close(outputs[blob], expected, blob)
    if case.is_random:
        return
    assert set(case.net.outputs) <= outputs.keys()
    for key, expected in case.group("param_after").items():
        assert_close(case.blob(key), expected, f"{key} after the pass")
    total = sum(losses.values(), torch.zeros(()))
    assert_close(total, case.recorded.get("loss", 0.0), "loss")

    if not case.group("top_diff") or name in BACKWARD_FAULTS:
        return
    pushed = {blob: diff for blob, diff in case.group("top_diff").items() if blob not in losses}
    sum((outputs[blob].mul(torch.from_numpy(diff)).sum() for blob, diff in pushed.items()), total).backward()
    for kind, find in (("in_diff", inputs.get), ("param_diff", case.blob)):
        for key, expected in case.group(kind).items():
            gradient = find(key).grad
            assert_close(torch.zeros(expected.shape) if gradient is None else gradient, expected, f"{kind} of {key}")


def test_all_cases_are_there():
    assert len(CASES) == 234
