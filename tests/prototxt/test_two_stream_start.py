import numpy as np
import pytest
import torch

import caffe_compat
from caffe_compat.converters.weights.formats import write_weights
from caffe_compat.converters.weights.stored import Weights
from caffe_compat.errors import CaffeCompatError
from caffe_compat.prototxt.two_stream.networks import FLOW_SCALE, Build, narrow_build, stream
from caffe_compat.prototxt.two_stream.start import flow_differences, narrowed_hed
from caffe_compat.studies.narrowing import fit_narrow_hed


def test_the_first_layer_on_flow_keeps_its_four_derivatives():
    flow = np.random.default_rng(0).normal(20, 3, (2, 9, 12)).astype(np.float32)
    filters, bias = map(torch.tensor, flow_differences(narrow_build(0.125)).blobs["conv1_1"])
    found = torch.conv2d(torch.tensor(flow) * FLOW_SCALE, filters, bias).relu().numpy()
    expected = 2 * np.concatenate(np.gradient(flow, axis=(2, 1)))[:, 1:-1, 1:-1]
    np.testing.assert_allclose(found[:4] - found[4:], expected, atol=1e-4)


def test_narrowing_refuses_what_is_not_hed():
    with pytest.raises(CaffeCompatError, match="other: expected HED's weights"):
        fit_narrow_hed(Weights({}, "other"), [2] * 5, torch.zeros(1, 3, 32, 32), 1)


@pytest.mark.slow
def test_a_narrowed_hed_draws_what_caffe_draws_with_the_wide_one(shared, tmp_path):
    build = Build(0.25, like_hed=False)
    narrow = narrowed_hed(shared / "hed/hed_standin.caffemodel", build, str(shared / "data/BSDS500"), crops=24)
    write_weights(weights := tmp_path / "narrow.caffemodel", narrow)
    (tmp_path / "net.prototxt").write_text(str(stream("data", build)))
    picture = shared / "hed/expected/landscape.png"
    found = caffe_compat.Detector(caffe_compat.ModelSource.find(tmp_path / "net.prototxt", weights))(picture)
    expected = np.load(picture.with_suffix(".npz"))["sigmoid-fuse"]
    assert np.corrcoef(found.ravel(), expected.ravel())[0, 1] > 0.7
    # Weights that have the width are taken as they are, without pictures.
    assert np.array_equal(narrowed_hed(weights, build, "none").blobs["conv3_1"][0], narrow.blobs["conv3_1"][0])
