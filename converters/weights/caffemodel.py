"""Caffe's binary files, of any age and fork. Only layer names, types and blobs are read."""

import codecs
import math
import re

import numpy as np
from google.protobuf.message import DecodeError

from caffe_compat.converters.weights.stored import Blob, Weights, layer_keys
from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.files import PathLike, read_bytes, write_bytes
from caffe_compat.schema.messages import Message, pb

MAX_FILE_BYTES = 2**31 - 1  # protobuf's limit, and so Caffe's
# By the numbers that NVCaffe and OpenCV's shrinkCaffeModel give them.
_RAW_TYPES = {0: "<f8", 1: "<f4", 2: "<f2"}


def decode_blob(serialised: bytes) -> Blob:
    """A serialised BlobProto as an array. A legacy blob has four axes."""
    blob = pb.PackedBlob.FromString(serialised)
    if blob.data:
        raw = b"".join(blob.data)
        values = np.frombuffer(raw, "<f4", len(raw) // 4)
    elif blob.raw_data:
        if blob.raw_data_type not in _RAW_TYPES:
            raise CaffeCompatError(f"a blob's raw type is {blob.raw_data_type}, which is no kind of float")
        kind = np.dtype(_RAW_TYPES[blob.raw_data_type])
        values = np.frombuffer(blob.raw_data, kind, len(blob.raw_data) // kind.itemsize).astype(np.float32, copy=False)
    else:
        full = pb.BlobProto.FromString(serialised)
        values = np.array(full.data or full.double_data, np.float32)
    legacy = ("num", "channels", "height", "width")
    shape = [getattr(blob, name) for name in legacy] if any(map(blob.HasField, legacy)) else list(blob.shape.dim)
    if math.prod(shape) != values.size or min(shape, default=1) < 1 or len(shape) > 32:
        raise CaffeCompatError(f"a blob of shape {shape[:32]} holds {values.size} values; the file is damaged")
    return values.reshape(shape)


def encode_blob(blob: Blob) -> bytes:
    packed = pb.PackedBlob(shape={"dim": blob.shape}, data=[blob.astype("<f4").tobytes()])
    return bytes(packed.SerializeToString())


def read_caffemodel(path: PathLike) -> Weights:
    content = read_bytes(path, MAX_FILE_BYTES)
    start, size = content[:4096], len(content)
    with located(path):
        try:
            net = pb.StoredNet.FromString(content)
            del content
            layers = [*net.layer, *(old.layer if old.HasField("layer") else old for old in net.layers)]
            if not layers:
                raise DecodeError
            stored = [layer for layer in layers if layer.blobs]
            keys = layer_keys(_text(layer.name) for layer in stored)
            blobs = {key: _decode_layer(key, layer) for key, layer in zip(keys, stored, strict=True)}
        except DecodeError:
            refuse_stand_ins(start)
            raise CaffeCompatError(
                f"not a caffemodel, or one that is cut short or damaged ({size:,} bytes); copy or download it again"
            ) from None
    return Weights(blobs, str(path), {_text(layer.name): _text(layer.type) for layer in net.layer})


def write_caffemodel(path: PathLike, weights: Weights, name: str = "") -> None:
    net = pb.StoredNet(name=name.encode())
    for key, blobs in weights.blobs.items():
        first = re.sub(r"#\d+$", "", key)
        layer_name = first if first in weights.blobs else key
        kind = weights.types.get(layer_name, "")
        if not all(blob.size for blob in blobs):
            raise CaffeCompatError(f"{path}: layer {key!r} shares a blob with another layer; give --model to say which")
        net.layer.add(name=layer_name.encode(), type=kind.encode(), blobs=map(encode_blob, blobs))
    for layer_name, kind in weights.types.items():
        if layer_name not in weights.blobs:
            net.layer.add(name=layer_name.encode(), type=kind.encode())
    if sum(blob.nbytes for blobs in weights.blobs.values() for blob in blobs) > MAX_FILE_BYTES:
        raise CaffeCompatError(f"{path}: a caffemodel holds at most 2 GB; write .safetensors instead")
    write_bytes(path, net.SerializeToString())


def read_binaryproto(path: PathLike) -> Blob:
    """A file of one blob, such as a mean picture."""
    content = read_bytes(path, MAX_FILE_BYTES)
    with located(path):
        try:
            return decode_blob(content)
        except DecodeError:
            raise CaffeCompatError("not a binaryproto file, or a damaged one") from None


def _text(name: bytes) -> str:
    return name.decode(errors="replace")


def _decode_layer(key: str, layer: Message) -> list[Blob]:
    with located(f"layer {key!r}"):
        return [decode_blob(blob) for blob in layer.blobs]


def refuse_stand_ins(start: bytes) -> None:
    """Name what people commonly have in place of weights, given the file's first bytes."""
    start = start.removeprefix(codecs.BOM_UTF8).lstrip()
    if not start:
        raise CaffeCompatError("the file is empty")
    if start.startswith(b"version https://git-lfs"):
        raise CaffeCompatError("this is a Git LFS pointer, not the weights; fetch them with `git lfs pull`")
    if re.match(rb"<[!?a-zA-Z][ -~]{3}", start):
        raise CaffeCompatError("this is a web page, not the weights; download the raw file")
    if re.search(rb"\blayers?\s*\{", start):
        raise CaffeCompatError("this is a prototxt, but weights are expected here. Are the two swapped?")
