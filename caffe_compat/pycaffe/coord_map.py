"""`caffe.coord_map.crop`, with which fully convolutional networks are written."""

from caffe_compat.pycaffe.net_spec import NetSpec, Top, layers
from caffe_compat.schema.geometry import Alignment


def crop(top_from: Top, top_to: Top) -> Top:
    """A Crop layer whose offsets align `top_from` with `top_to`."""
    probe = NetSpec()
    probe["crop"] = layers.AutoCrop(top_from, top_to)
    *earlier, last = probe.to_proto().layer
    alignment = Alignment()
    for layer in earlier:
        alignment.add(layer)
    offsets = list(alignment.offsets(last))
    cropped: Top = layers.Crop(top_from, top_to, axis=2, offset=offsets[:1] if len(set(offsets)) == 1 else offsets)
    return cropped
