"""The solver: a network, its data and its schedule, advanced one iteration at a time."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from caffe_compat.backends.cuda_graphs import EAGER_RUNS
from caffe_compat.converters.weights.fitting import apply_weights, weights_of
from caffe_compat.converters.weights.formats import read_weights, write_weights
from caffe_compat.converters.weights.stored import Blob, Weights
from caffe_compat.data.loader import Feed
from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.files import PathLike
from caffe_compat.layers.index_guard import DeferredChecks
from caffe_compat.net import laid_out
from caffe_compat.schema.messages import copied, pb
from caffe_compat.training import nets, schedule
from caffe_compat.training.checks import check_data, require_loss
from caffe_compat.training.class_weights import weight_classes
from caffe_compat.training.graphs import IterationReplayer, can_replay
from caffe_compat.training.iteration import (
    Iteration,
    arithmetic,
    lower_precision,
    scalar_outputs,
    seed_layers,
)
from caffe_compat.training.journal import Journal, Record
from caffe_compat.training.processes import join_group, training_device, worker_count
from caffe_compat.training.settings import RunSettings, checked, read_settings
from caffe_compat.training.snapshots import State, read_state, snapshot_paths, weights_beside, write_state
from caffe_compat.training.start import fill_frozen_upsampling, fill_unset, layer_types, load_start, read_start
from caffe_compat.training.statistics import measured_blobs
from caffe_compat.training.testing import Scores, score

logger = logging.getLogger(__name__)

# Fetching a loss makes the host wait for the GPU, so it is done only this often.
_SECONDS_BETWEEN_FETCHES = 0.5
_MOST_UNSEEN_LOSSES = 100
# For test data that is given to a solver without tests.
_MOST_TEST_BATCHES = 100


class Solver:
    """`Solver("solver.prototxt").solve()` trains as `caffe train` does, and `step` goes a few iterations at a time.

    `inputs` holds the blobs that no data layer supplies. After a step, `blobs` holds those named in `keep`, and each
    weight's `grad` the update that it got.

    Args:
        settings: As for `train`.
        start: Weights in memory to start from, over those that the settings name.

    Attributes:
        net: The `Net` being trained.
        iter: How many iterations are done.

    Raises:
        CaffeCompatError: The settings or the data are at fault, or the loss turns NaN.
    """

    def __init__(self, settings: RunSettings | PathLike, start: Sequence[Weights] = ()) -> None:
        settings = settings if isinstance(settings, RunSettings) else read_settings(settings)
        with located(settings.origin):
            self.param = param = checked(settings.proto)
        self._adds_test = bool(settings.test_data and not param.test_iter)
        if self._adds_test:
            param.test_iter.append(_MOST_TEST_BATCHES)
            param.test_interval = param.test_interval or math.ceil(param.max_iter / 10) or 500
        self.settings = replace(settings, proto=param)
        self.device = training_device(param, settings.device)
        self.group = join_group(self.device)
        self.iter = 0
        self.run = pb.RunState(seed=max(param.random_seed, 0), stage=settings.stage, solver_type=param.type)
        self.inputs: dict[str, Tensor] = {}
        self.keep: tuple[str, ...] = ()
        self.blobs: dict[str, Tensor] = {}
        self.stop_requested = self.snapshot_requested = self.stopped = False
        self.last_snapshot: Path | None = None

        self._start = [*read_start(param.weights, settings.origin), *start]
        self._definitions = nets.definitions(self.settings, settings.weight_types | layer_types(self._start))
        self.feed = self._feed(0, worker_count(param, self.device))
        if param.median_frequency_weights:
            weight_classes(self._definitions, self.feed)
        self.fed = nets.build(self._definitions[0], self.feed)
        self.net = self.fed.net
        nets.freeze_weights(self.net, param.freeze)
        load_start(self.net, self._start, self.run.seed, settings.partial, settings.widen)
        nets.move(self.net, self.device)

        self.journal = Journal(param, scalar_outputs(self.net))
        self._tests: dict[int, nets.FedNet] = {}
        self._average: list[Tensor] = []
        self._unseen: list[tuple[Record, Tensor]] = []
        self._checks = DeferredChecks()
        self._last_fetch = time.monotonic()
        self._prepared = False
        self._iterations_here = 0
        self.feed.seek(self.group.rank, self.group.size)

    def _feed(self, number: int, workers: int) -> Feed:
        definition = self._definitions[number]
        return Feed(definition, definition.proto.state, self.device, self.run.seed, workers)

    def test_net(self, index: int) -> nets.FedNet:
        """One of the test networks, which share the weights being trained. Each is built when first needed."""
        if index not in self._tests:
            workers = min(self.feed.workers, 4) if self.device.type == "cuda" else 0
            fed = nets.build(self._definitions[index + 1], self._feed(index + 1, workers))
            fits = [apply_weights(fed.net, weights, partial=True) for weights in self._start]
            fill_unset(fed.net, fits, self.run.seed)
            nets.move(fed.net, self.device)
            nets.share_weights(fed.net, self.net)
            if self._adds_test:
                whole = (math.ceil(len(each.samples) / each.samples.batch_size) for each in fed.feed.streams)
                self.param.test_iter[index] = min(max(whole), _MOST_TEST_BATCHES)
            batches = self.param.test_iter[index]
            # Only scores of the same data show whether the loss has levelled off.
            fed.feed.seek(self.run.tests * batches, period=batches if self.param.lr_policy == "plateau" else None)
            self._tests[index] = fed
        return self._tests[index]

    @property
    def _scheduled_tests(self) -> list[int]:
        return [index for index, count in enumerate(self.param.test_iter) if count and self.param.test_interval]

    @cached_property
    def iteration(self) -> Iteration:
        return Iteration(self.fed, self.param, self.group)

    @cached_property
    def replayer(self) -> IterationReplayer | None:
        wanted = self.param.cuda_graph and self.device.type == "cuda" and self.group.size == 1
        vouched = self.param.HasField("cuda_graph")
        return IterationReplayer(self.iteration, self.device) if wanted and can_replay(self.net, vouched) else None

    @property
    def progress(self) -> float:
        return schedule.progress(self.param, self.iter, self.run.seconds)

    @property
    def rate(self) -> float:
        return schedule.learning_rate(self.param, self.iter, self.progress, self.run.plateaus)

    def prepare(self) -> None:
        """Check the network and the data. The first step does this, so that weights can still be set before it."""
        if self._prepared:
            return
        fill_frozen_upsampling(self.net)
        self.iteration.join_processes()
        check_data(self.fed)
        for index in self._scheduled_tests if self.group.is_main else ():
            check_data(self.test_net(index))
        if self.param.lr_policy == "plateau":
            require_loss(self.test_net(0).net)
        self._prepared = True

    def step(self, count: int = 1) -> None:
        """Run `count` iterations, with the tests and snapshots that fall due."""
        self._advance(self.iter + count)

    def solve(self) -> None:
        """Run to `max_iter` or `max_seconds`, or until `stop_requested` is set."""
        param = self.param
        if param.max_iter or param.max_seconds:
            self._advance(param.max_iter or math.inf, param.max_seconds or math.inf)
        if (self.stopped or param.snapshot_after_train) and self.last_snapshot != self._snapshot_paths[1]:
            self.snapshot()
        if not self.stopped and param.test_interval and (param.max_seconds or self.iter % param.test_interval == 0):
            self.test_all()

    def _advance(self, last: float, seconds: float = math.inf) -> None:
        param = self.param
        require_loss(self.net)
        self.prepare()
        self.stopped = False
        with arithmetic(param.precision, self.device), self._own_random_state():
            while self.iter < last and self.run.seconds < seconds and not self.stopped:
                began = time.monotonic()
                due = param.test_interval and self.iter % param.test_interval == 0
                if due and (self.iter or param.test_initialization):
                    self.test_all()
                self._iterate()
                asked = self._agree(time.monotonic() - began)
                if asked or (param.snapshot and self.iter % param.snapshot == 0):
                    self.snapshot_requested = False
                    self.snapshot()
        self._fetch_losses()

    def _own_random_state(self) -> AbstractContextManager[object]:
        return torch.random.fork_rng([self.device] if self.device.type == "cuda" else [])

    def _seed(self, *keys: int) -> int:
        return int(np.random.SeedSequence([self.run.seed, *keys]).generate_state(1, np.uint64)[0]) >> 1

    def _iterate(self) -> None:
        iteration, rate, done = self.iteration, self.rate, self.progress
        iteration.updater.set_rate(rate, self.iter)
        if iteration.forward.side:
            iteration.forward.side_weight.fill_(1 - done)
        iteration.forward.keep = self.keep
        # Random layers follow the batch's number, whichever process has it and wherever the run was resumed.
        numbers = range(self.run.batches, self.run.batches + self.param.iter_size * self.group.size)
        seeds = [self._seed(0, number) for number in numbers[self.group.rank :: self.group.size]]
        batches = [{**self.inputs, **self.feed.read()} for _ in seeds]
        with self._checks.collecting():
            values = (self.replayer if self.replayer and not self.keep else iteration)(batches, seeds)
        self.blobs = iteration.forward.kept
        self._unseen.append((Record(self.iter, self.run.seconds, rate, done), values))
        self.run.batches = numbers.stop
        self.iter += 1
        self._iterations_here += 1
        if self.param.average_share and self.progress > 1 - self.param.average_share:
            self._add_to_average()
        elif self._average:  # the run was resumed with a later end
            self._average, self.run.averaged = [], 0
        # Several processes must all fetch at the same iterations.
        most_unseen = 1 if self.device.type == "cpu" or self.group.size > 1 else _MOST_UNSEEN_LOSSES
        if len(self._unseen) >= most_unseen or time.monotonic() - self._last_fetch > _SECONDS_BETWEEN_FETCHES:
            self._fetch_losses()

    def _agree(self, elapsed: float) -> bool:
        """Settle with the other processes what time it is, whether to stop, and whether a snapshot was asked for."""
        # The first iterations start workers and libraries. On the clock, they would eat a short run's warm-up.
        settled = self._iterations_here > (EAGER_RUNS + 1 if self.replayer else 1)
        elapsed, stop, snapshot = self.group.largest(elapsed * settled, self.stop_requested, self.snapshot_requested)
        self.run.seconds += elapsed
        self.stopped = bool(stop)
        return bool(snapshot)

    @torch.no_grad()
    def _add_to_average(self) -> None:
        weights = self.iteration.updater.weights
        self._average = self._average or [blob.detach().clone() for blob in weights]
        self.run.averaged += 1
        if weights:
            torch._foreach_lerp_(self._average, weights, 1 / self.run.averaged)

    def _fetch_losses(self) -> None:
        if not self._unseen:
            return
        unseen, self._unseen = self._unseen, []
        with located(self.net.definition.origin):
            self._checks.check()
        rows = self.group.mean(torch.stack([values for _, values in unseen]).cpu()).tolist()
        self._last_fetch = time.monotonic()
        for (record, _), (loss, *outputs) in zip(unseen, rows, strict=True):
            if not math.isfinite(loss):
                value = "NaN" if math.isnan(loss) else "infinite, about to be NaN,"
                raise self._diverged(f"the loss is {value} at iteration {record.iteration}", record.iteration == 0)
            self.journal.trained(record, loss, outputs)

    def _diverged(self, symptom: str, at_start: bool = False) -> CaffeCompatError:
        kept = f"The last good snapshot is {self.last_snapshot}" if self.last_snapshot else "No snapshot was written"
        cure = "Lower base_lr, or set clip_gradients or warmup_iter"
        if at_start:
            cure = "Look for NaN or huge values in the data, a missing mean or scale, or fillers that are too wide"
        return CaffeCompatError(f"{self.settings.origin}: {symptom}. {cure}. {kept}")

    def test(self, index: int = 0) -> Scores:
        """Score one test network on its next `test_iter` batches."""
        fed = self.test_net(index)
        inputs = {name: blob for name, blob in self.inputs.items() if name in fed.net.inputs}
        with self._own_random_state():
            seed_layers(self.device, self._seed(1, self.run.tests, index))
            return score(fed, self.param.test_iter[index], self.param.precision, inputs)

    def test_all(self) -> None:
        self._fetch_losses()
        for index in self._scheduled_tests:
            scores = self.group.broadcast(self.test(index) if self.group.is_main else None)
            self.journal.tested(self.iter, index, scores)
            if index == 0 and self.param.lr_policy == "plateau":
                schedule.note_validation_loss(self.param, self.run, scores.loss)
        self.run.tests += 1

    @property
    def _snapshot_paths(self) -> tuple[Path, Path]:
        return snapshot_paths(self.settings.prefix, self.iter, self.param)

    def snapshot(self) -> Path:
        """Write the weights and then the state, so that a state on disk always has its weights."""
        self._fetch_losses()
        weights_path, state_path = self._snapshot_paths
        if self.group.is_main:
            weights, updater = weights_of(self.net), self.iteration.updater
            history = []
            for kind in updater.history:
                learned = dict(zip(updater.weights, kind, strict=True))
                history += [
                    _array(learned.get(param.tensor, torch.zeros(param.tensor.shape))) for param in self.net.params
                ]
            self._require_finite(weights, history)
            step = schedule.steps_taken(self.param, max(self.iter - 1, 0))
            state = State(self.iter, str(weights_path), history, step, self.run, list(map(_array, self._average)))
            self._write_snapshot_weights(weights_path, weights)
            write_state(state_path, state)
            self.journal.save()
            logger.info("Wrote %s and %s", weights_path, state_path.name)
        self.last_snapshot = state_path
        return state_path

    def _write_snapshot_weights(self, path: Path, weights: Weights) -> None:
        write_weights(path, weights)

    def _require_finite(self, weights: Weights, more: Sequence[Blob] = ()) -> None:
        if not all(np.isfinite(blob).all() for blobs in (*weights.blobs.values(), more) for blob in blobs):
            raise self._diverged(f"the weights hold NaN or infinity after iteration {self.iter - 1}")

    def restore(self, path: PathLike) -> None:
        """Go on from a solverstate, ours or Caffe's."""
        state, updater, params = read_state(path), self.iteration.updater, self.net.params
        sizes = [param.tensor.numel() for param in params] * len(updater.history)
        other_type = state.run is not None and state.run.solver_type != self.param.type
        average_sizes = [weights.numel() for weights in updater.weights] if state.average else []
        if other_type or [blob.size for blob in (*state.history, *state.average)] != sizes + average_sizes:
            raise CaffeCompatError(
                f"{path}: it was written for another network or solver type than {self.settings.origin} has "
                f"({self.param.type}); to take only its weights, give the caffemodel to -weights"
            )
        weights = read_weights(weights_beside(state, path))
        if (fit := apply_weights(self.net, weights, partial=True)).mismatched or fit.missing:
            raise CaffeCompatError(f"{weights.origin} does not fit {self.net.definition.origin}: {fit}")
        positions = [position for position, param in enumerate(params) if param.lr_mult]
        for number, kind in enumerate(updater.history):
            _load(kind, [state.history[number * len(params) + position] for position in positions])
        self._average = [torch.empty_like(blob) for blob in updater.weights] if state.average else []
        _load(self._average, state.average)
        self.iter, self.last_snapshot = state.iteration, Path(path)
        if state.run is None:
            self.run.batches = self.iter * self.param.iter_size * self.group.size
        else:
            self.run = copied(state.run)
        self.feed.reseed(self.run.seed)
        self.feed.seek(self.run.batches + self.group.rank, self.group.size)
        for index, fed in self._tests.items():
            fed.feed.reseed(self.run.seed)
            fed.feed.seek(self.run.tests * self.param.test_iter[index], period=fed.feed.period)
        logger.info("Resuming from %s at iteration %d", path, self.iter)

    def batches(self, count: int) -> Iterator[Mapping[str, Tensor]]:
        """The next training batches, as the network takes them."""
        return (laid_out(self.feed.prepare({**self.inputs, **self.feed.read()})) for _ in range(count))

    @torch.no_grad()
    def result(self, for_inference: bool = True) -> Weights:
        """The weights to use: averaged if that was asked for, with statistics that fit them. This ends the run.

        `for_inference` also folds the statistics of the SegNet fork's BN layers into their scale and shift.
        """
        if self._average:
            logger.info("Taking the mean of the weights of the last %d iterations", self.run.averaged)
            torch._foreach_copy_(self.iteration.updater.weights, self._average)
        weights = weights_of(self.net)
        weights.blobs = {key: [blob.copy() for blob in blobs] for key, blobs in weights.blobs.items()}
        stale = bool(self._average) or self.param.HasField("statistics_iter")
        precision, count = self.param.precision, self.param.statistics_iter
        with arithmetic(precision, self.device), lower_precision(precision, self.device), self._own_random_state():
            seed_layers(self.device, self._seed(2))
            weights.blobs |= measured_blobs(self.net, self.batches(count), count, stored=stale, folded=for_inference)
        self._require_finite(weights)
        return weights

    def close(self) -> None:
        """End the processes that read data."""
        for fed in (self.fed, *self._tests.values()):
            fed.feed.close()


def _array(tensor: Tensor) -> Blob:
    return tensor.detach().cpu().contiguous().numpy()


@torch.no_grad()
def _load(tensors: Sequence[Tensor], blobs: Sequence[Blob]) -> None:
    for tensor, blob in zip(tensors, blobs, strict=True):
        tensor.copy_(torch.tensor(blob).reshape(tensor.shape))
