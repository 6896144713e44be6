"""The golden cases in which Caffe is at fault, and what we do instead."""

import torch

from tests.layers.golden_cases import Case, assert_close


def test_a_label_that_adds_no_loss_gets_no_gradient():
    case = Case("hed/balanced_loss_other_labels")
    x, label = case.inputs["x"].requires_grad_(), case.inputs["label"]
    (gradient,) = torch.autograd.grad(case.net(case.inputs)["y"], x)
    counted = (label == 0) | (label == 1)
    assert not counted.all()
    assert_close(gradient, torch.from_numpy(case.recorded["in_diff/x"]) * counted)


def test_subtracting_the_mean_has_its_true_gradient():
    case = Case("segnet/mvn_mean_only")
    pushed = torch.from_numpy(case.recorded["top_diff/y"])
    (gradient,) = torch.autograd.grad(case.net(x=case.inputs["x"].requires_grad_())["y"], case.inputs["x"], pushed)
    assert_close(gradient, pushed - pushed.mean((2, 3), keepdim=True))


def test_unpooling_an_odd_width_puts_each_maximum_back_in_its_place():
    case = Case("segnet/upsample_width_mismatch")
    x, y = case.inputs["x"], case.net(case.inputs)["y"]
    assert torch.equal(y, x * (y != 0))
    # The fork writes the same values in the same order into rows that are one longer.
    assert_close(y.flatten(2), case.recorded["out/y"].reshape(1, 2, -1)[..., : 5 * 7])
