"""A narrow FlowNetC (Dosovitskiy et al. 2015), changed so that it starts to learn in minutes on a CPU."""

from typing import Any

from caffe_compat.prototxt.blocks import adamw, conv, conv_bn
from caffe_compat.prototxt.draft import Draft, message_text
from caffe_compat.schema.messages import pb
from caffe_compat.schema.templates import MULTIPLE

Fields = dict[str, Any]

# By level: level n has stride 2^n.
WIDTHS = {1: 16, 2: 32, 3: 48, 4: 64, 5: 96}
LOSS_WEIGHTS = {5: 0.1, 4: 0.2, 3: 0.4, 2: 1}
# The network predicts flow in units of this many pixels.
UNIT = 5
# By level, a correlation's largest displacement.
REACH = {2: 2, 3: 6}
# The channels that are correlated, and what their cosines are multiplied by before the softmax.
FEATURES, SHARPNESS = 32, 15
PICTURE = {"mean": [110], "scale": [1 / 64]}
MODEL_INFO = {
    "description": "Optical flow: a narrow FlowNetC",
    "input": [{"name": "img0", "role": "IMAGE", **PICTURE}, {"name": "img1", "role": "NEXT_IMAGE", **PICTURE}],
    "output": "flow",
}
TRAIN: Fields = {"include": {"phase": "TRAIN"}}
TEST: Fields = {"include": {"phase": "TEST"}}
ROUNDED: Fields = {"resample_param": {"height_multiple": MULTIPLE, "width_multiple": MULTIPLE}}


def _activated(net: Draft, blob: str) -> str:
    return net.add(f"{blob}_relu", "ReLU", blob, top=blob, negative_slope=0.1)


def _unit(net: Draft, name: str, bottom: str, outputs: int, kernel: int = 3, **settings: Any) -> str:
    """No batch normalisation: it would take the mean motion of a small batch away from each of its scenes."""
    return _activated(net, conv(net, name, bottom, outputs, kernel, **settings))


def _tower_unit(net: Draft, name: str, bottom: str, outputs: int, kernel: int) -> str:
    return _activated(net, conv_bn(net, name, bottom, outputs, kernel, stride=2))


def _doubled(net: Draft, name: str, bottom: str, outputs: int, **settings: Any) -> str:
    shape: Fields = {"num_output": outputs, "kernel_size": 4, "stride": 2, "pad": 1, "bias_term": False}
    return net.add(name, "Deconvolution", bottom, **shape, **settings)


def _matches(net: Draft, both: str, level: int) -> str:
    """Features of unit length are compared, and a softmax brings out the best match."""
    net.note(f"Matches up to {REACH[level] * 2**level} pixels apart")
    features = conv_bn(net, f"features{level}", both, FEATURES)
    unit = net.add(f"unit{level}", "Normalize", features, norm_param={"across_spatial": False})
    frames = [f"unit{level}a", f"unit{level}b"]
    net.add(f"unit{level}_frames", "Slice", unit, top=frames, axis=0)
    reach: Fields = {"correlation_param": {"kernel_size": 1, "max_displacement": REACH[level], "pad": REACH[level]}}
    costs = net.add(f"corr{level}", "Correlation", *frames, **reach)
    costs = net.add(f"corr{level}_scale", "Power", costs, top=costs, scale=SHARPNESS * FEATURES)
    shares = net.add(f"matches{level}", "Softmax", costs)
    # Shares add up to one, so their weights must be large.
    large: Fields = {"weight_filler": {"type": "gaussian", "std": 1}, "param": [{"lr_mult": 20, "decay_mult": 0}]}
    return _unit(net, f"conv_matches{level}", shares, WIDTHS[level] - 8, 1, **large)


def _body(net: Draft, first: str, second: str) -> dict[int, str]:
    """The predictions by level."""
    net.note("Both frames go through the same tower, as one batch.")
    blob = net.add("frames", "Concat", first, second, axis=0)
    net.note("It sees their detail at one contrast, so that dim scenes match as well as bright ones.")
    blurred = net.add("blurred", "Pooling", blob, pool="AVE", kernel_size=8, stride=8)
    surround = net.add("surround", "Resample", blurred, blob, resample_param={"antialias": False})
    detail = net.add("detail", "Eltwise", blob, surround, coeff=[1, -1])
    blob = net.add("even_detail", "MVN", detail, mvn_param={"across_channels": True, "eps": 0.01})
    near = _tower_unit(net, "conv2", _tower_unit(net, "conv1", blob, WIDTHS[1], 5), WIDTHS[2], 3)
    far = _tower_unit(net, "conv2_far", near, FEATURES, 3)
    net.add("conv2_frames", "Slice", near, top=["conv2a", "conv2b"], axis=0)
    net.add("silence", "Silence", "conv2b", top=[])
    blob = net.add("concat_matches2", "Concat", _matches(net, near, 2), _unit(net, "conv_redir", "conv2a", 8, 1))
    skips = {2: blob}
    for level in (3, 4, 5):
        blob = _unit(net, f"conv{level}", blob, WIDTHS[level], stride=2)
        if level in REACH:
            blob = net.add(f"concat_matches{level}", "Concat", blob, _matches(net, far, level))
        blob = skips[level] = _unit(net, f"conv{level}_1", blob, WIDTHS[level])

    small: Fields = {"weight_filler": {"type": "gaussian", "std": 0.001}, "param": [{"lr_mult": 0.2}] * 2}
    smooth: Fields = {"group": 2, "weight_filler": {"type": "bilinear"}, "param": [{"lr_mult": 0}]}
    predictions = {5: conv(net, "predict_flow5", blob, 2, **small)}
    for level in (4, 3, 2):
        net.note(f"Refinement, stride {2**level}: a correction to the coarser flow")
        coarse = _doubled(net, f"deconv{level}", blob, WIDTHS[level] // 2, weight_filler={"type": "msra"})
        flow = _doubled(net, f"upsampled_flow{level + 1}", predictions[level + 1], 2, **smooth)
        blob = net.add(f"concat{level}", "Concat", skips[level], _activated(net, coarse), flow)
        correction = conv(net, f"correct_flow{level}", blob, 2, **small)
        predictions[level] = net.add(f"predict_flow{level}", "Eltwise", flow, correction)
    return predictions


def _full_size(net: Draft, name: str, prediction: str, **settings: Any) -> str:
    pixels = net.add("flow_in_pixels", "Power", prediction, scale=UNIT, **settings)
    return net.add(name, "Resample", pixels, "img0", resample_param={"antialias": False}, **settings)


def _deploy() -> Draft:
    net = Draft("flownet", model_info=MODEL_INFO)
    net.note()
    net.add("frames_in", "Input", top=["img0", "img1"], shape=[{"dim": [1, 3, 384, 512]}])
    first, second = (net.add(f"{name}_rounded", "Resample", name, **ROUNDED) for name in ("img0", "img1"))
    finest = _body(net, first, second)[2]
    net.note("Back to the frame's size")
    net.add("flow", "FlowScale", _full_size(net, "flow_resized", finest), "img0", **ROUNDED)
    return net


def _train() -> Draft:
    comment = "$SCENES and $UNSEEN are folders from `caffe-compat synthesize`, with sides that 32 divides."
    net = Draft("flownet", comment, model_info=MODEL_INFO)
    net.note()
    tops = ["img0", "img1", "true_flow"]
    augment = {"flip": True, "flip_vertical": True}
    for source, batch, settings in (("$SCENES", 4, TRAIN | {"augment_param": augment}), ("$UNSEEN", 10, TEST)):
        data = {"source": source, "batch_size": batch, "label": ["FLOW"]}
        net.add("scenes", "SceneData", top=tops, scene_data_param=data, **settings)
    predictions = _body(net, "img0", "img1")

    net.note("The end-point error at each level")
    end_point = {"l2_per_location": True, "normalize_by_num_entries": True}
    target = net.add("target", "Power", "true_flow", scale=1 / UNIT, **TRAIN)
    for level, weight in LOSS_WEIGHTS.items():
        shrunk = net.add(f"target{level}", "Downsample", target, predictions[level], **TRAIN)
        settings = {"loss_weight": [weight], "l1_loss_param": end_point | {"epsilon": 1e-5}, **TRAIN}
        net.add(f"loss{level}", "L1Loss", predictions[level], shrunk, **settings)

    net.note("In pixels at full size, beside that of predicting no motion")
    flow = _full_size(net, "flow", predictions[2], **TEST)
    exact: Fields = {"l1_loss_param": end_point | {"epsilon": 0}}
    net.add("end_point_error", "L1Loss", flow, "true_flow", **exact, **TEST)
    net.add("zero_flow_error", "L1Loss", "true_flow", loss_weight=[0], **exact, **TEST)
    return net


def files() -> dict[str, object]:
    solver = message_text(
        pb.SolverParameter,
        net="train.prototxt",
        **adamw(base_lr=0.002, weight_decay=0.02),
        max_iter=7000,
        precision="fast",
        random_seed=1,
        test_iter=[20],
        test_interval=1000,
        test_initialization=False,
        display=200,
        average_loss=200,
        snapshot_prefix="flownet",
    )
    return {"deploy.prototxt": _deploy(), "train.prototxt": _train(), "solver.prototxt": solver}
