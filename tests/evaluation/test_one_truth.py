"""Scoring two folders, scoring a list and training all see the same truth."""

import cv2
import numpy as np
import pytest
from google.protobuf import text_format
from scipy.io import savemat
from scipy.sparse import csc_matrix
from skimage.morphology import thin

from caffe_compat import CaffeCompatError
from caffe_compat.data import truth as scene_truth
from caffe_compat.data.layouts import read_scenes
from caffe_compat.data.scene_data import SceneSamples
from caffe_compat.evaluation import read_truth
from caffe_compat.evaluation.reading import picture_kind
from caffe_compat.media.flow_files import write_flow
from caffe_compat.schema.messages import pb

MASK = cv2.circle(np.zeros((120, 160), np.uint8), (70, 60), 35, 255, -1)
LINE = thin((np.roll(MASK, -1, 0) != MASK) | (np.roll(MASK, -1, 1) != MASK))
NOISE = np.random.default_rng(0).integers(0, 12, MASK.shape)


def drawn(ground, ink, dtype=np.uint8):
    return np.where(LINE[..., None], ink, ground).squeeze().astype(dtype)


def cells(**fields):
    return {"groundTruth": np.array([fields], object)}


FILES = {
    "black_on_grey.png": drawn(250, 0),
    "black_on_dark_grey.png": drawn(100, 0),
    "white_on_grey.png": drawn(30, 255),
    "grey_on_white.png": drawn(255, 180),
    "black_on_grey.jpg": drawn(250, 0),
    "scan.png": drawn(255 - NOISE[..., None], 10),
    "blue_on_black.png": drawn((0, 0, 0), (255, 0, 0)),
    "black_on_nothing.png": drawn((0, 0, 0, 0), (0, 0, 0, 255)),
    "white_on_nothing.png": drawn((255, 255, 255, 0), (255, 255, 255, 255)),
    "bytes_in_16_bits.png": drawn(0, 255, np.uint16),
    "colour_in_16_bits.png": drawn((0, 0, 0), (65535, 65535, 65535), np.uint16),
    "zero_on_one.png": drawn(1, 0),
    "fractions.npy": drawn(0, 0.6, np.float32),
    "fractions.tif": drawn(0, 0.6, np.float32),
    "doubles.tif": drawn(0, 1.001, np.float64),
    "mask.png": MASK,
    "mask.jpg": MASK,
    "mask_of_ones.png": MASK // 255,
    "mask_on_nothing.png": np.dstack([0 * MASK] * 3 + [MASK]),
    "segmentation.mat": cells(Segmentation=MASK),
    "boundaries.mat": cells(Boundaries=LINE),
    "plain.mat": {"gt": LINE, "threshold": 0.5},
    "sparse.mat": {"groundTruth": csc_matrix(LINE * 1.0)},
    "plain_mask.mat": {"labels": MASK + 1.0},
}


@pytest.fixture
def listed(tmp_path, save):
    """A list without a header, of one picture and the named file."""

    def write(name):
        save("a.png", MASK)
        (tmp_path / "scenes.txt").write_text(f"a.png {name}\n")
        return tmp_path / "scenes.txt"

    return write


def training_label(source, settings):
    layer = f'layer {{ top: ["data", "label"] scene_data_param {{ source: "{source}" {settings} }} }}'
    net = text_format.Parse(layer, pb.NetParameter())
    return SceneSamples(net.layer[0], net).sample(0, np.random.default_rng(0))[1][0]


@pytest.mark.parametrize("name", FILES)
def test_every_way_to_save_an_outline_gives_that_outline_everywhere(tmp_path, save, listed, name):
    savemat(tmp_path / name, FILES[name]) if name.endswith(".mat") else save(name, FILES[name])
    source = listed(name)
    assert np.array_equal(read_truth(tmp_path / name).annotators, [LINE])
    assert np.array_equal(scene_truth.read_truth(read_scenes(source)[0], motion=False).annotators, [LINE])
    assert np.array_equal(training_label(source, "label: OBJECT_BOUNDARIES consensus: 0"), LINE)


@pytest.mark.parametrize("ground", [0, 255])
def test_grey_votes_stay_shares(save, listed, ground):
    votes = LINE * np.where(np.arange(160) < 70, 51, 153)
    save("votes.png", np.abs(ground - votes).astype(np.uint8))
    label = training_label(listed("votes.png"), "label: OBJECT_BOUNDARIES consensus: 0")
    np.testing.assert_allclose(label, votes / 255, atol=1e-6)


def test_a_soft_map_is_not_taken_for_a_mask(save):
    soft = cv2.GaussianBlur(LINE * 1.0, (0, 0), 1.2) * 500 + np.linspace(0, 12, 160)
    assert picture_kind([save("soft.png", soft.astype(np.uint8))]) == "lines"


@pytest.mark.parametrize("name", ["flow/cave/a.flo", "flow/cave/a.pfm", "flow/cave/a.png"])
def test_listed_flow_is_flow_less_its_invalid_pixels(tmp_path, save, listed, name):
    write_flow(tmp_path / name, np.dstack([MASK / 85, 0 * MASK]).astype(np.float32))
    save("invalid/cave/a.png", np.pad(np.full((60, 160), 255, np.uint8), ((0, 60), (0, 0))))
    label = training_label(listed(name), "label: MOTION_BOUNDARIES")
    assert (label[:60] == 255).all() and (label[62:] == 1).sum() > 90 and label[62:].max() == 1


@pytest.mark.parametrize("name", ["mask.png", "mask.jpg", "mask_of_ones.png"])
def test_black_and_white_masks_train_classes_0_and_1(save, listed, name):
    save(name, FILES[name])
    assert np.array_equal(training_label(listed(name), "label: CLASSES"), MASK // 255)


def test_colours_are_no_classes(save, listed):
    save("colours.png", np.dstack([0 * MASK, 0 * MASK, MASK]))
    with pytest.raises(CaffeCompatError, match="colour picture"):
        training_label(listed("colours.png"), "label: CLASSES")


@pytest.mark.parametrize("width", [3, 7, 10])
def test_thick_strokes_are_lines_and_small_objects_are_masks(save, width):
    assert picture_kind([save("ring.png", cv2.circle(0 * MASK, (70, 60), 45, 255, width))]) == "lines"
    assert picture_kind([save("ball.png", cv2.circle(0 * MASK, (70, 60), 4 + width, 255, -1))]) == "masks"


def test_masks_in_a_column_of_boundaries_are_pointed_out(tmp_path, save, caplog):
    save("a.png", MASK)
    (tmp_path / "scenes.txt").write_text("image boundaries\na.png a.png")
    read_scenes(tmp_path)
    assert "call it mask" in caplog.text
