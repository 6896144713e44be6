import cv2
import numpy as np
import pytest


@pytest.fixture
def save(tmp_path):
    """Write an array below tmp_path as a picture or a .npy file."""

    def write(name, array):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".npy":
            np.save(path, array)
        else:
            path.write_bytes(cv2.imencode(path.suffix.lower(), array)[1].tobytes())
        return path

    return write


@pytest.fixture
def disc():
    """A mask of 0 and 255, its outline, and that outline as a soft map."""
    mask = cv2.circle(np.zeros((120, 160), np.uint8), (70, 60), 35, 255, -1)
    outline = np.zeros_like(mask)
    outline[:-1, :-1] = ((mask[:-1, :-1] != mask[1:, :-1]) | (mask[:-1, :-1] != mask[:-1, 1:])) * 255
    return mask, outline, cv2.GaussianBlur(outline, (0, 0), 1.2)
