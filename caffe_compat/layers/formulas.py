"""Activations without settings, by the names that OpenCV gives them."""

from collections.abc import Callable
from functools import partial

from caffe_compat.graph import ops
from caffe_compat.layers.activations import elu, softplus
from caffe_compat.layers.base import GraphLayer
from caffe_compat.layers.registry import built_in
from caffe_compat.layers.torch_ops import Value, apply

_ANGLES = ("sin", "cos", "tan", "sinh", "cosh", "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh")
_FORMULAS: dict[str, Callable[[Value], Value]] = {
    "Identity": lambda x: x,
    "Mish": lambda x: x * apply(ops.Function("tanh"), softplus(x)),
    "HardSwish": lambda x: x * apply(ops.Clip(0, 1), x / 6 + 0.5),
    "HardSigmoid": lambda x: apply(ops.Clip(0, 1), x * 0.2 + 0.5),
    "Selu": lambda x: elu(x, 1.6732632423543772) * 1.0507009873554805,
    "Celu": lambda x: elu(x, 1),
    "Softplus": softplus,
    "Softsign": lambda x: x / (apply(ops.Function("abs"), x) + 1),
    "ThresholdedRelu": lambda x: x * apply(ops.Step(1), x),
    "Shrink": lambda x: x * apply(ops.Step(0.5), apply(ops.Function("abs"), x)),
    "GeluApproximation": lambda x: x * apply(ops.Sigmoid(), (x + x * x * x * 0.044715) * 1.5957691216057308),
    "Sign": lambda x: apply(ops.Step(0), x) - apply(ops.Step(0), x * -1),
    "Sqrt": partial(apply, ops.Function("sqrt")),
    "Reciprocal": partial(apply, ops.Power(-1)),
    "Floor": partial(apply, ops.Rounding("floor")),
    "Ceil": partial(apply, ops.Rounding("ceil")),
    "Round": partial(apply, ops.Rounding("round")),
    **{name.replace("arc", "a").capitalize(): partial(apply, ops.Trigonometric(name)) for name in _ANGLES},
}


@built_in(*_FORMULAS)
class Formula(GraphLayer):
    """OpenCV's activations, with its default constants and no settings."""

    def forward(self, x: Value) -> Value:
        return _FORMULAS[self.spec.type](x)
