import numba
import numpy as np

from caffe_compat.lanes import load, load_alternate, load_bytes, root, splat, store, total


def test_vectors_compute_as_numpy_does():
    @numba.njit
    def kernel(floats, octets, results):
        a, b, c = load(floats, (0, 3)), load_alternate(floats, (1, 1)), load_bytes(octets, (5,))
        a -= 2
        store(results, (0, 0), a * b + c / 3)
        store(results, (1, 0), 1 / root(abs(a)) - splat(0.5))
        return total(b)

    random = np.random.default_rng(0)
    floats, octets = random.normal(size=(2, 20)).astype(np.float32), random.integers(0, 256, 16, np.uint8)
    found = kernel(floats, octets, results := np.zeros((2, 8), np.float32))
    a, b, c = floats[0, 3:11] - 2, floats[1, 1:17:2], octets[5:13]
    np.testing.assert_allclose(results, [a * b + c / 3, 1 / np.sqrt(abs(a)) - 0.5], atol=1e-5)
    np.testing.assert_allclose(found, b.sum(), atol=1e-5)
