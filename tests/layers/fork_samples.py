"""One small network for each layer that the golden cases lack: its text, and its inputs' shapes."""

from tests.layers.small_nets import layer

X, FLOW = {"x": (2, 3, 9, 12)}, (2, 2, 9, 12)


def one(kind, settings="", **shapes):
    return layer(kind, " ".join(shapes or X), "y", settings), shapes or X


def ssd(settings):
    """Four priors a pixel and three classes."""
    text = layer("PriorBox", "x x", "priors", "prior_box_param { min_size: 3 max_size: 5 aspect_ratio: 2 clip: true }")
    for head, outputs in (("offsets", 48 if "share_location" in settings else 16), ("scores", 12)):
        text += layer(
            "Convolution", "x", f"{head}_map", f"convolution_param {{ num_output: {outputs} kernel_size: 1 }}"
        )
        text += layer("Permute", f"{head}_map", f"{head}_last", "permute_param { order: [0, 2, 3] }")
        text += layer("Flatten", f"{head}_last", head)
    detect = f"detection_output_param {{ num_classes: 3 {settings} }}"
    return text + layer("DetectionOutput", "offsets scores priors", "y", detect), {"x": (2, 3, 4, 5)}


def unpooled(settings):
    pool = layer("Pooling", "x", "small mask", f"pooling_param {{ {settings} }}")
    return pool + layer("TanH", "small", "changed") + layer("Upsample", "changed mask"), X


SAMPLES = {
    "unpool": unpooled("kernel_size: 2 stride: 2"),
    "unpool_padded": unpooled("kernel_size: 3 stride: 3 pad: 2"),
    "repeat": one("Upsample", "upsample_param { scale: 3 }"),
    "zoom": one("Interp", "interp_param { zoom_factor: 4 shrink_factor: 3 pad_beg: -1 }"),
    "interp_like": one("Interp", x=X["x"], like=(1, 1, 5, 17)),
    "pspnet_bn": one("BN", "bn_param { slope_filler { value: 1 } }"),
    "normalize": one("Normalize", "norm_param { across_spatial: false channel_shared: false }"),
    "axpy": (layer("Pooling", "x", "a", "pooling_param { global_pooling: true }") + layer("Axpy", "a x x"), X),
    "crop_center": one("CropCenter", "crop_center_param { crop_size: [0, 0, 2, 1] }"),
    "stochastic": one("Pooling", "pooling_param { pool: STOCHASTIC kernel_size: 3 stride: 2 }"),
    "selection": one("MaxSelection", masks=FLOW, x=FLOW),
    "ssd": ssd(
        "code_type: CENTER_SIZE nms_param { nms_threshold: 0.4 top_k: 30 } keep_top_k: 20 confidence_threshold: 0.2"
    ),
    "ssd_unshared": ssd("share_location: false code_type: CORNER_SIZE background_label_id: -1"),
    "ssd_nothing": ssd("confidence_threshold: 99"),
    "correlation": one(
        "Correlation", "correlation_param { kernel_size: 3 max_displacement: 2 pad: 3 stride_1: 2 }", x=FLOW, z=FLOW
    ),
    "warp": one("FlowWarp", x=X["x"], flow=FLOW),
    "resample": one("Resample", "resample_param { height: 10 width: 14 }"),
    "resample_cubic": one("Resample", "resample_param { type: CUBIC height_multiple: 8 width_multiple: 4 }"),
    "resample_nearest": one("Resample", "resample_param { type: NEAREST factor: 2 }"),
    "downsample": one("Downsample", x=X["x"], like=(2, 1, 3, 4)),
    "accum": one("Accum", "accum_param { size_divisible_by: 4 }", x=X["x"], z=(2, 1, 4, 5)),
    "channel_norm": one("ChannelNorm"),
    "flow_scale": one("FlowScale", "resample_param { height_multiple: 8 width_multiple: 8 }", flow=FLOW, x=X["x"]),
    "mean": one("Mean", "mean_param { operation: SUBTRACT value: [1, 2, 3] input_scale: 2 }"),
    "augmentation": one("DataAugmentation", "augmentation_param { recompute_mean: 5 }"),
    "l1_loss": one("L1Loss", "l1_loss_param { l2_per_location: true }", x=FLOW, target=FLOW),
}
