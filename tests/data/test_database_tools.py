"""convert_imageset and compute_image_mean."""

import subprocess
from pathlib import Path

import cv2
import lmdb
import numpy as np
import pytest

from caffe_compat.converters.weights.caffemodel import read_binaryproto
from caffe_compat.schema.messages import pb

NAMES = ["a.png", "sub/b c.png", "d.jpg"]


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    """As OpenCV reads them, in BGR."""
    monkeypatch.chdir(tmp_path)
    Path("root/sub").mkdir(parents=True)
    for index, name in enumerate(NAMES):
        # JPEG libraries differ in how they enlarge subsampled colours.
        settings = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444] * name.endswith("jpg")
        cv2.imwrite(f"root/{name}", np.random.default_rng(index).integers(0, 256, (9, 12, 3), np.uint8), settings)
    Path("list.txt").write_text("".join(f"{name} {index}\n" for index, name in enumerate(NAMES)))
    return [cv2.imread(f"root/{name}") for name in NAMES]


def records(name):
    with lmdb.open(name, readonly=True, lock=False) as database, database.begin() as transaction:
        return {key.decode(): pb.Datum.FromString(value) for key, value in transaction.cursor()}


@pytest.mark.parametrize("text", [None, '\ufeffa.png,0\r\n\r\n"sub\\b c.png",1\r\nd.jpg\t2\r\n'])
def test_records_and_their_mean(cli, pictures, text):
    if text:
        Path("list.txt").write_bytes(text.encode())
    assert cli("convert_imageset", "root/", "list.txt", "db").status == 0
    found = records("db")
    assert [key.replace("\\", "/") for key in found] == ["00000000_a.png", "00000001_sub/b c.png", "00000002_d.jpg"]
    assert [(each.label, each.channels, each.height, each.width) for each in found.values()] == [
        (label, 3, 9, 12) for label in range(3)
    ]
    assert [each.data for each in found.values()] == [each.transpose(2, 0, 1).tobytes() for each in pictures]
    done, mean = cli("compute_image_mean", "-backend=lmdb", "db", "mean.binaryproto"), np.mean(pictures, 0)
    np.testing.assert_allclose(read_binaryproto("mean.binaryproto"), mean.transpose(2, 0, 1)[None], rtol=1e-6)
    assert f"mean_value channel [2]: {mean[..., 2].mean():.6g}" in done.out


@pytest.mark.parametrize(
    ("flags", "channels"),
    [
        ("--gray --resize_height=4 --resize_width=5", 1),
        ("-gray=True -resize_height 4 -resize_width=5", 1),
        ("--gray=false --noshuffle -check_size --resize_height 4 --resize_width 5", 3),
        ("-nogray --shuffle=1 --backend lmdb --resize_height 4 --resize_width 5", 3),
    ],
)
def test_gflags_spellings(cli, flags, channels):
    assert cli("convert_imageset", *flags.split(), "root", "list.txt", "db").status == 0
    found = records("db")
    assert {(each.channels, each.height, each.width) for each in found.values()} == {(channels, 4, 5)}
    assert {key[9:]: each.label for key, each in found.items()} == {name: NAMES.index(name) for name in NAMES}


def test_a_file_is_stored_as_it_is_only_if_it_decodes_as_asked(cli):
    cli("convert_imageset", "--encoded", "root", "list.txt", "colour")
    assert records("colour")["00000002_d.jpg"].data == Path("root/d.jpg").read_bytes()
    cli("convert_imageset", "--encoded", "--gray", "root", "list.txt", "grey")
    stored = np.frombuffer(records("grey")["00000002_d.jpg"].data, np.uint8)
    assert cv2.imdecode(stored, cv2.IMREAD_UNCHANGED).shape == (9, 12)


@pytest.mark.parametrize(
    ("flags", "line", "cause"),
    [
        ("", "gone.png 1", "list.txt:2: there is no file"),
        ("", "a.png cat", "list.txt:2: expected a picture and then its label"),
        ("", "../list.txt 1", "list.txt:2: "),
        ("--check_size", "small.png 1", "3x2x2, but the first is 3x9x12"),
        ("--resize_height=4", "", "both"),
        ("--encode_type=xyz", "", "cannot encode"),
        ("--backend=leveldb", "", "only lmdb"),
    ],
)
def test_a_refusal_leaves_nothing(cli, flags, line, cause):
    cv2.imwrite("root/small.png", np.zeros((2, 2), np.uint8))
    Path("list.txt").write_text(f"a.png 0\n{line}")
    assert cause in cli("convert_imageset", *flags.split(), "root", "list.txt", "db").err
    assert sorted(path.name for path in Path().iterdir()) == ["list.txt", "root"]


def test_nothing_is_overwritten(cli):
    cli("convert_imageset", "root", "list.txt", "db")
    assert "already exists" in cli("convert_imageset", "root", "list.txt", "db").err
    assert "overwrite an input" in cli("compute_image_mean", "db", "db/data.mdb", "--overwrite").err
    assert "would be overwritten" in cli("compute_image_mean", "db", "list.txt").err


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["", "--gray", "--resize_height=20 --resize_width=7", "--encoded", "-encode_type png"]
)
def test_caffes_own_tools_agree(cli, caffe_python, flags):
    def real(tool, *arguments):
        subprocess.run([caffe_python.with_name(tool), *arguments], check=True, capture_output=True)

    real("convert_imageset", *flags.split(), "root/", "list.txt", "theirs")
    cli("convert_imageset", *flags.split(), "root/", "list.txt", "ours")
    if "png" not in flags:  # versions compress differently
        assert records("ours") == records("theirs")
    real("compute_image_mean", "theirs", "expected")
    real("compute_image_mean", "ours", "read_by_caffe")
    cli("compute_image_mean", "theirs", "found")
    assert Path("expected").read_bytes() == Path("read_by_caffe").read_bytes() == Path("found").read_bytes()
