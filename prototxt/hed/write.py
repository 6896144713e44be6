"""HED's training network and solver. Its layers are named as in deploy.prototxt, which is written by hand."""

from caffe_compat.prototxt.blocks import HED_MEAN, conv, vgg16
from caffe_compat.prototxt.draft import Draft, message_text
from caffe_compat.schema.messages import pb

FROZEN = [{"lr_mult": 0}] * 2


def _rates(lr_mult: float) -> list[dict[str, float]]:
    return [{"lr_mult": lr_mult}, {"lr_mult": 2 * lr_mult, "decay_mult": 0}]


def _data(net: Draft) -> None:
    net.note("BSDS500 as it comes. A boundary needs half of the annotators; pixels that fewer marked are ignored.")
    scenes = {"source": "$BSDS", "label": "OBJECT_BOUNDARIES", "consensus": 0.5}
    augment = {"crop_size": 320, "flip": True, "rotate": 180, "scale": {"min": 0.5, "max": 1.5}}
    for phase, split, more in (("TRAIN", "train", {"augment_param": augment}), ("TEST", "val", {})):
        settings = {"include": {"phase": phase}, "scene_data_param": scenes | {"split": split}, **more}
        net.add("data", "SceneData", top=["data", "label"], **settings)


def _side_output(net: Draft, stage: int, bottom: str) -> str:
    net.note(f"Side output {stage}")
    start = {"type": "gaussian", "std": 0.001}
    score = conv(net, f"score-dsn{stage}", bottom, 1, 1, weight_filler=start, param=_rates(0.01))
    if (stride := 2 ** (stage - 1)) > 1:
        window = {"num_output": 1, "kernel_size": 2 * stride, "stride": stride, "weight_filler": {"type": "bilinear"}}
        score = net.add(f"upsample_{stride}", "Deconvolution", score, param=FROZEN, convolution_param=window)
    score = net.add(f"crop-dsn{stage}", "AutoCrop", score, "data", top=f"upscore-dsn{stage}")
    net.add(f"dsn{stage}_loss", "WeightedSigmoidCrossEntropyLoss", score, "label")
    return score


def _train() -> Draft:
    image = {"name": "data", "role": "IMAGE", "channels": "BGR", "mean": HED_MEAN}
    net = Draft(
        "HED", "Holistically-Nested Edge Detection (Xie and Tu, 2015), to train.", model_info={"input": [image]}
    )
    _data(net)
    stages = vgg16(net, "data", first_pad=35, lr_mults=(1, 1, 1, 1, 100))
    sides = [_side_output(net, stage, top) for stage, top in enumerate(stages, 1)]
    net.note("Fusion")
    stacked, evenly = net.add("concat", "Concat", *sides), {"type": "constant", "value": 0.2}
    fused = conv(
        net, "new-score-weighting", stacked, 1, 1, top="upscore-fuse", weight_filler=evenly, param=_rates(0.001)
    )
    net.add("fuse_loss", "WeightedSigmoidCrossEntropyLoss", fused, "label")
    return net


def files() -> dict[str, Draft | str]:
    solver = message_text(
        pb.SolverParameter,
        "HED's schedule. caffe-compat train -solver hed -weights VGG16_WEIGHTS --data BSDS500_FOLDER",
        net="train.prototxt",
        base_lr=1e-6,
        momentum=0.9,
        weight_decay=2e-4,
        iter_size=10,
        lr_policy="step",
        stepsize=5000,
        gamma=0.1,
        max_iter=10000,
        test_iter=[100],
        test_interval=500,
        test_initialization=False,
        display=20,
        average_loss=20,
        snapshot=1000,
        snapshot_prefix="hed",
    )
    return {"train.prototxt": _train(), "solver.prototxt": solver}
