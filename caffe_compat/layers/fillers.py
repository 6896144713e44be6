"""Caffe's ways to give weights their first values."""

import math

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError, suggest
from caffe_compat.schema.messages import Message, enum_name

FILLERS = ("constant", "uniform", "gaussian", "positive_unitball", "xavier", "msra", "bilinear")


def check_filler(filler: Message) -> None:
    if filler.type not in FILLERS:
        raise CaffeCompatError(f"no filler type {filler.type!r}.{suggest(filler.type, FILLERS)}")


@torch.no_grad()
def fill(blob: Tensor, filler: Message, generator: torch.Generator | None = None) -> None:
    check_filler(filler)
    match filler.type:
        case "constant":
            blob.fill_(filler.value)
        case "uniform":
            blob.uniform_(filler.min, filler.max, generator=generator)
        case "gaussian":
            blob.normal_(filler.mean, filler.std, generator=generator)
            if filler.sparse >= 0:
                blob *= torch.rand(blob.shape, generator=generator) < filler.sparse / len(blob)
        case "positive_unitball":
            rows = blob.uniform_(generator=generator).view(len(blob), -1)
            rows /= rows.sum(1, keepdim=True)
        case "xavier":
            limit = math.sqrt(3 / _fan(blob, filler))
            blob.uniform_(-limit, limit, generator=generator)
        case "msra":
            blob.normal_(0, math.sqrt(2 / _fan(blob, filler)), generator=generator)
        case "bilinear":
            if blob.ndim != 4 or blob.shape[2] != blob.shape[3]:
                raise CaffeCompatError("the bilinear filler needs a square two-dimensional kernel")
            blob.copy_(bilinear_kernel(blob.shape[3]))


def bilinear_kernel(size: int) -> Tensor:
    taps = 1 - (torch.arange(size) - (size - 1) / 2).abs() / math.ceil(size / 2)
    return torch.outer(taps, taps)


def _fan(blob: Tensor, filler: Message) -> float:
    fan_in, fan_out = (blob.numel() / size for size in (*blob.shape, 1, 1)[:2])
    return {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}[enum_name(filler, "variance_norm")]
