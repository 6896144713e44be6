"""The other ways to run a network, as runners for `race`, and the files that they need."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

import caffe_compat
from benchmarks.timing import Seconds, interpreter, shared
from caffe_compat.exporting import export_prototxt
from caffe_compat.media.images import read_image, resize
from caffe_compat.models import ModelSource
from caffe_compat.schema.usage import HED_MEAN

OPENCV = "OpenCV 4.14"
STOCK_HED = "caffe/wild/s9xie+hed/examples/hed/deploy.prototxt"


def stock_hed() -> ModelSource:
    return ModelSource.find(shared(STOCK_HED), shared("hed/hed_standin.caffemodel"))


def photo(height: int, width: int) -> np.ndarray:
    return resize(read_image(Path(caffe_compat.__file__).with_name("sample.jpg")), height, width)


def scene(height: int, width: int, step: int) -> np.ndarray:
    """The sample photo panning, with a part of it sliding the other way."""
    ground = photo(height, width)
    frame = np.roll(ground, step, axis=1)
    middle = np.s_[height // 3 : 2 * height // 3, width // 3 : 2 * width // 3]
    frame[middle] = np.roll(ground[::-1], -3 * step, axis=1)[middle]
    return frame


def hed_blob(picture: np.ndarray) -> np.ndarray:
    return (picture[:, :, ::-1] - np.float32(HED_MEAN)).transpose(2, 0, 1)[None].copy()


def hed_with_offsets(folder: Path) -> Path:
    """HED's prototxt with the crops' offsets written out, without which OpenCV shifts the map."""
    export_prototxt(stock_hed(), folder / "hed.prototxt", "test", (), ["sigmoid-fuse"])
    return folder / "hed.prototxt"


class PeerFailed(Exception):
    pass


class Peer:
    """A call runs the network once. The peer times itself, on an input that is already preprocessed."""

    def __init__(self, process: subprocess.Popen, output: Path) -> None:
        self._process, self._output = process, output

    def __call__(self) -> Seconds:
        with suppress(BrokenPipeError):
            os.write(self._process.stdin.fileno(), b"\n")
        answer = self._process.stdout.readline()
        if not answer:
            raise PeerFailed(self._process.args)
        return Seconds(answer)

    def wait(self) -> None:
        """Until it has loaded and run the network once."""
        while not self._output.exists():
            if self._process.poll() is not None:
                raise PeerFailed(self._process.args)
            time.sleep(0.01)

    def result(self) -> np.ndarray:
        """What the network gave, once it has been called."""
        return np.load(self._output)


@contextmanager
def peer(library: str, blobs: np.ndarray | dict[str, np.ndarray], *model: object) -> Iterator[Peer]:
    """See peer.py for the libraries and what `model` is for each."""
    python = sys.executable if library == "onnxruntime" else interpreter("PEERS_PYTHON")
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "inputs.npz"), Path(folder, "output.npy")
        np.savez(source, **blobs if isinstance(blobs, dict) else {"data": blobs})
        command = [python, "-P", Path(__file__).with_name("peer.py"), library, source, target, *map(str, model)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            yield Peer(process, target)


@contextmanager
def hed_in_opencv(picture: np.ndarray) -> Iterator[Peer]:
    """The baseline of most tables, for an RGB picture."""
    with tempfile.TemporaryDirectory() as folder:
        model = hed_with_offsets(Path(folder)), stock_hed().weights, "sigmoid-fuse"
        with peer("opencv", hed_blob(picture), *model) as runner:
            yield runner
