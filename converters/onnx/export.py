"""Writing a network as one ONNX file, which is checked before it is kept."""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnx

from caffe_compat.calibration import Calibration, Deviation, Samples
from caffe_compat.converters.onnx.checking import Runner, require_equal, require_half_range, run_net, trial
from caffe_compat.converters.onnx.int8 import quantised
from caffe_compat.converters.onnx.metadata import Metadata
from caffe_compat.converters.onnx.model import DEFAULT_OPSET, OLDEST_OPSET, build_model
from caffe_compat.converters.onnx.preprocessing import GraphPreprocessing
from caffe_compat.converters.onnx.session import runtime
from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.files import PathLike, write_bytes
from caffe_compat.graph.ops import Unpool
from caffe_compat.graph.passes import optimised
from caffe_compat.lowering import Lowered, analyse
from caffe_compat.net import Net
from caffe_compat.schema.messages import Message, copied
from caffe_compat.schema.shapes import Shape, show_shape
from caffe_compat.schema.usage import complete_model_info

Numbers = Literal["fp32", "fp16", "int8"]


logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Export:
    content: bytes
    # Each axis's size, or its name if it is free.
    inputs: dict[str, list[int | str]]
    outputs: dict[str, list[int | str]]
    numbers: Numbers
    # The first input's shapes in the check, and the largest difference from the network that it found.
    checked: list[Shape]
    largest_error: float
    # For int8: how far it is from the network on pictures that it was not calibrated on.
    deviation: Deviation | None = None

    def __str__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{name} ({', '.join(map(str, axes))})" for name, axes in blobs.items())
            for blobs in (self.inputs, self.outputs)
        )
        sizes = f" at {' and '.join(map(show_shape, self.checked))}" if self.checked else ""
        int8 = f"; int8 differs by {self.deviation} on sample pictures" if self.deviation else ""
        check = f"Checked in ONNX Runtime{sizes}: largest difference {self.largest_error:.1e}{int8}"
        return f"{self.numbers}, {inputs} -> {outputs}. {check}"


def export_onnx(
    net: Net,
    path: PathLike,
    outputs: Sequence[str] | None = None,
    *,
    fixed: Collection[str] = (),
    opset: int | None = None,
    dtype: str = "fp32",
    model_info: Message | None = None,
    preprocess: bool = False,
    precision: str = "exact",
    calibration: Calibration | None = None,
) -> Export:
    """Write a network as an ONNX file, after checking it against the network in ONNX Runtime.

    Args:
        net: A network from `load`.
        path: The file to write.
        outputs: Blob names. Default: all the network's outputs, or with `preprocess` the one that `detect` shows.
        fixed: The inputs whose shapes are fixed. On the others, every axis that the network lets vary is free.
        opset: The operator set, from 13. Default: 18.
        dtype: "fp32" or "fp16".
        model_info: A ModelInfo in place of the network's own.
        preprocess: Picture inputs become uint8 RGB (N, H, W, 3), and logits become probabilities.
        precision: "fast" is int8, unless `dtype` is "fp16".
        calibration: The samples that int8 needs.

    Returns:
        A report, which prints as that of the command `export`.

    Raises:
        CaffeCompatError: A layer has no ONNX form, the file would differ from the network, or ONNX Runtime is missing.
    """
    if dtype not in ("fp32", "fp16") or precision not in ("exact", "fast"):
        raise CaffeCompatError(f"dtype is fp32 or fp16 and precision is exact or fast, not {dtype!r} and {precision!r}")
    opset, newest = DEFAULT_OPSET if opset is None else opset, onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opset <= newest:
        raise CaffeCompatError(f"the opset must be from {OLDEST_OPSET} to {newest}, not {opset}")
    runtime("Checking an export")
    specs = [step.layer.spec for step in net.steps]
    info = complete_model_info(net.definition, specs, net.inputs) if model_info is None else copied(model_info)
    lowered = analyse(net, outputs or ([info.output] if preprocess else net.outputs), fixed)
    numbers: Numbers = "fp16" if dtype == "fp16" else "int8" if precision == "fast" else "fp32"
    export = _convert(net, lowered, info, opset, numbers, preprocess, calibration)
    write_bytes(path, export.content)
    return export


def _convert(
    net: Net,
    lowered: Lowered,
    info: Message,
    opset: int,
    numbers: Numbers,
    preprocess: bool,
    calibration: Calibration | None,
) -> Export:
    """The checked model. `info` is a complete ModelInfo."""
    origin, names = net.definition.origin, list(lowered.graph.outputs)
    if not names:
        raise CaffeCompatError(f"{origin}: no layer makes an output")
    if numbers == "int8" and calibration is None:
        raise CaffeCompatError("int8 needs sample inputs: pass a calibration")
    trials = [trial(net, shapes, names, info) for shapes in lowered.free_axes.check_shapes()]
    if numbers == "fp16":
        require_half_range(net, trials[0][0], names)
    floats = "fp16" if numbers == "fp16" else "fp32"
    with located(origin):
        built_in = GraphPreprocessing.plan(info, lowered.graph) if preprocess else GraphPreprocessing({})
        graph = optimised(built_in.added_to(lowered.graph), portable=True)
        dtype = np.float16 if numbers == "fp16" else np.float32
        model = build_model(graph, lowered.free_axes, opset, dtype, built_in.colours)
        runner, largest = Runner(model.SerializeToString()), 0.0
        for inputs, results in trials:
            for_file, for_net = built_in.both_forms(inputs)
            results = run_net(net, for_net, names) if preprocess else results
            for name, found, result in zip(names, runner(for_file), results, strict=True):
                error = require_equal(name, found, built_in.finished(name, result), floats, graph.is_discontinuous)
                largest = max(largest, error)

    if any(isinstance(node.op, Unpool) for node in graph.nodes):
        logger.warning("%s: in OpenVINO, set INFERENCE_PRECISION_HINT to f32; bf16 moves the unpooled maxima", origin)

    deviation = None
    if numbers == "int8" and calibration:
        samples = calibration.samples(lowered.signature, lowered.free_axes)
        with located(origin):
            pictures = Samples(*([built_in.both_forms(each)[0] for each in part] for part in samples))
            small, deviation = quantised(model, pictures)
        if deviation.tolerable:
            model = small
        else:
            logger.warning("%s: int8 would differ by %s, which is too much; writing fp32", origin, deviation)
            numbers, deviation = "fp32", None

    signature = replace(lowered.signature, inputs=graph.inputs, net=copied(lowered.signature.net))
    signature.net.model_info.CopyFrom(_for_file(built_in.remaining(info), graph.inputs, names))
    for layer in signature.net.layer:
        layer.ClearField("transform_param")  # model_info has taken it in
    onnx.helper.set_model_props(model, Metadata(signature, lowered.locality, numbers).entries())
    model.graph.name = signature.net.name or model.graph.name
    checked = [next(iter(inputs.values())).shape for inputs, _ in trials if inputs]
    ends = _axes(model.graph.input), _axes(model.graph.output)
    return Export(model.SerializeToString(), *ends, numbers, checked, largest, deviation)


def _axes(blobs: Iterable[onnx.ValueInfoProto]) -> dict[str, list[int | str]]:
    return {each.name: [axis.dim_param or axis.dim_value for axis in each.type.tensor_type.shape.dim] for each in blobs}


def _for_file(info: Message, inputs: Collection[str], outputs: Sequence[str]) -> Message:
    """`info`, changed to speak only of what the file has."""
    kept = [copied(each) for each in info.input if each.name in inputs]
    for field in ("input", "download"):
        info.ClearField(field)
    info.input.extend(kept)
    if info.output not in outputs:
        info.output = outputs[-1]
        info.ClearField("logits")
    return info
