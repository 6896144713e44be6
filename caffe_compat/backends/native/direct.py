"""Convolution with any window, straight from its definition."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from caffe_compat.backends.native.compiling import Target, compiled
from caffe_compat.backends.native.elementwise import in_even_steps, padded
from caffe_compat.backends.native.memory import Floats, aligned
from caffe_compat.backends.native.plan import Launch, Plan, SingleLaunch
from caffe_compat.backends.native.products import Block, Ending, accumulate, cut, part_bounds, share_bounds, windows
from caffe_compat.backends.native.simd import LINE, Array, Code, Number, Picture
from caffe_compat.backends.native.sparse import Sparsity, Task, end_if_sparse
from caffe_compat.graph.ops import Conv

# A task's inputs stay in the second-level cache while each block of weights passes over them.
_WORDS_IN_TASK, _MOST_PIXELS = 48 << 10, 384
# Weights that stay in that cache pass over so few inputs at a time that these stay in the first level.
_FEW_WEIGHTS, _WORDS_IN_CHUNK = 40 << 10, 4 << 10
# With a smaller share of inputs that are not zero, skipping the zeros is quicker. By the lanes in a vector: wide ones
# make a panel that crowds the cache.
_SPARSE_PERCENT = {8: 75, 16: 60}


class _Job(NamedTuple):
    # Already padded, and with the steps from one window to the next.
    source: Picture
    addend: Picture
    result: Picture
    weights: Array
    bias: Array
    # The parts that the pixels are cut into, and the shares that the blocks of outputs are.
    parts: Number
    shares: Number
    chunk: Number
    # A window is `runs` runs of `run` words. These integers say where each starts.
    starts: Array
    runs: Number
    run: Number
    sparsity: Array


class DirectConvolution(SingleLaunch):
    def __init__(self, conv: Conv, ending: Ending, target: Target) -> None:
        self._conv, self._ending, self._block = conv, ending, Block.for_channels(conv.outputs, target)

    def cost(self, samples: int, rows: int, columns: int) -> float:
        block, weight = self._block, self._conv.weight
        return samples * block.cost(rows * columns, weight[0].size * (len(weight) + -len(weight) % block.width))

    @cached_property
    def weights(self) -> tuple[Floats, Floats]:
        by_block = self._block.padded(self._conv.weight).transpose(0, 3, 4, 2, 1)
        weights = aligned(by_block.shape)
        weights[...] = by_block
        return weights, self._block.padded(self._conv.bias).copy()

    def prepared(self, plan: Plan, result: Floats, x: Floats, addend: Floats | None = None) -> Launch:
        window, block, (weights, bias) = self._conv.window, self._block, self.weights
        x = padded(plan, x, window.before)
        sizes = (*window.kernel, x.shape[2])
        steps = np.multiply(x.strides, (*window.dilation, 1)) // 4
        starts = np.indices(sizes).reshape(3, -1).T @ steps
        run = _longest_run(sizes, steps.tolist())
        pixels, depth = result.shape[0] * result.shape[1], len(starts)
        fresh_words = x.shape[2] * window.stride[0] * window.stride[1]
        most = min(max(_WORDS_IN_TASK // fresh_words, 8 * block.rows), _MOST_PIXELS)
        parts, shares = cut(pixels, most, len(weights), block, plan.threads, by_weights=pixels < self._conv.outputs)
        groups = max(_WORDS_IN_CHUNK // depth // block.rows, 1) if weights.size <= _FEW_WEIGHTS else _MOST_PIXELS
        sparsity = Sparsity.of(self._conv.outputs, starts[::run], run, block, _SPARSE_PERCENT[block.lanes])
        job = _Job(
            source=x[:: window.stride[0], :: window.stride[1]],
            weights=weights,
            bias=bias,
            addend=result if addend is None else in_even_steps(plan, addend),
            result=result,
            parts=parts,
            shares=shares,
            chunk=groups * block.rows,
            starts=starts[::run].copy(),
            runs=depth // run,
            run=run,
            sparsity=sparsity.table,
        )
        kernel = compiled(_convolve, plan.target, block, self._ending, run == 1, sparsity.blocks)
        return Launch(kernel, parts * shares, job)


def _longest_run(sizes: tuple[int, ...], steps: list[int]) -> int:
    """How many of a window's words follow each other in memory. A few are not worth a loop, and count as one."""
    run = 1
    for size, step in zip(sizes[::-1], steps[::-1], strict=True):
        if size > 1 and step != run:
            break
        run *= size
    return run if run >= 8 else 1


def _convolve(code: Code, job: _Job, block: Block, ending: Ending, single_words: bool, panel_blocks: int) -> None:
    """A task is a part of the pixels by a share of the outputs."""
    result, depth = job.result, job.runs * job.run
    pixels = result.rows * result.columns
    first, count = part_bounds(code.task % job.parts, job.parts, pixels, block)
    start, outputs = share_bounds(code.task // job.parts, job.shares, result.channels, block)
    windows(code, code.scratch, job.source, result.columns, first, count, block)
    if panel_blocks:
        task = Task(code.scratch, first, count, start, outputs)
        end_if_sparse(code, job, job.weights, task, block, ending, panel_blocks)

    # The next block's weights follow this one's, and are fetched at an even pace while those are in use.
    pace = (code.integer(block.width * block.rows) // count.at_most(job.chunk) + 1).at_most(LINE)
    with code.loop(count, step=job.chunk) as chunk, code.loop(outputs, step=block.width) as turn:
        channel = start + turn.index
        weights, length = job.weights + channel * depth, (count - chunk.index).at_most(job.chunk)
        with code.loop(length, [weights + depth * block.width], step=block.rows) as group:
            pixel = chunk.index + group.index
            corners = [code.get(code.scratch, pixel + index) for index in range(block.rows)]
            sums = [code.load(job.bias + channel + index * block.lanes) for index in range(block.vectors)] * block.rows
            with code.loop(job.runs, [*group.values, weights, *sums]) as run:
                offset = code.read_integer(job.starts, run.index)
                if single_words:
                    ahead, place, *sums = run.values
                    code.prefetch(corners[0] + (offset + 4 * LINE))  # planes are too many streams for the processor
                    sums = accumulate(code, block, sums, [corner + offset for corner in corners], place)
                    run.values = [ahead, place + block.width, *sums]
                else:
                    with code.loop(job.run, [offset, *run.values]) as word:
                        offset, ahead, place, *sums = word.values
                        code.prefetch(ahead)
                        sums = accumulate(code, block, sums, [corner + offset for corner in corners], place)
                        word.values = [offset + 1, ahead + pace, place + block.width, *sums]
                    run.values = word.values[1:]
            group.values = run.values[:1]
            for index, total in enumerate(run.values[2:]):
                row_index, lane = index // block.vectors, index % block.vectors * block.lanes
                at = (first + pixel + row_index).at_most(pixels - 1)
                target, addend = (each.numbered(at) + channel + lane for each in (result, job.addend))
                ending.store(code, total, target, addend, block.mask(result.channels - channel - lane))
