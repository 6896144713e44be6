"""PyTorch's two kinds of file: safetensors, and checkpoints, which are read without running their code."""

import io
import json
import pickle
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from caffe_compat.converters.weights.layouts import State, from_state, to_state
from caffe_compat.converters.weights.stored import Weights, require_plausible_size
from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.files import PathLike, explained, write_bytes

# The metadata entry of our own files: JSON with the layers' order and types.
_LISTING = "caffe_compat"
# Where training scripts put the state dict inside a checkpoint.
_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")


def read_safetensors(path: PathLike) -> Weights:
    from safetensors import SafetensorError, safe_open

    with explained("read", path), located(path):
        try:
            with safe_open(path, "pt") as file:
                tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
                listing = (file.metadata() or {}).get(_LISTING)
        except (SafetensorError, RuntimeError) as error:
            raise CaffeCompatError(f"this safetensors file is cut short or damaged ({error})") from None
        return _weights(path, tensors, listing)


def read_checkpoint(path: PathLike) -> Weights:
    import torch

    from caffe_compat.converters.weights.legacy_checkpoints import load_legacy

    with located(path):
        try:
            with warnings.catch_warnings(action="ignore"), Path(path).open("rb") as file:
                if file.peek(2)[:2] == b"PK":
                    with zipfile.ZipFile(path) as archive:
                        unpacked = sum(entry.file_size for entry in archive.infolist())
                    require_plausible_size(unpacked // 4, Path(path).stat().st_size)
                    state = torch.load(file, map_location="cpu", weights_only=True)
                else:
                    state = load_legacy(file, Path(path).stat().st_size)
        except CaffeCompatError:
            raise
        except pickle.UnpicklingError:
            raise CaffeCompatError(
                "this checkpoint is damaged, or holds Python objects, which could run code and so are never loaded; "
                "save `model.state_dict()` alone"
            ) from None
        except Exception as error:  # torch reports damage as almost any kind of error
            cause = str(error).partition("\n")[0][:120]
            raise CaffeCompatError(f"not a PyTorch state dict, or one that is cut short or damaged ({cause})") from None
        if not isinstance(state, Mapping):
            raise CaffeCompatError(f"expected a state dict, but it holds a {type(state).__name__}")
        state = next((state[key] for key in _WRAPPERS if isinstance(state.get(key), Mapping)), state)
        metadata = getattr(state, "_metadata", None)
        tensors = {str(key): value for key, value in state.items() if isinstance(value, torch.Tensor)}
        return _weights(path, tensors, metadata.get(_LISTING) if isinstance(metadata, Mapping) else None)


def write_safetensors(path: PathLike, weights: Weights, layout: str = "caffe") -> None:
    from safetensors.numpy import save

    write_bytes(path, save(_state(path, weights, layout), {"format": "pt"} | _metadata(weights, layout)))


def write_checkpoint(path: PathLike, weights: Weights, layout: str = "caffe") -> None:
    import torch

    state: Any = OrderedDict((key, torch.tensor(blob)) for key, blob in _state(path, weights, layout).items())
    state._metadata = _metadata(weights, layout)  # where torch keeps what is not a tensor
    torch.save(state, content := io.BytesIO())
    write_bytes(path, content.getvalue())


def _state(path: PathLike, weights: Weights, layout: str) -> State:
    with located(path):
        return {key: np.asarray(blob, order="C") for key, blob in to_state(weights, layout).items()}


def _metadata(weights: Weights, layout: str) -> dict[str, str]:
    return {_LISTING: json.dumps({"order": list(weights.blobs), "types": weights.types})} if layout == "caffe" else {}


def _weights(path: PathLike, tensors: Mapping[str, Any], listing: Any) -> Weights:
    import torch

    require_plausible_size(sum(tensor.numel() for tensor in tensors.values()), Path(path).stat().st_size)
    state = {}
    for key, tensor in tensors.items():
        if key.endswith("num_batches_tracked"):
            continue
        if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_meta:
            raise CaffeCompatError(f"{key!r} is not a plain tensor of floats ({tensor.dtype}, {tensor.layout})")
        state[key] = tensor.detach().float().numpy()
    if not state and listing is None:
        raise CaffeCompatError("there are no tensors in it")
    weights = from_state(state, "caffe" if listing is not None else None)
    weights.origin = str(path)
    if listing is not None:
        try:
            listed = json.loads(listing)
            weights.types = {str(name): str(kind) for name, kind in listed["types"].items()}
            weights.blobs = {key: weights.blobs[key] for key in listed["order"] if key in weights.blobs} | weights.blobs
        except ValueError, KeyError, TypeError, AttributeError, RecursionError:
            raise CaffeCompatError("its list of layers is damaged") from None
    return weights
