import io
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from scipy.io import savemat

from caffe_compat import CaffeCompatError
from caffe_compat.evaluation import evaluate, read_truth

HEADER = b"MATLAB 5.0 MAT-file".ljust(124) + b"\0\1IM"
CELL, STRUCT, CHAR, SPARSE, UINT8 = 1, 2, 4, 5, 9


def element(kind, data, size=None):
    return struct.pack("<2I", kind, len(data) if size is None else size) + data + bytes(-len(data) % 8)


def array(kind, shape, content=b"", size=None):
    head = element(6, struct.pack("<2I", kind, 0)) + element(5, struct.pack("<2i", *shape))
    return element(14, head + element(1, b"groundTruth") + content, size)


def compressed(start, zeros=0):
    """`start`, then so many MB of zeros. A flushed block can be repeated, which spares compressing them all."""
    packer = zlib.compressobj()
    data = packer.compress(start) + packer.flush(zlib.Z_FULL_FLUSH)
    data += (packer.compress(bytes(2**20)) + packer.flush(zlib.Z_FULL_FLUSH)) * zeros
    return struct.pack("<2I", 15, len(data)) + data


def nested(depth):
    inner = array(UINT8, (0, 0), element(2, b""))
    for _ in range(depth):
        inner = array(CELL, (1, 1), inner)
    return inner


GIGABYTE = element(2, b"", 2**30)
SWELLING = {
    "a huge map": lambda: compressed(array(UINT8, (2**15, 2**15), GIGABYTE, 2**30 + 64), 1024),
    "a map whose tag understates it": lambda: compressed(array(UINT8, (2**15, 2**15), GIGABYTE), 1024),
    "a huge cell array": lambda: array(CELL, (20000, 20000)),
    "a huge struct array": lambda: array(STRUCT, (20000, 20000), element(5, b"\1\0\0\0") + element(1, b"a")),
    "a huge blank text": lambda: array(CHAR, (30000, 30000), element(16, b"")),
    "a huge sparse matrix": lambda: array(SPARSE, (2**30, 100)),
    "deep nesting": lambda: compressed(nested(1500)),
}


@pytest.mark.parametrize("name", SWELLING)
def test_a_file_that_swells_is_refused_in_little_memory(tmp_path, name):
    (tmp_path / "a.mat").write_bytes(HEADER + SWELLING[name]())
    tracemalloc.start()
    try:
        with pytest.raises(CaffeCompatError, match=r"a\.mat: .* limit of"):
            read_truth(tmp_path / "a.mat")
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_too_many_variables_are_refused(tmp_path):
    savemat(content := io.BytesIO(), {"a": np.eye(2)})
    (tmp_path / "a.mat").write_bytes(content.getvalue() + content.getvalue()[128:] * 5000)
    with pytest.raises(CaffeCompatError, match="limit of"):
        read_truth(tmp_path / "a.mat")


@pytest.mark.parametrize("form", ["doubles", "bytes", "ucm2", "beside pictures"])
def test_predictions_in_matlab_files_score_as_pictures_do(tmp_path, save, disc, form):
    _, outline, soft = disc
    save("truth/a.png", outline), save("png/a.png", soft), (tmp_path / "pred/mat").mkdir(parents=True)
    variables = {"result": soft if form == "bytes" else soft / 255}
    if form == "ucm2":
        variables = {"ucm2": np.zeros((241, 321))}
        variables["ucm2"][2::2, 2::2] = soft / 255
    if form == "beside pictures":
        save("pred/png/a.png", soft)
    savemat(tmp_path / "pred/mat/a.mat", variables, do_compression=True)
    from_matlab, from_pictures = (evaluate(tmp_path / name, tmp_path / "truth") for name in ("pred", "png"))
    assert from_matlab.summary() == from_pictures.summary()


def test_a_wrong_checksum_is_noticed(tmp_path):
    savemat(content := io.BytesIO(), {"a": np.eye(20)}, do_compression=True)
    (tmp_path / "a.mat").write_bytes(content.getvalue()[:-4] + bytes(4))
    with pytest.raises(CaffeCompatError, match="damaged"):
        read_truth(tmp_path / "a.mat")
