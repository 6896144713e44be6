"""Caffemodels as pycaffe writes them: whole layers, which scripts then read through `caffe_pb2`."""

from collections.abc import Sequence

from caffe_compat.converters.weights.caffemodel import MAX_FILE_BYTES, encode_blob
from caffe_compat.converters.weights.fitting import weighted_layers, weights_of
from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import PathLike, write_bytes
from caffe_compat.net import Net
from caffe_compat.pycaffe.wiring import Node
from caffe_compat.schema.messages import pb


def save_caffemodel(path: PathLike, net: Net, nodes: Sequence[Node]) -> None:
    arrays = weights_of(net).blobs
    if sum(blob.nbytes for blobs in arrays.values() for blob in blobs) > MAX_FILE_BYTES:
        raise CaffeCompatError(f"{path}: a caffemodel holds at most 2 GB; use save_hdf5")
    weights = {layer: arrays[key] for key, layer in weighted_layers(net).items()}
    saved = pb.NetParameter(name=net.definition.proto.name)
    for node in nodes:
        layer = saved.layer.add(name=node.name, type=node.type, phase=net.state.phase)
        if node.step:
            layer.CopyFrom(node.step.layer.spec)
            for field in ("source_line", "blobs"):
                layer.ClearField(field)
            for blob in weights.get(node.step.layer, ()):
                layer.blobs.add().MergeFromString(encode_blob(blob))
        layer.bottom[:], layer.top[:] = node.bottoms, node.tops
        if tuple(node.loss_weights) != (node.step.loss_weights if node.step else (0,) * len(node.tops)):
            layer.loss_weight[:] = node.loss_weights  # a Split has taken the loss over
    write_bytes(path, saved.SerializeToString())
