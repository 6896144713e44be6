"""Reading a mean picture."""

from pathlib import Path

import numpy as np

from caffe_compat.converters.weights.caffemodel import read_binaryproto
from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import PathLike, explained
from caffe_compat.media import Array


def read_mean(path: PathLike) -> Array:
    """float32 (C, H, W) from a binaryproto, or a .npy file of (C,), (H, W), (C, H, W) or (H, W, C), with C 1 or 3."""
    stored = _read_npy(path) if Path(path).suffix.lower() == ".npy" else read_binaryproto(path)
    mean = stored[0] if stored.ndim == 4 and len(stored) == 1 else stored
    if mean.size in (1, 3):
        mean = mean.reshape(-1, 1, 1)
    elif mean.ndim == 2:
        mean = mean[None]
    elif mean.ndim == 3 and len(mean) not in (1, 3):
        mean = mean.transpose(2, 0, 1)
    if mean.ndim != 3 or len(mean) not in (1, 3) or not mean.size or not np.isfinite(mean).all():
        raise CaffeCompatError(
            f"{path}: a mean is one picture of finite values with 1 or 3 channels, not {stored.shape}"
        )
    return np.array(mean, np.float32)


def _read_npy(path: PathLike) -> Array:
    with explained("read", path):
        try:
            return np.asarray(np.load(path, mmap_mode="r"), np.float32)  # mapped, so a false header allocates nothing
        except (ValueError, TypeError, EOFError) as error:
            raise CaffeCompatError(f"{path}: not a .npy file of plain numbers") from error
