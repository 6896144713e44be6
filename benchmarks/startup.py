"""Whole `detect` processes on one picture, from start to exit, beside a minimal OpenCV script for HED."""

import os
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks.peers import hed_with_offsets, photo, stock_hed
from benchmarks.timing import COMMAND, interpreter, process, race, ratios
from caffe_compat.media.images import write_image

SCRIPT = "OpenCV 4.14 script, HED"
OPENCV_SCRIPT = """
import sys, cv2
net = cv2.dnn.readNetFromCaffe(sys.argv[1], sys.argv[2])
net.setInput(cv2.dnn.blobFromImage(cv2.imread(sys.argv[3]), mean=(104.00699, 116.66877, 122.67892)))
cv2.imwrite(sys.argv[4], (net.forward()[0, 0] * 255).astype("uint8"))
"""


def run(smoke: bool) -> None:
    python, hed, size = interpreter("PEERS_PYTHON"), stock_hed(), (32, 48) if smoke else (321, 481)
    with tempfile.TemporaryDirectory() as name, patch.dict(os.environ, CAFFE_COMPAT_CACHE=f"{name}/cache"):
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # pip compiles what it installs, but not an editable checkout
        folder = Path(name)
        picture = folder / "photo.jpg"
        write_image(picture, photo(*size))
        detect = (*COMMAND, "detect", picture, "-o", folder / "out", "--device", "cpu")
        detections = {"HED": process(*detect, "--model", hed.path, "--weights", hed.weights), "edges": process(*detect)}

        cold = {}
        for model, runner in detections.items():
            shutil.rmtree(folder / "cache", ignore_errors=True)
            cold |= race({f"detect, {model}, empty cache": runner}, rounds=1, warm_up=0)
        script = process(python, "-c", OPENCV_SCRIPT, hed_with_offsets(folder), hed.weights, picture, folder / "cv.png")
        runners = {SCRIPT: script} | {f"detect, {model}, warm cache": runner for model, runner in detections.items()}
        warm = race(runners | {"--help": process(*COMMAND, "--help")}, rounds=1 if smoke else 7)
    ratios(f"One process on {size[0]}x{size[1]}", warm | cold, SCRIPT)
