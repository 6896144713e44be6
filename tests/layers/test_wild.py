"""Prototxts and trained models from public repositories."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import caffe_compat
from caffe_compat import CaffeCompatError
from caffe_compat.media.images import read_image, resize
from caffe_compat.net import Net
from caffe_compat.schema.definition import read_definition
from tests.converters.onnx.runtimes import assert_same_in_every_runtime
from tests.layers.golden_cases import assert_close
from tests.layers.peers import opencv_outputs
from tests.layers.small_nets import Exported, layer, noises

DEPLOY_FILES = 38
# At full width each takes a minute or more. Another copy of VGG-16 stands for large files.
NARROWED = ("voc-fcn8s/", "pspnet50", "fcn32s-heavy", "/VGG/")
PHOTO = Path(caffe_compat.__file__).with_name("sample.jpg")
FLOWNETS = {
    "FlowNetC": "liruoteng+FlowNet/models/flownet/model_corr/deploy.tpl.prototxt",
    "FlowNetS": "liruoteng+FlowNet/models/flownet/model_simple/deploy.tpl.prototxt",
    "FlowNet2-S": "cdancette+flownet-tools/models/FlowNet2-S/FlowNet2-S_deploy.prototxt.template",
    "FlowNet2": "cdancette+flownet-tools/models/FlowNet2/FlowNet2_deploy.prototxt.template",
}


@pytest.fixture(scope="module")
def wild(shared):
    return shared / "caffe" / "wild"


def listed(wild, kind):
    with (wild / "MANIFEST.tsv").open(encoding="utf-8") as manifest:
        return [row for row in csv.DictReader(manifest, delimiter="\t") if row["kind"] == kind]


def unfilled(path, phase="test"):
    """Nothing in COB's file says that it is for the HED fork."""
    return Net(read_definition(path, "hed" if "COB" in str(path) else None), phase, fill=False)


def trained(path, weights):
    """The weights of MTCNN's second stage include a head that its deploy file leaves out."""
    return caffe_compat.load(path, weights, partial=path.name == "det2.prototxt")


def smallest_inputs(net):
    """One item, and a small odd picture where the network takes it."""
    for size in ((67, 91), (64, 96), ()):
        shapes = {
            name: (1, *shape[1:2], *(size or shape[2:])) if len(shape) == 4 else shape
            for name, shape in net.inputs.items()
        }
        try:
            net.infer_shapes(shapes)
        except CaffeCompatError:
            continue
        return noises(shapes)
    return noises(net.inputs)


def test_the_files_with_recorded_results_match_them(wild):
    rows = [row for row in listed(wild, "weights") if row["expected"]]
    assert len(rows) == 7
    for row in rows:
        net, recorded = trained(wild / row["pairs_with"], wild / row["path"]), np.load(wild / row["expected"])
        wanted = [key.removeprefix("out/") for key in recorded if key.startswith("out/")]
        for name, found in net.run({"data": torch.from_numpy(recorded["in/data"])}, wanted).items():
            assert_close(found, recorded[f"out/{name}"], f"{row['path']}: {name}")


@pytest.mark.parametrize(
    ("folder", "dialect", "kind"),
    [
        ("s9xie+hed/examples/hed/train_val.prototxt", "hed", "WeightedSigmoidCrossEntropyLoss"),
        ("yun-liu+RCF/examples/rcf/train_vgg16.prototxt", "rcf", "WeightedSigmoidCrossEntropyLoss"),
        ("alexgkendall+SegNet-Tutorial/Models/segnet_train.prototxt", "segnet", "BN"),
        ("hszhao+PSPNet/evaluation/prototxt/pspnet50_ADE20K_473.prototxt", "bvlc", "PSPNetBN"),
        ("liruoteng+FlowNet/models/flownet/model_corr/train.prototxt", "bvlc", "L1Loss"),
    ],
)
def test_dialects_are_recognised(wild, folder, dialect, kind):
    net = unfilled(wild / folder, "train")
    assert net.definition.dialect == dialect
    assert kind in {step.layer.spec.type for step in net.steps}


def test_cob_needs_its_dialect_named(wild):
    with pytest.raises(CaffeCompatError, match="--dialect hed"):
        read_definition(wild / "kmaninis+COB/models/deploy.prototxt")


def test_unsupported_layers_are_listed_together(wild):
    with pytest.raises(CaffeCompatError, match=r"\(Grid\).*\(Warp\).*\(NegSquare\).*\(ExpMax\).*--plugin"):
        unfilled(wild / "twhui+LiteFlowNet/models/testing/deploy.prototxt")
    with pytest.raises(CaffeCompatError, match=r"\(AnnotatedData\).*\(MultiBoxLoss\).*--plugin"):
        unfilled(wild / "chuanqi305+MobileNet-SSD/train.prototxt", "train")


@pytest.mark.slow
@pytest.mark.parametrize("index", range(DEPLOY_FILES))
def test_deploy_file_builds_runs_and_exports(wild, peers_python, index, tmp_path):
    rows = listed(wild, "deploy")
    assert len(rows) == DEPLOY_FILES
    path, weights = wild / rows[index]["path"], rows[index]["pairs_with"]
    print(path)
    if any(name in str(path) for name in NARROWED):
        text = re.sub(r"(?<=num_output: )(256|512|1024|2048|4096)\b", lambda n: str(int(n[0]) // 8), path.read_text())
        (path := tmp_path / path.name).write_text(text)
    net = trained(path, wild / weights) if weights else unfilled(path)
    if not weights:
        net.randomize()
    inputs = smallest_inputs(net)
    with torch.no_grad():
        outputs = net(inputs)
    assert outputs
    assert all(blob.isfinite().all() for blob in outputs.values())
    # A trained SegNet makes of faint noise such flat maps that rounding decides where their maxima lie.
    contrast = 60 if weights and net.definition.dialect == "segnet" else 1
    assert_same_in_every_runtime(net, tmp_path, peers_python, contrast=contrast)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["WeChatCV+opencv_3rdparty/detect", "Linzaer+*/caffe/model/RFB-320/RFB-320"])
def test_trained_ssd_models_match_opencv(wild, peers_python, name, tmp_path):
    (path,) = wild.glob(f"{name}.prototxt")
    # So low that the photo, which shows no QR code, has some detections.
    text = re.sub(r"confidence_threshold: \S+", "confidence_threshold: 0.002", path.read_text())
    (tmp_path / "low.prototxt").write_text(text)
    net = caffe_compat.load(tmp_path / "low.prototxt", path.with_suffix(".caffemodel"))
    ((blob, (_, channels, *size)),) = net.inputs.items()
    picture = resize(read_image(PHOTO), *size).transpose(2, 0, 1)[None, :channels].astype(np.float32) / 255
    makers = {top: step.layer.spec.name for step in net.steps for top in step.tops}
    layers = [makers[top] for top in net.outputs]
    theirs = opencv_outputs(peers_python, tmp_path, text, path.with_suffix(".caffemodel"), {blob: picture}, layers)
    inputs = {blob: torch.from_numpy(picture)}
    for ours in (net(inputs), Exported(net, tmp_path)(inputs)):
        for top, found in ours.items():
            expected = theirs[makers[top]]
            if expected.shape[-1] == 7:
                assert 3 < found.shape[2] <= expected.shape[2]
                assert not expected[:, :, found.shape[2] :].any()  # OpenCV pads with zeros
                expected = expected[:, :, : found.shape[2]]
            assert_close(found, expected, top)


def spelt_out_norm(step):
    (bottom,), (top,) = step.bottoms, step.tops
    channels = " ".join(f"{top}_{n}" for n in range(step.bottom_shapes[0][1]))
    return (
        layer("Power", bottom, f"{top}_squares", "power_param { power: 2 }")
        + layer("Slice", f"{top}_squares", channels)
        + layer("Eltwise", channels, f"{top}_sum")
        + layer("Power", f"{top}_sum", top, "power_param { power: 0.5 }")
    )


def filled_for_opencv(text, net, height, width):
    """OpenCV needs numbers and inputs, and lacks Mean, FLOWriter, ChannelNorm and an Eltwise of one bottom."""
    for name, value in {"WIDTH": width, "HEIGHT": height}.items():
        text = re.sub(rf"\$(TARGET|ADAPTED)_{name}\$?", str(value), re.sub(rf"\$SCALE_{name}\$?", "1", text))
    layers = re.split(r"(?m)^(?=layer \{)", text)
    for index, each in enumerate(layers):
        if '"Eltwise"' in each and each.count("bottom:") == 1:
            scaling = re.sub(r"eltwise_param\s*\{\s*operation: SUM\s*coeff", "power_param { scale", each)
            layers[index] = scaling.replace('"Eltwise"', '"Power"')
        if '"ChannelNorm"' in each:
            layers[index] = spelt_out_norm(
                next(step for step in net.steps if f'name: "{step.layer.spec.name}"' in each)
            )
    # Its bilinear Resample is not the fork's, so the comparison ends before the last one.
    last = max(index for index, each in enumerate(layers) if '"Resample"' in each)
    text = "".join(each for each in layers[:last] if not re.search('"(ImageData|Mean)"', each))
    inputs = (f'input: "img{n}_aug" input_shape {{ dim: [1, 3, {height}, {width}] }}\n' for n in (0, 1))
    return text if "input:" in text else "".join(inputs) + text


@pytest.mark.slow
@pytest.mark.parametrize("name", FLOWNETS)
def test_flownet_matches_opencv_and_exports(wild, peers_python, name, tmp_path):
    net = unfilled(wild / FLOWNETS[name])
    net.randomize()
    assert net.outputs == ["predict_flow_final"]
    for step in net.steps:
        if step.layer.spec.type == "DataAugmentation":
            step.layer.blobs[0].zero_()  # OpenCV always counts the batches seen from 0
    last = [step for step in net.steps if step.layer.spec.type == "Resample"][-1]
    spec = next(step.layer.spec for step in reversed(net.steps) if last.bottoms[0] in step.tops)
    maker = spec.top[0] if spec.type == "Convolution" else spec.name  # as OpenCV names them
    frames = {blob: 128 + 50 * x for blob, x in noises(dict.fromkeys(net.inputs, (1, 3, 128, 192))).items()}
    text = filled_for_opencv((wild / FLOWNETS[name]).read_text(), net, 128, 192)
    with torch.no_grad():
        given = net.run(frames, re.findall(r'input: "(\w+)"', text))
        ours = net.run(frames, last.bottoms[:1])[last.bottoms[0]]
    assert ours.std() > 1e-3
    assert_close(ours, opencv_outputs(peers_python, tmp_path, text, net, given, [maker])[maker])

    sizes = [{blob: x[:, :, :height, :width] for blob, x in frames.items()} for height, width in ((70, 101), (64, 50))]
    assert_same_in_every_runtime(net, tmp_path, peers_python, sizes)
