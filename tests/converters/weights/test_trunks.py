"""PyTorch checkpoints against the same networks written directly with torch's functions."""

import logging

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

import caffe_compat
from caffe_compat.converters.weights.formats import read_weights, write_weights
from caffe_compat.errors import CaffeCompatError
from caffe_compat.prototxt import blocks
from caffe_compat.prototxt.draft import Draft

MEAN, STD = torch.tensor([0.485, 0.456, 0.406])[:, None, None], torch.tensor([0.229, 0.224, 0.225])[:, None, None]
RGB = torch.rand(1, 3, 45, 39, generator=torch.Generator().manual_seed(0)) * 255
NORMALISED = (RGB / 255 - MEAN) / STD
INPUTS = {
    "imagenet": blocks.IMAGENET_INPUT,
    "bgr": {"channels": "BGR", "mean": [103.53, 116.28, 123.675]},
    "other mean": {"channels": "BGR", "mean": [90, 128, 140], "scale": [0.5]},
}


class RandomState(dict):
    """Makes up each module's weights when the reference network first uses them."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(1)

    def draw(self, key, *shape, scale=0.1, shift=0.0):
        if key not in self:
            self[key] = ((torch.rand(shape, generator=self.generator) * 2 - 1) * scale + shift).half().float()
        return self[key]

    def conv(self, name, x, outputs, kernel=3, stride=1, bias=False):
        weight = self.draw(f"{name}.weight", outputs, x.shape[1], kernel, kernel, scale=2 / kernel / x.shape[1] ** 0.5)
        return F.conv2d(x, weight, self.draw(f"{name}.bias", outputs) if bias else None, stride, kernel // 2)

    def norm(self, name, x):
        self[f"{name}.num_batches_tracked"] = torch.tensor(7)
        parts = {"running_mean": 0, "running_var": 1, "weight": 1, "bias": 0}
        return F.batch_norm(x, *(self.draw(f"{name}.{part}", x.shape[1], shift=at) for part, at in parts.items()))


def torch_resnet(state, x, bottleneck):
    x = F.max_pool2d(state.norm("bn1", state.conv("conv1", x, 64, 7, 2)).relu(), 3, 2, 1)
    for stage, (width, count) in enumerate([(64, 3), (128, 4)] if bottleneck else [(64, 2), (128, 2)], 1):
        for index in range(count):
            block, stride, y = f"layer{stage}.{index}", 2 if (stage, index) == (2, 0) else 1, x
            shapes = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            for n, shape in enumerate(shapes if bottleneck else [(width, 3, stride), (width, 3, 1)], 1):
                y = state.norm(f"{block}.bn{n}", state.conv(f"{block}.conv{n}", y if n == 1 else y.relu(), *shape))
            if y.shape != x.shape:
                x = state.norm(f"{block}.downsample.1", state.conv(f"{block}.downsample.0", x, y.shape[1], 1, stride))
            x = (x + y).relu()
    return x


def torch_vgg(state, x, names=("features.0", "features.2", "", "features.5", "features.7", "", "features.10")):
    for name in [*names, "features.12", "features.14"]:
        x = state.conv(name, x, 8, bias=True).relu() if name else F.max_pool2d(x, 2, ceil_mode=True)
    return x


def prototxt(folder, build, info):
    net = Draft("trunk", model_info={"input": [{"name": "data", **info}]})
    build(net, net.add("data", "Input", shape={"dim": list(RGB.shape)}))
    (folder / "net.prototxt").write_text(str(net))
    return folder / "net.prototxt"


def run(model, weights, info, blob):
    picture = RGB.flip(1) if info["channels"] == "BGR" else RGB
    mean, scale = (torch.tensor(info.get(key, [1.0]))[:, None, None] for key in ("mean", "scale"))
    with torch.no_grad():
        return caffe_compat.load(model, weights).run({"data": (picture - mean) * scale}, [blob])[blob]


@pytest.mark.parametrize(("depth", "kind"), [(18, "imagenet"), (18, "bgr"), (50, "bgr")])
def test_resnet_cut_short_and_in_float16_is_exact(tmp_path, depth, kind):
    expected = torch_resnet(state := RandomState(), NORMALISED, depth == 50)
    save_file({key: x.half() if x.is_floating_point() else x for key, x in state.items()}, tmp_path / "r.safetensors")
    model = prototxt(tmp_path, lambda net, data: blocks.resnet(net, data, depth, 2), INPUTS[kind])
    found = run(model, tmp_path / "r.safetensors", INPUTS[kind], "res3b" if depth == 18 else "res3d")
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("trunk", ["resnet", "vgg"])
def test_another_mean_changes_only_the_border_and_says_so(tmp_path, caplog, trunk):
    state, info = RandomState(), INPUTS["other mean"]
    if trunk == "resnet":
        torch_resnet(state, NORMALISED, False)
        blob, expected = "conv1", state.norm("bn1", state.conv("conv1", NORMALISED, 64, 7, 2)).relu()
        model = prototxt(tmp_path, lambda net, data: blocks.resnet(net, data, 18, 2), info)
    else:
        torch_vgg(state, NORMALISED)
        blob, expected = "conv1_1", state.conv("features.0", NORMALISED, 8, bias=True).relu()
        model = prototxt(tmp_path, lambda net, data: blocks.vgg16(net, data, [8] * 3), info)
    torch.save({"epoch": 3, "state_dict": {f"module.{key}": x for key, x in state.items()}}, tmp_path / "t.pth")
    with caplog.at_level(logging.INFO):
        found = run(model, tmp_path / "t.pth", info, blob)
    torch.testing.assert_close(found[..., 2:-2, 2:-2], expected[..., 2:-2, 2:-2], atol=1e-4, rtol=1e-4)
    assert "border" in caplog.text


def test_a_trunk_converted_with_no_network_takes_caffes_usual_input(tmp_path):
    expected = torch_vgg(state := RandomState(), NORMALISED)
    save_file(dict(state), tmp_path / "v.safetensors")
    write_weights(tmp_path / "v.caffemodel", read_weights(tmp_path / "v.safetensors"))
    model = prototxt(tmp_path, lambda net, data: blocks.vgg16(net, data, [8] * 3), INPUTS["bgr"])
    torch.testing.assert_close(run(model, tmp_path / "v.caffemodel", INPUTS["bgr"], "conv3_3"), expected)


@pytest.mark.parametrize("reference", [lambda s, x: torch_resnet(s, x, False), torch_vgg])
def test_a_trunk_goes_back_to_torchvisions_names_and_input(tmp_path, cli, reference):
    reference(state := RandomState(), NORMALISED)
    save_file(dict(state), tmp_path / "in.safetensors")
    trunk = (
        (lambda n, d: blocks.vgg16(n, d, [8] * 3))
        if reference is torch_vgg
        else lambda n, d: blocks.resnet(n, d, 18, 2)
    )
    model = ("--model", prototxt(tmp_path, trunk, INPUTS["bgr"]))
    assert not cli("export", *model, "--weights", tmp_path / "in.safetensors", "-o", tmp_path / "a.caffemodel").status
    back = ("-o", tmp_path / "out.safetensors", "--layout", "torchvision")
    assert not cli("export", *model, "--weights", tmp_path / "a.caffemodel", *back).status
    expected = {key: x for key, x in state.items() if x.is_floating_point()}
    torch.testing.assert_close(load_file(tmp_path / "out.safetensors"), expected)


def test_the_original_resnet50s_stride_is_refused(tmp_path):
    torch_resnet(state := RandomState(), NORMALISED, True)
    save_file(dict(state), tmp_path / "r.safetensors")
    model = prototxt(tmp_path, lambda net, data: blocks.resnet(net, data, 50, 2), INPUTS["bgr"])
    before, name, after = model.read_text().partition('name: "res3a_branch2a"')
    model.write_text(
        before + name + after.replace("stride: 2", "", 1).replace("kernel_size: 1", "kernel_size: 1 stride: 2", 1)
    )
    with pytest.raises(CaffeCompatError, match=r"stride.*res3a_branch2a"):
        caffe_compat.load(model, tmp_path / "r.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize("prefix", ["module", "net"])
def test_pytorch_hed_checkpoints_both_ways(tmp_path, shared, prefix):
    original = read_weights(shared / "hed/hed_standin.caffemodel")
    write_weights(tmp_path / "a.pt", original, layout="pytorch-hed")
    state = torch.load(tmp_path / "a.pt")
    assert len(state) == 38
    for module, layer in {"VggOne.2": "conv1_2", "VggThr.5": "conv3_3", "ScoreFou": "score-dsn4"}.items():
        np.testing.assert_array_equal(state[f"module{module}.weight"], original.blobs[layer][0])
    theirs = tmp_path / "network-bsds500.pytorch"
    torch.save({k.replace("module", prefix): x for k, x in state.items()}, theirs, _use_new_zipfile_serialization=False)
    with torch.no_grad():
        found, expected = (caffe_compat.load("hed", w)(data=RGB - 110) for w in (theirs, original.origin))
    torch.testing.assert_close(found, expected)
