"""Networks of different kinds, as their authors published them, and the files that each runner needs for them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks.peers import scene
from benchmarks.timing import shared
from caffe_compat.converters.onnx.model import build_model
from caffe_compat.converters.weights.fitting import weights_of
from caffe_compat.converters.weights.formats import write_weights
from caffe_compat.converters.weights.stored import Weights
from caffe_compat.graph.ops.convolution import Linear
from caffe_compat.graph.passes import optimised
from caffe_compat.inference.network import calibration
from caffe_compat.layers.torch_ops import as_tuple
from caffe_compat.loading import build_net
from caffe_compat.lowering import analyse
from caffe_compat.models import ModelSource
from caffe_compat.schema.signature import Signature


@dataclass(frozen=True)
class Case:
    size: tuple[int, int]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Network:
    """`model` is a built-in name or a public prototxt. Its weights are seeded, unless it has its own."""

    model: str
    small: Case
    large: Case
    # The class that takes it from one picture to its result, if there is one.
    interface: str | None

    def source(self, folder: Path) -> ModelSource:
        is_public = ".prototxt" in self.model
        model = shared(f"caffe/wild/{self.model}") if is_public else self.model
        if is_public and model.with_suffix(".caffemodel").exists():
            return ModelSource.find(model, model.with_suffix(".caffemodel"))
        if not is_public and ModelSource.find(model).weights:
            return ModelSource.find(model)
        write_weights(folder / "seeded.caffemodel", _seeded(ModelSource.find(model, random_weights=True), self.small))
        return ModelSource.find(model, folder / "seeded.caffemodel")


def _seeded(source: ModelSource, case: Case) -> Weights:
    """Random filters, scaled to give values of a size that trained ones give. Else `fast` would rightly be refused."""
    net = build_net(source)[0]

    def rescale(layer, _, tops):
        (top,) = as_tuple(tops)
        gain = 1 / float(top.std()) if top.std() else 1
        for blob in layer.blobs:
            blob *= gain
        return top * gain

    for step in net.steps:
        if step.layer.spec.type in ("Convolution", "InnerProduct"):
            step.layer.register_forward_hook(rescale)
    with torch.no_grad():
        blobs = photo_blobs(source, analyse(build_net(source)[0], list(case.outputs)).signature, case.size, 1)
        net.run({name: torch.from_numpy(blob) for name, blob in blobs.items()}, case.outputs)
    return weights_of(net)


def _network(model, small, large, *outputs, features=None, interface="Predictor") -> Network:
    """A classifier takes one size only, so at the large one it stops at its last `features`."""
    return Network(model, Case(small, outputs), Case(large, (features,) if features else outputs), interface)


_IMAGENET, _LARGER = (224, 224), (384, 512)
NETWORKS = {
    "AlexNet": _network(
        "BVLC+caffe/models/bvlc_alexnet/deploy.prototxt", (227, 227), _LARGER, "prob", features="pool5"
    ),
    "SqueezeNet 1.1": _network("forresti+SqueezeNet/SqueezeNet_v1.1/deploy.prototxt", (227, 227), _LARGER, "prob"),
    "GoogLeNet": _network(
        "BVLC+caffe/models/bvlc_googlenet/deploy.prototxt", _IMAGENET, _LARGER, "prob", features="inception_5b/output"
    ),
    "ResNet-50": _network(
        "KaimingHe+deep-residual-networks/prototxt/ResNet-50-deploy.prototxt",
        _IMAGENET,
        _LARGER,
        "prob",
        features="res5c",
    ),
    "DenseNet-121": _network("shicai+DenseNet-Caffe/DenseNet_121.prototxt", _IMAGENET, _LARGER, "fc6"),
    "MobileNet": _network("shicai+MobileNet-Caffe/mobilenet_deploy.prototxt", _IMAGENET, _LARGER, "prob"),
    "MobileNet-SSD": _network("chuanqi305+MobileNet-SSD/deploy.prototxt", (300, 300), _LARGER, "detection_out"),
    "RFB-320": _network(
        "Linzaer+Ultra-Light-Fast-Generic-Face-Detector-1MB/caffe/model/RFB-320/RFB-320.prototxt",
        *((240, 320), (480, 640), "scores", "boxes"),
        interface=None,
    ),
    "SegNet-Basic": _network("segnet/basic", (96, 128), (176, 240), "prob", interface=None),
    "FlowNet2-S": _network(
        "cdancette+flownet-tools/models/FlowNet2-S/FlowNet2-S_deploy.prototxt.template",
        *((128, 192), (256, 384), "predict_flow_final"),
        interface=None,
    ),
    "HED": _network("hed", (64, 64), (161, 241), "sigmoid-fuse", interface="Detector"),
    "edges": _network("edges", (96, 128), (481, 641), "edges", interface="Detector"),
    "motion": _network("motion", (128, 192), (360, 480), "boundaries", interface=None),
}


def exported(source: ModelSource, case: Case, path: Path) -> int:
    """Write our ONNX export. Gives the multiply-adds that the network's definition takes for one sample."""
    lowered = analyse(build_net(source)[0], list(case.outputs))
    graph = optimised(lowered.graph, portable=True)
    path.write_bytes(build_model(graph, lowered.free_axes).SerializeToString())
    inputs = {name: (1, shape[1], *case.size) for name, shape in graph.inputs.items()}
    shapes = graph.shapes(inputs)
    products = (node for node in graph.nodes if isinstance(node.op, Linear))
    return sum(each.op.cost([shapes[each.inputs[0]]], [shapes[each.outputs[0]]]) for each in products)


def photo_blobs(source: ModelSource, signature: Signature, size: tuple[int, int], batch: int) -> dict[str, np.ndarray]:
    """The network's inputs for a photo, which each sample shifts a little further."""
    blobs = calibration(source).prepare(signature, scene(*size, 0), scene(*size, 1))
    return {
        name: np.concatenate([np.roll(blob, 7 * n, -1) for n in range(batch)]).copy() for name, blob in blobs.items()
    }
