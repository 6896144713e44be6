"""Softmax over the channels of each pixel."""

from typing import NamedTuple

from caffe_compat.backends.native.compiling import compiled
from caffe_compat.backends.native.memory import Floats
from caffe_compat.backends.native.plan import Plan
from caffe_compat.backends.native.simd import LEAST_EXPONENT, Code, Number, Picture, Value

_COLUMNS_IN_TASK = 512


class _Job(NamedTuple):
    source: Picture
    result: Picture
    # The tasks in a row.
    parts: Number


def softmax(plan: Plan, result: Floats, x: Floats) -> None:
    parts = -(-x.shape[1] // _COLUMNS_IN_TASK)
    plan.launch(compiled(_softmax, plan.target), len(x) * parts, _Job(plan.channels_last(x), result, parts))


def _softmax(code: Code, job: _Job) -> None:
    channels, row, first = job.source.channels, code.task // job.parts, code.task % job.parts * _COLUMNS_IN_TASK
    with code.loop((job.source.columns - first).at_most(_COLUMNS_IN_TASK)) as column:
        source, result = (each.at(row, first + column.index) for each in (job.source, job.result))

        def read(channel: Value) -> Value:
            return code.first_lanes(code.load(source + channel, channels - channel), channels - channel, -float("inf"))

        def power(channel: Value) -> Value:
            x = read(channel) - largest
            return (x < LEAST_EXPONENT).choose(code.splat(0), code.exp(x))

        with code.loop(channels, [code.broadcast(source)], step=code.lanes) as channel:
            channel.values[0] = read(channel.index).at_least(channel.values[0])
        largest = code.across(Value.at_least, channel.values[0])
        with code.loop(channels, [code.splat(0)] * 2, step=code.lanes) as channel:
            found = power(channel.index)
            channel.values = [channel.values[0] + found, found]
        total, last = code.across(Value.__add__, channel.values[0]), channel.values[1]
        whole = (channels - 1) // code.lanes * code.lanes
        with code.only_if(whole > 0), code.loop(whole, step=code.lanes) as channel:
            code.store(result + channel.index, power(channel.index) / total)
        code.store(result + whole, last / total, channels - whole)
