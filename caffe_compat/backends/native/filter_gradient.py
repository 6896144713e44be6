"""The gradient of a convolution's filters, as the adjoint of Winograd's form.

For each plane it is the sum over all tiles of the transformed patch times the transformed gradient of the outputs.
"""

from dataclasses import replace

import numpy as np

from caffe_compat.backends.native.compiling import compiled
from caffe_compat.backends.native.memory import Floats
from caffe_compat.backends.native.openmp import EagerPlan
from caffe_compat.backends.native.products import Block, accumulate, cut
from caffe_compat.backends.native.simd import Code, Pointer, Value
from caffe_compat.backends.native.thread_pool import SCRATCH_WORDS
from caffe_compat.backends.native.winograd import Job, Task, whole_job
from caffe_compat.backends.native.winograd_forms import PLANES, Form, output_matrix, untransformed
from caffe_compat.graph.ops import Conv

# More tiles at a time make fewer passes over the sums, and fewer stay in cache.
_TILES_IN_PART = 48


def filter_gradient(plan: EagerPlan, conv: Conv, form: Form, x: Floats, gradient: Floats) -> Floats:
    """For batches of (N, H, W, C)."""
    outputs, inputs = conv.weight.shape[:2]
    block = Block.for_channels(outputs, plan.target, inputs)
    # Its rows are now input channels, which come in whole vectors.
    block = replace(block, rows=8 if block.vectors == 1 else 4)
    blocks, words = -(-outputs // block.width), len(form.corners) * (inputs + -inputs % block.lanes)
    # Each task adds its parts to sums of its own, so the result does not depend on timing.
    sums = np.zeros((plan.threads, blocks, PLANES, words, block.width), np.float32)
    job = whole_job(conv.window, form, block, sums, gradient, x, gradient)
    most = min(_TILES_IN_PART, SCRATCH_WORDS // 2 // PLANES // (words + block.width))
    parts, _ = cut(job.tiles, most, 1, block, plan.threads)
    tasks = min(parts, plan.threads)
    plan.launch(compiled(_correlate, plan.target, form.tile, block), tasks, job._replace(parts=parts, shares=tasks))
    return untransformed(sums.sum(0), form, conv.weight.shape)


def _correlate(code: Code, job: Job, side: int, block: Block) -> None:
    """The job's `result` is the gradient of the outputs, its `weights` are the sums, and its `shares` the tasks."""
    outputs = (job.result.channels + (block.width - 1)) // block.width * block.width
    with code.loop(job.parts - code.task, step=job.shares) as part:
        task = Task(code, job, code.task + part.index, side, block, False)
        with code.loop(task.count) as tile:
            task.transform_input(tile.index)
        with code.loop(outputs, step=block.width) as channel:
            with code.loop(task.count) as tile:
                _transform_gradient(task, tile.index, channel.index)
            with code.loop(PLANES) as plane:
                panel = (code.task * outputs + channel.index) * PLANES + plane.index * block.width
                _add_products(task, plane.index, job.weights + panel * task.words)


def _transform_gradient(task: Task, tile: Value, channel: Value) -> None:
    code, job = task.code, task.job
    task.find_outputs(task.places, job.result, job.result_step, tile, channel, job.zeros)
    with code.loop(task.block.width, step=code.lanes) as lane:
        count = task.block.mask(job.result.channels - channel - lane.index)
        task.both_ways(
            output_matrix(task.side).T,
            lambda pixel: code.load(code.get(task.places, pixel) + lane.index, count),
            lambda plane, vector: code.store(task.sums.at(plane, tile) + lane.index, vector),
        )


def _add_products(task: Task, plane: Value, panel: Pointer) -> None:
    code, block = task.code, task.block
    with code.loop(task.words, step=block.rows) as word:
        places = [
            panel + (word.index * block.width + index * code.lanes) for index in range(block.rows * block.vectors)
        ]
        with code.loop(task.count, [code.splat(0)] * len(places)) as tile:
            inputs = [task.patches.at(plane, tile.index) + (word.index + row) for row in range(block.rows)]
            tile.values = accumulate(code, block, tile.values, inputs, task.sums.at(plane, tile.index))
        for place, total in zip(places, tile.values, strict=True):
            code.store(place, code.load(place) + total)
