"""The forks' ways to write a window of three axes, rewritten as lists."""

import re

from google.protobuf import text_format

from caffe_compat.errors import CaffeCompatError
from caffe_compat.schema.messages import Message

# video-caffe's names, and those of the forks that let a Pooling's fields repeat.
_LISTS = {
    **{name: name for name in ("kernel_size", "stride", "pad")},
    "kernel_shape": "kernel_size",
    "stride_shape": "stride",
    "pad_shape": "pad",
}


def gather_window_lists(layer: Message) -> None:
    """The parser has kept these fields as text, since the schema lacks them."""
    pools = layer.type == "Pooling"
    place, window = ("pooling_param", layer.window_param) if pools else ("convolution_param", layer.convolution_param)
    for each in [each for each in layer.unknown_field if each.place == [place] and each.name in _LISTS]:
        text = re.sub(r"\bdim\b", _LISTS[each.name], each.text.partition("{")[2][:-1]) or each.text
        try:
            text_format.Merge(text, window)
        except text_format.ParseError:
            raise CaffeCompatError(f"{each.name} needs a whole number from 0 up for each axis") from None
        layer.unknown_field.remove(each)


def from_c3d(layer: Message) -> None:
    pools = layer.type == "Pooling"
    block = "pooling3d_param" if pools else "convolution3d_param"
    given = getattr(layer, block)
    window = layer.window_param if pools else layer.convolution_param
    if pools and given.pad:
        raise CaffeCompatError("pad is not supported in this layer")
    window.kernel_size[:] = given.kernel_depth, given.kernel_size, given.kernel_size
    window.stride[:] = given.temporal_stride, given.stride, given.stride
    window.pad[:] = given.temporal_pad, given.pad, given.pad
    if pools:
        layer.pooling_param.pool = given.pool
    else:
        window.num_output, window.bias_term = given.num_output, given.bias_term
        window.weight_filler.CopyFrom(given.weight_filler)
        window.bias_filler.CopyFrom(given.bias_filler)
    layer.ClearField(block)
