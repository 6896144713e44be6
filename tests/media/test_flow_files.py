import struct

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caffe_compat import CaffeCompatError
from caffe_compat.media.flow_files import read_flow, read_pfm, write_flow

FLOW = np.random.default_rng(0).integers(-900, 900, (5, 7, 2)).astype(np.float32) / 64


@pytest.mark.parametrize("name", ["a.flo", "a.PFM", "поток 1.png"])
def test_flow_and_its_holes_come_back(tmp_path, name):
    flow = FLOW.copy()
    flow[2, 3] = np.nan
    write_flow(tmp_path / name, flow)
    assert np.array_equal(read_flow(tmp_path / name), flow, equal_nan=True)


def test_opencv_reads_what_we_write(tmp_path):
    write_flow(tmp_path / "a.flo", FLOW)
    write_flow(tmp_path / "a.pfm", FLOW)
    assert np.array_equal(cv2.readOpticalFlow(str(tmp_path / "a.flo")), FLOW)
    assert np.array_equal(cv2.imread(str(tmp_path / "a.pfm"), cv2.IMREAD_UNCHANGED)[..., :0:-1], FLOW)


def test_big_endian_pfm_is_read_bottom_up(tmp_path):
    (tmp_path / "a.pfm").write_bytes(b"Pf \r\n1 2 \r\n1.0\r\n" + struct.pack(">2f", 1, 2))
    assert read_pfm(tmp_path / "a.pfm").tolist() == [[2], [1]]


def test_public_files(shared):
    whale = shared / "data/Middlebury/other-gt-flow/RubberWhale/flow10.flo"
    expected = cv2.readOpticalFlow(str(whale))
    expected[(np.abs(expected) > 1e9).any(axis=2)] = np.nan
    assert np.isnan(expected).any() and np.array_equal(read_flow(whale), expected, equal_nan=True)

    kitti = shared / "data/KITTI/training/flow_occ/000010_10.png"
    valid, v, u = cv2.split(cv2.imread(str(kitti), cv2.IMREAD_UNCHANGED))
    flow = read_flow(kitti)
    assert np.array_equal(np.isfinite(flow[..., 0]), valid > 0)
    assert np.array_equal(flow[valid > 0], (np.dstack([u, v])[valid > 0] - 32768.0) / 64)
    assert read_pfm(shared / "data/SceneFlow/Sampler/FlyingThings3D/disparity/0006.pfm").shape == (540, 960)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("huge.flo", struct.pack("<4sii", b"PIEH", 2**31 - 1, 2**31 - 1)),
        ("negative.flo", struct.pack("<4sii2f", b"PIEH", -1, -1, 0, 0)),
        ("empty.flo", b""),
        ("huge.pfm", b"PF\n999999999 999999999\n-1\n"),
        ("text.png", b"<html>"),
    ],
)
def test_bad_headers_are_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CaffeCompatError, match=name):
        read_flow(tmp_path / name)


def test_kitti_refuses_what_it_cannot_hold(tmp_path):
    with pytest.raises(CaffeCompatError, match="512"):
        write_flow(tmp_path / "a.png", FLOW + 600)


@pytest.mark.parametrize("suffix", [".flo", ".pfm", ".png"])
@given(data=st.data())
def test_damaged_files_give_flow_or_our_error(tmp_path_factory, damage, suffix, data):
    path = tmp_path_factory.getbasetemp() / f"damaged{suffix}"
    write_flow(path, FLOW)
    path.write_bytes(damage(path.read_bytes(), data))
    try:
        flow = read_flow(path)
    except CaffeCompatError as error:
        assert path.name in str(error)
    else:
        assert flow.dtype == np.float32 and flow.shape[2] == 2 and not np.isinf(flow).any()
