import numpy as np
import pytest
from scipy import ndimage

from caffe_compat.data.layouts import read_scenes
from caffe_compat.data.synthetic.camera import encoded
from caffe_compat.data.synthetic.motion import Motion, about, tilted
from caffe_compat.data.synthetic.photos import find_photos
from caffe_compat.data.synthetic.render import Sprite, render
from caffe_compat.data.synthetic.scenes import Synthesizer
from caffe_compat.media.flow_files import read_flow
from caffe_compat.media.images import read_image, read_map, write_image

SIZE = (96, 128)


def pulled_back(frame, flow):
    rows, columns = np.indices(flow.shape[:2])
    places = [rows + flow[..., 1], columns + flow[..., 0]]
    return ndimage.map_coordinates(frame.mean(2), places, order=1, cval=np.nan)


def test_a_square_moves_by_its_flow_and_hides_what_is_behind():
    rng = np.random.default_rng(0)
    ground, square = (np.dstack([rng.integers(0, 256, (n, n, 3)), np.full((n, n), 255)]).astype("u1") for n in (40, 10))
    moving = Sprite(square, np.array([12, 15]), Motion(about((0, 0), (5, -3))), 1)
    scene = render([Sprite(ground, np.array([0, 0]), Motion(), 0), moving], (40, 40), previous=True)
    for frame, (x, y) in zip(scene.frames, ((12, 15), (17, 12), (7, 18)), strict=True):
        expected = ground[..., :3].copy()
        expected[y : y + 10, x : x + 10] = square[..., :3]
        assert np.array_equal(frame, expected)
    assert np.array_equal(scene.objects, np.pad(np.ones((10, 10)), ((15, 15), (12, 18))))
    np.testing.assert_allclose(scene.flow, scene.objects[..., None] * np.array([5, -3]), atol=1e-4)


def test_bending_is_undone_to_a_twentieth_of_a_pixel():
    rng, centre = np.random.default_rng(1), np.array([100.0, 80.0])
    points = rng.uniform(0, 200, (500, 2))
    for _ in range(20):
        matrix = about(centre, (9, 4), 0.2, 1.1) @ tilted(centre, np.array([2e-4, -1e-4]))
        motion = Motion(matrix, horizon=90, ground=np.array([0.2, 0.1])).bent(rng, 60, 50)
        assert np.abs(motion.backwards(motion.forwards(points)) - points).max() < 0.05


@pytest.mark.parametrize("difficulty", ["rigid-2d", "rigid-3d", "non-rigid"])
def test_the_flow_explains_the_next_frame_better_than_any_nearby_flow(difficulty):
    scenes = [Synthesizer((), SIZE, difficulty, effects=False).scene(index) for index in range(6)]

    def error(offset):
        errors = [np.abs(pulled_back(s.frames[1], s.flow + offset) - s.frames[0].mean(2)) for s in scenes]
        return np.nanmean(np.minimum(errors, 8))  # hidden pixels have no match

    assert error(0) < min(error(np.array(offset)) for offset in ((0.3, 0), (-0.3, 0), (0, 0.3), (0, -0.3)))


def test_rigid_flat_objects_turn_and_zoom_but_never_bend():
    for index in range(4):
        scene = Synthesizer((), SIZE, "rigid-2d").scene(index)
        rows, columns = np.nonzero(scene.objects == 0)
        places = np.column_stack([columns, rows, np.ones_like(rows)])
        fit = np.linalg.lstsq(places, scene.flow[rows, columns], rcond=None)[0]
        assert np.abs(places @ fit - scene.flow[rows, columns]).max() < 0.01


def test_some_objects_stand_still_and_some_cameras_move():
    scenes = [Synthesizer((), SIZE).scene(index) for index in range(25)]
    assert any(not s.flow[s.objects == n].any() for s in scenes for n in np.unique(s.objects)[1:])
    assert {bool(s.flow[s.objects == 0].any()) for s in scenes} == {True, False}


def test_the_command_writes_a_data_set_that_its_seed_repeats(cli, tmp_path):
    write_image(tmp_path / "photos/below/é.JPG", np.full((3, 200, 3), (250, 0, 0), np.uint8))
    for junk in ("Thumbs.db", "broken.png"):
        (tmp_path / "photos" / junk).write_text("x")
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        size = ("--width", 65, "--height", 47, "--previous", "--clean")
        run = cli("synthesize", "-o", tmp_path / name, "-n", 3, "--seed", seed, "--photos", tmp_path / "photos", *size)
        assert run.status == 0 and "broken.png" in run.err and "Thumbs" not in run.err
    a, b, c = (read_scenes(tmp_path / name) for name in "abc")
    assert [scene.name for scene in a] == ["000000", "000001", "000002"]
    assert a[2].image.read_bytes() == b[2].image.read_bytes() != c[2].image.read_bytes()
    assert read_flow(a[0].flow).shape == (47, 65, 2)
    assert read_image(a[0].previous_image).shape == (47, 65, 3)
    assert np.mean([read_image(scene.image)[..., 0] > 150 for scene in a]) > 0.3
    assert any(read_map(scene.objects[0].path).any() for scene in a)


@pytest.mark.parametrize(
    ("options", "message"),
    [((), "not empty"), (("--width", 10**6), "from 32 to"), (("-n", 0), "from 1 to"), (("--photos", "gone"), "gone")],
)
def test_refusals(cli, tmp_path, options, message):
    (tmp_path / "mine.txt").write_text("keep")
    run = cli("synthesize", "-o", tmp_path, *options)
    assert run.status == 1 and message in run.err
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_a_data_set_lends_only_its_training_pictures(shared):
    library = [find_photos(shared / "data" / name) for name in ("BSDS500", "DAVIS")]
    assert {scene.image.parent.name for scene in library[0]} == {"train"}
    assert not any(scene.name.startswith("blackswan") for scene in library[1])
    assert all(np.isfinite(Synthesizer(library, SIZE).scene(index).flow).all() for index in range(12))


@pytest.mark.slow
def test_several_processes_make_the_same_scenes(cli, tmp_path):
    for jobs in (1, 2):
        run = cli("synthesize", "-o", tmp_path / str(jobs), "-n", 70, "--width", 32, "--height", 32, "--jobs", jobs)
        assert run.status == 0, run.err
    for one, two in zip(*(read_scenes(tmp_path / name) for name in "12"), strict=True):
        assert one.next_image.read_bytes() == two.next_image.read_bytes()


@pytest.mark.parametrize("subjects", [False, True])
def test_the_mask_covers_what_moves_before_a_still_camera(subjects):
    scenes = [Synthesizer((), SIZE, "rigid-2d", subjects=subjects).scene(index) for index in range(40)]
    still = [scene for scene in scenes if not scene.flow[scene.objects == 0].any()]
    assert {bool(scene.moving.any()) for scene in still} == {True, False}
    for scene in still:
        speed = np.linalg.norm(scene.flow, axis=-1)
        assert (speed[scene.moving] > 0).all()
        assert np.mean(speed[~scene.moving] > 0.5) < 0.005


@pytest.mark.parametrize("count", [2, 3])
def test_compressed_frames_keep_their_order_and_an_odd_size(count):
    frames = [np.full((33, 47, 3), colour, np.uint8) for colour in ((200, 30, 30), (30, 200, 30), (30, 30, 200))][
        :count
    ]
    np.testing.assert_allclose(encoded(np.random.default_rng(0), frames), frames, atol=12)
