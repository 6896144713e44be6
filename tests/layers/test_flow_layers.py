import numpy as np
import pytest
import torch

from caffe_compat import CaffeCompatError
from caffe_compat.converters.weights.caffemodel import encode_blob
from caffe_compat.converters.weights.fitting import apply_weights
from caffe_compat.converters.weights.stored import Weights
from tests.layers import flow_references as loops
from tests.layers.small_nets import build, layer, noise, run

TEMPLATE = """
input: "img0" input_shape { dim: 1 dim: 2 dim: $TARGET_HEIGHT$ dim: $TARGET_WIDTH$ }  # costs $5: $NOT_A_VARIABLE
layer { name: "in" type: "Resample" bottom: "img0" top: "inner"
  resample_param { width: $ADAPTED_WIDTH$ height: $ADAPTED_HEIGHT$ } }
layer { name: "out" type: "Resample" bottom: "inner" top: "outer"
  resample_param { width: $TARGET_WIDTH height: $TARGET_HEIGHT } }
layer { name: "scale" type: "Convolution" bottom: "outer" top: "flow" convolution_param { num_output: 2 kernel_size: 1
  weight_filler { type: "diagonal" diag_val: $SCALE_WIDTH$ diag_val: $SCALE_HEIGHT$ } } }
layer { name: "write" type: "FLOWriter" bottom: "flow" writer_param { folder: $OUTFOLDER } }
"""


def assert_each(found, reference, *batches):
    expected = [reference(*items) for items in zip(*(batch.double().numpy() for batch in batches), strict=True)]
    np.testing.assert_allclose(found.detach(), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("kind", ["MULTIPLY", "SUBTRACT"])
@pytest.mark.parametrize(
    "settings", [(4, 1, 4, 1, 2), (3, 3, 2, 2, 1), (1, 1, 3, 1, 2), (5, 3, 1, 3, 1), (0, 1, 0, 1, 1)]
)
def test_correlation(kind, settings):
    a, b = noise(2, 3, 7, 19), noise(2, 3, 7, 19, seed=1)
    fields = "pad: {} kernel_size: {} max_displacement: {} stride_1: {} stride_2: {}".format(*settings)
    found = run(
        layer("Correlation", "a b", "y", f"correlation_param {{ {fields} correlation_type: {kind} }}"), a=a, b=b
    )
    assert_each(found, lambda a, b: loops.correlation(a, b, *settings, kind == "SUBTRACT"), a, b)


@pytest.mark.parametrize(("fill", "outside"), [("ZERO", 0), ("NOT_A_NUMBER", np.nan)])
@pytest.mark.parametrize("size", [(7, 10), (1, 6)])
def test_flow_warp(fill, outside, size):
    x, flow = noise(2, 3, *size), 2 * noise(2, 2, *size, seed=1)
    flow[0, :, 0, :3] = torch.tensor([0, torch.nan, 1e30])
    found = run(layer("FlowWarp", "x flow", "y", f"flow_warp_param {{ fill_value: {fill} }}"), x=x, flow=flow)
    assert_each(found, lambda x, flow: loops.warp(x, flow, outside), x, flow)


@pytest.mark.parametrize("size", [(14, 20), (9, 13), (5, 7), (2, 3), (9, 7), (7, 10)])
@pytest.mark.parametrize(("method", "antialias"), [("LINEAR", True), ("LINEAR", False), ("CUBIC", True)])
def test_resample(size, method, antialias):
    x = noise(1, 2, 7, 10)
    settings = f"resample_param {{ height: {size[0]} width: {size[1]} type: {method} antialias: {antialias} }}"
    assert_each(
        run(layer("Resample", settings=settings), x=x), lambda x: loops.resample(x, *size, method, antialias), x
    )


@pytest.mark.parametrize(("settings", "size"), [("factor: 4", (24, 32)), ("factor: 0.5", (3, 4))])
def test_resample_nearest_by_factor(settings, size):
    x = noise(2, 2, 6, 8)
    found = run(layer("Resample", settings=f"resample_param {{ type: NEAREST {settings} }}"), x=x)
    assert_each(found, lambda x: loops.resample(x, *size, "NEAREST", False), x)


@pytest.mark.parametrize("size", [(3, 4), (2, 7), (9, 13)])
def test_downsample_skips_unknown_values(size):
    x = noise(2, 2, 9, 13)
    x[0, :, :4, :6] = x[1, 0, 5, 5] = torch.nan
    found = run(layer("Downsample", "x like"), x=x, like=noise(2, 1, *size))
    assert_each(found, lambda x: loops.downsample(x, *size), x)


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ("", (6, 7)),
        ("size_divisible_by: 4", (8, 8)),
        ("size_divisible_by: 3", (6, 7)),
        ("top_height: 9 top_width: 8", (9, 8)),
    ],
)
def test_accum(settings, size):
    a, b = noise(2, 1, 6, 4), noise(2, 2, 3, 7)
    found = run(layer("Accum", "a b", "y", f"accum_param {{ {settings} }}"), a=a, b=b)
    assert_each(found, lambda *both: np.concatenate([loops.enlarge(x, *size) for x in both]), a, b)


def test_accum_takes_only_the_size_of_a_reference():
    a = noise(1, 2, 3, 4)
    found = run(layer("Accum", "a b", "y", "accum_param { have_reference: true }"), a=a, b=noise(1, 3, 12, 16))
    assert_each(found, lambda x: loops.enlarge(x, 12, 16), a)


def test_channel_norm_has_a_gradient_at_zero():
    x = noise(2, 3, 4, 5)
    x[:, :, 0] = 0
    found = run(layer("ChannelNorm"), x=x.requires_grad_())
    assert_each(found, lambda x: np.sqrt(sum(channel**2 for channel in x))[None], x.detach())
    assert torch.autograd.grad(found.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ("", {}),
        ("plateau: 0.5 normalize_by_num_entries: true", {"plateau": 0.5, "per_entry": True}),
        ("l2_per_location: true", {"per_location": True}),
        (
            "l2_per_location: true l2_prescale_by_channels: true plateau: 0.7 epsilon: 0",
            {"per_location": True, "prescale": True, "plateau": 0.7, "epsilon": 0},
        ),
    ],
)
def test_l1_loss(settings, options):
    x, target = noise(2, 2, 4, 5).requires_grad_(), noise(2, 2, 4, 5, seed=1)
    target[0, :, 1] = torch.nan
    loss = run(layer("L1Loss", "x target", "y", f"l1_loss_param {{ {settings} }}"), x=x, target=target)
    assert loss.item() == pytest.approx(loops.l1_loss((x - target).detach().numpy(), **options), rel=1e-5)
    (gradient,) = torch.autograd.grad(loss, x)
    assert gradient.isfinite().all()
    assert not gradient[0, :, 1].any()


def test_mean_from_values_and_from_a_file(tmp_path):
    x, picture = noise(2, 4, 3, 5), noise(1, 2, 3, 5, seed=1)
    settings = "mean_param { operation: SUBTRACT value: [1, 2] input_scale: 3 mean_scale: 4 output_scale: 5 }"
    found = run(layer("Mean", settings=settings), x=x)
    assert_each(found, lambda x: [5 * (3 * x[c] - 4 * (1 + c % 2)) for c in range(4)], x)
    (tmp_path / "mean").write_bytes(encode_blob(picture.numpy()))
    found = run(layer("Mean", settings=f'mean_param {{ operation: ADD file: "{tmp_path.as_posix()}/mean" }}'), x=x)
    assert_each(found, lambda x: [x[c] + picture[0, c % 2].numpy() for c in range(4)], x)


@pytest.mark.parametrize("per_pixel", [False, True])
@pytest.mark.parametrize("size", [(4, 6), (5, 3)])
def test_data_augmentation_takes_stored_means_of_any_size(per_pixel, size):
    settings = f"augmentation_param {{ recompute_mean: 10 mean_per_pixel: {per_pixel} }}"
    net, x = build(layer("DataAugmentation", settings=settings), x=(1, 3, 9, 9)), noise(2, 3, *size)
    picture, colour = noise(1, 3, 4, 6, seed=1), noise(1, 3, 1, 1, seed=2)
    apply_weights(net, Weights({"y": [np.full((1, 1, 1, 1), 500, np.float32), picture.numpy(), colour.numpy()]}))
    mean = colour if not per_pixel else picture if size == (4, 6) else picture.mean((2, 3), keepdim=True)
    torch.testing.assert_close(net(x=x)["y"], x - mean)


def test_data_augmentation_learns_its_mean_from_the_first_batches():
    settings = "augmentation_param { recompute_mean: 2 mean_per_pixel: false }"
    net, batches = build(layer("DataAugmentation", settings=settings), "train", x=(2, 3, 4, 5)), noise(3, 2, 3, 4, 5)
    net.fill()
    last = [net(x=batch)["y"] for batch in batches][-1]
    torch.testing.assert_close(last, batches[2] - batches[:2].mean((0, 1, 3, 4))[:, None, None])


def test_data_augmentation_crops_the_centre_and_refuses_random_changes():
    x = noise(1, 3, 6, 7)
    settings = "crop_height: 4 crop_width: 4 mean: [1, 2, 3] mean_per_pixel: false zoom { spread: 1 }"
    text = layer("DataAugmentation", settings=f"augmentation_param {{ {settings} }}")
    expected = [
        [loops.bilinear(x[0].numpy(), y + 1, column + 1.5) - [1, 2, 3] for column in range(4)] for y in range(4)
    ]
    np.testing.assert_allclose(run(text, x=x)[0].permute(1, 2, 0), expected, atol=1e-6)
    with pytest.raises(CaffeCompatError, match=r"layer 'y'.*zoom is not supported"):
        run(text, "train", x=x)


@pytest.mark.parametrize(("size", "adapted"), [((50, 100), (64, 128)), ((64, 65), (64, 128)), ((128, 64), (128, 64))])
def test_a_template_follows_the_frame_like_one_filled_by_hand(size, adapted):
    values = dict(
        zip(("TARGET_HEIGHT", "TARGET_WIDTH", "ADAPTED_HEIGHT", "ADAPTED_WIDTH"), size + adapted, strict=True)
    )
    filled = TEMPLATE.replace("$OUTFOLDER", '""')
    for name, value in (values | {"SCALE_HEIGHT": size[0] / adapted[0], "SCALE_WIDTH": size[1] / adapted[1]}).items():
        filled = filled.replace(f"${name}$", str(value)).replace(f"${name}", str(value))
    net, x = build(TEMPLATE), noise(1, 2, *size)
    assert net.outputs == ["flow"]
    assert net.infer_shapes({"img0": x.shape})["inner"][2:] == adapted
    torch.testing.assert_close(net(img0=x), build(filled)(img0=x))


def test_stored_filters_replace_a_templates_scale():
    net, x = build(TEMPLATE), noise(1, 2, 64, 64)
    apply_weights(net, Weights({"scale": [np.float32([0, 2, 3, 0]).reshape(2, 2, 1, 1), np.float32([1, 0])]}))
    torch.testing.assert_close(net(img0=x)["flow"], torch.stack((2 * x[:, 1] + 1, 3 * x[:, 0]), 1))


def test_an_unknown_variable_is_named_with_its_line():
    with pytest.raises(CaffeCompatError, match=r"line 4: cannot fill in \$WIDE for width"):
        build(TEMPLATE.replace("$ADAPTED_WIDTH$", "$WIDE$"))
