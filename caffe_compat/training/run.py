"""A whole run, as `caffe-compat train` does it: its stages, resuming, signals and files."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import FrameType

from caffe_compat.backends.out_of_memory import out_of_memory_explained
from caffe_compat.converters.weights.formats import read_weights, write_weights
from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import PathLike, refuse_overwriting
from caffe_compat.schema.messages import copied
from caffe_compat.training import nets
from caffe_compat.training.checks import require_data, require_live_weights, require_loss
from caffe_compat.training.curriculum import stages_of
from caffe_compat.training.fitted import fit_layers
from caffe_compat.training.processes import leave_group, world_size
from caffe_compat.training.settings import RunSettings, read_settings
from caffe_compat.training.snapshots import latest_state, read_state, snapshot_iteration
from caffe_compat.training.solver import Solver
from caffe_compat.training.start import layer_types, weight_files

logger = logging.getLogger(__name__)

Watch = Callable[[Solver], AbstractContextManager[object]]

_MEMORY_ADVICE = "lower batch_size and raise iter_size, crop, or use --precision fast"


class Interrupted(CaffeCompatError):
    """A signal stopped the run, and a snapshot was written."""


def train(
    settings: RunSettings | PathLike, snapshot: PathLike | None = None, resume: bool = False, watch: Watch | None = None
) -> Path:
    """Train as the command `train` does.

    Args:
        settings: A solver file, a built-in recipe's name, or what `read_settings` gives.
        snapshot: A solverstate to go on from.
        resume: Go on from the run's latest snapshot, if it has any.
        watch: Given the solver, a context manager to surround each stage's iterations, such as a progress bar.

    Returns:
        The path of the result, PREFIX.caffemodel.

    Raises:
        CaffeCompatError: The settings or the data are at fault, the loss turns NaN, or a signal stops the run.
    """
    settings = settings if isinstance(settings, RunSettings) else read_settings(settings)
    stages, result = stages_of(settings), _result_path(settings)
    snapshot = snapshot or (_latest(stages) if resume else None)
    first = _stage_of(snapshot, stages)
    _refuse_overwriting_start(settings, stages)
    with _logging_on_main_process(), out_of_memory_explained(_MEMORY_ADVICE):
        for stage in stages[first + 1 :]:
            nets.check_sources(stage)
        for number, stage in enumerate(stages[first:], first):
            state = snapshot if number == first else None
            if stage.stage:
                logger.info("Stage %d of %d: %s", number + 1, len(stages), stage.stage)
            if state or number:
                stage = _continued(stage, stages[0], None if state else _result_path(stages[number - 1]))
            last = number == len(stages) - 1
            _train_stage(Solver(stage), state, result if last else _result_path(stage), last, watch)
    leave_group()
    return result


def _continued(stage: RunSettings, first: RunSettings, previous: Path | None) -> RunSettings:
    """The settings to go on with, from the `previous` stage's result or else from a snapshot."""
    files = [path for _, path in weight_files(first.proto.weights, first.origin) if path.is_file()]
    proto = copied(stage.proto)
    proto.weights[:] = [str(previous), *proto.weights] if previous else []
    return replace(stage, proto=proto, weight_types=layer_types(map(read_weights, files)))


def _result_path(settings: RunSettings) -> Path:
    return Path(f"{settings.prefix}.caffemodel").absolute() if settings.stage else Path(f"{settings.prefix}.caffemodel")


def _latest(stages: Sequence[RunSettings]) -> Path | None:
    states = [state for stage in stages if (state := latest_state(stage.prefix))]
    return max(reversed(states), key=lambda state: state.stat().st_mtime_ns, default=None)


def _stage_of(snapshot: PathLike | None, stages: Sequence[RunSettings]) -> int:
    if snapshot is None or not stages[0].stage:
        return 0
    run, names = read_state(snapshot).run, [stage.stage for stage in stages]
    if run is None or run.stage not in names:
        raise CaffeCompatError(f"{snapshot}: it was not written by a stage of this curriculum")
    return names.index(run.stage)


def _refuse_overwriting_start(settings: RunSettings, stages: Sequence[RunSettings]) -> None:
    inputs = [path for stage in stages for _, path in weight_files(stage.proto.weights, stage.origin)]
    outputs = [_result_path(each) for each in (settings, *stages)]
    for stage, path in ((stage, path) for stage in stages for path in inputs):
        number, solver = snapshot_iteration(path, stage.prefix), stage.proto
        # A signal can make a snapshot at any iteration.
        if number is not None and (number <= solver.max_iter or not solver.max_iter):
            outputs.append(path)
    refuse_overwriting(outputs, inputs)


def _train_stage(solver: Solver, snapshot: PathLike | None, result: Path, last: bool, watch: Watch | None) -> None:
    try:
        if snapshot:
            solver.restore(snapshot)
        only_fitted = not snapshot and fit_layers(solver) and not any(param.lr_mult for param in solver.net.params)
        if not only_fitted:
            if not snapshot and not solver.param.weights:
                logger.info("Training from scratch. To start from trained weights, give -weights a file or a model")
            _optimize(solver, watch)
        if solver.group.is_main:
            write_weights(result, solver.result(for_inference=last))
            meters = (step.layer.statistics_meter() for step in solver.net.steps)
            folded = last and any(meter and meter.folds for meter in meters)
            logger.info("Wrote %s%s", result, ", for BN layers with bn_mode: INFERENCE" * folded)
        solver.group.broadcast(None)  # the next stage reads it
        if not only_fitted:
            seconds, loss = solver.run.seconds, solver.journal.loss
            logger.info("Done: %d iterations in %.1f s, loss = %.6g", solver.iter, seconds, loss)
    finally:
        solver.close()


def _optimize(solver: Solver, watch: Watch | None) -> None:
    param, net = solver.param, solver.net
    if not (param.HasField("max_iter") or param.max_seconds):
        raise CaffeCompatError(f"{solver.settings.origin}: say how long to train, with max_iter or max_seconds")
    learned = sum(each.tensor.numel() for each in net.params if each.lr_mult)
    if param.max_iter or param.max_seconds:
        require_loss(net)
        if not learned or not param.base_lr:
            cause = "base_lr is 0" if learned else "every layer is frozen or has lr_mult 0"
            raise CaffeCompatError(f"{solver.settings.origin}: {cause}, so nothing would be learned")
        require_data(solver.fed)
        solver.prepare()
        require_live_weights(net)
    where = f"{solver.device}" + f" in each of {solver.group.size} processes" * (solver.group.size > 1)
    logger.info(
        "Training %s weights with %s on %s, in %s precision", f"{learned:,}", param.type, where, param.precision
    )
    if solver.group.is_main:
        sources = [nets.source_of(stream.samples.layer) for stream in solver.feed.streams]
        refuse_overwriting([f"{solver.settings.prefix}.csv"], filter(None, sources))
        solver.journal.open(solver.settings.prefix, solver.iter)
    try:
        with stopping_on_signals(solver), watch(solver) if watch and solver.group.is_main else nullcontext():
            solver.solve()
    finally:
        solver.journal.close()
    if solver.stopped:
        raise Interrupted(
            f"stopped at iteration {solver.iter}; go on with --resume, or -snapshot {solver.last_snapshot}"
        )


@contextmanager
def stopping_on_signals(solver: Solver) -> Iterator[None]:
    """Ctrl-C or SIGTERM ends the run after this iteration, with a snapshot. A second Ctrl-C ends it at once.

    SIGHUP only asks for a snapshot, as in Caffe.
    """

    def hang_up(number: int, frame: FrameType | None) -> None:
        solver.snapshot_requested = True

    def stop(number: int, frame: FrameType | None) -> None:
        # Under torchrun one Ctrl-C can arrive twice.
        if solver.stop_requested and number == signal.SIGINT and solver.group.size == 1:
            raise KeyboardInterrupt
        solver.stop_requested = True

    handlers = {signal.SIGINT: stop, signal.SIGTERM: stop}
    if hasattr(signal, "SIGHUP"):
        handlers[signal.SIGHUP] = hang_up
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number, handler in handlers.items() if in_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _logging_on_main_process() -> Iterator[None]:
    ours = logging.getLogger("caffe_compat")
    level = ours.level
    if world_size() > 1 and os.environ["RANK"] != "0":
        ours.setLevel(logging.ERROR)
    try:
        yield
    finally:
        ours.setLevel(level)
