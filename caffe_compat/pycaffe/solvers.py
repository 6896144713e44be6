"""`caffe.SGDSolver` and its relatives, over the solver that `caffe-compat train` uses."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from caffe_compat.converters.weights.stored import Weights
from caffe_compat.files import PathLike
from caffe_compat.layers.host_blob import Memory
from caffe_compat.layers.weight_blob import WeightBlob, syncing
from caffe_compat.pycaffe import process
from caffe_compat.pycaffe.calls import as_pycaffe
from caffe_compat.pycaffe.net import Net
from caffe_compat.pycaffe.passes import Passes
from caffe_compat.pycaffe.saving import save_caffemodel
from caffe_compat.pycaffe.wiring import wire
from caffe_compat.schema.messages import Message
from caffe_compat.training import nets, solver
from caffe_compat.training.settings import RunSettings, checked, read_settings
from caffe_compat.training.testing import Scores

logger = logging.getLogger(__name__)


class _Trainer(solver.Solver):
    """Tests read and fill the blobs of `test_passes`."""

    test_passes: list[Passes]

    def __init__(self, settings: RunSettings) -> None:
        super().__init__(settings)
        self._trained = [param.tensor for param in self.net.params]

    def follow_weights(self) -> None:
        """Go on with the parameters that the network has now, since a script may have shared or replaced some."""
        current = [param.tensor for param in self.net.params]
        if all(a is b for a, b in zip(current, self._trained, strict=True)):
            return
        self._trained, history = current, self.iteration.updater.history
        nets.move(self.net, self.device)
        for passes in self.test_passes:
            nets.share_weights(passes.module, self.net)
        for cached in ("iteration", "replayer"):
            vars(self).pop(cached, None)
        self.iteration.updater.history = history

    def step_keeping_blobs(self, count: int) -> None:
        """Afterwards `blobs` has all those of the last iteration."""
        if count > 1:
            self.step(count - 1)
        if count > 0:
            self.keep = tuple(self.net.shapes)
            try:
                self.step(1)
            finally:
                self.keep = ()

    def apply_update(self, blobs: list[WeightBlob]) -> None:
        updater = self.iteration.updater
        gradients: dict[Tensor, Memory] = {blob.tensor: blob.gradients for blob in blobs}
        for weights in updater.weights:
            weights.grad = torch.empty_like(weights).copy_(gradients[weights].read(weights.shape, self.device))
        updater.set_rate(self.rate, self.iter)
        updater.apply()
        self.iter += 1

    def _write_snapshot_weights(self, path: Path, weights: Weights) -> None:
        if path.suffix == ".caffemodel":
            save_caffemodel(path, self.net, wire(self.net))
        else:
            super()._write_snapshot_weights(path, weights)

    def test(self, index: int = 0) -> Scores:
        passes, own = self.test_passes[index], self.inputs
        self.inputs = passes.given_inputs()
        try:
            with passes.mirroring():
                return super().test(index)
        finally:
            self.inputs = own


class Solver:
    """The update rule is the class's; for this class, it is the file's. The device is that of `set_mode_gpu`.

    After a step, `net.blobs` hold the last batch's values, and each weight's `diff` the update that it got.
    """

    rule: ClassVar[str | None] = None

    def __init__(self, solver_file: PathLike) -> None:
        with as_pycaffe():
            self._trainer = trainer = _Trainer(self._settings(solver_file))
            tests = [trainer.test_net(index) for index in range(len(trainer.param.test_iter))]
        self._passes = Passes(trainer.net, trainer.feed, follows_mode=False)
        self.net = Net.around(self._passes)
        trainer.test_passes = [Passes(fed.net, fed.feed, follows_mode=False) for fed in tests]
        self.test_nets = [Net.around(passes) for passes in trainer.test_passes]

    def _settings(self, solver_file: PathLike) -> RunSettings:
        settings = read_settings(solver_file)
        proto = settings.proto
        if self.rule:
            if (proto.HasField("type") or proto.HasField("solver_type")) and checked(proto).type != self.rule:
                logger.warning(
                    "%s: as in Caffe, this class trains with %s; get_solver obeys `type`", solver_file, self.rule
                )
            proto.ClearField("solver_type")
            proto.type = self.rule
        if proto.random_seed < 0:
            proto.random_seed = process.settings.seed
        return replace(settings, device=str(process.current_device()), dialect=process.settings.dialect)

    @property
    def iter(self) -> int:
        return self._trainer.iter

    @property
    def param(self) -> Message:
        return self._trainer.param

    @property
    def lr(self) -> float:
        return self._trainer.rate

    def apply_update(self) -> None:
        """Update the weights from their `diff`, as the end of an iteration does, and count that iteration."""
        self._call(self._trainer.apply_update, self._passes.weights)

    def step(self, iters: int) -> None:
        self._call(self._trainer.step_keeping_blobs, iters)

    def solve(self, resume_file: PathLike | None = None) -> None:
        if resume_file:
            self.restore(resume_file)
        if not self.param.max_seconds:
            self.step(self.param.max_iter - self.iter)
        self._call(self._trainer.solve)

    def snapshot(self) -> None:
        self._call(self._trainer.snapshot)

    def restore(self, state_file: PathLike) -> None:
        self._call(self._trainer.restore, state_file)

    def share_weights(self, net: Net) -> None:
        net.share_with(self.net)

    def _call(self, method: Callable[..., object], *arguments: object) -> None:
        """The trainer's `method` sees what the script has written to the nets, and they show what it does."""
        trainer, before = self._trainer, self.iter
        trainer.inputs, trainer.blobs = self._passes.given_inputs(), {}
        with as_pycaffe(), syncing(blob for each in (self._passes, *trainer.test_passes) for blob in each.weights):
            trainer.follow_weights()
            method(*arguments)
        if self.iter > before:
            self._show(trainer.blobs)

    def _show(self, blobs: Mapping[str, Tensor]) -> None:
        for passes in (self._passes, *self._trainer.test_passes):
            passes.outdate_records()
        for name, tensor in blobs.items():
            self.net.blobs[name].assign(tensor.float())
        for blob in self._passes.weights:
            if (update := blob.tensor.grad) is not None:
                blob.gradients.write(update.clone().reshape(blob.shape))


def get_solver(solver_file: PathLike) -> Solver:
    return Solver(solver_file)


class SGDSolver(Solver):
    rule = "SGD"


class NesterovSolver(Solver):
    rule = "Nesterov"


class AdaGradSolver(Solver):
    rule = "AdaGrad"


class RMSPropSolver(Solver):
    rule = "RMSProp"


class AdaDeltaSolver(Solver):
    rule = "AdaDelta"


class AdamSolver(Solver):
    rule = "Adam"
