"""Sharing one engine among threads, whose requests of one size are run together where that is faster."""

import threading
from concurrent.futures import Future

import numpy as np

from caffe_compat.inference.engine import Engine
from caffe_compat.media import Array
from caffe_compat.threads import after_fork

_Request = tuple[dict[str, Array], Future[Array]]


class Batcher:
    """Runs the engine from one thread at a time, with the waiting requests of the same size as one batch."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._reset()
        after_fork(self, Batcher._reset)

    def _reset(self) -> None:
        self._waiting: dict[tuple[int, ...], list[_Request]] = {}
        self._changed = threading.Condition()
        self._running = False

    def __call__(self, blobs: dict[str, Array]) -> Array:
        """The engine's first output for one sample. Neither has a batch axis; an output that had none comes whole."""
        if self.engine.takes_turns:
            return np.asarray(self._run([blobs])[0])
        shape = next(iter(blobs.values())).shape
        result: Future[Array] = Future()
        with self._changed:
            self._waiting.setdefault(shape, []).append((blobs, result))
        while batch := self._next_batch(shape, result):
            try:
                for (_, each), output in zip(batch, self._run([sample for sample, _ in batch]), strict=True):
                    each.set_result(output)
            except BaseException as error:
                for _, each in batch:
                    if not each.done():
                        each.set_exception(error)
                if not isinstance(error, Exception):
                    raise
            finally:
                with self._changed:
                    self._running = False
                    self._changed.notify_all()
        return result.result()

    def _next_batch(self, shape: tuple[int, ...], result: Future[Array]) -> list[_Request]:
        with self._changed:
            self._changed.wait_for(lambda: result.done() or not self._running)
            if result.done():
                return []
            waiting = self._waiting.pop(shape)
            # Powers of two only, because a GPU tunes itself anew for every batch size.
            count = 1 << (min(len(waiting), self.engine.batch_size(shape)).bit_length() - 1)
            if waiting[count:]:
                self._waiting[shape] = waiting[count:]
            self._running = True
            return waiting[:count]

    def _run(self, samples: list[dict[str, Array]]) -> Array:
        signature = self.engine.signature
        blobs = {}
        for name, first in samples[0].items():
            blobs[name] = first[None] if len(samples) == 1 else np.stack([sample[name] for sample in samples])
            if 0 not in signature.free_axes[name] and signature.inputs[name][0] > 1:  # a file with a fixed batch size
                blobs[name] = np.resize(blobs[name], (signature.inputs[name][0], *first.shape))
        output = self.engine(blobs)[next(iter(signature.outputs))]
        if output.shape[:1] != next(iter(blobs.values())).shape[:1]:  # such as a row for each region
            return np.broadcast_to(output, (len(samples), *output.shape))
        return output[: len(samples)]
