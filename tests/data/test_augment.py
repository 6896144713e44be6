import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from caffe_compat import CaffeCompatError
from caffe_compat.data.augment import Augmenter, Draw
from caffe_compat.schema.messages import pb

EVERYTHING = {
    "flip": True,
    "flip_vertical": True,
    "quarter_turns": True,
    "rotate": 180,
    "translate": 0.05,
    "scale": {"min": 0.7, "max": 2},
    "stretch": {"min": 0.7, "max": 1.4},
    "crop_size": 48,
}
seeds = st.integers(0, 10_000)


def draw(seed, shape, **settings):
    return Augmenter(pb.AugmentParameter(**settings)).draw(np.random.default_rng(seed), shape)


def smooth_picture(shape):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(*shape, 3)), (3, 3, 0))
    return (128 + 45 * noise / noise.std()).clip(0, 255).astype(np.uint8)


@given(seeds)
def test_augmented_flow_still_warps_the_next_frame_onto_the_first(seed):
    second = smooth_picture((140, 150))
    rows, columns = np.mgrid[:140, :150].astype(np.float32)
    flow = np.dstack([3 + columns / 50, -2 - rows / 70])
    first = cv2.remap(second, columns + flow[..., 0], rows + flow[..., 1], cv2.INTER_LINEAR)
    change = draw(seed, first.shape, **EVERYTHING)
    first, second, flow = change.picture(first), change.picture(second, 1), change.flow(flow)

    rows, columns = np.mgrid[:48, :48]
    pulled = ndimage.map_coordinates(second[..., 0] * 1.0, [rows + flow[..., 1], columns + flow[..., 0]], order=1)
    usable = change.classes(np.pad(np.ones((120, 130), np.uint8), 10), 0)[14:-14, 14:-14] > 0
    errors = np.abs(pulled - first[..., 0])[14:-14, 14:-14][usable]
    assert errors.max(initial=0) < 6


@given(seeds, st.floats(0.25, 3))
def test_a_thin_loop_stays_thin_and_closed(seed, zoom):
    lines = cv2.ellipse(np.zeros((61, 71), np.uint8), (35, 30), (24, 17), 20, 0, 360, 200)
    changed = Draw(cv2.getRotationMatrix2D((35, 30), seed, zoom) + np.array([0, 0, 60]), (200, 200)).lines(lines)
    assert set(np.unique(changed)) == {0, 200}
    assert ndimage.label(changed, np.ones((3, 3)))[1] == 1
    assert ndimage.binary_fill_holes(changed).sum() > 0.8 * np.pi * 24 * 17 * zoom**2
    assert not ndimage.binary_erosion(changed, np.ones((3, 3))).any()


def test_a_filled_label_stays_filled():
    changed = draw(1, (20, 20), scale={"min": 3, "max": 3}, crop_size=80).lines(np.pad(np.ones((10, 10), np.uint8), 5))
    assert (ndimage.binary_fill_holes(changed) == changed).all()


def test_crops_are_exact_copies_and_reach_every_place():
    picture = np.arange(42, dtype=np.uint8).reshape(6, 7)
    corners = set()
    for seed in range(200):
        change = draw(seed, picture.shape, crop_height=4, crop_width=4)
        cut = change.picture(picture)
        row, column = divmod(int(cut[0, 0]), 7)
        assert np.array_equal(cut, picture[row : row + 4, column : column + 4])
        assert np.array_equal(cut, change.classes(picture, 255))
        corners.add((row, column))
    assert len(corners) == 3 * 4


@given(seeds)
def test_flips_agree_with_the_matrix(seed):
    picture = smooth_picture((9, 12))
    change = draw(seed, picture.shape, flip=True, flip_vertical=True, crop_height=5, crop_width=8)
    assert np.array_equal(change.picture(picture), cv2.warpAffine(picture, change.matrix, (8, 5)))


def test_without_settings_nothing_changes():
    picture = smooth_picture((9, 12))
    change = draw(0, picture.shape)
    assert np.array_equal(change.picture(picture), picture)
    assert np.array_equal(change.lines(picture[..., 0].copy()), picture[..., 0])


def test_classes_are_never_blended_and_unknown_flow_stays_unknown():
    change = draw(3, (30, 30), rotate=45, scale={"min": 0.5, "max": 0.5})
    classes = np.kron(np.array([[1, 9], [9, 1]], np.float32), np.ones((15, 15), np.float32))
    changed = change.classes(classes, 11)
    assert set(np.unique(changed)) == {1, 9, 11}
    flow = change.flow(np.where(classes == 9, np.nan, 1).astype(np.float32)[..., None].repeat(2, 2), outside=np.nan)
    assert np.array_equal(np.isnan(flow[..., 0]), changed != 1)


def test_tones_follow_the_formula_and_each_frame_has_its_own_noise():
    picture = np.full((64, 64, 3), 102, np.uint8)
    fixed = {name: {"min": value, "max": value} for name, value in (("color", 1.5), ("gamma", 2), ("contrast", -0.5))}
    change = draw(0, picture.shape, noise={"min": 0.02, "max": 0.02}, **fixed)
    first, second = (change.picture(picture, frame).astype(float) for frame in (0, 1))
    assert first.mean() == pytest.approx(255 * (0.5 + (0.6**2 - 0.5) / 2), abs=0.7)
    assert first.std() == pytest.approx(5.1, rel=0.05)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.05


def test_one_geometric_never_combines_changes():
    kinds = set()
    for seed in range(30):
        linear = draw(seed, (9, 9), rotate=17, scale={"min": 1.2, "max": 1.5}, one_geometric=True).matrix[:, :2]
        kinds.add((bool(linear[0, 1]), bool(np.linalg.det(linear) > 1.1)))
    assert kinds == {(True, False), (False, True)}


@pytest.mark.parametrize(
    "settings", [{"scale": {"min": 2, "max": 1}}, {"gamma": {"max": 1}}, {"crop_size": 10**6}, {"rotate": np.nan}]
)
def test_senseless_settings_are_refused(settings):
    with pytest.raises(CaffeCompatError, match=next(iter(settings))):
        draw(0, (9, 9), **settings)
