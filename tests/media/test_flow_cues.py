import cv2
import numpy as np
import pytest
from google.protobuf import text_format
from scipy.ndimage import map_coordinates

from caffe_compat import CaffeCompatError
from caffe_compat.media.flow import DIS_METHODS, consistency_error, dis_flow, flow_gradient, resize_flow, warp
from caffe_compat.media.frame_pair import FramePair
from caffe_compat.media.inputs import ROLES, channel_count, network_input
from caffe_compat.media.pictures import flow_to_color, overlay_map, palette
from caffe_compat.schema.messages import pb

RANDOM = np.random.default_rng(0)
TEXTURE = cv2.resize(RANDOM.integers(0, 256, (24, 32, 3), np.uint8), (128, 96), interpolation=cv2.INTER_CUBIC)
FLOW = RANDOM.normal(0, 2, (96, 128, 2)).astype(np.float32)


def shifted(x, y):
    return np.roll(TEXTURE, (y, x), (0, 1))


def info(text):
    return text_format.Parse(text, pb.InputInfo())


@pytest.mark.parametrize("method", DIS_METHODS)
def test_dis_finds_a_shift(method):
    assert np.median(dis_flow(TEXTURE, shifted(3, -2), method), (0, 1)) == pytest.approx([3, -2], abs=0.25)


@pytest.mark.parametrize("method", DIS_METHODS)
@pytest.mark.parametrize("size", [(1, 1), (12, 300), (300, 5), (20, 1000), (49, 47)])
def test_dis_takes_the_sizes_on_which_opencv_crashes(method, size):
    frame = cv2.resize(TEXTURE, size[::-1])
    assert np.array_equal(dis_flow(frame, frame, method), np.zeros((*size, 2)))


@pytest.mark.parametrize("size", [(96, 128), (48, 48)])
def test_dis_remembers_nothing_of_earlier_frames(size):
    first, second, other = (cv2.cvtColor(shifted(x, x)[: size[0], : size[1]], cv2.COLOR_RGB2GRAY) for x in (0, 2, 9))
    dis_flow(other, first)
    fresh = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(first, second, None)
    assert np.array_equal(dis_flow(first, second), fresh)


def test_warp_and_gradient_match_scipy_and_numpy():
    rows, columns = np.mgrid[:96, :128]
    plane = TEXTURE[..., 0] / np.float32(255)
    expected = map_coordinates(plane, [rows + FLOW[..., 1], columns + FLOW[..., 0]], order=1, mode="nearest")
    np.testing.assert_allclose(warp(plane, FLOW), expected, atol=0.02)  # OpenCV 4 rounds to 1/32 pixel
    expected = np.sqrt(np.square(np.gradient(FLOW, axis=(0, 1))).sum((0, 3)))
    np.testing.assert_allclose(flow_gradient(FLOW), expected, rtol=1e-5)


def test_resizing_scales_the_vectors_and_round_trips_cancel():
    flow = np.full((10, 20, 2), (4, 6), np.float32)
    np.testing.assert_allclose(resize_flow(flow, 5, 40), np.full((5, 40, 2), (8, 3)))
    np.testing.assert_allclose(consistency_error(flow, np.float32([3, 4]) - flow), 5, rtol=1e-6)


def test_the_colour_wheel():
    flow = np.float32([[(2, 0), (0, 2), (-2, 0), (0, -2), (0, 0), (1, 0), (np.nan, np.nan)]])
    expected = [(255, 0, 0), (255, 229, 0), (0, 209, 255), (88, 0, 255), (255, 255, 255), (255, 127, 127), (0, 0, 0)]
    np.testing.assert_allclose(flow_to_color(flow)[0], expected, atol=1)
    assert flow_to_color(flow, largest=1)[0, 0].tolist() == [191, 0, 0]
    assert (flow_to_color(np.zeros((2, 2, 2), np.float32)) == 255).all()


def test_overlays_and_palettes():
    strength = RANDOM.random((96, 128), np.float32)
    expected = TEXTURE + strength[..., None] * (np.array([0, 255, 9]) - TEXTURE)
    np.testing.assert_allclose(overlay_map(TEXTURE, strength, (0, 255, 9)), expected, atol=1.6)
    colors = palette(150, {0: (1, 2, 3)})
    assert colors[0].tolist() == [1, 2, 3] and len(np.unique(colors, axis=0)) == 150


@pytest.mark.parametrize("role", pb.InputInfo.Role.keys())
def test_every_role_gives_its_channels_even_from_flow_with_holes(role):
    flow = FLOW.copy()
    flow[5, 5] = np.nan
    maps = {"MOTION_BOUNDARY": FLOW[..., 0], "THREE_EDGES": TEXTURE / np.float32(255)}
    described = info(f"role: {role}")
    blob = network_input(FramePair(TEXTURE, shifted(1, 0), flow=flow), described, maps)
    assert blob.shape == (channel_count(described), 96, 128) == (ROLES[role].channels, 96, 128)
    assert blob.dtype == np.float32 and np.isfinite(blob).all()


def test_preprocessing_follows_the_networks_channel_order():
    pair = FramePair(TEXTURE)
    expected = (TEXTURE[..., ::-1] - [1.5, 2, 3]) * 0.5
    assert np.array_equal(network_input(pair, info("mean: [1.5, 2, 3] scale: 0.5")), expected.transpose(2, 0, 1))
    assert np.array_equal(network_input(pair, info("channels: RGB")), TEXTURE.transpose(2, 0, 1))
    np.testing.assert_allclose(network_input(pair, info("channels: GREY"))[0], TEXTURE @ [0.299, 0.587, 0.114], atol=1)
    with pytest.raises(CaffeCompatError, match="mean must be one finite number or 3, not 1, 2"):
        network_input(pair, info("mean: [1, 2]"))


def test_each_flow_runs_the_right_way_and_ends_turn_round():
    def x_of(flow):
        return round(float(np.median(flow[..., 0])))

    middle = FramePair(TEXTURE, shifted(3, 0), shifted(-1, 0))
    middle.estimate_together(["flow", "reverse_flow", "backward_flow", "next_image"])
    assert [x_of(flow) for flow in (middle.flow, middle.reverse_flow, middle.backward_flow)] == [3, -3, -1]
    assert network_input(middle, info("role: WARPING_ERROR"))[0, 8:-8, 8:-8].mean() < 2
    assert network_input(middle, info("role: BACKWARD_WARPING_ERROR"))[0, 8:-8, 8:-8].mean() < 2
    last = FramePair(TEXTURE, previous_image=shifted(-1, 0))
    assert x_of(last.flow) == -1 and last.flow is last.backward_flow
    with pytest.raises(CaffeCompatError, match="one picture is not enough"):
        network_input(FramePair(TEXTURE), info("role: FLOW"))
    with pytest.raises(CaffeCompatError, match="128x96 and 128x50"):
        FramePair(TEXTURE, TEXTURE[:50])


@pytest.mark.parametrize("size", [(1, 1), (1, 4), (4, 1), (3, 1), (2, 2)])
def test_pictures_so_small_that_opencv_might_take_them_for_scalars(size):
    first, second = (np.ascontiguousarray(frame[: size[0], : size[1]]) for frame in (TEXTURE, shifted(5, 5)))
    pair = FramePair(first, second, flow=np.zeros((*size, 2)))
    for name, role in ROLES.items():
        if role.make and name != "MOTION_CUES":
            assert network_input(pair, info(f"role: {name}")).shape[1:] == size
    error = network_input(pair, info("role: WARPING_ERROR"))[0]
    np.testing.assert_allclose(error, np.abs(first.astype(int) - second).mean(2), atol=1e-4)
    assert np.array_equal(overlay_map(first, np.zeros(size, np.float32)), first)
