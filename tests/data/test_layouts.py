import pytest
from PIL import Image

from caffe_compat import CaffeCompatError
from caffe_compat.data.layouts import read_scenes
from caffe_compat.data.lists import read_list
from caffe_compat.data.scenes import Annotation
from caffe_compat.data.synthetic.photos import find_photos


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


@pytest.mark.parametrize(
    ("folder", "split", "count", "has"),
    [
        ("BSDS500", "", 200, "objects"),
        ("BSDS500", "train+val", 300, "objects"),
        ("CamVid", "test", 233, "classes"),
        ("DAVIS", "val", 30, "motion next_image previous_image"),
        ("MPI-Sintel", "", 9, "flow next_image"),
        ("MPI-Sintel", "clean", 3, "flow"),
        ("Middlebury", "", 1, "flow next_image"),
        ("FlyingChairs", "", 1, "flow next_image"),
        ("SceneFlow", "", 1, "motion objects"),
    ],
)
def test_published_sets(shared, folder, split, count, has):
    scenes = read_scenes(shared / "data" / folder, split)
    assert len({scene.name for scene in scenes}) == count
    assert all(getattr(scene, field) for scene in scenes for field in has.split())


@pytest.mark.parametrize(("video", "split"), [("TRAIN/A/0000", "train"), ("TEST/B/0001", "test"), ("a_rain_x2", "")])
def test_flying_things_and_monkaa(tmp_path, video, split):
    flow = f"optical_flow/{video}/into_future/left/OpticalFlowIntoFuture_0006_L.pfm"
    motion, objects = f"motion_boundaries/{video}/into_future/left/0006.pgm", f"object_index/{video}/left/0006.pfm"
    frames = [f"frames_finalpass/{video}/left/000{number}.png" for number in (6, 7)]
    tree(tmp_path, *frames, flow, motion, objects, flow.replace("into_future", "into_past"))
    first, last = read_scenes(tmp_path, split)
    assert (first.image, first.next_image, first.flow) == tuple(tmp_path / name for name in (*frames, flow))
    assert first.motion == (Annotation(tmp_path / motion),)
    assert first.objects == (Annotation(tmp_path / objects, "regions"),)
    assert last.next_image is None


def test_vsb100(tmp_path):
    for part in ("General_test_fullres", "General_train_fullres"):
        frames = (f"{part}/Images/ski/image{number:03}.png" for number in range(1, 23))
        tree(tmp_path, *frames, f"{part}/Groundtruth/ski/image001.mat", f"{part}/Groundtruth/ski/image021.mat")
    scenes = read_scenes(tmp_path / "General_test_fullres")
    assert [(scene.name, scene.next_image.name) for scene in scenes] == [
        ("ski/image001", "image002.png"),
        ("ski/image021", "image022.png"),
    ]
    assert read_scenes(tmp_path, "test") == scenes
    assert all("General_train" in str(scene.image) for scene in read_scenes(tmp_path))


def test_flying_chairs_keeps_to_its_published_split(tmp_path):
    tree(tmp_path, *(f"data/0000{n}_{kind}" for n in (1, 2, 3) for kind in ("img1.ppm", "img2.ppm", "flow.flo")))
    (tmp_path / "FlyingChairs_train_val.txt").write_text("1\n2\n1\n")
    assert [scene.name for scene in read_scenes(tmp_path)] == ["00001", "00003"]
    assert [scene.name for scene in read_scenes(tmp_path, "val")] == ["00002"]


def test_kitti_and_davis_2017(tmp_path):
    tree(tmp_path / "k/training", "image_2/000010_10.png", "image_2/000010_11.png", "flow_occ/000010_10.png")
    assert read_scenes(tmp_path / "k")[0].next_image.name == "000010_11.png"
    tree(tmp_path / "d", "JPEGImages/480p/cat/00000.jpg", "Annotations/480p/cat/00000.png", "ImageSets/2017/train.txt")
    (tmp_path / "d/ImageSets/2017/train.txt").write_text("cat\n")
    assert [scene.name for scene in read_scenes(tmp_path / "d")] == ["cat/00000"]


def test_unknown_layouts_and_splits_are_explained(tmp_path):
    with pytest.raises(CaffeCompatError, match="use a list file"):
        read_scenes(tmp_path)
    tree(tmp_path, "images/train/1.jpg", "groundTruth/train/1.mat")
    with pytest.raises(CaffeCompatError, match="Did you mean 'train'"):
        read_scenes(tmp_path, "trian")


def test_a_list_without_a_header_takes_three_annotators(tmp_path):
    tree(tmp_path, *(f"{clip}/{name}" for clip in "ab" for name in ("1.jpg", "2.jpg", "x.png", "y.png", "z.png")))
    (tmp_path / "ymb.txt").write_text("".join(f"{c}/1.jpg {c}/2.jpg {c}/x.png {c}/y.png {c}/z.png\n" for c in "ab"))
    first, second = read_scenes(tmp_path / "ymb.txt")
    assert (first.name, second.name, first.next_image.name) == ("a/1", "b/1", "2.jpg")
    assert [annotation.path.name for annotation in second.motion] == ["x.png", "y.png", "z.png"]


@pytest.mark.parametrize("separator", " ,;")
def test_a_list_with_a_header_gaps_and_a_repeated_frame(tmp_path, separator):
    tree(tmp_path, "a.jpg", "m.png", "f.flo")
    (tmp_path / "scenes.txt").write_text('"Mask" image flow\nm.png a.jpg -\n- a.jpg f.flo\n'.replace(" ", separator))
    masked, flowing = read_scenes(tmp_path)
    assert (masked.flow, masked.motion) == (None, (Annotation(tmp_path / "m.png", "regions"),))
    assert (flowing.flow, flowing.motion) == (tmp_path / "f.flo", ())
    assert masked.name != flowing.name


@pytest.mark.parametrize(
    "line",
    [
        *(f"my dir/é 1.JPG{separator}b.png" for separator in ("\t", " ", ",", "; ")),
        '"my dir/é 1.JPG"  b.png ',
        '"my dir/é 1.JPG","b.png",',
        "my dir\\é 1.JPG b.png",
    ],
)
def test_lists_as_people_save_them(tmp_path, line):
    tree(tmp_path, "my dir/é 1.JPG", "b.png")
    (tmp_path / "list.txt").write_bytes(f"\ufeff# notes\r\n\r\n{line}\r\n\r\n".encode())
    (read,) = read_list(tmp_path / "list.txt")
    assert [read.file(field) for field in read.fields(2)] == [tmp_path / "my dir/é 1.JPG", tmp_path / "b.png"]
    assert read_scenes(tmp_path / "list.txt")[0].objects == (Annotation(tmp_path / "b.png"),)


def test_a_comma_inside_a_name_separates_nothing(tmp_path):
    (tree(tmp_path, "Paris,2019.jpg", "b.png") / "list.txt").write_text("Paris,2019.jpg b.png")
    assert read_scenes(tmp_path / "list.txt")[0].image == tmp_path / "Paris,2019.jpg"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg a.jpg\n\na.jpg gone.png\n", r"list.txt:3: there is no file 'gone.png'"),
        ("a.jpg a.jpg\na.jpg\n", "list.txt:2: expected 2 fields"),
        ("image flwo\n", "Did you mean 'flow'"),
        ("# nothing\n", "empty"),
    ],
)
def test_faults_in_a_list_name_their_line(tmp_path, text, message):
    (tree(tmp_path, "a.jpg") / "list.txt").write_text(text)
    with pytest.raises(CaffeCompatError, match=message):
        read_scenes(tmp_path / "list.txt")


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nimage;next_image;mask\na.jpg;;m.png\n;;\n",
        'Image,Next Image,Mask,Remarks\n,,,\na.jpg,,m.png,"blurred, v1.2"\n',
        "id\timage\tnext_image\tmask\n7\ta.jpg\t\tm.png\n",
    ],
)
def test_a_list_from_a_spreadsheet(tmp_path, text):
    (tree(tmp_path, "a.jpg", "m.png") / "list.csv").write_text(text)
    (scene,) = read_scenes(tmp_path / "list.csv")
    assert (scene.image.name, scene.next_image) == ("a.jpg", None)
    assert scene.objects == (Annotation(tmp_path / "m.png", "regions"),)


def test_an_unknown_column_of_files_is_not_passed_over(tmp_path):
    (tree(tmp_path, "a.jpg", "m.png") / "list.csv").write_text("image,truth\na.jpg,-\na.jpg,m.png\n")
    with pytest.raises(CaffeCompatError, match="unknown column 'truth'"):
        read_scenes(tmp_path / "list.csv")


@pytest.mark.parametrize("stray", ["train/b.DNG", "train/b.exr", "trainannot/b.exr"])
def test_a_picture_that_cannot_be_read_is_refused(tmp_path, stray):
    with pytest.raises(CaffeCompatError, match=f"{stray[-5:]}: cannot read"):
        read_scenes(tree(tmp_path, "train/a.png", "trainannot/a.png", stray))


def test_every_readable_format_counts_and_a_raw_twin_does_not(tmp_path):
    pictures = ("a.jpg", "a.nef", "b.avif", "b.dng", "c.pgm")
    scenes = read_scenes(tree(tmp_path, "trainannot/a.png", *(f"train/{name}" for name in pictures)))
    assert [scene.image.name for scene in scenes] == ["a.jpg", "b.avif", "c.pgm"]


def test_photographs_that_cannot_be_read_are_named(tmp_path, caplog):
    Image.new("RGB", (4, 4)).save(tree(tmp_path, "b.dng") / "a.png")
    assert [photo.name for photo in find_photos(tmp_path)] == ["a"]
    assert "b.dng: cannot read" in caplog.text
