import numpy as np
import pytest
from PIL import Image

from caffe_compat.data.scenes import Annotation
from caffe_compat.data.truth import read_annotated


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize(("paper", "ink"), [(0, 255), (255, 0)])
def test_lines_are_read_in_either_colour(tmp_path, suffix, paper, ink):
    line = np.eye(40, dtype=bool)
    Image.fromarray(np.where(line, ink, paper).astype(np.uint8)).save(path := tmp_path / f"lines{suffix}")
    np.testing.assert_array_equal(read_annotated([Annotation(path)]).strengths, [line])


def test_a_jpeg_mask_has_only_its_outline(tmp_path):
    mask = np.zeros((40, 40), np.uint8)
    mask[:, 21:] = 255
    Image.fromarray(mask).save(tmp_path / "mask.jpg", quality=60)
    (outline,) = read_annotated([Annotation(tmp_path / "mask.jpg", "regions")]).strengths
    assert set(np.nonzero(outline)[1]) in ({20}, {21})
