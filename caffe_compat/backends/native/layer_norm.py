"""Normalises the channels of each pixel."""

from typing import NamedTuple

import numpy as np

from caffe_compat.backends.native.compiling import compiled
from caffe_compat.backends.native.memory import Floats
from caffe_compat.backends.native.plan import Plan
from caffe_compat.backends.native.simd import Array, Code, Picture, Pointer, Value
from caffe_compat.graph.ops import LayerNorm


class _RowJob(NamedTuple):
    """A task is one row of the blob."""

    source: Picture
    result: Picture
    # The scales, and then the shifts.
    weights: Array


def layer_norm(op: LayerNorm, plan: Plan, result: Floats, x: Floats) -> None:
    kernel = compiled(_layer_norm, plan.target, op.eps, x.shape[2] % plan.target.lanes != 0)
    plan.launch(kernel, len(x), _RowJob(plan.channels_last(x), result, np.concatenate([op.scale, op.shift])))


def _layer_norm(code: Code, job: _RowJob, eps: float, ragged: bool) -> None:
    channels = job.source.channels
    share = code.splat(1) / code.spread(channels)
    with code.loop(job.source.columns) as column:
        source, result = (each.at(code.task, column.index) for each in (job.source, job.result))

        def read(start: Pointer, channel: Value) -> Value:
            return code.load(start + channel, channels - channel if ragged else None)

        with code.loop(channels, [code.splat(0)], step=code.lanes) as channel:
            channel.values[0] += read(source, channel.index)
        mean = code.across(Value.__add__, channel.values[0]) * share
        with code.loop(channels, [code.splat(0)], step=code.lanes) as channel:
            centred = read(source, channel.index) - mean
            centred = code.first_lanes(centred, channels - channel.index) if ragged else centred
            channel.values[0] += centred * centred
        gain = code.splat(1) / code.root(code.across(Value.__add__, channel.values[0]) * share + eps)
        with code.loop(channels, step=code.lanes) as channel:
            x, scale, shift = (read(each, channel.index) for each in (source, job.weights, job.weights + channels))
            count = channels - channel.index if ragged else None
            code.store(result + channel.index, (x - mean) * gain * scale + shift, count)
