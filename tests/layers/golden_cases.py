"""The cases recorded from real Caffe; see tests/golden/README.md."""

from pathlib import Path

import numpy as np
import torch

import caffe_compat

GOLDEN = Path(__file__).parent.parent / "golden"
CASES = sorted(
    f"{path.parent.name}/{path.name}" for fork in ("bvlc", "hed", "segnet") for path in (GOLDEN / fork).iterdir()
)


class Case:
    def __init__(self, name, weights="weights.caffemodel"):
        self.folder = GOLDEN / name
        self.recorded = dict(np.load(self.folder / "case.npz"))
        self.is_random = "meta/random" in self.recorded
        self.inputs = {name: torch.from_numpy(value) for name, value in self.group("in").items()}
        self.net = caffe_compat.load(
            self.folder / "net.prototxt",
            self.folder / weights if (self.folder / weights).exists() else None,
            phase=str(self.recorded["meta/phase"]),
            dialect=str(self.recorded["meta/dialect"]),
            input_shapes={name: value.shape for name, value in self.inputs.items()},
        )

    def group(self, prefix):
        found = self.recorded.items()
        return {key.removeprefix(f"{prefix}/"): value for key, value in found if key.startswith(f"{prefix}/")}

    def blob(self, key):
        """The weights that a key such as "conv1/0" names."""
        name, _, index = key.rpartition("/")
        return next(layer for layer in self.net.layers if layer.spec.name == name and layer.blobs).blobs[int(index)]


def assert_close(got, expected, what="", tolerance=1e-4):
    """Within `tolerance` of the largest ordinary value; an empty pooling window's -FLT_MAX must be exact."""
    got, expected = (np.asarray(x.detach() if isinstance(x, torch.Tensor) else x) for x in (got, expected))
    assert got.shape == expected.shape, f"{what}: shape {got.shape}, not {expected.shape}"
    largest = np.abs(expected[np.abs(expected) < 1e38]).max(initial=1)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * largest, err_msg=what)
