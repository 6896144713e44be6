"""Class weights by median frequency (Eigen and Fergus 2015), counted in the training data."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from caffe_compat.data.loader import Feed
from caffe_compat.data.samples import spread
from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.media import Array
from caffe_compat.net import Net
from caffe_compat.schema.definition import Definition
from caffe_compat.threads import in_threads
from caffe_compat.training.progress import with_progress

logger = logging.getLogger(__name__)

_COUNTED_SAMPLES = 500


def median_frequency_weights(labels: Iterable[Array], classes: int, ignored: int | None = None) -> Array:
    """The median of the classes' frequencies over each one's own; 0 for a class that never occurs.

    A class's frequency is its share of the pixels in the maps that contain it. For single labels it is its count.
    """
    pixels, room = np.zeros(classes), np.zeros(classes)
    for label in labels:
        kept = label[(label >= 0) & (label < classes) & (label != ignored)]
        counts = np.bincount(kept.astype(np.intp), minlength=classes)
        pixels += counts
        room += label.size * (counts > 0) if label.size > 1 else 1
    if not (seen := pixels > 0).any():
        raise CaffeCompatError(f"no label is a class from 0 to {classes - 1}")
    weights = np.zeros(classes)
    weights[seen] = np.median(frequencies := pixels[seen] / room[seen]) / frequencies
    return weights


def weight_classes(definitions: Sequence[Definition], feed: Feed) -> None:
    """Write the weights into each SoftmaxWithLoss of the training network, the first, and its namesakes in the rest."""
    net = Net(definitions[0], phase=None, input_shapes=feed.shapes, fill=False)
    losses = [(step, known) for step in net.steps if (known := step.layer.known_labels(*step.bottom_shapes))]
    if not losses:
        raise CaffeCompatError(f"{net.definition.origin}: median_frequency_weights needs a SoftmaxWithLoss layer")
    counted: dict[tuple[str, int, int | None], Array] = {}
    for step, known in losses:
        spec, key = step.layer.spec, (step.bottoms[1], *known)
        if key not in counted:
            with net.blaming(spec):
                counted[key] = median_frequency_weights(_labels(feed, key[0]), *known)
            logger.info("Class weights of %r: %s", spec.name, " ".join(f"{weight:.4g}" for weight in counted[key]))
        for layer in (layer for definition in definitions for layer in definition.proto.layer):
            if (layer.name, layer.type) == (spec.name, spec.type):
                layer.loss_param.weight_by_label_freqs = True
                layer.loss_param.class_weighting[:] = counted[key]


def _labels(feed: Feed, top: str) -> Iterable[Array]:
    if (stream := feed.stream_of(top)) is None:
        raise CaffeCompatError(f"median_frequency_weights needs {top!r} to come straight from a data layer")
    with located(stream.place):
        indices = spread(len(stream.samples), _COUNTED_SAMPLES)
        labels = in_threads(lambda index: stream.samples.top(top, index, seed=index), indices)
        yield from with_progress(labels, len(indices), "Counting classes")
