"""Our additions to the solver, against torch's own optimisers and hand-worked values."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from caffe_compat.schema.messages import pb
from caffe_compat.training.class_weights import median_frequency_weights
from caffe_compat.training.schedule import learning_rate, note_validation_loss
from caffe_compat.training.settings import read_settings
from caffe_compat.training.solver import Solver


def train_by_hand(solver, make_optimizer, steps, side_weight=lambda step: 1):
    """The project's network in plain torch, from the solver's first weights and on its batches."""
    blobs = [param.tensor.detach().clone().requires_grad_() for param in solver.net.params]
    optimizer = make_optimizer([{"params": blobs[:5]}, {"params": blobs[5:], "lr": 0.004, "weight_decay": 0}])
    for step, batch in zip(range(steps), solver.feed, strict=False):
        features = functional.conv2d(batch["data"], *blobs[:2], padding=1).relu()
        share = batch["label"].mean((1, 2, 3), keepdim=True)
        balance = torch.where(batch["label"] == 1, 1 - share, share)
        side, fused = (
            functional.binary_cross_entropy_with_logits(scores, batch["label"], balance, reduction="sum") / 2
            for scores in (functional.conv2d(features, *blobs[2:4]), functional.conv2d(features, *blobs[4:], padding=1))
        )
        optimizer.zero_grad()
        (side_weight(step) * side + fused).backward()
        optimizer.step()
    return blobs


def test_adamw_is_torchs(project):
    settings = project('type: "AdamW" weight_decay: 0.5 delta: 1e-12')
    expected = train_by_hand(
        Solver(settings), lambda groups: torch.optim.AdamW(groups, 0.002, eps=1e-12, weight_decay=0.5), 8
    )
    (solver := Solver(settings)).step(8)
    torch.testing.assert_close([param.tensor for param in solver.net.params], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("choice", ["", 'side_loss: "side*"'])
def test_graduated_dsn_fades_the_side_losses(project, choice):
    settings = project(f"graduated_dsn: true {choice}")

    def sgd(groups):
        return torch.optim.SGD(groups, 0.002, momentum=0.9, weight_decay=0.01)

    expected = train_by_hand(Solver(settings), sgd, 8, lambda step: 1 - step / 8)
    (solver := Solver(settings)).step(8)
    torch.testing.assert_close([param.tensor for param in solver.net.params], expected, atol=1e-4, rtol=0)


def test_warm_up_and_cosine():
    solver = pb.SolverParameter(base_lr=2, lr_policy="cosine", warmup_iter=4, final_lr_ratio=0.25)
    rates = [learning_rate(solver, iteration, done) for iteration, done in ((0, 0), (3, 0), (50, 0.5), (100, 1))]
    assert rates == pytest.approx([0.5, 2, 1.25, 0.5])


def test_the_rate_drops_when_the_validation_loss_levels_off():
    solver, run = pb.SolverParameter(base_lr=1, lr_policy="plateau", gamma=0.1, plateau_patience=2), pb.RunState()
    rates = []
    for loss in (5, 4, 4.2, 3, 3, 2.9999, 2, 2, 2):
        note_validation_loss(solver, run, loss)
        rates.append(learning_rate(solver, 0, plateaus=run.plateaus))
    assert rates == pytest.approx([1, 1, 1, 1, 1, 0.1, 0.1, 0.1, 0.01])


def test_median_frequency_counts_only_the_maps_that_hold_a_class():
    maps = [np.array([0, 0, 0, 1]), np.array([0, 2, 2, 9])]  # frequencies 4/8, 1/4 and 2/4
    assert median_frequency_weights(maps, 4, ignored=9).tolist() == [1, 2, 1, 0]


def test_class_weights_reach_the_loss(project):
    project()
    text = Path("net.prototxt").read_text().partition('layer { name: "side"')[0]
    text = text.replace("ImageLabelmapData", "DenseImageData").replace("image_data_param", "dense_image_data_param")
    Path("net.prototxt").write_text(
        f'{text} layer {{ name: "loss" type: "SoftmaxWithLoss" bottom: ["first", "label"] }}'
    )
    changes = ["median_frequency_weights=true", "first.convolution_param.num_output=256", "data.transform_param="]
    solver = Solver(read_settings("solver.prototxt", changes))
    lines = np.mean([(next(solver.feed)["label"] > 0).float().mean() for _ in range(7)])
    weights = solver.net.steps[-1].layer.spec.loss_param.class_weighting
    assert [weights[0], weights[255]] == pytest.approx([0.5 / (1 - lines), 0.5 / lines])


def test_test_nets_follow_caffes_order_and_states(project):
    held = 'layer { name: "extra" type: "Power" bottom: "first" top: "extra" include { stage: "b" } }'
    changes = 'test_net: "net.prototxt" test_iter: [1, 2] test_state { stage: "a" } test_state { stage: "b" }'
    solver = Solver(project(changes, middle=[held]))
    assert ["extra" in solver.test(index).outputs for index in (0, 1)] == [False, True]
    assert solver.test_net(1).net.params[0].tensor is solver.net.params[0].tensor


def test_training_leaves_the_callers_random_state_alone(project):
    solver, before = Solver(project(middle=["drop"])), torch.get_rng_state()
    solver.step(2)
    assert torch.equal(before, torch.get_rng_state())
