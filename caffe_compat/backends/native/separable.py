"""A depthwise convolution with its neighbours, a row at a time, so that the wide blobs between them stay in cache."""

from typing import NamedTuple

import numpy as np

from caffe_compat.backends.native.compiling import Target, compiled
from caffe_compat.backends.native.convolution import convolution
from caffe_compat.backends.native.fusing import Separable
from caffe_compat.backends.native.memory import Floats
from caffe_compat.backends.native.plan import Launch, Plan, SingleLaunch
from caffe_compat.backends.native.products import Ending
from caffe_compat.backends.native.simd import PICTURE_WORDS, Array, Code, Number, Pointer, Value
from caffe_compat.backends.native.thread_pool import SCRATCH_WORDS, call_kernel, read_launch

# In words. A smaller blob stays in cache anyway, and more weights are too slow to read again for each row.
_LEAST_BLOB, _MOST_WEIGHTS = 192 << 10, 96 << 10
_LEAST_COLUMNS = 24
# Each of the three jobs starts with these pictures.
_SOURCE, _ADDEND, _RESULT = range(3)
_MOST_ARGUMENTS = 40
# The second half of scratch memory holds the rows.
_ROWS_START = SCRATCH_WORDS // 2


class _Job(NamedTuple):
    """A task is a band of rows. Of the three launches, the outer two are for one row."""

    before: Array
    depthwise: Array
    after: Array
    bands: Number
    rows: Number
    input_rows: Number
    # The words in a row of the depthwise convolution's input.
    row_words: Number
    stride: Number
    top: Number
    span: Number


class SeparableConvolution:
    def __init__(self, op: Separable, adds: bool, target: Target, pairs: bool) -> None:
        self._op, window = op, op.depthwise.window
        self._span = (window.kernel[0] - 1) * window.dilation[0] + 1
        endings = (Ending(adds and conv is op.convs[-1], conv.activation) for conv in op.convs)
        self._kernels = [convolution(*each, target, pairs) for each in zip(op.convs, endings, strict=True)]

    def __call__(self, plan: Plan, result: Floats, x: Floats, *addend: Floats) -> None:
        op, shapes = self._op, [x.transpose(0, 3, 1, 2).shape]
        for conv in op.convs:
            shapes += conv.shapes(shapes[-1])
        wide, narrowed = (shapes[bool(op.before) + step] for step in (0, 1))
        _, channels, rows, columns = wide
        kernels = [each for each in self._kernels if isinstance(each, SingleLaunch)]
        if (
            len(kernels) < len(self._kernels)
            or channels * rows * columns < _LEAST_BLOB * plan.threads
            or narrowed[3] < _LEAST_COLUMNS
            or sum(conv.weight.size for conv in op.convs) > _MOST_WEIGHTS
            or channels * (columns * self._span + narrowed[3]) > _ROWS_START
        ):
            for kernel, shape in zip(self._kernels[:-1], shapes[1:], strict=False):
                kernel(plan, made := plan.arena.blob(shape).transpose(0, 2, 3, 1), x)
                x = made
            return self._kernels[-1](plan, result, x, *addend)
        inner, outer = (_one_row_repeated(shape[2], shape[3], channels) for shape in (wide, narrowed))
        for pictures in zip(result, x, *addend, strict=True):
            self._in_bands(plan, kernels, inner, outer, *pictures)

    def _in_bands(
        self,
        plan: Plan,
        kernels: list[SingleLaunch],
        inner: Floats,
        outer: Floats,
        result: Floats,
        x: Floats,
        *addend: Floats,
    ) -> None:
        """`inner` and `outer` stand for the depthwise convolution's input and result."""
        op, window, span = self._op, self._op.depthwise.window, self._span
        before = kernels[0].prepared(plan, inner[:1], x) if op.before else None
        middle = kernels[bool(op.before)].prepared(
            plan, outer if op.after else result, inner if op.before else x, *addend * (not op.after)
        )
        after = kernels[-1].prepared(plan, result[:1], outer[:1], *addend) if op.after else None
        if before:
            job = middle.job._replace(ring=span, source=_ring(inner))
            middle = Launch(middle.kernel, middle.tasks, job)
        tables = (plan.encoded(each or middle) for each in (before, middle, after))
        bands = min(plan.threads, len(result))
        sizes = (bands, len(result), len(inner), inner[0].size, window.stride[0], window.before[0], span)
        plan.launch(compiled(_in_rows, plan.target, bool(before), bool(after)), bands, _Job._make((*tables, *sizes)))


def _one_row_repeated(rows: int, columns: int, channels: int) -> Floats:
    """Stands for a picture in scratch memory, whose place only the kernel knows."""
    return np.broadcast_to(np.empty((columns, channels), np.float32), (rows, columns, channels))


def _ring(picture: Floats) -> Floats:
    return np.lib.stride_tricks.as_strided(picture, strides=(picture[0].nbytes, *picture.strides[1:]), writeable=False)


class _Stage:
    """One of the launches, with a copy of its arguments in which pictures can be moved."""

    def __init__(self, code: Code, table: Pointer) -> None:
        self._code, self._own = code, code.table(_MOST_ARGUMENTS)
        self._kernel, self._tasks, self._given = read_launch(code, table)
        with code.loop(code.read_integer(self._given, -1)) as word:
            code.put(self._own, word.index, code.get(self._given, word.index))

    def place(self, picture: int, start: Pointer) -> None:
        self._code.put(self._own, picture * PICTURE_WORDS, start)

    def go_to_row(self, picture: int, row: Value) -> None:
        start, down = picture * PICTURE_WORDS, picture * PICTURE_WORDS + 4
        self.place(picture, self._code.get(self._given, start) + row * self._code.read_integer(self._given, down))

    def run(self, task: Value | None = None) -> None:
        """By default all its tasks."""
        with self._code.loop(self._tasks if task is None else 1) as each:
            call_kernel(self._code, self._kernel, self._own, task or each.index)


def _in_rows(code: Code, job: _Job, has_before: bool, has_after: bool) -> None:
    before, depthwise, after = (_Stage(code, table) for table in job[:3])
    ring = code.scratch + _ROWS_START
    line = ring + job.row_words * job.span
    first, stop = (job.rows * band // job.bands for band in (code.task, code.task + 1))
    if has_before:
        depthwise.place(_SOURCE, ring)
    if has_after:
        depthwise.place(_RESULT, line)
        after.place(_SOURCE, line)
    with code.loop(stop - first, [code.integer(0)]) as turn:
        row = first + turn.index
        if has_before:
            highest = row * job.stride - job.top
            made, needed = turn.values[0].at_least(highest), (highest + job.span).at_most(job.input_rows)
            with code.only_if(made < needed), code.loop(needed - made) as new:
                before.go_to_row(_SOURCE, made + new.index)
                before.place(_RESULT, ring + (made + new.index) % job.span * job.row_words)
                before.run()
            turn.values = [needed.at_least(made)]
        depthwise.run(row)
        if has_after:
            after.go_to_row(_ADDEND, row)
            after.go_to_row(_RESULT, row)
            after.run()
