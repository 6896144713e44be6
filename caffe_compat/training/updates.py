"""Caffe's update rules. Its momentum holds the rate, unlike torch's, so they differ whenever the rate changes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from caffe_compat.net import Param
from caffe_compat.schema.messages import Message

Tensors = Sequence[Tensor]


class Updater:
    """Applies gradients to the params that learn. It never waits for the device, so a CUDA graph can hold it."""

    def __init__(self, solver: Message, params: Sequence[Param], device: torch.device) -> None:
        self.solver = solver
        self.params = [param for param in params if param.lr_mult]
        self.weights: list[Tensor] = [param.tensor for param in self.params]
        self.lr_mults = [param.lr_mult for param in self.params]
        self.decayed = [index for index, param in enumerate(self.params) if param.decay_mult]
        kinds = 2 if solver.type in ("AdaDelta", "Adam", "AdamW") else 1
        self.history = [[torch.zeros_like(weights) for weights in self.weights] for _ in range(kinds)]
        self.rate = torch.zeros((), device=device)
        # The rate with Adam's correction for its start from zero.
        self.step_size = torch.zeros((), device=device)

    def set_rate(self, rate: float, iteration: int) -> None:
        solver, correction = self.solver, 1.0
        if solver.type.startswith("Adam"):
            correction = math.sqrt(1 - solver.momentum2 ** (iteration + 1)) / (1 - solver.momentum ** (iteration + 1))
        largest = torch.finfo(torch.float32).max
        self.rate.fill_(min(rate, largest))
        self.step_size.fill_(min(rate * correction, largest))

    @torch.no_grad()
    def apply(self, processes: int = 1) -> None:
        """Gradients are sums over `iter_size` passes, averaged over `processes`. Each `grad` ends as the step taken."""
        if not self.weights:
            return
        for weights in self.weights:
            if weights.grad is None:
                weights.grad = torch.zeros_like(weights)
        solver, steps = self.solver, [weights.grad for weights in self.weights if weights.grad is not None]
        if solver.clip_gradients >= 0:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(steps))) * processes
            clipping = solver.clip_gradients / norm.clamp(min=max(solver.clip_gradients, 1e-30))
            torch._foreach_mul_(steps, clipping / solver.iter_size)
        elif solver.iter_size > 1:
            torch._foreach_div_(steps, solver.iter_size)
        if solver.type != "AdamW":
            self._add_decay(steps)
        self._RULES[solver.type](self, steps)
        torch._foreach_sub_(self.weights, steps)

    def _add_decay(self, steps: Tensors, rate: Tensor | None = None) -> None:
        """To the gradients or, given the `rate`, to the finished steps."""
        if not (self.solver.weight_decay and self.decayed):
            return
        pulls: Tensors = [self.weights[index] for index in self.decayed]
        if self.solver.regularization_type == "L1":
            pulls = torch._foreach_sign(list(pulls))
        params = (self.params[index] for index in self.decayed)
        decays = [self.solver.weight_decay * each.decay_mult * (1 if rate is None else each.lr_mult) for each in params]
        decayed = [steps[index] for index in self.decayed]
        if rate is None and len(set(decays)) == 1:
            torch._foreach_add_(decayed, list(pulls), alpha=decays[0])
            return
        pulls = torch._foreach_mul(list(pulls), decays)
        if rate is not None:
            torch._foreach_mul_(pulls, rate)
        torch._foreach_add_(decayed, pulls)

    def _scale_by_rate(self, steps: list[Tensor]) -> None:
        torch._foreach_mul_(steps, self.step_size)
        if any(mult != 1 for mult in self.lr_mults):
            torch._foreach_mul_(steps, self.lr_mults)

    def _gather_momentum(self, steps: list[Tensor]) -> list[Tensor]:
        self._scale_by_rate(steps)
        torch._foreach_mul_(self.history[0], self.solver.momentum)
        torch._foreach_add_(self.history[0], steps)
        return self.history[0]

    def _divide_by_root(self, steps: list[Tensor], squares: list[Tensor]) -> None:
        roots = torch._foreach_sqrt(squares)
        torch._foreach_add_(roots, self.solver.delta)
        torch._foreach_div_(steps, roots)
        self._scale_by_rate(steps)

    def _sgd(self, steps: list[Tensor]) -> None:
        torch._foreach_copy_(steps, self._gather_momentum(steps))

    def _nesterov(self, steps: list[Tensor]) -> None:
        torch._foreach_add_(steps, self._gather_momentum(steps), alpha=self.solver.momentum)

    def _adagrad(self, steps: list[Tensor]) -> None:
        torch._foreach_addcmul_(self.history[0], steps, steps)
        self._divide_by_root(steps, self.history[0])

    def _rmsprop(self, steps: list[Tensor]) -> None:
        _blend_squares(self.history[0], steps, self.solver.rms_decay)
        self._divide_by_root(steps, self.history[0])

    def _adadelta(self, steps: list[Tensor]) -> None:
        (gradient_squares, step_squares), solver = self.history, self.solver
        _blend_squares(gradient_squares, steps, solver.momentum)
        ratios = torch._foreach_add(step_squares, solver.delta)
        torch._foreach_div_(ratios, torch._foreach_add(gradient_squares, solver.delta))
        torch._foreach_sqrt_(ratios)
        torch._foreach_mul_(steps, ratios)
        _blend_squares(step_squares, steps, solver.momentum)
        self._scale_by_rate(steps)

    def _adam(self, steps: list[Tensor]) -> None:
        means, squares = self.history
        torch._foreach_lerp_(means, steps, 1 - self.solver.momentum)
        _blend_squares(squares, steps, self.solver.momentum2)
        torch._foreach_copy_(steps, means)
        self._divide_by_root(steps, squares)

    def _adamw(self, steps: list[Tensor]) -> None:
        self._adam(steps)
        self._add_decay(steps, self.rate)

    _RULES = {  # noqa: RUF012
        "SGD": _sgd,
        "Nesterov": _nesterov,
        "AdaGrad": _adagrad,
        "RMSProp": _rmsprop,
        "AdaDelta": _adadelta,
        "Adam": _adam,
        "AdamW": _adamw,
    }


def _blend_squares(squares: list[Tensor], values: list[Tensor], decay: float) -> None:
    torch._foreach_mul_(squares, decay)
    torch._foreach_addcmul_(squares, values, values, value=1 - decay)
