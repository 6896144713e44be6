"""Exports agree with torch at sizes other than the declared one."""

import pytest

from caffe_compat import CaffeCompatError
from tests.layers.fork_samples import SAMPLES, ssd
from tests.layers.random_nets import random_net
from tests.layers.small_nets import Exported, build, layer, noise, noises

pytestmark = pytest.mark.slow

ODD_SHAPES = [(2, 4, 12, 16), (1, 4, 9, 11), (3, 4, 13, 7), (1, 4, 10, 15)]


@pytest.mark.parametrize("seed", range(40))
def test_random_network(seed, tmp_path):
    text = random_net(seed, ODD_SHAPES, depth=5)
    print(text)
    exported = Exported(build(text, x=ODD_SHAPES[0]), tmp_path, ["y"])
    for shape in ODD_SHAPES:
        exported.assert_like_torch({"x": noise(*shape)})


def test_every_small_pooling_at_every_small_size(tmp_path):
    windows = [(kernel, stride, pad) for kernel in (1, 2, 3) for stride in (1, 2, 3) for pad in range(kernel)]
    text = ""
    for n, window in enumerate(windows):
        settings = "kernel_size: {} stride: {} pad: {}".format(*window)
        for method, tops in (("MAX", f"max{n}"), ("MAX", f"masked{n} mask{n}"), ("AVE", f"mean{n}")):
            text += layer("Pooling", "x", tops, f"pooling_param {{ pool: {method} {settings} }}")
    exported = Exported(build(text, x=(1, 2, 8, 8)), tmp_path)
    for height, width in zip(range(3, 10), range(9, 2, -1), strict=True):
        exported.assert_like_torch({"x": noise(2, 2, height, width)})


@pytest.mark.parametrize("name", SAMPLES)
def test_fork_layer(name, tmp_path):
    text, shapes = SAMPLES[name]
    exported = Exported(build(text, **shapes), tmp_path)
    for batch, rows, columns in ((2, 0, 0), (1, 2, 23), (3, 8, -1)):
        grown = {blob: (batch, c, h + rows * (h > 1), w + columns * (w > 1)) for blob, (_, c, h, w) in shapes.items()}
        exported.assert_like_torch({blob: x.abs() if name == "stochastic" else x for blob, x in noises(grown).items()})


def test_a_tiny_eps_survives_the_export(tmp_path):
    text = layer("Normalize", "x", "unit") + layer("MVN", "x", "standard") + layer("BN", "x", "normal")
    exported = Exported(build(text, x=(2, 3, 4, 5)), tmp_path)
    for scale in (0, 1e-5):
        exported.assert_like_torch({"x": scale * noise(2, 3, 4, 5)})


def test_an_adaptive_threshold_is_refused_by_name(tmp_path):
    text, shapes = ssd("nms_param { eta: 0.9 }")
    with pytest.raises(CaffeCompatError, match=r"layer 'y'.*eta cannot be exported"):
        Exported(build(text, **shapes), tmp_path)
