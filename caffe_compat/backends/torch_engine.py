"""The torch back end: for GPUs, and on a CPU for what the others cannot run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caffe_compat.backends.base import Engine
from caffe_compat.backends.cuda_graphs import ForwardReplayer
from caffe_compat.backends.devices import processor_features
from caffe_compat.backends.out_of_memory import out_of_memory_explained
from caffe_compat.backends.tensor_cores import TensorCoreConvolution
from caffe_compat.backends.tiling import Results
from caffe_compat.converters.onnx.metadata import Metadata
from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.graph import ops
from caffe_compat.graph.graph import Graph, Node, Program
from caffe_compat.layers import torch_ops
from caffe_compat.layers.base import channels_last
from caffe_compat.schema.signature import Blobs
from caffe_compat.tf32 import without_tf32
from caffe_compat.threads import ProcessLock

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# cuDNN's settings belong to the process, so engines take turns on the GPUs.
_GPU_LOCK = ProcessLock()
_ADVICE = "free some, or use smaller pictures or --device cpu"


class TorchEngine(Engine):
    """Runs a graph channels-last, with its convolutions in the type that `metadata.numbers` names."""

    def __init__(self, graph: Graph, metadata: Metadata, device: str = "cpu") -> None:
        # A layer's shapes may depend on values. Each operation then checks its own inputs as they come.
        super().__init__(metadata, "torch", device, None if graph.opaque else graph)
        self._device, self._dtype = torch.device(device), DTYPES[metadata.numbers]
        self._layers = [layer for _, layer in graph.opaque]
        self._lock = ProcessLock() if device == "cpu" else _GPU_LOCK
        with out_of_memory_explained(_ADVICE):
            self.program: Callable[[Mapping[str, Tensor]], dict[str, Tensor]] = Program(graph, self._function)
        self.replayer: ForwardReplayer | None = None
        if device != "cpu":
            # The cap keeps every blob under the 2**31 values that cuDNN's fast kernels can index.
            self.memory_budget = min(torch.cuda.get_device_properties(self._device).total_memory // 6, 4 << 30)
            if all(layer.can_replay() for layer in self._layers) and not any(
                each.op.sizes_vary for each in graph.nodes
            ):
                self.replayer = ForwardReplayer(self.run_tensors, self._device)

    def run_whole(self, blobs: Blobs) -> Results:
        # Whole numbers of one byte cross to the GPU as they are.
        inputs = {
            name: torch.from_numpy(np.require(blob, blob.dtype if blob.itemsize == 1 else np.float32, ["C", "W"]))
            for name, blob in blobs.items()
        }
        with self._lock, torch.no_grad(), out_of_memory_explained(_ADVICE):
            results = self.replayer.run(inputs) if self.replayer else None
            if results is None:
                tops = self.run_tensors({name: blob.to(self._device) for name, blob in inputs.items()})
                results = {name: top.to("cpu", copy=True) for name, top in tops.items()}
        return {name: result.numpy() for name, result in results.items()}

    def run_tensors(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From tensors on the device to float32 tensors on the device."""
        for layer in self._layers:
            layer.forget()
        with without_tf32(self.device), self._tuning():
            tops = self.program({name: blob.float() for name, blob in inputs.items()})
        return {name: top.float().contiguous() for name, top in tops.items()}

    @contextmanager
    def _tuning(self) -> Iterator[None]:
        """Only a size that is about to be recorded is worth cuDNN's search for algorithms."""
        cudnn = torch.backends.cudnn
        before = cudnn.benchmark
        cudnn.benchmark = before if self.device == "cpu" else bool(self.replayer and self.replayer.recording)
        try:
            yield
        finally:
            cudnn.benchmark = before

    def _function(self, node: Node) -> Callable[..., Any]:
        if isinstance(node.op, ops.Opaque):
            return partial(_run_layer, node.op.layer.to(self._device), node.origin)
        dtype = self._dtype if node.op.precision == "reduced" else torch.float32
        op = node.op.with_arrays(lambda values: channels_last(torch.tensor(values).to(self._device, dtype)))
        run: Callable[..., Any] = partial(torch_ops.run, op)
        if isinstance(op, ops.Conv) and op.groups == 1 and dtype == torch.float16:
            run = TensorCoreConvolution(op)

        def function(*inputs: Tensor) -> Any:
            if self._layers:
                with located(node.origin):
                    op.shapes(*(tuple(x.shape) for x in inputs))
            return run(*[channels_last(x.to(dtype)) for x in inputs]) if op.precision == "reduced" else run(*inputs)

        return function


def _run_layer(layer: Any, origin: str, *inputs: Tensor) -> tuple[Tensor, ...]:
    with located(origin):
        try:
            # Users' layers may count on the usual memory order.
            return torch_ops.as_tuple(layer(*[x.float().contiguous() for x in inputs]))
        except (RuntimeError, IndexError) as error:
            raise CaffeCompatError(str(error).partition("\n")[0]) from error


def on_arrays(node: Node) -> Callable[..., list[Any]]:
    """The node as a function of NumPy arrays, for a back end that lacks its operation."""
    op = node.op.with_arrays(torch.tensor)
    run = partial(_run_layer, op.layer, node.origin) if isinstance(op, ops.Opaque) else partial(torch_ops.run, op)

    @torch.no_grad()
    def function(*inputs: Any) -> list[Any]:
        # Copies, as a layer may write to its bottoms or keep its tops.
        return [
            top.float().numpy().copy()
            for top in torch_ops.as_tuple(run(*(torch.from_numpy(np.array(x)) for x in inputs)))
        ]

    return function


def fast_numbers(device: str) -> str:
    """The quickest type that torch has for a device. Where bf16 is emulated, it is slower than fp32."""
    if device != "cpu":
        return "fp16"
    return "bf16" if "avx512bf16" in processor_features() else "fp32"
