import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from caffe_compat import disk_cache as cache
from caffe_compat.backends import choice
from caffe_compat.converters.weights.fitting import weights_of
from caffe_compat.converters.weights.formats import write_weights
from caffe_compat.inference.engine import open_engine
from tests.networks import PICTURE, SIDES, assert_same, conv, layer_by_layer, noise, seeded

SMALL = PICTURE + conv("a", "data", 4, 1) + conv("y", "a", 1, 1)
BLOBS = {"data": noise(1, 3, 6, 7)}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CAFFE_COMPAT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "graphs"


@pytest.fixture
def conversions(monkeypatch):
    requests, convert = [], choice.convert
    monkeypatch.setattr(choice, "convert", lambda *a, **k: requests.append(a) or convert(*a, **k))
    return requests


def run(source, outputs=None):
    return open_engine(source, outputs, "cpu")(BLOBS)


def test_the_key_is_the_content(tmp_path, folder, conversions, monkeypatch):
    staged = 'layer { name: "extra" type: "ReLU" bottom: "a" top: "extra" include { stage: "other" } }'
    net, source = seeded(tmp_path, SMALL + staged)
    run(source)
    moved = replace(source, weights=source.weights.rename(tmp_path / "elsewhere.caffemodel"))
    assert_same(run(moved), layer_by_layer(net, BLOBS))
    assert len(conversions) == 1

    times = moved.weights.stat()
    net.steps[-1].layer.blobs[1].detach().add_(1)
    write_weights(moved.weights, weights_of(net))
    os.utime(moved.weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert_same(run(moved), layer_by_layer(net, BLOBS))
    assert list(run(moved, ["a"])) == ["a"]
    run(replace(moved, stages=("other",)))
    monkeypatch.setattr(cache, "_code_digest", lambda: "another release")
    run(moved)
    assert len(conversions) == 5


def test_a_remembered_digest_notices_a_change_that_keeps_size_and_time(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(cache, "_WORTH_REMEMBERING", 0)
    monkeypatch.setattr(cache, "_SETTLING_SECONDS", -1)
    path = tmp_path / "weights"
    path.write_bytes(b"abc")
    times, first = path.stat(), cache.file_digest(path)
    assert first.startswith("ba7816bf")
    with monkeypatch.context() as patch:
        patch.delattr("hashlib.file_digest")
        assert cache.file_digest(path) == first
    while path.stat().st_ctime_ns == times.st_ctime_ns:
        path.write_bytes(b"abd")
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert cache.file_digest(path) != first


def test_damage_is_never_believed(folder):
    entry = cache.Entry({"fact": 1}, {"values": np.arange(50.0)})
    cache.write("graphs", "key", entry)
    (path,) = folder.iterdir()
    sound = path.read_bytes()
    flipped = (sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :] for at in range(len(sound)))
    for content in (b"", sound[:-30], *flipped):
        path.write_bytes(content)
        found = cache.read("graphs", "key")
        assert found is None or (found.facts == entry.facts and found.arrays["values"].tolist() == list(range(50)))
    (folder / "other.npz").write_bytes(sound)
    assert cache.read("graphs", "other") is None


def test_a_damaged_entry_is_replaced(tmp_path, folder, conversions):
    net, source = seeded(tmp_path, SMALL)
    run(source)
    for path in folder.iterdir():
        path.write_bytes(path.read_bytes()[:100])
    for _ in range(2):
        assert_same(run(source), layer_by_layer(net, BLOBS))
    assert len(conversions) == 2


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, folder):
    folder.parent.write_text("a file where the folder should be")
    net, source = seeded(tmp_path, SMALL)
    assert_same(run(source), layer_by_layer(net, BLOBS))


def test_the_least_recently_used_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 25_000)
    for age, key in ((2, "old"), (1, "newer")):
        cache.write("graphs", key, cache.Entry({}, {"values": np.zeros(10_000, np.uint8)}))
        os.utime(folder / f"{key}.npz", (1000 - age, 1000 - age))
    cache.read("graphs", "old")
    cache.write("graphs", "third", cache.Entry({}, {"values": np.zeros(10_000, np.uint8)}))
    assert sorted(path.stem for path in folder.iterdir()) == ["old", "third"]


def test_a_partial_load_is_reported_on_a_warm_start_too(tmp_path, folder, conversions, caplog):
    source = replace(seeded(tmp_path, SMALL)[1], partial=True)
    source.path.write_text(SMALL + conv("z", "y", 1, 1))
    run(source), run(source)
    assert len(conversions) == 1
    assert caplog.text.count("no weights for layer") == 2


PROGRAM = """
import sys, numpy, caffe_compat
found = caffe_compat.Detector(*sys.argv[1:], device="cpu")(numpy.full((9, 9, 3), 7, "uint8"))
print(found.sum(), sorted({"torch", "onnx", "numba"} & set(sys.modules)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("text", [SIDES, SMALL], ids=["3x3", "1x1"])
def test_concurrent_cold_starts_agree_and_a_warm_one_imports_no_torch(tmp_path, folder, text):
    source = seeded(tmp_path, text)[1]
    command = [sys.executable, "-c", PROGRAM, source.path, source.weights]
    cold = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    (total,) = {process.communicate()[0].split()[0] for process in cold}
    assert subprocess.check_output(command, text=True).split() == [total, "[]"]
    assert not list(folder.glob(".*"))
