"""Four unchanged OpenCV scripts on repeated frames, under `caffe-compat run` and in OpenCV 4.14."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.peers import OPENCV, Peer, photo, stock_hed
from benchmarks.timing import COMMAND, interpreter, race, ratios, shared
from caffe_compat.converters.weights.fitting import weights_of
from caffe_compat.converters.weights.formats import write_weights
from caffe_compat.loading import build_net
from caffe_compat.media.images import write_image
from caffe_compat.models import ModelSource
from caffe_compat.pycaffe import NetSpec, layers

OURS = "caffe-compat run"
SCRIPTS = {
    "hed": "HED, stand-in weights",
    "face": "The face script on MobileNet-SSD, seeded weights",
    "age": "Levi and Hassner's age network, seeded weights",
    "colorize": "Colorization, seeded weights",
}
_PROTOTXTS = {
    "face": "caffe/wild/chuanqi305+MobileNet-SSD/deploy.prototxt",
    "colorize": "caffe/wild/digvijay-byte+Image-colorization-openCV-Nueral-networks/colorization_deploy_v2.prototxt",
}


def age_network() -> str:
    net = NetSpec()
    top = net.data = layers.Input(shape={"dim": [1, 3, 227, 227]})
    for index, (count, kernel, stride, pad) in enumerate([(96, 7, 4, 0), (256, 5, 1, 2), (384, 3, 1, 1)]):
        top = layers.ReLU(layers.Convolution(top, num_output=count, kernel_size=kernel, stride=stride, pad=pad))
        top = layers.Pooling(top, kernel_size=3, stride=2)
        top = layers.LRN(top, local_size=5, alpha=1e-4, beta=0.75) if index < 2 else top
    for _ in range(2):
        top = layers.Dropout(layers.ReLU(layers.InnerProduct(top, num_output=512)))
    net.prob = layers.Softmax(layers.InnerProduct(top, num_output=8))
    return str(net.to_proto())


def model_files(script: str, folder: Path) -> tuple[Path, Path]:
    if script == "hed":
        return stock_hed().path, stock_hed().weights
    prototxt = folder / "age.prototxt" if script == "age" else shared(_PROTOTXTS[script])
    if script == "age":
        prototxt.write_text(age_network())
    weights = weights_of(build_net(ModelSource.find(prototxt, random_weights=True))[0])
    next(iter(weights.blobs.values()))[0][...] /= 64  # the pictures are not scaled
    for written_by_the_script in ("class8_ab", "conv8_313_rh"):
        weights.blobs.pop(written_by_the_script, None)
    write_weights(folder / "seeded.caffemodel", weights)
    return prototxt, folder / "seeded.caffemodel"


@contextmanager
def both_ways(script: str, size: tuple[int, int]) -> Iterator[dict[str, Peer]]:
    """The script in two processes, each of which times itself."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_image(folder / "frame.png", photo(*size))
        arguments = [Path(__file__).with_name("opencv_scripts") / f"{script}.py", *model_files(script, folder)]

        def start(*launcher: str, result: Path) -> subprocess.Popen:
            command = [*launcher, *arguments, folder / "frame.png", result]
            return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

        with (
            start(interpreter("PEERS_PYTHON"), result=folder / "theirs.npy") as theirs,
            start(*COMMAND, "run", result=folder / "ours.npy") as ours,
        ):
            yield {OPENCV: Peer(theirs, folder / "theirs.npy"), OURS: Peer(ours, folder / "ours.npy")}


def run(smoke: bool) -> None:
    interpreter("PEERS_PYTHON")
    for script in ["age"] if smoke else SCRIPTS:
        with both_ways(script, (321, 481)) as runners:
            seconds = race(runners, rounds=1 if smoke else 7, calls=5)
            difference = np.abs(runners[OURS].result() - runners[OPENCV].result()).max()
        ratios(
            f"{SCRIPTS[script]}, a frame of 481x321", seconds, OPENCV, Largest_difference={OURS: f"{difference:.0e}"}
        )
