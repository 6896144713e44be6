"""What would make a run useless, found before its first step."""

import numpy as np

from caffe_compat.data.samples import spread
from caffe_compat.errors import CaffeCompatError, listing, located
from caffe_compat.net import Net
from caffe_compat.schema.messages import describe, enum_name
from caffe_compat.training.nets import FedNet

_CHECKED_SAMPLES = 16


def require_loss(net: Net) -> None:
    if not any(weight for step in net.steps for weight in step.loss_weights):
        raise CaffeCompatError(
            f"{net.definition.origin}: there is no loss layer in the {enum_name(net.state, 'phase')} phase, "
            "so the loss would be 0. Is this a deploy file?"
        )


def require_data(fed: FedNet) -> None:
    net = fed.net
    unfed = [name for name in net.inputs_for(net.outputs) if name not in fed.feed.shapes]
    for step in (step for step in net.steps if unfed and unfed[0] in step.tops):
        raise CaffeCompatError(
            f"{net.definition.origin}: {describe(step.layer.spec)}: no data is read for {listing(map(repr, unfed))}; "
            "use a Data, HDF5Data, ImageData, ImageLabelmapData, DenseImageData or SceneData layer"
        )


def require_live_weights(net: Net) -> None:
    """Of two all-zero layers in a row, the first gets no gradient through the second, and the second no input."""
    zero_blobs: dict[str, str] = {}
    for step in net.steps:
        spec, blobs = step.layer.spec, step.layer.blobs
        behind = zero_blobs.get(step.bottoms[0]) if step.bottoms else None
        is_zero = step.layer.has_filters and not blobs[0].any()
        if is_zero and behind is not None:
            raise CaffeCompatError(
                f"{net.definition.origin}: {describe(spec)}: its weights and those of {behind!r} before it are all "
                "zero, so neither can learn; start from trained weights with -weights, or give them a weight_filler"
            )
        for top in step.tops:
            zero_blobs.pop(top, None)
        if is_zero and not any(blob.any() for blob in blobs[1:]):
            zero_blobs[step.tops[0]] = spec.name
        elif behind is not None and step.layer.preserves and len(step.bottoms) == 1:
            zero_blobs[step.tops[0]] = behind


def check_data(fed: FedNet) -> None:
    """The data layers' own checks, and that class labels are ones that the loss knows."""
    fed.feed.check()
    for step in fed.net.steps:
        known = step.layer.known_labels(*step.bottom_shapes)
        stream = fed.feed.stream_of(step.bottoms[1]) if known else None
        if not (known and stream) or sum(step.bottoms[1] in other.tops for other in fed.net.steps) > 1:
            continue
        classes, ignored = known
        with located(stream.place):
            for index in spread(len(stream.samples), _CHECKED_SAMPLES):
                labels = stream.samples.top(step.bottoms[1], index, seed=0)
                if strangers := [each for each in np.setdiff1d(np.trunc(labels), range(classes)) if each != ignored]:
                    raise CaffeCompatError(
                        f"{stream.samples.describe(index)} has the label {strangers[-1]:g}, but "
                        f"{step.layer.spec.name!r} knows 0 to {classes - 1}; raise num_output, or skip it with "
                        f"loss_param {{ ignore_label: {strangers[-1]:g} }}"
                    )
