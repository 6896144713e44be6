import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import caffe_compat
from caffe_compat.converters.weights.caffemodel import read_binaryproto
from caffe_compat.converters.weights.fitting import weights_of
from caffe_compat.converters.weights.formats import read_weights, write_weights
from caffe_compat.converters.weights.stored import Weights
from caffe_compat.errors import CaffeCompatError
from caffe_compat.schema.messages import pb

STORED, GOLDEN = Path(__file__).parents[1] / "stored", Path(__file__).parents[2] / "golden"
SUFFIXES = ("caffemodel", "caffemodel.h5", "safetensors", "pt")
SHAPES = {"conv/1.a": [(2, 3, 3, 3), (2,)], "norm": [(2,), (2,), (1,)], "höhe": [(2,)], "fc": [(2, 60), (2,)]}


def bits(weights):
    return {key: [(blob.shape, blob.tobytes()) for blob in blobs] for key, blobs in weights.blobs.items()}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_files_written_by_the_first_release_still_open(suffix):
    found = weights_of(caffe_compat.load(STORED / "net.prototxt", STORED / f"weights.{suffix}")).blobs
    assert {key: [blob.shape for blob in blobs] for key, blobs in found.items()} == SHAPES
    for index, blob in (pair for blobs in found.values() for pair in enumerate(blobs)):
        np.testing.assert_array_equal(blob.ravel(), np.arange(blob.size) / 8 + index + 1)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_bit_survives_each_format(stored, cli, suffix):
    odd = np.array([0x80000000, 1, 0x7FC00001, 0xFF800000], np.uint32).view(np.float32)  # -0, denormal, NaN, -inf
    blobs = {"b.weight": [odd, np.array(2, np.float32)], "a": [odd[None]] * 4, "a#2": [odd[:1]], "features.0": [odd]}
    write_weights("a.caffemodel", original := Weights(blobs, types={"b.weight": "Scale", "d": "ImageLabelmapData"}))
    assert not cli("export", "--weights", "a.caffemodel", "-o", f"b.{suffix}").status
    assert not cli("export", "--weights", f"b.{suffix}", "-o", "c.caffemodel").status
    assert bits(read_weights("c.caffemodel")) == bits(original)
    if suffix != "caffemodel.h5":  # which keeps neither order nor types
        assert Path("c.caffemodel").read_bytes() == Path("a.caffemodel").read_bytes()


def test_a_caffemodel_is_plain_protobuf():
    net = pb.NetParameter.FromString((STORED / "weights.caffemodel").read_bytes())
    layer = next(layer for layer in net.layer if layer.name == "fc")
    assert (net.name, layer.type, list(layer.blobs[0].shape.dim)) == ("stored", "InnerProduct", [2, 60])
    assert list(layer.blobs[1].data) == [2, 2.125]


def test_v1_files_and_their_four_axis_blobs():
    case = GOLDEN / "bvlc/v1_classifier"
    old, new = (caffe_compat.load(case / "net.prototxt", case / f"weights{age}.caffemodel") for age in ("_v1", ""))
    assert read_weights(case / "weights_v1.caffemodel").blobs.popitem()[1][1].ndim == 4
    assert bits(weights_of(old)) == bits(weights_of(new))


def test_doubles_and_mean_files(tmp_path):
    blob = pb.BlobProto(num=1, channels=2, height=1, width=1, double_data=[0.5, 3])
    (tmp_path / "mean.binaryproto").write_bytes(blob.SerializeToString())
    assert read_binaryproto(tmp_path / "mean.binaryproto").tolist() == [[[[0.5]], [[3]]]]


def test_the_content_tells_the_format_whatever_the_name(stored):
    for suffix in SUFFIXES:
        assert read_weights(Path(f"weights.{suffix}").rename("0a1b2c")).blobs.keys() == SHAPES.keys()


def test_a_state_dict_of_our_module_or_of_a_users_own(stored):
    net = caffe_compat.load("net.prototxt", "weights.caffemodel")
    torch.save(net.state_dict(), "ours.pt")
    assert bits(weights_of(caffe_compat.load("net.prototxt", "ours.pt"))) == bits(weights_of(net))

    own = torch.nn.ModuleDict({"conv": torch.nn.Conv2d(3, 2, 1), "bn": torch.nn.BatchNorm2d(2)}).bfloat16()
    save_file(own.state_dict(), "own.safetensors")
    found = read_weights("own.safetensors").blobs
    assert {key: len(blobs) for key, blobs in found.items()} == {"conv": 2, "bn": 3, "bn_scale": 2}
    np.testing.assert_array_equal(found["conv"][0], own["conv"].weight.detach().float())


def test_hdf5_leaves_out_a_blob_that_is_shared(tmp_path):
    layer = 'layer {{ name: "{0}" type: "InnerProduct" bottom: "x" top: "{0}" param {{ name: "w" }} {1} }}'
    layers = (layer.format(name, "inner_product_param { num_output: 1 }") for name in "ab")
    (tmp_path / "net.prototxt").write_text('input: "x" input_shape { dim: [1, 2] }' + "".join(layers))
    with h5py.File(tmp_path / "w.h5", "w") as file:
        file["data/a/0"], file["data/a/1"], file["data/b/1"] = [[1.0, 2.0]], [10.0], [20.0]
    found = caffe_compat.load(tmp_path / "net.prototxt", tmp_path / "w.h5")(x=torch.ones(1, 2))
    assert (found["a"].item(), found["b"].item()) == (13, 23)


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("zipped", [True, False])
def test_code_in_a_checkpoint_is_never_run(stored, zipped):
    torch.save({"fc.weight": Payload()}, "bad.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(CaffeCompatError, match="could run code"):
        read_weights("bad.pt")
    assert not Path("ran").exists()


def test_small_files_that_claim_huge_weights_are_refused(stored):
    torch.save({"fc.weight": torch.zeros(1).expand(40_000, 40_000)}, "huge.pt")
    with h5py.File("huge.h5", "w") as file:
        file.create_dataset("data/fc/0", (40_000, 40_000), "f4", chunks=True)
    for name in ("huge.pt", "huge.h5"):
        with pytest.raises(CaffeCompatError, match="claims 1,600,000,000 values"):
            read_weights(name)


def test_hdf5_reads_no_other_file(stored):
    with h5py.File("outside.h5", "w") as file:
        file.create_dataset("data/fc/0", (4,), "f4", external=[("net.prototxt", 0, 16)])
    with h5py.File("linked.h5", "w") as file:
        file["data/fc"] = h5py.ExternalLink("weights.caffemodel.h5", "data/fc")
    for name, cause in (("outside.h5", "not a blob"), ("linked.h5", "no weights")):
        with pytest.raises(CaffeCompatError, match=cause):
            read_weights(name)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "git lfs pull"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html></html>", "web page"),
        (b'name: "x"\nlayer { name: "data" }\n', "swapped"),
        (None, "cut short"),
    ],
)
def test_what_people_have_in_place_of_weights(stored, refusal, suffix, content, cause):
    path = Path(f"weights.{suffix}")
    path.write_bytes(path.read_bytes()[:700] if content is None else content)
    line = refusal("check", "--model", "net.prototxt", "--weights", path)
    assert path.name in line and cause in line


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=60)
@given(data=st.data())
def test_a_damaged_file_loads_or_is_refused(tmp_path_factory, suffix, data):
    content = bytearray((STORED / f"weights.{suffix}").read_bytes())
    for _ in range(data.draw(st.integers(1, 4))):
        start, new = data.draw(st.integers(0, len(content))), data.draw(st.binary(max_size=6))
        content[start : start + data.draw(st.sampled_from([len(new), len(new), len(new), 0, 9, 10**6]))] = new
    (path := tmp_path_factory.getbasetemp() / f"damaged.{suffix}").write_bytes(content)
    try:
        net = caffe_compat.load(STORED / "net.prototxt", path)
    except CaffeCompatError as error:
        assert path.name in str(error) and "\n" not in str(error)
    else:
        assert all(blob.isfinite().all() for blob in net.parameters())


@pytest.mark.slow
def test_real_caffe_loads_what_went_through_safetensors(tmp_path, cli, caffe_python):
    case = GOLDEN / "bvlc/v1_classifier"
    assert not cli("export", "--weights", case / "weights.caffemodel", "-o", tmp_path / "a.safetensors").status
    for name in ("b.caffemodel", "b.caffemodel.h5"):
        assert not cli("export", "--weights", tmp_path / "a.safetensors", "-o", tmp_path / name).status
    script = f"""
import caffe
def bits(weights):
    net = caffe.Net({str(case / "net.prototxt")!r}, caffe.TEST, weights=weights)
    net.save_hdf5("theirs.h5")
    return [blob.data.tobytes() for blobs in net.params.values() for blob in blobs]
assert bits("b.caffemodel") == bits("b.caffemodel.h5") == bits({str(case / "weights.caffemodel")!r}) != []
"""
    subprocess.run([caffe_python, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    assert bits(read_weights(tmp_path / "theirs.h5")) == bits(read_weights(case / "weights.caffemodel"))
