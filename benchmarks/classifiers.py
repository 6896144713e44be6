"""ResNet-50, MobileNet and SqueezeNet from their authors' prototxts, with seeded weights, beside OpenCV."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.peers import OPENCV, peer
from benchmarks.timing import interpreter, race, ratios, shared
from caffe_compat.converters.weights.fitting import weights_of
from caffe_compat.converters.weights.formats import write_weights
from caffe_compat.inference.engine import open_engine
from caffe_compat.loading import build_net
from caffe_compat.models import ModelSource

NETWORKS = {
    "SqueezeNet 1.1": "forresti+SqueezeNet/SqueezeNet_v1.1/deploy.prototxt",
    "MobileNet": "shicai+MobileNet-Caffe/mobilenet_deploy.prototxt",
    "ResNet-50": "KaimingHe+deep-residual-networks/prototxt/ResNet-50-deploy.prototxt",
}
OURS = "caffe-compat, exact"


def run(smoke: bool) -> None:
    interpreter("PEERS_PYTHON")
    for name, relative in list(NETWORKS.items())[: 1 if smoke else None]:
        with tempfile.TemporaryDirectory() as folder:
            prototxt, weights = shared(f"caffe/wild/{relative}"), Path(folder, "seeded.caffemodel")
            write_weights(weights, weights_of(build_net(ModelSource.find(prototxt, random_weights=True))[0]))
            engine = open_engine(ModelSource.find(prototxt, weights), device="cpu")
            blob = np.random.default_rng(0).standard_normal((1, *engine.signature.inputs["data"][1:]), np.float32)
            with peer("opencv", blob, prototxt, weights, "prob") as opencv:
                runners = {OPENCV: opencv, OURS: partial(engine, {"data": blob})}
                seconds = race(runners, rounds=1 if smoke else 7, calls=10)
                difference = np.abs(runners[OURS]()["prob"].ravel() - opencv.result().ravel()).max()
        columns = {"Largest_difference": {OURS: f"{difference:.0e}"}, "Back_end": {OURS: engine.description}}
        ratios(f"{name}, one picture", seconds, OPENCV, **columns)
