"""The layers without golden cases, and ours, against formulas and plain loops."""

import itertools
import math

import numpy as np
import pytest
import torch

from caffe_compat import CaffeCompatError
from tests.layers import flow_references as loops
from tests.layers.fork_samples import SAMPLES
from tests.layers.small_nets import build, layer, noise, noises, run


def test_max_selection_takes_the_larger_product_and_only_that_stream_learns():
    masks = torch.tensor([[2.0, -1, 0.5], [1, 3, 1]]).reshape(1, 2, 1, 3).requires_grad_()
    a, b = (torch.tensor(row).reshape(1, 1, 1, 3).requires_grad_() for row in ([1.0, 2, -4], [5.0, -1, -3]))
    fused = run(layer("MaxSelection", "masks a b"), masks=masks, a=a, b=b)
    assert fused.flatten().tolist() == [5, -2, -2]
    gradients = [each.flatten().tolist() for each in torch.autograd.grad(fused.sum(), (masks, a, b))]
    assert gradients == [[0, 2, -4, 5, 0, 0], [0, -1, 0.5], [1, 0, 0]]
    with pytest.raises(CaffeCompatError, match="one prediction a channel"):
        run(layer("MaxSelection", "masks a"), masks=masks, a=a)


@pytest.mark.parametrize(("settings", "factor"), [("ignore_label: 255", 1), ("negative_weight: 1.1", 1.1)])
def test_balanced_loss_leaves_other_labels_out_of_loss_balance_and_gradient(settings, factor):
    logits, labels = noise(2, 1, 1, 6).requires_grad_(), torch.tensor([[1, 0, 0, 0, 255, 255], [255] * 6]).float()
    text = layer("WeightedSigmoidCrossEntropyLoss", "x label", "y", f"loss_param {{ {settings} }}")
    loss = run(text, x=logits, label=labels.reshape(2, 1, 1, 6))
    p = logits.detach().sigmoid().flatten().tolist()
    assert loss.item() == pytest.approx(
        -(0.75 * math.log(p[0]) + factor / 4 * sum(math.log(1 - q) for q in p[1:4])) / 2
    )
    expected = [0.75 * (p[0] - 1) / 2, *(factor / 4 * q / 2 for q in p[1:4]), *[0] * 8]
    assert torch.autograd.grad(loss, logits)[0].flatten().tolist() == pytest.approx(expected, rel=1e-5)


def test_soft_jaccard_loss_averages_over_the_images_that_hold_an_object():
    probabilities = torch.tensor([[0.5, 0.25, 0.75, 0.9], [0.2, 0.8, 0.5, 0.5], [0.9, 0.9, 0.9, 0.9]])
    labels = torch.tensor([[1.0, 0, 1, 255], [0, 1, 0, 0], [0, 0, 0, 0]])
    text = layer("SoftJaccardLoss", "x label", "y", "loss_param { ignore_label: 255 }")
    loss = run(text, x=probabilities.logit(), label=labels)
    assert loss.item() == pytest.approx(1 - (1.25 / 2.25 + 0.8 / 2.2) / 2)


def test_a_label_outside_the_classes_is_refused():
    with pytest.raises(CaffeCompatError, match=r"layer 'y'.*label 255 is outside 0 to 2.*ignore_label"):
        run(layer("SoftmaxWithLoss", "x label"), x=noise(2, 3), label=torch.tensor([1, 255]))


@pytest.mark.parametrize("size", [(8, 8), (7, 9), (1, 2)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_unpooling_restores_any_size_whatever_the_prototxt_says(size, layout):
    text = layer("Pooling", "x", "small mask", "pooling_param { kernel_size: 2 stride: 2 }")
    net = build(
        text + layer("Upsample", "small mask", "y", "upsample_param { upsample_h: 8 upsample_w: 8 }"), x=(1, 2, 8, 8)
    )
    x = noise(2, 2, *size).contiguous(memory_format=layout)
    expected = torch.zeros_like(x)
    for n, c, top, left in itertools.product(range(2), range(2), *(range(0, length, 2) for length in size)):
        window = (n, c, slice(top, top + 2), slice(left, left + 2))
        expected[window] = x[window] * (x[window] == x[window].max())
    assert torch.equal(net(x=x)["y"], expected)


def test_unpooling_with_a_mask_from_elsewhere_goes_by_the_prototxt():
    text = layer("Upsample", "x mask", "y", "upsample_param { scale: 2 pad_out_h: true }")
    x, mask = torch.tensor([[[[5.0, 6]]]]), torch.tensor([[[[1.0, 2]]]])
    assert run(text, x=x, mask=mask).tolist() == [[[[0, 5, 6, 0]]]]
    with pytest.raises(CaffeCompatError, match="index 4 is outside 0 to 3"):
        run(text, x=x, mask=2 * mask)


@pytest.mark.parametrize(
    ("settings", "crop", "size"),
    [
        ("zoom_factor: 3", np.s_[:], (19, 25)),
        ("shrink_factor: 2", np.s_[:], (4, 5)),
        ("height: 5 width: 12 pad_beg: -1 pad_end: -2", np.s_[:, 1:-2, 1:-2], (5, 12)),
    ],
)
def test_interp(settings, crop, size):
    x = noise(1, 2, 7, 9)
    found = run(layer("Interp", settings=f"interp_param {{ {settings} }}"), x=x)
    np.testing.assert_allclose(found[0], loops.enlarge(x[0].numpy()[crop], *size), atol=1e-5)


@pytest.mark.parametrize(
    ("resize", "offset"),
    [
        (layer("Interp", "small", "large", "interp_param { zoom_factor: 2 }"), 3),
        (layer("Upsample", "small mask", "large"), 4),
    ],
)
def test_autocrop_sees_through_resizing(resize, offset):
    text = layer("Convolution", "x", "wide", "convolution_param { num_output: 1 kernel_size: 1 pad: 4 }")
    text += layer("Pooling", "wide", "small mask", "pooling_param { kernel_size: 3 stride: 2 }")
    net = build(text + resize + layer("AutoCrop", "large x"), x=(1, 1, 9, 9))
    assert net.steps[-1].layer.spec.crop_param.offset == [offset, offset]


def test_pspnet_bn_keeps_running_averages_and_then_uses_them():
    text = layer(
        "BN", settings="bn_param { slope_filler { value: 2 } bias_filler { value: 1 } momentum: 0.75 eps: 0.1 }"
    )
    net, x = build(text, "train", x=(2, 3, 4, 5)), noise(2, 3, 4, 5)
    net.fill()
    mean, variance = (each(x.numpy(), (0, 2, 3), keepdims=True) for each in (np.mean, np.var))
    np.testing.assert_allclose(net(x=x)["y"].detach(), 2 * (x.numpy() - mean) / np.sqrt(variance + 0.1) + 1, atol=1e-5)
    expected = 2 * (x.numpy() - mean / 4) / np.sqrt(variance / 4 + 0.1) + 1
    np.testing.assert_allclose(net.eval()(x=x)["y"].detach(), expected, atol=1e-5)


@pytest.mark.parametrize(("kind", "block"), [("Normalize", "norm_param"), ("NormalizeBBox", "normalize_bbox_param")])
@pytest.mark.parametrize("spatial", [False, True])
def test_normalize(kind, block, spatial):
    x = noise(2, 3, 4, 5)
    found = run(layer(kind, settings=f"{block} {{ across_spatial: {spatial} scale_filler {{ value: 20 }} }}"), x=x)
    length = np.sqrt(np.square(x.numpy()).sum((1, 2, 3) if spatial else 1, keepdims=True))
    np.testing.assert_allclose(found.detach(), 20 * x.numpy() / length, atol=1e-5)


def test_axpy_crop_center_and_permute():
    a, x, z = noise(2, 3, 1, 1), noise(2, 3, 6, 5), noise(2, 3, 6, 5, seed=1)
    torch.testing.assert_close(run(layer("Axpy", "a x z"), a=a, x=x, z=z), a * x + z)
    assert torch.equal(
        run(layer("CropCenter", settings="crop_center_param { crop_size: [0, 1, 2, 0] }"), x=x), x[:, 1:2, 2:4]
    )
    assert run(layer("Permute", settings="permute_param { order: [2, 0] }"), x=x)[5, 1, 2, 3] == x[1, 2, 5, 3]


def test_stochastic_pooling():
    text = layer("Pooling", settings="pooling_param { pool: STOCHASTIC kernel_size: 2 stride: 2 }")
    x = torch.tensor([[1.0, 3, 0], [0, 4, 0]]).expand(4000, 1, 2, 3)
    assert run(text, x=x)[0].flatten().tolist() == [(1 + 9 + 16) / 8, 0]
    torch.manual_seed(0)
    picked = run(text, "train", x=x)[..., 0]
    assert [(picked == value).float().mean() for value in (0, 1, 3, 4)] == pytest.approx(
        [0, 1 / 8, 3 / 8, 4 / 8], abs=0.03
    )


@pytest.mark.parametrize(
    ("kind", "phase", "settings"),
    [("Dropout", "train", ""), ("Dropout", "test", "sample_weights_test: true"), ("SpatialDropout", "train", "")],
)
def test_dropout_keeps_the_mean_and_masks_the_gradient_alike(kind, phase, settings):
    torch.manual_seed(0)
    x = torch.ones(50, 40, 2, 2, requires_grad=True)
    y = run(layer(kind, settings=f"dropout_param {{ dropout_ratio: 0.2 {settings} }}"), phase, x=x)
    assert y.unique().tolist() == [0, 1.25]
    assert y.mean().item() == pytest.approx(1, abs=0.04)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert (y == y[:, :, :1, :1]).all() == (kind == "SpatialDropout")


def test_prior_boxes():
    settings = "min_size: 10.7 max_size: 40 aspect_ratio: [4, 0.25] step_h: 16 step_w: 8 img_size: 100 variance: 0.2"
    text = layer("PriorBox", "x picture", "y", f"prior_box_param {{ {settings} }}")
    boxes, variances = run(text, x=noise(1, 1, 2, 3), picture=noise(1, 3, 9, 9))[0]
    expected = [
        [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        for y, x, (width, height) in itertools.product((8, 24), (4, 12, 20), ((10, 10), (20, 20), (20, 5), (5, 20)))
    ]
    np.testing.assert_allclose(boxes, np.ravel(expected) / 100, atol=1e-6)
    np.testing.assert_allclose(variances, 0.2)


def overlap(a, b):
    common = math.prod(max(0, min(a[n + 2], b[n + 2]) - max(a[n], b[n])) for n in (0, 1))
    return common and common / (sum((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)) - common)


@pytest.mark.parametrize("eta", [1, 0.9])
def test_detections_are_those_of_a_greedy_loop(eta):
    corners, scores = noise(40, 2) / 10, noise(2, 40, 3, seed=1)
    priors, offsets = torch.cat((corners, corners + 0.5), 1), noise(2, 40, 4, seed=2) / 5
    nms = f"nms_param {{ nms_threshold: 0.7 top_k: 12 eta: {eta} }} keep_top_k: 15 confidence_threshold: 0.1"
    text = layer("DetectionOutput", "offsets scores priors", "y", f"detection_output_param {{ num_classes: 3 {nms} }}")
    given = {"offsets": offsets.flatten(1), "scores": scores.flatten(1)}
    given["priors"] = torch.stack((priors, torch.full_like(priors, 0.1))).reshape(1, 2, -1)
    expected = []
    for image in range(2):
        rows = []
        for label in (1, 2):
            kept, limit = [], 0.7
            ranked = sorted(
                zip(scores[image, :, label].tolist(), (priors + 0.1 * offsets[image]).tolist(), strict=True)
            )
            for score, box in ranked[::-1][:12]:
                if score > 0.1 and all(overlap(box, row[3:]) <= limit for row in kept):
                    kept.append([image, label, score, *box])
                    limit *= eta if limit > 0.5 else 1
            rows += kept
        best = sorted(rows, key=lambda row: -row[2])[:15]
        expected += [row for row in rows if row in best]
    net = build(text, **{name: blob.shape for name, blob in given.items()})
    np.testing.assert_allclose(net(given)["y"][0, 0], expected, atol=1e-6)
    nothing = net(given | {"scores": torch.zeros(2, 120)})["y"]
    assert nothing.tolist() == [[[[0, *[-1] * 6], [1, *[-1] * 6]]]]


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_trains_in_bf16_and_channels_last(name, device):
    text, shapes = SAMPLES[name]
    net, inputs = build(text, **shapes), {blob: x.abs().bfloat16() for blob, x in noises(shapes).items()}
    expected = net({blob: x.float() for blob, x in inputs.items()})["y"]
    inputs = {blob: x.to(device, memory_format=torch.channels_last).requires_grad_() for blob, x in inputs.items()}
    with torch.autocast(device, torch.bfloat16):
        found = net.to(device)(inputs)["y"]
    if not name.startswith("ssd"):  # rounding reorders detections
        torch.testing.assert_close(found.float().cpu(), expected, atol=0.05, rtol=0.05)
        gradients = torch.autograd.grad(found.sum(), list(inputs.values()), allow_unused=True)
        assert all(gradient.isfinite().all() for gradient in gradients if gradient is not None)
