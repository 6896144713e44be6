"""HED on a GPU with seeded weights, beside eager PyTorch with its default TF32 convolutions."""

import time
import traceback
from functools import partial

import numpy as np
import torch

from benchmarks.eager import EagerHED
from benchmarks.timing import Unavailable, race, ratios
from caffe_compat.converters.fitting import weights_of
from caffe_compat.converters.loading import build_net
from caffe_compat.inference.engine import open_engine
from caffe_compat.inference.network import calibration
from caffe_compat.models import ModelSource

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
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            truth = eager(blobs)["sigmoid-fuse"]
        runners = {name: partial(runner, blobs) for name, runner in ({EAGER: eager} | engines).items()}
        seconds = race(runners, rounds=2 if smoke else 5, warm_up=5, calls=5, pause=0)
        errors = {name: f"{np.abs(runner()['sigmoid-fuse'] - truth).max():.0e}" for name, runner in runners.items()}
        title = f"HED, batch {batch} of {size[0]}x{size[1]}, from host arrays to host arrays"
        ratios(title, seconds, EAGER, Largest_error=errors)
        _candidates(source, reference, blobs)


def _candidates(source, reference, blobs):
    """For tuning only."""
    from torch.profiler import ProfilerActivity, profile

    from caffe_compat.converters.onnx_metadata import Metadata
    from caffe_compat.inference.engine.torch_engine import TorchEngine
    from caffe_compat.inference.engine.torch_ops import TorchFunctions
    from caffe_compat.rewrites.analysis import analyse
    from caffe_compat.rewrites.pipeline import optimised

    def timed(function):
        function()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            function()
        torch.cuda.synchronize()
        return f"{(time.perf_counter() - start) * 50:.3f} ms"

    host = torch.from_numpy(blobs["data"])
    x, pinned = host.cuda(), host.pin_memory()
    y = reference(x)
    landed = y.cpu().pin_memory()
    print("eager, on device", timed(lambda: reference(x)), "| threads", torch.get_num_threads())
    print("pageable in", timed(host.cuda), "out", timed(y.cpu), "| pin", timed(lambda: pinned.copy_(host)))
    print("numpy pin", timed(lambda: np.copyto(pinned.numpy(), blobs["data"])))
    print("pinned in", timed(lambda: x.copy_(pinned)), "out", timed(lambda: landed.copy_(y)))
    print("unpin", timed(lambda: torch.empty(landed.shape).copy_(landed)), "numpy", timed(landed.numpy().copy))
    analysis = analyse(build_net(source)[0], ["sigmoid-fuse"])
    for name, alignment, fused, portable, tune in (
        ("default", 8, True, True, True),
        ("untuned", 8, True, True, False),
        ("margins", 8, True, False, True),
        ("unaligned", 1, True, True, True),
        ("unfused", 8, False, True, True),
    ):
        try:
            TorchFunctions.alignment, TorchFunctions.fuse_with_cudnn, TorchEngine.tune = alignment, fused, tune
            metadata, start = Metadata(analysis.signature, analysis.locality, "fp16"), time.perf_counter()
            engine = TorchEngine(optimised(analysis.graph, portable), metadata, "cuda:0")
            for _ in range(4):
                engine(blobs)
            setup = time.perf_counter() - start
            (recording,) = engine.replayer.recordings.values()
            whole, replay = timed(partial(engine, blobs)), timed(recording.graph.replay)
            print(f"{name}: whole {whole}, replay {replay}, set-up {setup:.1f} s", flush=True)
            if name in ("default", "unaligned"):
                with profile(activities=[ProfilerActivity.CUDA]) as trace:
                    recording.graph.replay()
                    torch.cuda.synchronize()
                for event in sorted(trace.events(), key=lambda each: each.time_range.start):
                    if event.time_range.elapsed_us() > 4 * len(x) and not event.name.startswith("cuda"):
                        print(f"  {event.time_range.elapsed_us():.0f} {event.name.replace('at::native::', '')[:70]}")
        except Exception:
            traceback.print_exc(limit=-3)
    TorchFunctions.alignment, TorchFunctions.fuse_with_cudnn, TorchEngine.tune = 8, True, True
