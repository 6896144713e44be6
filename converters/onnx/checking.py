"""Running an ONNX model beside the network that it came from."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from caffe_compat.converters.onnx.session import NotExportable, runtime, runtime_errors, session_options
from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer
from caffe_compat.layers.torch_ops import as_tuple
from caffe_compat.net import Net
from caffe_compat.schema.messages import Message
from caffe_compat.schema.shapes import Shape, show_shape
from caffe_compat.schema.signature import Blobs
from caffe_compat.tf32 import without_tf32
from caffe_compat.threads import keep_after_fork

_PURPOSE = "Checking an export"
# As a share of an output's largest value, or of 1 if that is less.
TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2}
# A layer such as ArgMax or unpooling turns a rounding error into another answer, at a few places.
_OUTLIERS = 0.01


class Runner:
    """A model on ONNX Runtime's CPU provider."""

    def __init__(self, model: bytes) -> None:
        with runtime_errors("ONNX Runtime cannot load the export", NotExportable):
            options = session_options(_PURPOSE)
            self._session = runtime(_PURPOSE).InferenceSession(model, options, providers=["CPUExecutionProvider"])
        keep_after_fork(self._session)

    def __call__(self, inputs: Blobs) -> list[NDArray[Any]]:
        sizes = ", ".join(show_shape(blob.shape) for blob in inputs.values())
        with runtime_errors(f"the export fails in ONNX Runtime at {sizes}", NotExportable):
            return list(self._session.run(None, dict(inputs)))


def run_net(net: Net, inputs: Blobs, outputs: Sequence[str]) -> list[NDArray[Any]]:
    """The network's own results. Its statistics are as before afterwards."""
    device = next((blob.device for blob in net.parameters()), None)
    statistics = [step.layer.blobs[index] for step in net.steps for index in step.layer.statistics]
    with torch.no_grad(), without_tf32(device or "cpu"):
        saved = [blob.clone() for blob in statistics]
        try:
            net.forget()
            tops = net.run({name: torch.tensor(blob, device=device) for name, blob in inputs.items()}, outputs)
        finally:
            net.forget()
            for blob, before in zip(statistics, saved, strict=True):
                blob.copy_(before)
    return [top.detach().float().cpu().numpy() for top in tops.values()]


def require_half_range(net: Net, inputs: Blobs, outputs: Sequence[str]) -> None:
    """A CPU computes an fp16 model largely in fp32, so only a GPU would show that a blob overflows."""

    def check(layer: Layer, bottoms: object, tops: Any) -> None:
        if (first := as_tuple(tops)[0]).numel() and (largest := first.abs().max()) > torch.finfo(torch.float16).max:
            raise NotExportable(f"its values reach {largest:.2g}, which fp16 cannot hold")

    with ExitStack() as hooks:
        for step in net.steps:
            hooks.enter_context(step.layer.register_forward_hook(check))
        run_net(net, inputs, outputs)


def trial(
    net: Net, shapes: Mapping[str, Shape], outputs: Sequence[str], info: Message
) -> tuple[Blobs, list[NDArray[Any]]]:
    """Seeded inputs that the network accepts, and its results for them."""
    *hopeful, last = _random_inputs(shapes, info)
    for inputs in hopeful:
        try:
            results = run_net(net, inputs, outputs)
        except CaffeCompatError:
            continue
        if all(np.isfinite(result).all() for result in results):
            return inputs, results
    return last, run_net(net, last, outputs)


def _random_inputs(shapes: Mapping[str, Shape], info: Message) -> Iterator[Blobs]:
    """First values of a realistic size; then, for labels and indices, zeros and ones."""
    rng = np.random.default_rng(0)
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    for each in info.input:
        if each.name in inputs and each.mean:  # a picture
            inputs[each.name] *= 60 * np.float32(each.scale or 1).mean()
    yield {name: np.asarray(blob) for name, blob in inputs.items()}
    yield {name: np.asarray(rng.integers(0, 2, shape), np.float32) for name, shape in shapes.items()}


def require_equal(name: str, found: NDArray[Any], expected: NDArray[Any], numbers: str, may_jump: bool) -> float:
    """The largest difference, unless it is more than rounding explains."""
    if found.shape != expected.shape:
        shapes = f"{show_shape(found.shape)} in the export, but {show_shape(expected.shape)} in the network"
        raise NotExportable(f"{name!r} is {shapes}. If a layer cannot take free sizes, fix them with --shape")
    finite = np.isfinite(expected)
    errors = np.nan_to_num(np.abs(found[finite] - expected[finite]), nan=np.inf)
    allowed = TOLERANCES[numbers] * np.abs(expected[finite]).max(initial=1)
    if np.count_nonzero(errors > allowed) > _OUTLIERS * may_jump * errors.size:
        raise NotExportable(f"{name!r} differs by {errors.max():.2g} between the {numbers} export and the network")
    return float(errors.max(initial=0))
