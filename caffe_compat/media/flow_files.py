"""Flow files: Middlebury's .flo, .pfm and KITTI's 16-bit PNG. In memory, unknown flow is NaN."""

import re
import struct
from pathlib import Path

import cv2
import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import PathLike, read_bytes, write_bytes
from caffe_compat.media import MAX_PIXELS, UNKNOWN_FLOW, Array, Flow
from caffe_compat.media.images import image_size, write_image

FLOW_SUFFIXES = (".flo", ".pfm", ".png")

_FLO_HEADER = struct.Struct("<4sii")
_FLO_MAGIC = b"PIEH"
_PFM_HEADER = re.compile(rb"P([Ff])\s+(\d{1,10})\s+(\d{1,10})\s+([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?) *\r?\n")
_KITTI_ZERO, _KITTI_STEPS = 2**15, 64
_MAX_BYTES = 12 * MAX_PIXELS


def read_flow(path: PathLike) -> Flow:
    suffix = _suffix(path)
    if suffix == ".png":
        return _read_kitti(path)
    flow = _read_flo(path) if suffix == ".flo" else read_pfm(path)
    if flow.ndim != 3:
        raise CaffeCompatError(f"{path}: this PFM file has one channel, so it holds no flow")
    flow = np.ascontiguousarray(flow[..., :2])
    with np.errstate(invalid="ignore"):
        known = np.abs(flow) <= UNKNOWN_FLOW
    if not known.all():
        flow[~(known[..., 0] & known[..., 1])] = np.nan
    return flow


def write_flow(path: PathLike, flow: Array) -> None:
    """Write (H, W, 2) flow, atomically, in the format that the suffix names."""
    suffix = _suffix(path)
    height, width, _ = flow.shape
    known = np.isfinite(flow[..., :1]) & np.isfinite(flow[..., 1:])
    if suffix == ".flo":
        values = np.where(known, flow, 10 * UNKNOWN_FLOW).astype("<f4")
        write_bytes(path, _FLO_HEADER.pack(_FLO_MAGIC, width, height) + values.tobytes())
    elif suffix == ".pfm":
        values = np.dstack([flow, np.zeros((height, width), np.float32)])[::-1].astype("<f4")
        write_bytes(path, f"PF\n{width} {height}\n-1.0\n".encode() + values.tobytes())
    else:
        steps = np.rint(np.where(known, flow, 0) * _KITTI_STEPS) + _KITTI_ZERO
        if steps.min() < 0 or steps.max() > 65535:
            raise CaffeCompatError(f"{path}: KITTI's PNG cannot hold flow of 512 pixels or more; use .flo")
        write_image(path, np.dstack([steps, known]).astype(np.uint16))


def read_pfm(path: PathLike) -> Array:
    """A PFM file as float32 (H, W) or (H, W, 3), top row first."""
    content = read_bytes(path, _MAX_BYTES)
    header = _PFM_HEADER.match(content[:256])
    if not header:
        raise CaffeCompatError(f"{path}: not a PFM file: it should start with PF or Pf, a size and a scale")
    shape = (int(header[3]), int(header[2]), *([3] if header[1] == b"F" else []))
    byte_order = "<" if float(header[4]) < 0 else ">"
    return _floats(path, content, header.end(), shape, byte_order)[::-1].astype(np.float32)


def _suffix(path: PathLike) -> str:
    suffix = Path(path).suffix.lower()
    if suffix not in FLOW_SUFFIXES:
        raise CaffeCompatError(f"{path}: a flow file's name ends in .flo, .pfm or (for KITTI's format) .png")
    return suffix


def _read_flo(path: PathLike) -> Flow:
    content = read_bytes(path, _MAX_BYTES)
    if len(content) < _FLO_HEADER.size or not content.startswith(_FLO_MAGIC):
        raise CaffeCompatError(f"{path}: not a .flo file: it should start with PIEH and a size")
    _, width, height = _FLO_HEADER.unpack_from(content)
    return _floats(path, content, _FLO_HEADER.size, (height, width, 2), "<").astype(np.float32)


def _floats(path: PathLike, content: bytes, start: int, shape: tuple[int, ...], byte_order: str) -> Array:
    height, width, *channels = shape
    if min(shape) < 1 or 4 * height * width * max(channels, default=1) != len(content) - start:
        raise CaffeCompatError(
            f"{path}: damaged or cut short: its header says {width}x{height}, but {len(content) - start:,} bytes follow"
        )
    return np.frombuffer(content, f"{byte_order}f4", offset=start).reshape(shape)


def _read_kitti(path: PathLike) -> Flow:
    image_size(path)  # refuses absurd sizes before OpenCV, which alone reads 16-bit colour, allocates them
    stored = cv2.imdecode(np.frombuffer(read_bytes(path), np.uint8), cv2.IMREAD_UNCHANGED)
    if stored is None or stored.dtype != np.uint16 or stored.shape[2:] != (3,):
        raise CaffeCompatError(f"{path}: not flow in KITTI's format, which is a PNG of three 16-bit channels")
    flow = np.ascontiguousarray(stored[..., :0:-1], np.float32)
    flow -= _KITTI_ZERO
    flow /= _KITTI_STEPS
    flow[stored[..., 0] == 0] = np.nan
    return flow
