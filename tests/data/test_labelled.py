"""Folders of pictures with lines, masks, LabelMe files or a COCO file."""

import base64
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from caffe_compat.data.labelled import labelled_scenes
from caffe_compat.data.layouts import read_scenes
from caffe_compat.data.loader import Feed
from caffe_compat.data.truth import read_annotated
from caffe_compat.errors import CaffeCompatError
from caffe_compat.schema.definition import define
from caffe_compat.schema.messages import pb

HEIGHT, WIDTH = 40, 60
# Left, top, right and bottom, inclusive. The second of `a` covers a corner of the first.
BOXES = {"a": [(5, 6, 30, 25), (22, 15, 50, 33)], "b": [(10, 10, 45, 30)]}


def corners(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def mask_of(boxes):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    for number, (left, top, right, bottom) in enumerate(boxes, 1):
        mask[top : bottom + 1, left : right + 1] = number
    return mask


def labelme(*shapes, **more):
    return {"shapes": list(shapes), "imageHeight": HEIGHT, "imageWidth": WIDTH} | more


def shape(kind, points, label="thing", **more):
    return {"label": label, "shape_type": kind, "points": points} | more


def coco(annotations, names=("a.jpg",)):
    images = [{"id": index, "file_name": name, "height": HEIGHT, "width": WIDTH} for index, name in enumerate(names)]
    return {"images": images, "annotations": [{"image_id": 0, "category_id": 1} | each for each in annotations]}


def save(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        Path(path).write_text(json.dumps(content))
    else:
        Image.fromarray(content).save(path)


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    annotations = []
    for number, (name, boxes) in enumerate(BOXES.items()):
        save(f"pictures/{name}.jpg", np.random.default_rng(number).integers(0, 255, (HEIGHT, WIDTH, 3), np.uint8))
        save(f"masks/{name}.png", mask_of(boxes))
        save(f"labelme/{name}.json", labelme(*(shape("polygon", corners(*box)) for box in boxes)))
        annotations += [{"image_id": number, "segmentation": [np.ravel(corners(*box)).tolist()]} for box in boxes]
    save("coco.json", coco(annotations, ["a.jpg", "b.jpg"]))


def shapes_of(document):
    save("one/a.json", document)
    return labelled_scenes("pictures", "one", skip_missing=True)[0].objects[0].shapes


def batches(labels):
    scenes = {"source": "pictures", "labels": labels, "label": ["OBJECT_BOUNDARIES"], "batch_size": 2}
    layer = {"type": "SceneData", "top": ["data", "label"], "scene_data_param": scenes}
    net = pb.NetParameter(layer=[layer | {"augment_param": {"crop_size": 32, "flip": True, "rotate": 20}}])
    feed = Feed(define(net), pb.NetState(phase=pb.TRAIN))
    return np.stack([np.concatenate(list(feed.read().values()), axis=1) for _ in range(3)])


@pytest.mark.parametrize("labels", ["labelme", "coco.json"])
def test_shapes_give_the_training_data_of_the_same_masks(labels):
    expected = batches("masks")
    assert (expected[:, :, 3] == 1).sum() > 200
    np.testing.assert_array_equal(batches(labels), expected)


def test_slanted_shapes_give_the_same_training_data_as_labelme_and_as_coco():
    outlines = np.random.default_rng(0).uniform(-5, 60, (3, 7, 2)).tolist()
    save("labelme/a.json", labelme(*(shape("polygon", each, group_id=n % 2) for n, each in enumerate(outlines))))
    save("labelme/b.json", labelme())
    first, second, third = (np.ravel(each).tolist() for each in outlines)
    save("coco.json", coco([{"segmentation": [first, third]}, {"segmentation": [second]}], ["a.jpg", "b.jpg"]))
    assert (batches("labelme")[:, :, 3] == 1).sum() > 100
    np.testing.assert_array_equal(batches("labelme"), batches("coco.json"))


def test_labelmes_other_shapes():
    Image.fromarray(np.uint8([[0, 1, 1], [1, 1, 0]])).save(patch := io.BytesIO(), "png")
    shapes = shapes_of(
        labelme(
            shape("rectangle", [[12, 9], [2, 3]]),
            shape("circle", [[40, 20], [46, 28]]),
            shape("mask", [[20, 30], [22, 31]], mask=base64.b64encode(patch.getvalue()).decode()),
            shape("rectangle", [[0, 30], [8, 39]], "__ignore__"),
            shape("linestrip", [[15, 2], [15, 12], [25, 12]]),
            shape("point", [[55, 2]]),
        )
    )
    regions, (rows, columns) = shapes.regions(), np.mgrid[:HEIGHT, :WIDTH]
    np.testing.assert_array_equal(regions == 1, mask_of([(2, 3, 12, 9)]))
    radius = np.hypot(columns - 40, rows - 20)
    assert (regions[radius < 9.5] == 2).all() and (regions[radius > 11] != 2).all()
    assert np.argwhere(regions == 3).tolist() == [[30, 21], [30, 22], [31, 20], [31, 21]]
    truth = shapes.truth()
    assert truth.annotators[0, 3:11, 15].all() and truth.annotators[0, 12, 17:25].all()
    assert not truth.annotators[0, :6, 50:].any()
    assert not truth.known[30:, :9].any() and truth.known[:28].all()


@pytest.mark.parametrize("counts", ["j3R16000l0RO20RP2", [122, 34, 6, 34, 6, 34, 34, 4, 36, 4, 2086]])
def test_cocos_run_lengths(counts):
    """The counts are those of pycocotools 2.0."""
    shapes = shapes_of(coco([{"segmentation": {"size": [HEIGHT, WIDTH], "counts": counts}}]))
    np.testing.assert_array_equal(shapes.regions(), mask_of([(3, 2, 5, 35), (5, 30, 7, 33)]) > 0)


def test_crowds_and_bare_boxes_are_unknown_below_the_objects():
    box = [np.ravel(corners(5, 5, 20, 20)).tolist()]
    crowd = [np.ravel(corners(0, 0, 30, 30)).tolist()]
    shapes = shapes_of(coco([{"segmentation": box}, {"segmentation": crowd, "iscrowd": 1}, {"bbox": [40, 5, 9, 9]}]))
    assert shapes.regions()[[10, 25, 10, 35], [10, 25, 45, 45]].tolist() == [1, -1, -1, 0]


def test_files_as_people_save_them():
    expected = batches("labelme")
    text = json.dumps(json.loads(Path("labelme/a.json").read_text()), indent=2).replace("\n", "\r\n")
    Path("labelme/a.json").unlink()
    Path("labelme/A.JSON").write_bytes(text.encode("utf-8-sig"))
    old = {"shapes": [{"label": "x", "points": corners(*BOXES["b"][0])}], "imagePath": "..\\pictures\\b.jpg"}
    Path("labelme/b.json").unlink()
    Path("labelme/renamed.json").write_bytes(json.dumps(old).encode("utf-16"))
    save("labelme/settings.json", {"theme": "dark"})
    np.testing.assert_array_equal(batches("labelme"), expected)

    Path("coco.json").write_text(Path("coco.json").read_text().replace('"a.jpg"', '"C:\\\\data\\\\A.JPG"'))
    np.testing.assert_array_equal(batches("coco.json"), expected)

    Path("masks/a.png").rename("masks/A_mask.PNG")
    Path("masks/b.png").rename("masks/b.jpg.png")
    Path("masks").rename("pictures/masks")
    np.testing.assert_array_equal(batches("pictures/masks"), expected)


def test_lines_of_several_annotators():
    for name, row in (("a_1", 10), ("a_2", 20), ("b", 30)):
        save(f"lines/{name}.png", 255 - 255 * mask_of([(5, row, 50, row)]))
    truth = read_annotated(labelled_scenes("pictures", "lines")[0].objects)
    np.testing.assert_array_equal(truth.annotators, [mask_of([(5, row, 50, row)]) for row in (10, 20)])


@pytest.mark.parametrize(
    ("moves", "source"),
    [
        ({"pictures": "set/Images", "masks": "set/masks"}, "set"),
        ({"labelme/a.json": "pictures/a.json", "labelme/b.json": "pictures/b.json"}, "pictures"),
        ({"coco.json": "pictures/_annotations.coco.json"}, "pictures"),
        ({"pictures": "set/JPEGImages", "coco.json": "set/all.json"}, "set/all.json"),
    ],
)
def test_one_path_that_holds_both(moves, source):
    Path("set").mkdir()
    for old, new in moves.items():
        Path(old).rename(new)
    assert [(scene.image.name, len(scene.objects)) for scene in read_scenes(source)] == [("a.jpg", 1), ("b.jpg", 1)]


def test_videos_with_the_same_frame_names_are_not_mixed_up():
    for video, name in (("x", "a"), ("y", "b")):
        save(f"videos/{video}/0.png", mask_of([]))
        save(f"truth/480p/{video}/0.png", mask_of(BOXES[name]))
    assert [scene.objects[0].path.parent.name for scene in labelled_scenes("videos", "truth")] == ["x", "y"]
    for pictures, labels in (("videos/x", "truth"), ("videos", "truth/480p/x")):
        with pytest.raises(CaffeCompatError, match="cannot tell"):
            labelled_scenes(pictures, labels)


@pytest.mark.parametrize(
    ("files", "labels", "message"),
    [
        ({"masks/a.png": np.zeros((20, 30), np.uint8)}, "masks", "masks/a.png is 30x20, but pictures/a.jpg is 60x40"),
        ({"labelme/a.json": labelme(imageWidth=90)}, "labelme", "a.json was drawn on a picture of 90x40, but pictures"),
        ({"pictures/c.png": mask_of([])}, "masks", "1 of the 3 pictures in pictures had no label in masks: pictures/c"),
        ({"masks/c.png": mask_of([])}, "masks", "had no picture in pictures: masks/c.png"),
        ({"other/c.png": mask_of([])}, "other", "no label has the name of a picture"),
        ({"coco.json": coco([], ["a.jpg", "c.jpg"])}, "coco.json", "had no picture in pictures: c.jpg"),
        ({"coco.json": coco([{"bbox": [1, 1, 5, 5]}])}, "coco.json", "boxes alone give no boundaries"),
        ({"coco.json": {"images": [{"id": 1}], "annotations": []}}, "coco.json", "lacks 'file_name'"),
        ({"coco.json": {"info": {}}}, "coco.json", "must be a folder, or a COCO file"),
        ({"two/a.json": coco([]), "two/b.json": coco([])}, "two", "several COCO files"),
        ({"labelme/a.json": labelme(shape("polygon", [[1, "x"]]))}, "labelme", "a.json: not a sound LabelMe file"),
        ({"labelme/a.json": labelme(shape("star", [[1, 1], [2, 2]]))}, "labelme", "'star' is unknown"),
        ({"empty/notes.json": {}}, "empty", "empty: this folder holds no labels"),
        ({}, "pictures", "need a folder of their own"),
        ({}, "nowhere", "nowhere: no such file or folder"),
    ],
)
def test_faults_get_one_line(files, labels, message):
    for path, content in files.items():
        save(path, content)
    with pytest.raises(CaffeCompatError, match=re.escape(message)) as caught:
        labelled_scenes("pictures", labels)
    assert "\n" not in str(caught.value)


def test_a_coco_file_may_cover_some_of_the_pictures(caplog):
    save("some.json", coco([]))
    assert [scene.name for scene in labelled_scenes("pictures", "some.json")] == ["a"]
    assert "does not list" in caplog.text


def test_a_model_is_scored_alike_on_shapes_and_on_masks(cli):
    Path("grey.prototxt").write_text("""input: "data" input_shape { dim: [1, 1, 8, 8] }
        layer { name: "map" type: "Power" bottom: "data" top: "map" power_param { scale: 0.0039 } }""")
    model = "evaluate", "--json", "--model", "grey.prototxt", "pictures"
    scores = [json.loads(cli(*model, labels).out) for labels in ("masks", "labelme", "coco.json")]
    assert scores[0] == scores[1] == scores[2] and scores[0]["ODS"] > 0


def first_labels(count, crop=0, **scenes):
    layer = {"type": "SceneData", "top": ["data", "label"], "scene_data_param": {"batch_size": count} | scenes}
    net = pb.NetParameter(layer=[layer | ({"augment_param": {"crop_size": crop}} if crop else {})])
    return Feed(define(net), pb.NetState(phase=pb.TRAIN)).read()["label"].numpy()[:, 0]


def test_redraws_find_the_boundaries():
    scenes = {"source": "pictures", "labels": "masks", "label": ["OBJECT_BOUNDARIES"]}
    once, again = (first_labels(40, 8, redraws=redraws, **scenes).any((1, 2)) for redraws in (0, 32))
    assert not once.all() and again.all()


def test_nan_in_a_soft_label_is_ignored():
    soft = np.where(mask_of(BOXES["b"]), np.nan, np.float32(0.5))
    np.save("masks/a.npy", soft)
    Path("masks/a.png").unlink()
    Path("one.txt").write_text("image\npictures/a.jpg\n")
    label = first_labels(1, source="one.txt", map_folder="masks", label=["MAPS"])[0]
    np.testing.assert_array_equal(label, np.nan_to_num(soft, nan=255))
