"""Small networks of the layers that detectors add: each one's text, and its inputs at two sizes."""

import numpy as np
import torch

from tests.layers.small_nets import build, layer, noise, noises


def regions(count, images, extent, seed=0):
    """Some are tiny, upside down, outside the picture or on half pixels."""
    rng = np.random.default_rng(seed)
    near = rng.integers(-extent // 2, 2 * extent, (count, 2)) / 2
    far = near + rng.integers(-4, 2 * extent, (count, 2)) / 2
    table = np.column_stack([rng.integers(0, images, count), near, far])
    table[0, 1:] = 0, 0, 2 * extent, 2 * extent
    return torch.tensor(table, dtype=torch.float32)


def sample(kind, settings, *cases, tops="y"):
    cases = [noises(case) if isinstance(next(iter(case.values())), tuple) else case for case in cases]
    return layer(kind, " ".join(cases[0]), tops, settings), cases


def built(text, cases):
    return build(text, **{name: blob.shape for name, blob in cases[0].items()})


def pooled(channels):
    return [
        {"x": noise(1, channels, 9, 12), "regions": regions(20, 1, 24)},
        {"x": noise(2, channels, 67, 41), "regions": regions(90, 2, 120)},
    ]


def anchored(anchors, values=4):
    return [
        {
            "scores": noise(1, 2 * anchors, *size).sigmoid(),
            "offsets": noise(1, values * anchors, *size, seed=1) / 3,
            "picture": torch.tensor([[16 * size[0] - 3, 16 * size[1] + 5, 1.5]]),
        }
        for size in ((4, 5), (7, 3))
    ]


def detections(width=4, sets=1, extent=1, **more):
    """Many detections in a batch; a few; and none. `more` has further bottoms' values for each prior."""
    cases, count = [], 80
    for batch, lift in ((2, 2), (3, -1), (2, -99)):
        near = noise(count, 2).sigmoid()
        corners = torch.cat((near, near + noise(count, 2, seed=4).sigmoid() / 3), 1) * extent
        priors = torch.stack((corners, torch.tensor([0.1, 0.15, 0.2, 0.25]).expand(count, 4))).reshape(1, 2, -1)
        offsets, scores = noise(batch, count * width * sets, seed=1), noise(batch, count * 3, seed=2) + lift
        others = {name: noise(batch, count * values, seed=3) for name, values in more.items()}
        cases.append({"offsets": offsets, "scores": scores.sigmoid(), "priors": priors, **others})
    return cases


def detect(settings, cases):
    common = "num_classes: 3 code_type: CENTER_SIZE confidence_threshold: 0.4 nms_param { top_k: 100 }"
    return sample("DetectionOutput", f"detection_output_param {{ {common} {settings} }}", *cases)


def priors(settings):
    cases = {"x": (1, 1, 2, 3), "picture": (1, 1, 20, 30)}, {"x": (1, 1, 5, 3), "picture": (1, 1, 47, 33)}
    return sample("PriorBox", f"prior_box_param {{ variance: 0.2 clip: false {settings} }}", *cases)


def python(settings, module="rpn.proposal_layer"):
    return f'python_param {{ module: "{module}" layer: "ProposalLayer" param_str: "{settings}" }}'


MAPS = {"x": (1, 8, 4, 6)}, {"x": (2, 8, 10, 2)}
HEADS = {"x": (1, 16, 3, 3), "z": (1, 16, 6, 6)}, {"x": (2, 16, 2, 5), "z": (2, 16, 5, 9)}
VOLUMES = {"x": (1, 2, 4, 6, 8)}, {"x": (2, 2, 7, 9, 5)}
CUBE = "kernel_shape { dim: [2, 3, 3] } stride_shape { dim: [2, 2, 1] } pad_shape { dim: [0, 1, 1] }"
YOLO = "num_classes: 3 num_box: 2 confidence_threshold: 0.3"
MASKED = "biases: [8, 16, 32, 24, 64, 48] mask: [1, 2, 0, 1]"
PICTURE = {"picture": noise(1, 1, 50, 60)}

SAMPLES = {
    "roi": sample("ROIPooling", "roi_pooling_param { pooled_h: 2 pooled_w: 7 spatial_scale: 0.5 }", *pooled(3)),
    "psroi": sample(
        "PSROIPooling", "psroi_pooling_param { output_dim: 2 group_size: 3 spatial_scale: 0.5 }", *pooled(18)
    ),
    "proposal": sample(
        "Proposal", "proposal_param { ratio: [0.5, 1, 2] scale: [1, 3] post_nms_topn: 20 }", *anchored(6), tops="y best"
    ),
    "rpn": sample(
        "Python", python("'feat_stride': 16 \\n'scales': !!python/tuple [1, 3]"), *anchored(6), tops="y best"
    ),
    "text": sample(
        "Python", python("{'feat_stride': 16}", "layers.text_proposal_layer"), *anchored(10, 2), tops="y best"
    ),
    "yolo2": sample("YoloDetectionOutput", f"yolo_detection_output_param {{ {YOLO} biases: [1, 2, 3, 1.5] }}", *HEADS),
    "yolo3": sample(
        "Yolov3DetectionOutput",
        f"yolov3_detection_output_param {{ {YOLO} {MASKED} anchors_scale: [32, 16] }}",
        *HEADS,
    ),
    "reorg": sample("Reorg", "reorg_param { stride: 2 }", *MAPS),
    "reorg_back": sample("Reorg", "reorg_param { stride: 2 reverse: true }", *MAPS),
    "region": sample("Region", "region_param { classes: 3 boxes_of_each_grid: 1 softmax: true }", *MAPS),
    "region_planar": sample("Region", "region_param { classes: 3 num: 1 }", *MAPS),
    "shuffle": sample("ShuffleChannel", "shuffle_channel_param { group: 2 }", *MAPS),
    "reverse": sample("Reverse", "reverse_param { axis: 2 }", *MAPS),
    "lstm": sample(
        "Lstm", "lstm_param { num_output: 3 bias_filler { type: 'uniform' } }", {"x": (4, 2, 5)}, {"x": (7, 3, 5)}
    ),
    "spread": sample(
        "Eltwise", "eltwise_param { operation: PROD }", *({"a": (*each["x"][:2], 1, 1), **each} for each in MAPS)
    ),
    "volume_max": sample("NdPooling", f"pooling_param {{ {CUBE} }}", *VOLUMES),
    "volume_mean": sample("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }", *VOLUMES),
    "volume_whole": sample("Pooling", "pooling_param { pool: AVE global_pooling: true }", *VOLUMES),
    "priors_listed": priors("width: [4.5, 8] height: [6, 3] offset_w: [0.5, 0.25] offset_h: [0.5, 1]"),
    "priors_denser": priors("min_size: 4 aspect_ratio: 2 denser_prior_boxes: true"),
    "detect": detect("keep_top_k: 30", detections()),
    "detect_unshared": detect("share_location: false clip: true", detections(sets=3)),
    "detect_pixels": detect("normalized_bbox: false clip: true", [each | PICTURE for each in detections(extent=60)]),
    "detect_polygons": detect("use_polygon: true", detections(width=12)),
    "detect_refined": detect("objectness_score: 0.1", detections(objectness=2, first=4)),
}
