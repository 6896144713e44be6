"""Which files `detect` reads and writes."""

import errno
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

from caffe_compat.inference.clips import find_clips


@pytest.fixture
def detect(cli, green, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: cli("detect", "--model", green, *arguments)


@pytest.fixture
def photos(tmp_path, noise, save):
    """Makes files with these names, all different, and gives the map that each should get."""
    return lambda *names: [
        np.array(Image.open(save(tmp_path / name, noise(seed))))[..., 1] for seed, name in enumerate(names)
    ]


def test_a_folder_as_people_keep_it(detect, photos, written, tmp_path):
    expected = photos("in/Фото 1.JPG", "in/b.v2.webp", "in/sub/c.tiff", "in/.hidden.png", "in/.git/d.png")
    (tmp_path / "in/Thumbs.db").write_bytes(b"\0")
    assert detect("in", "-o", "out").status == 0
    assert written(tmp_path / "out") == ["b.v2.png", "sub/c.png", "Фото 1.png"]
    assert np.array_equal(Image.open("out/Фото 1.png"), expected[0])


@pytest.mark.parametrize(
    ("files", "arguments", "outputs"),
    [
        (["in/a.jpg", "in/a.png", "in/b.png"], ["in"], ["a.jpg.png", "a.png.png", "b.png"]),
        (["x/a.png", "y/a.png"], ["x", "y"], ["x/a.png", "y/a.png"]),
        (["x/a.png", "y/a.png"], ["x/a.png", "y/a.png"], ["x/a.png", "y/a.png"]),
        (["x/a.png", "y/b.png"], ["x", "y/b.png", "x/a.png"], ["a.png", "b.png"]),
        (["in/x/a.png", "in/y/a.png"], ["in/*/*.png"], ["x/a.png", "y/a.png"]),
        (["in/A.png", "in/a.png"], ["in"], ["A.png.png", "a.png-2.png"]),
        (["in/a.jpg", "in/a.jpg.png", "in/a.png"], ["in"], ["a.jpg.png", "a.jpg-2.png", "a.png.png"]),
        (["[1] a.png"], ["[1] a.png"], ["[1] a.png"]),
    ],
)
def test_no_two_inputs_share_an_output(detect, photos, written, tmp_path, files, arguments, outputs):
    expected = photos(*files)
    assert detect(*arguments, "-o", "out").status == 0
    assert written(tmp_path / "out") == sorted(outputs)
    for name, values in zip(outputs, expected, strict=True):
        assert np.array_equal(Image.open(f"out/{name}"), values)


@pytest.mark.parametrize(
    "arguments", [("in", "-o", "in"), ("in/a.png", "-o", "link/a.png"), ("in", "-o", "link"), ("in", "-o", "in/a.png")]
)
def test_an_input_is_never_overwritten(detect, photos, tmp_path, arguments):
    photos("in/a.png")
    (tmp_path / "link").symlink_to("in")
    before = Path("in/a.png").read_bytes()
    result = detect(*arguments)
    assert result.status == 1 and "overwrite" in result.err and Path("in/a.png").read_bytes() == before


def test_earlier_outputs_inside_the_input_folder_are_no_inputs(detect, photos, written, tmp_path):
    photos("a.png")
    assert [detect(".", "-o", "out").status for _ in range(2)] == [0, 0]
    assert written(tmp_path) == ["a.png", "out/a.png"]


def test_one_bad_picture_is_reported_and_the_rest_are_done(detect, photos, written, tmp_path):
    photos("in/a.png", "in/c.png")
    Path("in/b.png").write_text("<html>")
    result = detect("in", "-o", "out")
    assert result.status == 1 and "b.png: not a picture" in result.err
    assert written(tmp_path / "out") == ["a.png", "c.png"]
    alone = detect("in/b.png", "-o", "out")
    assert alone.status == 1 and alone.err.count("\n") == 1


@pytest.mark.parametrize("problem", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_full_disk_or_ctrl_c_leaves_no_half_file(detect, photos, written, tmp_path, monkeypatch, problem):
    photos("in/a.png", "in/b.png")
    assert detect("in/a.png", "-o", "warm").status == 0

    def write_half(path, content):
        path.touch()
        raise problem

    monkeypatch.setattr(Path, "write_bytes", write_half)
    result = detect("in", "-o", "out")
    assert result.status != 0 and result.err.count("\n") <= 1 and written(tmp_path / "out") == []


def test_resume_skips_what_is_there(detect, photos):
    expected = photos("in/a.png", "in/b.png", "out/a.png")
    assert "1 already there" in detect("in", "-o", "out", "--resume").err
    assert Image.open("out/a.png").mode == "RGB" and np.array_equal(Image.open("out/b.png"), expected[1])


def test_processes_share_a_folder_without_overlap(detect, photos, written, tmp_path, monkeypatch):
    photos(*(f"in/{index}.png" for index in range(7)))
    for rank in range(3):
        for name, value in {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": 3}.items():
            monkeypatch.setenv(name, str(value))
        assert detect("in", "-o", f"out{rank}").status == 0
    shares = [written(tmp_path / f"out{rank}") for rank in range(3)]
    assert [len(share) for share in shares] == [3, 2, 2] and len({*shares[0], *shares[1], *shares[2]}) == 7


@pytest.mark.slow
def test_torchrun(green, photos, written, tmp_path):
    photos(*(f"in/{index}.png" for index in range(5)))
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    ]
    command = [*launch, "-m", "caffe_compat", "detect", "in", "-o", "out", "--model", green, "--device", "cpu"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "Wrote 3 files" in log and "Wrote 2 files" in log and len(written(tmp_path / "out")) == 5


def test_formats_inversion_and_overlay(detect, photos, noise):
    (expected,) = photos("a.png")
    assert detect("a.png", "-o", "out", "--format", "NPY").status == 0
    assert np.load("out/a.npy").dtype == np.float32 and np.load("out/a.npy") == pytest.approx(expected / 255, abs=1e-6)
    assert detect("a.png", "-o", "dark.tiff", "--invert").status == 0
    assert np.array_equal(Image.open("dark.tiff"), 255 - expected)
    assert detect("a.png", "-o", "over.png", "--overlay").status == 0
    painted = noise() + expected[..., None] / 255 * (np.array([0, 255, 32]) - noise())
    np.testing.assert_allclose(Image.open("over.png"), painted, atol=1.5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.png -o out", "no such file"),
        ("*.gif -o out", "found no pictures"),
        ("in -o one.png", "must be a folder"),
        ("in/a.png in/b.png -o one.png", "must be a folder"),
        ("in -o out --format exr", "the formats are png"),
        ("in/a.png -o a.png --format npy", "disagrees"),
        ("in -o out --fps 10", "--fps"),
        ("in -o out --overlay --format npy", "--overlay"),
        ("in -o out --threshold 128", "between 0 and 1"),
        ("in -o out --scales 0,1", "above 0"),
        ("in/a.png -o out --scales 100000", "cannot run at"),
        ("in -o out --mean 1,2", "one finite number or 3"),
        ("in -o out --mean red", "takes numbers"),
        ("in -o out --size 10", "480x360"),
        ("in -o out --flow dis", "takes no flow"),
        ("in -o out --input-scale 1", "no probability"),
        ("in -o out --blob gren", "Did you mean 'green'"),
    ],
)
def test_refusals_are_one_line_and_write_nothing(detect, photos, written, tmp_path, arguments, message):
    photos("in/a.png", "in/b.png")
    result = detect(*arguments.split())
    assert result.status == 1 and message in result.err.splitlines()[-1] and "warning" not in result.err
    assert written(tmp_path) == ["in/a.png", "in/b.png"]


def test_a_shells_order_is_mended_and_the_users_own_is_kept(photos, tmp_path):
    photos("f1.png", "f2.png", "f10.png")

    def order(*names):
        (clip,) = find_clips([tmp_path / f"{name}.png" for name in names])
        return clip.names

    assert order("f1", "f10", "f2") == ["f1", "f2", "f10"]
    assert order("f10", "f2", "f1") == ["f10", "f2", "f1"]
    assert order("f10", "f2") == ["f10", "f2"]
    assert order("f1", "f1") == ["f1", "f1-2"]


@pytest.mark.parametrize("output", ["photos", "other", "other/a.png"])
def test_the_users_other_files_are_never_replaced(detect, photos, output):
    photos("photos/a.jpg", "photos/a.png", "other/a.png")
    before = [Path(name).read_bytes() for name in ("photos/a.png", "other/a.png")]
    result = detect("photos/a.jpg", "-o", output)
    assert result.status == 1 and "a.png: would be overwritten" in result.err
    assert [Path(name).read_bytes() for name in ("photos/a.png", "other/a.png")] == before


def test_nor_by_a_videos_frames_flow_or_a_drawing(cli, detect, photos, frames):
    photos("out/clip_000002.png", "frames/frame1.flo", "clip.mkv")
    assert detect(frames, "-o", "clip.mp4").status == 0
    for result in (
        detect("clip.mp4", "-o", "out"),
        detect(frames, "-o", "clip.mkv"),
        cli("flow", frames, "-o", frames),
        cli("draw", "-o", "out/clip_000002.png"),
    ):
        assert result.status == 1 and "would be overwritten" in result.err


@pytest.mark.parametrize("fine_times", [True, False])
@pytest.mark.parametrize("format", ["png", "npy", "mp4"])
def test_earlier_outputs_are_replaced_until_the_user_edits_them(detect, photos, monkeypatch, format, fine_times):
    photos("in/in.jpg")
    if not fine_times:
        monkeypatch.setattr("os.utime", Mock(side_effect=PermissionError))
    arguments, output = ("in/in.jpg", "-o", "in", "--format", format), Path(f"in/in.{format}")
    assert detect(*arguments).status == 0
    first = output.read_bytes()
    assert detect(*arguments, "--invert").status == 0 and output.read_bytes() != first
    output.write_bytes(b"retouched")
    assert detect(*arguments).status == 1 and output.read_bytes() == b"retouched"


@pytest.mark.parametrize("output", ["plot.pdf", "a.SVG", "a.json", "a.pgn", "a.caffemodel", "-"])
@pytest.mark.parametrize(
    "command", ["detect in", "segment in --model edges", "flow in", "synthesize -n 1", "draw", "export"]
)
def test_a_files_name_never_becomes_a_folder(cli, photos, tmp_path, monkeypatch, command, output):
    if (command, output) in (("draw", "plot.pdf"), ("draw", "a.SVG"), ("export", "a.caffemodel")):
        output = "a.txt"
    photos("in/a.png", "in/b.png")
    monkeypatch.chdir(tmp_path)
    assert cli(*command.split(), "-o", output).status == 1 and not Path(output).exists()


@pytest.mark.parametrize("output", ["maps_0.5", "maps.v2", "maps.edges", "made.pdf"])
def test_a_folders_name_may_have_a_dot(detect, photos, output):
    photos("a.png")
    Path("made.pdf").mkdir()
    assert detect("a.png", "-o", output).status == 0 and Path(output, "a.png").is_file()


def test_pictures_of_unreadable_kinds_are_named(detect, photos, written, tmp_path):
    photos("in/a.jpg", "in/a.CR2", "in/logo.svg")
    result = detect("in", "-o", "out")
    assert result.status == 0 and "a.CR2" in result.err and "logo.svg" in result.err
    photos("in/b.exr", "in/c.DNG")
    result = detect("in", "-o", "out")
    assert result.status == 1 and "b.exr: cannot read" in result.err and "c.DNG: cannot read" in result.err
    assert written(tmp_path / "out") == ["a.png"]
