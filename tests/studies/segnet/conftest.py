import numpy as np
import pytest

from caffe_compat.media.images import write_image, write_labels

# Stands in for an edge model, with no weights: the blue channel.
BLUE = """
input: "data" input_shape { dim: [1, 3, 32, 32] }
layer { name: "colours" type: "Slice" bottom: "data" top: "blue" top: "green" top: "red" }
layer { name: "map" type: "Power" bottom: "blue" top: "map" power_param { scale: 0.0039 } }
"""


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """CamVid's and DAVIS's layouts, where a bright square (class 1) slides over a texture, above a void strip."""
    root, rng = tmp_path_factory.mktemp("toy"), np.random.default_rng(0)
    (root / "blue.prototxt").write_text(BLUE)
    (root / "DAVIS/ImageSets/480p").mkdir(parents=True)
    for split in ("train", "val", "test"):
        texture = rng.integers(0, 100, (37, 45, 3), np.uint8)
        (root / f"DAVIS/ImageSets/480p/{split}.txt").write_text(split)
        for frame in range(4):
            labels = np.zeros((37, 45), np.uint8)
            labels[8:24, 4 + 5 * frame : 20 + 5 * frame] = 1
            picture = texture + 150 * labels[..., None]
            write_image(root / f"DAVIS/JPEGImages/480p/{split}/{frame:05}.jpg", picture)
            write_labels(root / f"DAVIS/Annotations/480p/{split}/{frame:05}.png", labels * 255)
            labels[-3:] = 11
            write_image(root / f"CamVid/{split}/seq_{frame}.png", picture)
            write_labels(root / f"CamVid/{split}annot/seq_{frame}.png", labels)
    return root
