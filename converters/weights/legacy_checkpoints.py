"""Checkpoints from before PyTorch 1.6, such as pytorch-hed's. Today's torch reads them only by running their code.

Such a file is five pickles (a magic number, a version, facts about the machine, the state, and the keys of its
storages), and then each storage as its length and its values.
"""

import pickle
from collections import OrderedDict
from io import BufferedReader
from typing import Any

import torch

from caffe_compat.converters.weights.stored import require_plausible_size

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _TensorsOnly(pickle.Unpickler):
    """Makes plain containers, and tensors that are views of `storages`, which are still to be filled."""

    def __init__(self, file: BufferedReader, file_bytes: int) -> None:
        super().__init__(file, encoding="utf-8")
        self.file_bytes, self.values = file_bytes, 0
        self.storages: dict[str, torch.Tensor] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, size, stride, *_: torch.as_strided(storage, size, stride, offset)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in _STORAGE_TYPES:
                return _STORAGE_TYPES[name]
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed")

    def persistent_load(self, pid: Any) -> torch.Tensor:
        _, dtype, key, _, length, view = pid
        if view is not None:
            raise pickle.UnpicklingError("views of storages are not read")
        if key not in self.storages:
            self.values += length
            require_plausible_size(self.values, self.file_bytes)
            self.storages[key] = torch.empty(length, dtype=dtype)
        return self.storages[key]


def load_legacy(file: BufferedReader, file_bytes: int) -> Any:
    """What `torch.save` was given. Raises UnpicklingError for any object but containers and tensors."""

    def plain() -> Any:
        return _TensorsOnly(file, file_bytes).load()

    if plain() != _MAGIC_NUMBER:
        raise ValueError("wrong magic number")
    plain(), plain()
    reader = _TensorsOnly(file, file_bytes)
    state = reader.load()
    for key in plain():
        storage = reader.storages.pop(key)
        content = storage.view(torch.uint8).numpy()
        if file.read(8) != len(storage).to_bytes(8, "little") or file.readinto(content.data) != len(content):
            raise EOFError("a tensor is incomplete")
    if reader.storages:
        raise EOFError("a tensor is missing")
    return state
