"""`caffe.SGDSolver` and its relatives, over the solver that `caffe-compat train` uses."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import ClassVar

from torch import Tensor

from caffe_compat.files import PathLike
from caffe_compat.pycaffe import process
from caffe_compat.pycaffe.net import Net, importing_python_layers
from caffe_compat.pycaffe.passes import Passes
from caffe_compat.schema.messages import Message
from caffe_compat.training import solver
from caffe_compat.training.settings import Settings, checked, read_settings
from caffe_compat.training.testing import Scores

logger = logging.getLogger(__name__)


class _Trainer(solver.Solver):
    """Tests read and fill the blobs of `test_passes`."""

    test_passes: list[Passes]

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
        with importing_python_layers():
            self._trainer = trainer = _Trainer(self._settings(solver_file))
            tests = [trainer.test_net(index) for index in range(len(trainer.param.test_iter))]
        self.net = Net.around(Passes(trainer.net, trainer.feed, follows_mode=False))
        trainer.test_passes = [Passes(fed.net, fed.feed, False, self.net.passes.weights) for fed in tests]
        self.test_nets = [Net.around(passes) for passes in trainer.test_passes]

    def _settings(self, solver_file: PathLike) -> Settings:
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

    def step(self, iters: int) -> None:
        with self._working():
            if iters > 1:
                self._trainer.step(iters - 1)
            if iters > 0:
                self._trainer.keep = tuple(self._trainer.net.shapes)
                self._trainer.step(1)

    def solve(self, resume_file: PathLike | None = None) -> None:
        if resume_file:
            self.restore(resume_file)
        if not self.param.max_seconds:
            self.step(self.param.max_iter - self.iter)
        with self._working():
            self._trainer.solve()

    def snapshot(self) -> None:
        with self._working():
            self._trainer.snapshot()

    def restore(self, state_file: PathLike) -> None:
        with self._working():
            self._trainer.restore(state_file)

    def share_weights(self, net: Net) -> None:
        net.share_with(self.net)

    @contextmanager
    def _working(self) -> Iterator[None]:
        trainer, passes = self._trainer, self.net.passes
        trainer.inputs, before = passes.given_inputs(), self.iter
        with ExitStack() as stack:
            for each in (passes, *trainer.test_passes):
                stack.enter_context(each.syncing_weights())
            try:
                yield
            finally:
                trainer.keep = ()
        if self.iter > before:
            self._show(trainer.blobs)

    def _show(self, blobs: dict[str, Tensor]) -> None:
        for name, tensor in blobs.items():
            self.net.blobs[name].assign(tensor.float())
        for tensor, blob in self.net.passes.weights.items():
            if tensor.grad is not None:
                blob.gradients.write(tensor.grad.clone())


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
