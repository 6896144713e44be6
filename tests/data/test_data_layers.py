"""Caffe's data layers, and the order in which the loader reads them."""

from pathlib import Path

import cv2
import h5py
import lmdb
import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from caffe_compat import CaffeCompatError
from caffe_compat.converters.weights.caffemodel import encode_blob
from caffe_compat.data.loader import Feed
from caffe_compat.schema.definition import read_definition
from caffe_compat.schema.messages import pb

PICTURES = np.random.default_rng(0).integers(0, 256, (5, 3, 6, 8), np.uint8)


@pytest.fixture
def feed_of(tmp_path):
    """The feed of one layer, whose files lie beside its prototxt and not in the working folder."""
    for number, picture in enumerate(PICTURES):
        cv2.imwrite(str(tmp_path / f"my {number}.png"), picture.transpose(1, 2, 0))
        cv2.imwrite(str(tmp_path / f"blue{number}.png"), picture[0])
    (tmp_path / "classes.txt").write_text("".join(f"my {number}.png {number}\n" for number in range(5)))
    (tmp_path / "maps.txt").write_text("".join(f"my {number}.png blue{number}.png\n" for number in range(5)))

    def make(kind, settings, phase=pb.TRAIN, more="", **options):
        text = f'layer {{ name: "d" type: "{kind}" top: ["data", "label"] {settings} }} {more}'
        (tmp_path / "net.prototxt").write_text(text)
        return Feed(read_definition(tmp_path / "net.prototxt"), pb.NetState(phase=phase), **options)

    return make


def write_lmdb(path, data):
    with lmdb.open(str(path)) as database, database.begin(write=True) as transaction:
        for number, fields in enumerate(data):
            transaction.put(b"%08d" % number, pb.Datum(label=number, **fields).SerializeToString())


def test_image_data_wraps_around_in_bgr(feed_of):
    transform = "transform_param { mean_value: [1, 2, 3] scale: 0.5 crop_size: 4 }"
    feed = feed_of("ImageData", f'image_data_param {{ source: "classes.txt" batch_size: 3 }} {transform}', pb.TEST)
    assert feed.shapes == {"data": (3, 3, 4, 4), "label": (3,)}
    batch = [next(feed) for _ in range(2)][1]
    assert batch["label"].tolist() == [3, 4, 0]
    np.testing.assert_array_equal(batch["data"], (PICTURES[[3, 4, 0], :, 1:5, 2:6] - np.c_[1:4][:, None]) / 2)


def test_untidy_lists_read_like_clean_ones(feed_of, tmp_path):
    lines = "\r\n\r\n".join(f"my {number}.png\tblue{number}.png " for number in range(5))
    (tmp_path / "untidy.txt").write_bytes(b"\xef\xbb\xbf" + lines.encode())
    for name in ("maps.txt", "untidy.txt"):
        batch = next(feed_of("ImageLabelmapData", f'image_data_param {{ source: "{name}" batch_size: 5 }}'))
        np.testing.assert_array_equal(batch["data"], PICTURES)
        np.testing.assert_array_equal(batch["label"], np.round(PICTURES[:, :1] / 255))


@pytest.mark.parametrize("workers", [0, 2])
def test_each_epoch_is_a_new_order_that_any_process_can_join(feed_of, workers):
    settings = 'image_data_param { source: "classes.txt" shuffle: true } transform_param { crop_size: 3 mirror: true }'
    whole = [batch for batch, _ in zip(feed_of("ImageData", settings), range(15), strict=False)]
    epochs = np.reshape([batch["label"] for batch in whole], (3, 5))
    assert (np.sort(epochs) == range(5)).all()
    assert len(np.unique(epochs, axis=0)) == 3
    joined = feed_of("ImageData", settings, workers=workers)
    joined.seek(4, stride=3)
    for expected in whole[4::3]:
        np.testing.assert_array_equal(next(joined)["data"], expected["data"])
    joined.close()


@pytest.mark.parametrize(
    "changes",
    ["transform_param { crop_size: 4 mirror: true }", "augment_param { crop_size: 5 flip: true quarter_turns: true }"],
)
def test_labels_move_with_their_pictures(feed_of, changes):
    batch = next(feed_of("DenseImageData", f'dense_image_data_param {{ source: "maps.txt" batch_size: 20 }} {changes}'))
    np.testing.assert_array_equal(batch["data"][:, :1], batch["label"])
    assert len(np.unique(batch["label"], axis=0)) > 10


def test_turned_corners_are_kept_out_of_the_loss(feed_of):
    settings = 'image_data_param { source: "maps.txt" batch_size: 5 } augment_param { rotate: 45 }'
    loss = 'layer { name: "loss" type: "%s" bottom: ["data", "label"] }'
    label = next(feed_of("ImageLabelmapData", settings, more=loss % "WeightedSigmoidCrossEntropyLoss"))["label"]
    assert label.unique().tolist() == [0, 1, 2]
    with pytest.raises(CaffeCompatError, match="ignore_label"):
        next(feed_of("ImageLabelmapData", settings, more=loss % "EuclideanLoss"))


@pytest.mark.parametrize(("loss", "weak"), [("", 0), ("loss_param { negative_weight: 1.1 }", 2)])
def test_a_bsds_file_is_a_label(feed_of, tmp_path, loss, weak):
    cells = np.empty((1, 3), object)
    cells[0] = [{"Boundaries": np.tile(np.arange(8) < reach, (6, 1)).astype(np.uint8)} for reach in (1, 2, 3)]
    savemat(tmp_path / "truth.mat", {"groundTruth": cells})
    (tmp_path / "bsds.txt").write_text("blue0.png truth.mat")
    more = f'layer {{ name: "loss" type: "WeightedSigmoidCrossEntropyLoss" bottom: ["data", "label"] {loss} }}'
    label = next(feed_of("ImageLabelmapData", 'image_data_param { source: "bsds.txt" }', more=more))["label"]
    assert label[0, 0, 0, :4].tolist() == [1, 1, weak, 0]


@pytest.mark.parametrize(
    "fields",
    [
        lambda picture: {"channels": 3, "height": 6, "width": 8, "data": picture.tobytes()},
        lambda picture: {"channels": 3, "height": 6, "width": 8, "float_data": picture.ravel().tolist()},
        lambda picture: {"encoded": True, "data": cv2.imencode(".png", picture.transpose(1, 2, 0))[1].tobytes()},
    ],
)
def test_lmdb_with_a_mean_file(feed_of, tmp_path, fields):
    write_lmdb(tmp_path / "db", map(fields, PICTURES))
    mean = PICTURES.mean(0, dtype=np.float32, keepdims=True)
    (tmp_path / "mean.binaryproto").write_bytes(encode_blob(mean))
    settings = (
        'data_param { source: "db" batch_size: 5 backend: LMDB } transform_param { mean_file: "mean.binaryproto" }'
    )
    feeds = [feed_of("Data", settings, workers=workers) for workers in (0, 1)]
    for feed in feeds:
        batch = next(feed)
        feed.close()
        np.testing.assert_array_equal(batch["data"], PICTURES - mean)
        assert batch["label"].tolist() == list(range(5))


@pytest.mark.parametrize("layer", ["ImageData", "Data"])
@pytest.mark.parametrize("name", ["deep.png", "ten_bits.png", "labels.pgm", "alpha.png"])
def test_pictures_are_decoded_as_in_caffe(feed_of, tmp_path, layer, name):
    """Real Caffe keeps the high byte of 16 bits, ignores a PGM's maxval, and drops alpha."""
    path, expected = tmp_path / name, PICTURES[0, 0] % (4 if name == "ten_bits.png" else 12)
    if name == "labels.pgm":
        path.write_bytes(b"P5 8 6 11\n" + expected.tobytes())
    else:
        stored = (
            np.dstack([expected, PICTURES[1, 0]]) if name == "alpha.png" else expected.astype(np.uint16) * 256 + 200
        )
        Image.fromarray(stored).save(path)
    (tmp_path / "one.txt").write_text(f"{name} 0")
    write_lmdb(tmp_path / "db", [{"encoded": True, "data": path.read_bytes()}])
    settings = {
        "ImageData": 'image_data_param { source: "one.txt" is_color: false }',
        "Data": 'data_param { source: "db" batch_size: 1 } transform_param { force_gray: true }',
    }
    np.testing.assert_array_equal(next(feed_of(layer, settings[layer]))["data"][0], expected[None])


def test_an_encoded_datum_keeps_its_four_channels_as_in_caffe(feed_of, tmp_path):
    picture = np.concatenate([PICTURES[0], PICTURES[1, :1]])
    write_lmdb(
        tmp_path / "db", [{"encoded": True, "data": cv2.imencode(".png", picture.transpose(1, 2, 0))[1].tobytes()}]
    )
    np.testing.assert_array_equal(
        next(feed_of("Data", 'data_param { source: "db" batch_size: 1 }'))["data"][0], picture
    )


def test_bad_databases(feed_of, tmp_path):
    write_lmdb(tmp_path / "short", [{"channels": 3, "height": 60000, "width": 60000, "data": b"abc"}])
    (tmp_path / "level").mkdir()
    (tmp_path / "level/CURRENT").touch()
    for source, words in {
        "short": "holds 3 values",
        "level": "LevelDB",
        "maps.txt": "not an LMDB",
        "no": "no such",
    }.items():
        with pytest.raises(CaffeCompatError, match=words):
            feed_of("Data", f'data_param {{ source: "{source}" batch_size: 1 }}')


def test_hdf5_runs_across_its_files(feed_of, tmp_path):
    for name, rows in (("a.h5", slice(2)), ("b.h5", slice(2, 5))):
        with h5py.File(tmp_path / name, "w") as file:
            file.update(data=PICTURES[rows].astype(">f8"), label=np.arange(5)[rows])
    (tmp_path / "files.txt").write_text("a.h5\nb.h5\n")
    settings = 'hdf5_data_param { source: "files.txt" batch_size: 6 }'
    batch = next(feed := feed_of("HDF5Data", settings, workers=1))
    feed.close()
    np.testing.assert_array_equal(batch["data"], PICTURES[batch["label"].long()])
    assert batch["label"].tolist() == [0, 1, 2, 3, 4, 0]
    with pytest.raises(CaffeCompatError, match="no data set 'labels'"):
        feed_of("HDF5Data", f'top: "labels" {settings}')


def test_memory_data(feed_of):
    feed = feed_of("MemoryData", "memory_data_param { batch_size: 2 channels: 3 height: 6 width: 8 }", workers=2)
    with pytest.raises(CaffeCompatError, match="set_input_arrays"):
        next(feed)
    with pytest.raises(CaffeCompatError, match="multiple of 2"):
        feed.set_arrays(PICTURES, np.arange(5))
    feed.set_arrays(PICTURES[:4], np.arange(4))
    assert [next(feed)["label"].tolist() for _ in range(3)] == [[0, 1], [2, 3], [0, 1]]


def test_the_working_folder_comes_first(feed_of, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    Path("classes.txt").write_text("../blue0.png 42")
    assert next(feed_of("ImageData", 'image_data_param { source: "classes.txt" }'))["label"].tolist() == [42]
