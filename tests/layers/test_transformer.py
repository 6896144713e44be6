"""The transformer's layers against plain loops and other libraries, on every back end."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import norm

from caffe_compat.backends.native import suitability
from tests.backends.test_native_kernels import OLD, engine_for
from tests.converters.onnx.runtimes import assert_same_in_every_runtime
from tests.layers.golden_cases import assert_close
from tests.layers.small_nets import Exported, build, layer, noise

SHAPES = [(2, 19, 9, 14), (1, 19, 1, 1), (1, 19, 16, 7)]
ATTENTIONS = [(1, 4, False, 1), (2, 6, False, 2), (3, 8, True, 1), (1, 64, True, 1), (2, 14, False, 1)]
MIRROR = layer("MirrorEdges", settings="mirror_edges_param { multiple: 8 remainder: 1 }")


def attention(heads, window, fit, stride):
    settings = f"num_output: {16 * heads} heads: {heads} window: {window} fit_windows: {fit} query_stride: {stride}"
    return layer("WindowAttention", settings=f"window_attention_param {{ {settings} }}")


def embedding(method):
    return layer("PositionEmbedding", settings=f"position_embedding_param {{ size: 5 method: {method} }}")


def seeded(text):
    net = build(text, x=SHAPES[0])
    for seed, blob in enumerate(net.parameters()):
        blob.detach().copy_(noise(*blob.shape, seed=seed + 9) / 3)
    return net, [blob.detach().double().numpy() for blob in net.parameters()]


def assert_every_back_end_gives(reference, net, folder):
    exported = Exported(net, folder)
    runners = [net, lambda inputs: exported({"x": torch.tensor(inputs["x"])})]
    for target in () if suitability.machine_obstacle() else (None, OLD):
        runners.append(engine_for(net, target))
    for shape in SHAPES:
        x = 3 * noise(*shape)
        for run in runners:
            assert_close(run({"x": x.numpy()})["y"], reference(x.double().numpy()), tolerance=2e-5)


def test_gelu(tmp_path):
    assert_every_back_end_gives(lambda x: x * norm.cdf(x), seeded(layer("GELU"))[0], tmp_path)


def test_mirror_edges(tmp_path):
    def reference(x):
        return np.pad(x, [(0, 0), (0, 0), *((0, (9 - length) % 8) for length in x.shape[2:])], "symmetric")

    assert_every_back_end_gives(reference, seeded(MIRROR)[0], tmp_path)


def test_layer_norm(tmp_path):
    net, (scale, shift) = seeded(layer("LayerNorm", settings="layer_norm_param { eps: 0.5 }"))

    def reference(x):
        unit = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.5)
        return unit * scale[:, None, None] + shift[:, None, None]

    assert_every_back_end_gives(reference, net, tmp_path)


@pytest.mark.parametrize("method", ["STRETCH", "TILE"])
def test_position_embedding(method, tmp_path):
    net, (square,) = seeded(embedding(method))

    def reference(x):
        if method == "TILE":
            return x + np.tile(square, (4, 4))[:, :, : x.shape[2], : x.shape[3]]
        return x + torch.nn.functional.interpolate(torch.tensor(square), x.shape[2:], mode="bicubic").numpy()

    assert_every_back_end_gives(reference, net, tmp_path)


@pytest.mark.parametrize(("heads", "window", "fit", "stride"), ATTENTIONS)
def test_window_attention(heads, window, fit, stride, tmp_path):
    net, (weight, bias) = seeded(attention(heads, window, fit, stride))

    def reference(x):
        size = np.array(x.shape[2:])
        sides = np.ceil(size / np.ceil(size / window)).astype(int) if fit else np.array([window] * 2)
        padded = np.pad(x, [(0, 0), (0, 0), *((0, more) for more in -size % sides)])
        projected = (np.einsum("oc,nchw->nhwo", weight, padded) + bias).reshape(len(x), *padded.shape[2:], 3, heads, 16)
        y = np.zeros((len(x), *-(-size // stride), heads, 16))
        for n, row, column, head in np.ndindex(y.shape[:4]):
            corner = np.array([row, column]) * stride
            query = projected[n, *map(slice, corner, corner + stride, strict=True), 0, head].max((0, 1))
            seen = projected[
                n, *map(slice, corner // sides * sides, (corner // sides + 1) * sides, strict=True), :, head
            ]
            keys, values = (seen[:, :, kind].reshape(-1, 16) for kind in (1, 2))
            y[n, row, column, head] = softmax(keys @ query / 4) @ values
        return y.reshape(*y.shape[:3], -1).transpose(0, 3, 1, 2)

    assert_every_back_end_gives(reference, net, tmp_path)


@pytest.mark.skipif(suitability.machine_obstacle() is not None, reason="needs the native back end")
@pytest.mark.parametrize("target", [None, OLD], ids=["here", "avx2"])
@pytest.mark.parametrize(("heads", "window", "fit"), [(1, 64, True), (2, 13, False)])
@pytest.mark.parametrize("magnitude", [0, 1, 3])
def test_attention_in_int16_is_close_to_torchs(heads, window, fit, target, magnitude):
    net, x = seeded(attention(heads, window, fit, 1))[0], magnitude * noise(1, 19, 17, 21)
    found, expected = engine_for(net, target, "int16")({"x": x.numpy()})["y"], net(x=x)["y"].detach().numpy()
    assert np.linalg.norm(found - expected) < 2e-3 * np.linalg.norm(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [MIRROR, attention(*ATTENTIONS[1]), attention(*ATTENTIONS[2]), *map(embedding, ("STRETCH", "TILE"))],
    ids=range(5),
)
def test_exports_run_in_every_runtime(text, peers_python, tmp_path):
    net = seeded(text + layer("LayerNorm", "y", "normal") + layer("GELU", "normal", "z"))[0]
    assert_same_in_every_runtime(net, tmp_path, peers_python)
