"""What `motion` and `moving-objects` have in common."""

from typing import Any

from caffe_compat.prototxt.blocks import adamw, conv_bn, conv_bn_relu, relu
from caffe_compat.prototxt.draft import Draft, message_text
from caffe_compat.schema.messages import pb

PHOTOMETRIC = {
    "brightness": 0.04,
    "contrast": {"min": -0.3, "max": 0.2},
    "gamma": {"min": 0.7, "max": 1.4},
    "color": {"min": 0.8, "max": 1.2},
    "saturation": {"min": 0.3, "max": 1.3},
    "photometric_share": 0.7,
}
LOSS = {"ignore_label": 255, "normalization": "VALID"}


def summed(net: Draft, name: str, *bottoms: str) -> str:
    return relu(net, net.add(name, "Eltwise", *bottoms))


def residual(net: Draft, name: str, bottom: str, width: int, dilations: tuple[int, int] = (1, 1)) -> str:
    inner = conv_bn_relu(net, f"{name}_a", bottom, width, dilation=dilations[0])
    return summed(net, name, bottom, conv_bn(net, f"{name}_b", inner, width, dilation=dilations[1]))


def doubled(net: Draft, name: str, bottom: str, outputs: int, like: str, **settings: Any) -> str:
    plain: dict[str, Any] = {"kernel_size": 2, "bias_term": False, "weight_filler": {"type": "gaussian", "std": 0.05}}
    whole = net.add(f"{name}_whole", "Deconvolution", bottom, num_output=outputs, stride=2, **plain | settings)
    return net.add(name, "Crop", whole, like, offset=0)


def solver(comment: str, base_lr: float, **settings: Any) -> str:
    return message_text(
        pb.SolverParameter,
        comment,
        net="train.prototxt",
        **adamw(base_lr, weight_decay=0.05),
        precision="fast",
        random_seed=1,
        display=500,
        average_loss=500,
        snapshot=2000,
        **settings,
    )
