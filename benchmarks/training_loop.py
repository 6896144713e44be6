"""A training step of `edges` and `two-stream`, with reading and augmenting, beside a plain PyTorch loop without."""

import os
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn

from benchmarks.timing import ROOT, race, ratios, shared
from caffe_compat.allocation import keep_between_iterations
from caffe_compat.data.synthetic.scenes import Synthesizer, write_scenes
from caffe_compat.layers.cpu_convolution import has_bf16
from caffe_compat.net import Net, Step
from caffe_compat.training.settings import read_settings
from caffe_compat.training.solver import Solver

PLAIN = "plain PyTorch loop"
_FIXED = "*.batch_norm_param.use_global_stats=true"
# The solver, its data layer, and further settings.
CASES = {
    "edges": ("edges", "bsds", ["bsds.scene_data_param.mix="]),
    "edges, statistics fixed": (
        "edges",
        "bsds",
        ["bsds.scene_data_param.mix=", _FIXED, f"weights={ROOT}/weights/edges.caffemodel"],
    ),
    "two-stream": ("two_stream", "scenes", ["curriculum=", "max_iter: 1000"]),
}


def _stock_module(step: Step) -> nn.Module:
    """torch's own module for a layer with weights. A BatchNorm2d does the work of the Scale after it."""
    layer, channels = step.layer, step.bottom_shapes[0][1]
    match layer.spec.type:
        case "Convolution":
            window = layer.window
            settings = (
                window.kernel,
                window.stride,
                window.before,
                window.dilation,
                layer.groups,
                len(layer.blobs) > 1,
            )
            return nn.Conv2d(channels, layer.outputs, *settings)
        case "BatchNorm":
            return nn.BatchNorm2d(channels).train(layer.uses_batch())
        case "Scale":
            return nn.Identity()
    return layer


def plain_loop(solver: Solver, batches: int) -> Callable[[], None]:
    """The same network in stock modules, channels-last and in bf16, on batches that are already in memory."""
    net = Net(solver.net.definition, phase=None, input_shapes=solver.net.inputs)
    steps = [step for step in net.steps if not step.is_input]
    modules = nn.ModuleList(map(_stock_module, steps)).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW([each for each in modules.parameters() if each.requires_grad], 1e-4)
    data = cycle([next(solver.feed) for _ in range(batches)])

    def step() -> None:
        blobs = {name: blob.float().contiguous(memory_format=torch.channels_last) for name, blob in next(data).items()}
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16()):
            for each, module in zip(steps, modules, strict=True):
                tops = module(*(blobs[name] for name in each.bottoms))
                blobs.update(zip(each.tops, tops if isinstance(tops, tuple) else (tops,), strict=True))
        optimizer.zero_grad()
        sum(blobs[each.tops[0]].sum() for each in steps if any(each.loss_weights)).backward()
        optimizer.step()

    return step


def run(smoke: bool) -> None:
    keep_between_iterations()
    with tempfile.TemporaryDirectory() as folder:
        list(
            write_scenes(Synthesizer(size=(48, 64) if smoke else (320, 448)), Path(folder), 2 if smoke else 12, jobs=1)
        )
        data = {"BSDS": str(shared("data/BSDS500")), "DAVIS": str(shared("data/DAVIS")), "SCENES": folder}
        for title, (name, layer, changes) in CASES.items():
            sizes = [f"{layer}.scene_data_param.crop_sizes=", *[f"{layer}.augment_param.crop_size=48"] * smoke]
            with patch.dict(os.environ, data):
                settings = read_settings(name, ["display: 0 snapshot: 0", *changes, *sizes])
                solver = Solver(replace(settings, device="cpu"))
            with closing(solver):
                runners = {PLAIN: plain_loop(solver, 1 if smoke else 3), "caffe-compat": solver.step}
                seconds = race(runners, 1 if smoke else 3, warm_up=1 if smoke else 3, calls=1 if smoke else 4, pause=0)
            ratios(f"One step of {title}", seconds, PLAIN)
