"""Networks from a few lines of text, with seeded weights and inputs."""

import numpy as np
import onnxruntime
import torch

from caffe_compat.converters.onnx.export import export_onnx
from caffe_compat.net import Net
from caffe_compat.schema.definition import define
from caffe_compat.schema.messages import pb
from caffe_compat.schema.text import parse_text
from tests.layers.golden_cases import assert_close


def layer(kind, bottoms="x", tops="y", settings="", name=None):
    wiring = " ".join(
        f'{side}: "{blob}"' for side, blobs in (("bottom", bottoms), ("top", tops)) for blob in blobs.split()
    )
    return f'layer {{ name: "{name or tops.replace(" ", "_") or kind}" type: "{kind}" {wiring} {settings} }}\n'


def inputs_text(shapes):
    return "".join(
        layer("Input", "", name, f"input_param {{ shape {{ dim: {list(shape)} }} }}") for name, shape in shapes.items()
    )


def build(text, phase="test", dialect=None, **shapes):
    """The layers in `text`, after an Input for each of `shapes`."""
    net = Net(define(parse_text(inputs_text(shapes) + text, pb.NetParameter, "net"), "net", dialect), phase, fill=False)
    net.randomize()
    return net


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def noises(shapes):
    return {name: noise(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def run(text, phase="test", **inputs):
    """The only output of `text` for those inputs, which must have the shape that the network declares."""
    net = build(text, phase, **{name: blob.shape for name, blob in inputs.items()})
    ((name, output),) = net(inputs).items()
    assert output.shape == net.shapes[name]
    return output


class Exported:
    """A network's ONNX file in ONNX Runtime."""

    def __init__(self, net, folder, outputs=None):
        self.net = net
        export_onnx(net, folder / "net.onnx", outputs)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(folder / "net.onnx", options, providers=["CPUExecutionProvider"])

    def __call__(self, inputs):
        feed = {each.name: np.asarray(inputs[each.name].detach()) for each in self.session.get_inputs()}
        names = [each.name for each in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, feed), strict=True))

    def assert_like_torch(self, inputs):
        found = self(inputs)
        self.net.forget()
        with torch.no_grad():
            for name, expected in self.net.run(inputs, found).items():
                assert_close(found[name], expected, name)
