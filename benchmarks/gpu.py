"""HED on a GPU with seeded weights, beside eager PyTorch with its default TF32 convolutions."""

from functools import partial

import numpy as np
import torch

from benchmarks.eager import EagerHED
from benchmarks.timing import Unavailable, race, ratios
from caffe_compat.converters.weights.fitting import weights_of
from caffe_compat.inference.engine import open_engine
from caffe_compat.inference.network import calibration
from caffe_compat.loading import build_net
from caffe_compat.models import ModelSource
from caffe_compat.tf32 import without_tf32

EAGER = "eager PyTorch"


def run(smoke: bool) -> None:
    if not torch.cuda.is_available():
        raise Unavailable("torch finds no CUDA GPU")
    source, size = ModelSource.find("hed", random_weights=True), (48, 64) if smoke else (321, 481)
    reference = EagerHED(weights_of(build_net(source)[0]).blobs).cuda().requires_grad_(False)
    engines = {name: open_engine(source, None, "cuda", name, calibration(source)) for name in ("exact", "fast")}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}.")

    def eager(blobs):
        return {"sigmoid-fuse": reference(torch.from_numpy(blobs["data"]).cuda()).cpu().numpy()}

    for batch in (1, 16):
        blobs = {"data": np.random.default_rng(0).uniform(-120, 130, (batch, 3, *size)).astype(np.float32)}
        with without_tf32("cuda"):
            truth = eager(blobs)["sigmoid-fuse"]
        runners = {name: partial(runner, blobs) for name, runner in ({EAGER: eager} | engines).items()}
        seconds = race(runners, rounds=2 if smoke else 5, warm_up=5, calls=5, pause=0)
        errors = {name: f"{np.abs(runner()['sigmoid-fuse'] - truth).max():.0e}" for name, runner in runners.items()}
        title = f"HED, batch {batch} of {size[0]}x{size[1]}, from host arrays to host arrays"
        ratios(title, seconds, EAGER, Largest_error=errors)
