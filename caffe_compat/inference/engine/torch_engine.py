"""The torch back end: for GPUs, and on a CPU for what the others cannot run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from caffe_compat.converters.onnx_metadata import Metadata
from caffe_compat.errors import CaffeCompatError
from caffe_compat.inference.engine.base import Engine
from caffe_compat.inference.engine.cuda_graphs import Replayer
from caffe_compat.inference.engine.devices import processor_features
from caffe_compat.inference.engine.tiling import Results
from caffe_compat.inference.engine.torch_ops import TorchFunctions
from caffe_compat.rewrites.graph import Graph, Program
from caffe_compat.schema.signature import Blobs
from caffe_compat.threads import ProcessLock

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# cuDNN's settings belong to the process, so engines take turns on the GPUs.
_GPU_LOCK = ProcessLock()


class TorchEngine(Engine):
    """Runs a graph in the type that `metadata.numbers` names."""

    def __init__(self, graph: Graph, metadata: Metadata, device: str = "cpu") -> None:
        super().__init__(metadata, "torch", device)
        self._device, self._dtype = torch.device(device), DTYPES[metadata.numbers]
        self._layers = [layer for _, layer in graph.opaque]
        self._check_shapes = lru_cache(64)(lambda shapes: graph.shapes(dict(shapes)))
        self._lock = ProcessLock() if device == "cpu" else _GPU_LOCK
        with _out_of_memory_explained(device):
            self.program: Callable[[Mapping[str, Tensor]], dict[str, Tensor]] = Program(
                graph, TorchFunctions(self._device, self._dtype)
            )
        self.replayer: Replayer | None = None
        if device != "cpu":
            # The cap keeps every blob under the 2**31 values that cuDNN's fast kernels can index.
            self.memory_budget = min(torch.cuda.get_device_properties(self._device).total_memory // 6, 4 << 30)
            # A recording repeats kernels, but not whatever else a layer's Python may do.
            self.replayer = None if self._layers else Replayer(self.run_tensors, self._device)

    def run_whole(self, blobs: Blobs) -> Results:
        # Whole numbers of one byte cross to the GPU as they are.
        inputs = {
            name: torch.from_numpy(np.require(blob, blob.dtype if blob.itemsize == 1 else np.float32, ["C", "W"]))
            for name, blob in blobs.items()
        }
        with self._lock, torch.no_grad(), _out_of_memory_explained(self.device):
            if not self._layers:  # a layer's shapes may depend on values, and it reports its own faults
                self._check_shapes(tuple((name, blob.shape) for name, blob in blobs.items()))
            results = self.replayer.run(inputs) if self.replayer else None
            if results is None:
                tops = self.run_tensors({name: blob.to(self._device) for name, blob in inputs.items()})
                results = {name: top.to("cpu", copy=True) for name, top in tops.items()}
        return {name: result.numpy() for name, result in results.items()}

    def run_tensors(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From tensors on the device to float32 tensors on the device."""
        for layer in self._layers:
            layer.forget()
        dtype = torch.float32 if self._layers else self._dtype
        with self._arithmetic():
            try:
                tops = self.program({name: blob.to(dtype) for name, blob in inputs.items()})
            except RuntimeError as error:
                if not self._layers or isinstance(error, torch.OutOfMemoryError):
                    raise
                raise CaffeCompatError(f"cannot run at this size: {str(error).splitlines()[0]}") from error
        return {name: top.to(torch.float32).contiguous() for name, top in tops.items()}

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        """fp32 is never TF32, whatever the process has chosen. Only a size to be recorded is worth tuning."""
        if self.device == "cpu":
            yield
            return
        cudnn: Any = torch.backends.cudnn
        tune = self.replayer is not None and self.replayer.recording
        settings: list[tuple[object, str, object]] = [(cudnn, "benchmark", tune)]
        if self.numbers == "fp32":
            settings += [(each, "fp32_precision", "ieee") for each in (cudnn.conv, torch.backends.cuda.matmul)]
        with ExitStack() as restoring:
            for owner, name, value in settings:
                restoring.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            yield


def fast_numbers(device: str) -> str:
    """The quickest type that torch has for a device. Where bf16 is emulated, it is slower than fp32."""
    if device != "cpu":
        return "fp16"
    return "bf16" if "avx512bf16" in processor_features() else "fp32"


@contextmanager
def _out_of_memory_explained(device: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise CaffeCompatError(f"{device} is out of memory; free some, or use --device cpu") from error
