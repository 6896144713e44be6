"""Choosing a back end."""

from collections.abc import Sequence

import numpy as np

from caffe_compat.converters.calibration import Calibration
from caffe_compat.inference.engine.base import Engine, Precision, Results
from caffe_compat.models import ModelSource
from caffe_compat.schema.messages import pb
from caffe_compat.schema.signature import Blobs, Signature


def open_engine(
    source: ModelSource,
    outputs: Sequence[str] | None = None,
    device: str | None = None,
    precision: Precision = "exact",
    calibration: Calibration | None = None,
) -> Engine:
    """`outputs` are blob names; by default the one that `model_info` names, or else the network's last."""
    return _Plain(source, outputs)


class _Plain(Engine):
    device, description = "cpu", "PyTorch, fp32"

    def __init__(self, source: ModelSource, outputs: Sequence[str] | None) -> None:
        from caffe_compat.converters.loading import build_net

        self.net = net = build_net(source)[0]
        info = net.definition.proto.model_info
        outputs = outputs or [info.output or net.outputs[-1]]
        inputs = {name: net.inputs[name] for name in net.inputs_for(outputs)}
        proto = pb.NetParameter(model_info=info, layer=[step.layer.spec for step in net.steps])
        shapes = {name: net.shapes[name] for name in outputs}
        self.signature = Signature(inputs, shapes, dict.fromkeys(inputs, (0, 2, 3)), net.definition.dialect, proto)

    def __call__(self, blobs: Blobs) -> Results:
        import torch

        with torch.inference_mode():
            tensors = {name: torch.from_numpy(np.array(blob, np.float32)) for name, blob in blobs.items()}
            return {name: top.numpy() for name, top in self.net.run(tensors, self.signature.outputs).items()}
