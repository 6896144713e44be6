"""Caffe's ways to give weights their first values."""

import math
from collections.abc import Sequence

import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from caffe_compat.errors import CaffeCompatError, suggest
from caffe_compat.files import read_bytes
from caffe_compat.schema.messages import Message, enum_name, pb

BILINEAR = ("bilinear", "legacy_bilinear")
FILLERS = ("constant", "uniform", "gaussian", "positive_unitball", "xavier", "msra", "diagonal", *BILINEAR)


def check_filler(filler: Message | Tensor, shape: Sequence[int]) -> None:
    if isinstance(filler, Tensor):
        return
    if filler.type not in FILLERS:
        raise CaffeCompatError(f"no filler type {filler.type!r}.{suggest(filler.type, FILLERS)}")
    if filler.sparse != -1 and (filler.type != "gaussian" or filler.sparse < 0):
        raise CaffeCompatError("a filler's sparse is a count from 0 up, and only for the type gaussian")
    if filler.type in BILINEAR and (len(shape) != 4 or shape[2] != shape[3]):
        raise CaffeCompatError("the bilinear filler needs a square two-dimensional kernel")
    if filler.type == "diagonal" and len(shape) < 2:
        raise CaffeCompatError("the diagonal filler needs a blob of at least two axes")
    if (filler.type == "uniform" and not filler.min <= filler.max) or (filler.type == "gaussian" and filler.std < 0):
        raise CaffeCompatError("a filler's min must not be above its max, nor its std below 0")


def can_fill(filler: Message | Tensor, shape: Sequence[int]) -> bool:
    try:
        check_filler(filler, shape)
    except CaffeCompatError:
        return False
    return True


@torch.no_grad()
def fill(blob: Tensor, filler: Message | Tensor, generator: torch.Generator | None = None) -> None:
    """Set `blob` from a FillerParameter, or to given values."""
    check_filler(filler, blob.shape)
    if isinstance(filler, Tensor):
        blob.copy_(filler.reshape(blob.shape))
        return
    rows = (*blob.shape, 1)[0]
    match filler.type:
        case "constant":
            blob.fill_(filler.value)
        case "uniform":
            blob.uniform_(filler.min, filler.max, generator=generator)
        case "gaussian":
            blob.normal_(filler.mean, filler.std, generator=generator)
            if filler.sparse >= 0:
                blob *= torch.empty_like(blob).uniform_(generator=generator) < filler.sparse / rows
        case "positive_unitball":
            sums = blob.uniform_(generator=generator).reshape(rows, -1).sum(1)
            blob /= sums.reshape((rows, *[1] * blob.ndim)[: blob.ndim])
        case "xavier":
            limit = math.sqrt(3 / _fan(blob, filler))
            blob.uniform_(-limit, limit, generator=generator)
        case "msra":
            blob.normal_(0, math.sqrt(2 / _fan(blob, filler)), generator=generator)
        case "diagonal":  # the FlowNet fork's: filter n reads channel n alone
            blob.zero_()
            for index in range(min(blob.shape[:2])):
                blob[index, index] = filler.diag_val[index] if index < len(filler.diag_val) else 1
        case _:
            blob.copy_(bilinear_kernel(blob.shape[3], legacy=filler.type == "legacy_bilinear"))


def read_blob(path: str) -> Tensor:
    """The values in a binaryproto file that a layer's settings name."""
    try:
        blob = pb.BlobProto.FromString(read_bytes(path, 1 << 26))
        shape = tuple(blob.shape.dim) or (blob.num, blob.channels, blob.height, blob.width)
        return torch.tensor(blob.data or blob.double_data).reshape(shape)
    except DecodeError, RuntimeError:
        raise CaffeCompatError(f"{path}: not a binaryproto file, or a damaged one") from None


def bilinear_kernel(size: int, legacy: bool = False) -> Tensor:
    """Up to Caffe 1.0 the peak was off centre for the sizes 2, 3, 6, 7, 10 and so on."""
    reach = math.ceil(size / 2)
    centre = (2 * reach - 1 - reach % 2) / 2 if legacy else (size - 1) / 2
    taps = 1 - (torch.arange(size) - centre).abs() / reach
    return torch.outer(taps, taps)


def _fan(blob: Tensor, filler: Message) -> float:
    fan_in, fan_out = (blob.numel() / size for size in (*blob.shape, 1, 1)[:2])
    return {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}[enum_name(filler, "variance_norm")]
