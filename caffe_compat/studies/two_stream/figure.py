"""The thesis's figure: a frame, its flow, what each network finds, and the truth."""

import numpy as np

from caffe_compat.data.scenes import Scene
from caffe_compat.data.truth import read_truth
from caffe_compat.inference.detector import Detector
from caffe_compat.media import Flow, Map, Picture
from caffe_compat.media.captions import Caption, captioned
from caffe_compat.media.images import read_image, to_bytes
from caffe_compat.media.pictures import flow_to_color

_COLUMNS, _GAP = 3, 4
_DARK = (40, 40, 40)


def figure(scene: Scene, flow: Flow, spatial: Detector, dynamic: Detector, fusion: Detector) -> Picture:
    """Two rows of three panels. Maps are dark on white, each scaled to its own strongest value."""
    frame = read_image(scene.image)
    truth = read_truth(scene, motion=True).annotators.any(0)
    panels = {"Frame": frame, "Flow": flow_to_color(flow), "Truth": _drawn(truth.astype(np.float32))}
    for title, detector in (("Spatial stream", spatial), ("Dynamic stream", dynamic), ("Fusion", fusion)):
        panels[title] = _drawn(detector(frame, flow=flow) if detector.needs_motion else detector(frame))
    gap = ((_GAP // 2,) * 2, (_GAP // 2,) * 2, (0, 0))
    tiles = [
        np.pad(captioned(panel, [Caption(title, _DARK)]), gap, constant_values=128) for title, panel in panels.items()
    ]
    return np.vstack([np.hstack(tiles[:_COLUMNS]), np.hstack(tiles[_COLUMNS:])])


def _drawn(boundaries: Map) -> Picture:
    return np.dstack([255 - to_bytes(boundaries / max(float(boundaries.max()), 1e-6))] * 3)
