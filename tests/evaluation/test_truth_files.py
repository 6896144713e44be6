import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import savemat
from skimage.morphology import thin

from caffe_compat import CaffeCompatError
from caffe_compat.evaluation import read_truth, truth_from_flow, truth_from_mask
from caffe_compat.evaluation.reading import picture_kind
from caffe_compat.media.flow_files import write_flow


def step_flow(height):
    flow = np.zeros((20, 30, 2), np.float32)
    flow[:, 15:, 0] = height
    return flow


def cells(*structs):
    return {"groundTruth": np.array(structs, object)}


@pytest.mark.parametrize(("height", "levels"), [(0, 1), (1.9, 1), (2, 1), (4, 2), (15, 3), (16, 4)])
def test_each_level_that_a_flow_step_reaches_is_an_annotator(height, levels):
    truth = truth_from_flow(step_flow(height))
    band = np.zeros((20, 30), bool)
    band[:, 14:16] = height >= 2
    assert truth.known is None
    assert np.array_equal(truth.annotators, [thin(band)] * levels)


@pytest.mark.parametrize("mark", [np.nan, 1e10, -np.inf])
def test_unknown_flow_makes_no_boundary(mark):
    flow = step_flow(0)
    flow[5, 7, 1] = mark
    truth = truth_from_flow(flow)
    assert not truth.annotators.any()
    assert np.argwhere(~truth.known).tolist() == [[4, 7], [5, 6], [5, 7], [5, 8], [6, 7]]


@pytest.mark.parametrize("suffix", [".flo", ".pfm", ".png"])
def test_flow_files_give_the_same_truth(tmp_path, suffix):
    flow = step_flow(5)
    flow[3, 3] = np.nan
    write_flow(tmp_path / f"a{suffix}", flow)
    truth = read_truth(tmp_path / f"a{suffix}")
    assert len(truth.annotators) == 2 and truth.annotators[:, 10, 14:16].sum() == 2
    assert (~truth.known).sum() == 5


def test_sintels_invalid_pixels_are_unknown(tmp_path, save):
    write_flow(tmp_path / "flow/cave/frame_0001.flo", step_flow(5))
    save("invalid/cave/frame_0001.png", np.full((20, 30), 255, np.uint8))
    assert not read_truth(tmp_path / "flow/cave/frame_0001.flo").annotators.any()


def test_a_mask_gives_its_thinned_outline_and_void_gives_none(disc):
    mask, outline, _ = disc
    assert np.array_equal(truth_from_mask(mask).annotators, [thin(outline)])
    truth = truth_from_mask(mask, ignore=[255])
    assert not truth.annotators.any() and not truth.known[outline > 0].any()


def test_pictures_of_every_habit_give_the_same_boundaries(save, disc):
    mask, outline, _ = disc
    lines = thin(outline).astype(np.uint8)
    colored = np.dstack([mask // 2, mask * 0, mask])
    pictures = [lines, lines * 255, 255 - lines * 255, lines.astype(np.uint16) * 65535, mask, mask // 255, colored]
    for number, picture in enumerate(pictures):
        assert np.array_equal(read_truth(save(f"{number}.png", picture)).annotators, [lines > 0]), number
    assert np.array_equal(read_truth(save("mask.JPG", mask)).annotators, [lines > 0])


def test_public_masks_and_lines_are_told_apart(shared):
    data = shared / "data"
    for pattern in ("DAVIS/Annotations/*/*/*.png", "CamVid/valannot/*.png", "SceneFlow/*/*/object_index/*"):
        assert picture_kind(sorted(data.glob(pattern))) == "masks", pattern
    assert picture_kind(sorted(data.glob("SceneFlow/*/*/motion_boundaries/*"))) == "lines"


def test_matlab_files_give_boundaries_or_else_outlines(tmp_path, disc):
    mask, outline, _ = disc
    savemat(
        tmp_path / "bsds.mat",
        cells({"Segmentation": mask, "Boundaries": outline}, {"Segmentation": mask, "Boundaries": 0 * mask}),
    )
    savemat(tmp_path / "vsb.mat", cells({"Segmentation": mask}))
    assert np.array_equal(read_truth(tmp_path / "bsds.mat").annotators, [outline > 0, 0 * mask])
    assert np.array_equal(read_truth(tmp_path / "vsb.mat").annotators, [thin(outline)])


@pytest.mark.parametrize(
    "content",
    [
        {"other": 1},
        {"one": np.eye(3), "another": np.eye(3)},
        cells({"Boundaries": "text"}),
        cells("text"),
        cells({"Boundaries": np.eye(2)}, {"Boundaries": np.eye(3)}),
    ],
)
def test_other_matlab_files_are_refused(tmp_path, content):
    savemat(tmp_path / "a.mat", content)
    with pytest.raises(CaffeCompatError, match="expected groundTruth"):
        read_truth(tmp_path / "a.mat")


@given(length=st.integers(0, 200))
def test_a_truncated_matlab_file_is_refused(tmp_path_factory, length):
    path = tmp_path_factory.mktemp("mat") / "a.mat"
    savemat(path, cells({"Boundaries": np.eye(40)}), do_compression=True)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(CaffeCompatError, match=r"a\.mat"):
        read_truth(path)


def test_blank_files_do_not_decide_between_masks_and_lines(save, disc):
    assert picture_kind([save(f"{number}.png", disc[0] * (number == 1)) for number in range(20)]) == "masks"
