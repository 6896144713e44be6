"""FlowNet's deploy templates, whose $VARIABLES a script used to fill in for each frame size.

Here they become rules that the layers apply to whatever frame comes, so one network serves every size.
"""

import re

from caffe_compat.errors import CaffeCompatError
from caffe_compat.schema.messages import Message, describe

# FlowNet halves a frame six times.
MULTIPLE = 64
# Only the declared size: that of FlyingChairs.
_DECLARED = {"HEIGHT": 384, "WIDTH": 512}

_VARIABLE = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?|(\w++)(?:[ \t]*+:[ \t]*+\$(\w+)\$?)?""")


def fill_variables(text: str) -> str:
    """`text` with each `field: $VARIABLE` in terms that the schema has."""

    def filled(found: re.Match[str]) -> str:
        field, variable = found.groups()
        if not variable:
            return found[0]
        if (replacement := _replacement(field, variable)) is None:
            line = text.count("\n", 0, found.start()) + 1
            raise CaffeCompatError(f"line {line}: cannot fill in ${variable} for {field}; write its value there")
        return replacement

    return _VARIABLE.sub(filled, text) if "$" in text else text


def _replacement(field: str, variable: str) -> str | None:
    kind, _, axis = variable.partition("_")
    if field in ("folder", "prefix", "suffix"):  # of a FLOWriter, which writes nothing
        return f'{field}: ""'
    if axis not in _DECLARED:
        return None
    if kind == "SCALE":
        return f"diag_scale: {axis}" if field == "diag_val" else None
    if kind in ("TARGET", "ADAPTED") and field in ("dim", "input_dim"):
        return f"{field}: {_DECLARED[axis]}"
    if kind in ("TARGET", "ADAPTED") and field == axis.lower():
        return f"{field}_multiple: {MULTIPLE if kind == 'ADAPTED' else 1} {field}_of_frame: true"
    return "" if kind == "TARGET" and field == f"crop_{axis.lower()}" else None  # a crop to the frame cuts nothing


def wire_frame(net: Message) -> None:
    """Give the first input, the frame, to the layers whose settings `fill_variables` made depend on its size."""
    frame = next((top for layer in net.layer if not layer.bottom for top in layer.top), "")
    for layer in net.layer:
        resample, filler = layer.resample_param, layer.convolution_param.weight_filler
        if resample.height_of_frame or resample.width_of_frame:
            if not (resample.height_of_frame and resample.width_of_frame) or len(layer.bottom) != 1:
                raise CaffeCompatError(f"{describe(layer)}: needs one bottom, and variables for both width and height")
            resample.ClearField("height_of_frame")
            resample.ClearField("width_of_frame")
            layer.bottom.append(frame)
        elif filler.diag_scale:
            if list(filler.diag_scale) != [filler.WIDTH, filler.HEIGHT][: layer.convolution_param.num_output]:
                raise CaffeCompatError(f"{describe(layer)}: diag_val must be $SCALE_WIDTH and then $SCALE_HEIGHT")
            layer.type = "FlowScale"
            layer.ClearField("convolution_param")
            layer.ClearField("param")
            resample.height_multiple = resample.width_multiple = MULTIPLE
            layer.bottom.append(frame)
