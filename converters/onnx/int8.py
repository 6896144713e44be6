"""An ONNX model with its heavy convolutions in int8, by ONNX Runtime's static quantiser."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx

from caffe_compat.calibration import Deviation, Samples
from caffe_compat.converters.onnx.checking import Runner
from caffe_compat.converters.onnx.session import NotExportable, quiet, runtime_errors
from caffe_compat.schema.signature import Blobs

logger = logging.getLogger(__name__)

# A convolution with fewer outputs is a head: cheap, and its errors would reach the result undiluted.
_FEWEST_OUTPUTS = 8
# These follow in int8 where all that they read is int8 already, so that blobs stay small between convolutions.
_FOLLOWERS = ("Relu", "MaxPool", "Add", "Concat")
# Early layers suffer most from rounding. These shares of them are left in fp32, until the result is good enough.
_SPARED_SHARES = (0, 1 / 3, 2 / 3)


class _Samples:
    def __init__(self, samples: Sequence[Blobs]) -> None:
        self._waiting = iter(samples)

    def get_next(self) -> Blobs | None:
        return next(self._waiting, None)


def quantised(model: onnx.ModelProto, samples: Samples) -> tuple[onnx.ModelProto, Deviation]:
    """The model with as much in int8 as it tolerates, and how far it is off on the held-out samples.

    Activations are unsigned 8-bit over the range that the samples reach, and weights are scaled for each channel.
    Weights use seven bits. With eight, processors without VNNI overflow as they add two products in 16 bits.
    """

    def results(candidate: onnx.ModelProto) -> list[Any]:
        runner = Runner(candidate.SerializeToString())
        return [each for blobs in samples.held_out for each in runner(blobs)]

    expected, heavy = results(model), _heavy_convolutions(model.graph)
    for share in _SPARED_SHARES:
        spared = int(share * len(heavy))
        result = _with_int8(model, set(heavy[spared:]), samples.calibrating)
        deviation = Deviation.between(results(result), expected)
        if deviation.tolerable:
            if spared:
                logger.info("The first %d of %d convolutions stay in fp32, for accuracy", spared, len(heavy))
            break
    return result, deviation


def _heavy_convolutions(graph: onnx.GraphProto) -> list[str]:
    shapes = {constant.name: constant.dims for constant in graph.initializer}
    shuffles = {node.input[0]: node.attribute for node in graph.node if node.op_type == "DepthToSpace"}

    def outputs(node: onnx.NodeProto) -> int:
        subpixels = next((each.i**2 for each in shuffles.get(node.output[0], ()) if each.name == "blocksize"), 1)
        return int(shapes.get(node.input[1], [0])[0] // subpixels)

    return [node.name for node in graph.node if node.op_type == "Conv" and outputs(node) >= _FEWEST_OUTPUTS]


def _with_int8(model: onnx.ModelProto, convolutions: set[str], samples: Sequence[Blobs]) -> onnx.ModelProto:
    from onnxruntime import quantization

    chosen: dict[str, str] = {}
    for node in model.graph.node:
        if node.name in convolutions or (node.op_type in _FOLLOWERS and chosen.keys() >= set(node.input)):
            chosen[node.output[0]] = node.name
    if not chosen:
        return model
    with (
        tempfile.TemporaryDirectory() as folder,
        quiet(),
        runtime_errors("it cannot be converted to int8", NotExportable),
    ):
        source, target = Path(folder, "fp32.onnx"), Path(folder, "int8.onnx")
        onnx.save(model, source)
        quantization.quantize_static(
            source,
            target,
            _Samples(samples),
            op_types_to_quantize=["Conv", *_FOLLOWERS],
            nodes_to_quantize=list(chosen.values()),
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
        result = onnx.load(target)
    # It declares every domain that it knows, which other runtimes refuse.
    result.ClearField("opset_import")
    result.opset_import.extend(model.opset_import)
    return result
