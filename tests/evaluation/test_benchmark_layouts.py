import json

import numpy as np
import pytest

from caffe_compat import CaffeCompatError
from caffe_compat.data.layouts import read_scenes
from caffe_compat.evaluation.pairing import pair_files

PICTURE = np.eye(8, dtype=np.uint8)


def files(scenes, root):
    paths = ((scene.image, *(each.path for each in scene.objects)) for scene in scenes)
    return [[path.relative_to(root).as_posix() for path in row] for row in paths]


def test_biped_and_its_two_kinds_of_list(tmp_path, save):
    def pair(name):
        return [f"edges/imgs/{name}.jpg", f"edges/edge_maps/{name}.png"]

    for name in ("train/rgbr/real/RGB_001", "train/rgbr/aug/p1/RGB_001", "test/rgbr/RGB_008"):
        for path in pair(name):
            save(f"BIPED/{path}", PICTURE)
    root, test = tmp_path / "BIPED", [pair("test/rgbr/RGB_008")]
    (root / "test_pair.lst").write_text(json.dumps(test, indent=1))
    (root / "edges/test_rgb.lst").write_text("rgbr/RGB_008.jpg rgbr/RGB_008.png\n")
    assert files(read_scenes(tmp_path), root) == [pair("train/rgbr/real/RGB_001")]
    assert files(read_scenes(root, "test"), root) == test
    assert files(read_scenes(root / "test_pair.lst"), root) == test
    assert files(read_scenes(root / "edges/test_rgb.lst"), root) == test


@pytest.mark.parametrize("text", ['[["a.jpg", "a.png"]', '[["a.jpg", null]]', '[["a.jpg"], "a.png"]'])
def test_other_json_is_refused(tmp_path, text):
    (tmp_path / "a.lst").write_text(text)
    with pytest.raises(CaffeCompatError, match="JSON"):
        read_scenes(tmp_path / "a.lst")


def test_multicue_keeps_its_two_tasks_apart(tmp_path, save):
    def annotators(task):
        return [f"ground-truth/images/{task}/9_left_0010.{number}.png" for number in (1, 2)]

    frames = [f"images/9_{name}.png" for name in ("left_0010", "left_0009", "right_0010")]
    for name in (*frames, *annotators("edges"), *annotators("boundaries")):
        save(name, PICTURE)
    assert files(read_scenes(tmp_path), tmp_path) == [[frames[0], *annotators("boundaries")]]
    assert files(read_scenes(tmp_path, "edges"), tmp_path) == [[frames[0], *annotators("edges")]]
    (pair,) = pair_files(tmp_path / "images", tmp_path / "ground-truth/images/edges")
    assert [pair.prediction, *pair.truths] == [tmp_path / name for name in (frames[0], *annotators("edges"))]
    with pytest.raises(CaffeCompatError, match="could go with"):
        pair_files(tmp_path / "images", tmp_path / "ground-truth")
