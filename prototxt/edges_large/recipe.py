"""`python -m caffe_compat.prototxt.edges_large.recipe BSDS500 WORK` trains the head of `edges-large`.

The encoder is frozen, so it runs once on a few views of each picture, and the head learns from the stored features.
WORK gets those, 5 MB a view, and edges-large.caffemodel. Running it again reuses the features.
"""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import typer
from torch import Tensor
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel

from caffe_compat import load
from caffe_compat.allocation import keep_between_iterations
from caffe_compat.converters.weights.fitting import weights_of
from caffe_compat.converters.weights.formats import write_weights
from caffe_compat.data.layouts import read_scenes
from caffe_compat.data.truth import read_annotated
from caffe_compat.files import atomic_path
from caffe_compat.inference.engine import open_engine
from caffe_compat.media import Array
from caffe_compat.media.images import read_image
from caffe_compat.models import ModelSource
from caffe_compat.net import laid_out
from caffe_compat.prototxt.blocks import IMAGENET_INPUT
from caffe_compat.prototxt.edges_large.write import FEATURES
from caffe_compat.training.nets import move

logger = logging.getLogger(__name__)

BATCH, CROP, RATE, DECAY, OFFSET_RATE = 8, 160, 4e-3, 0.05, 40
# The label is the mean of the annotators' lines, each spread like a Gaussian of this deviation.
SPREAD = 1.2
# Distances to the lines are stored in these parts of a pixel.
_SUBPIXELS = 16
_GRID = 16
_MEAN, _SCALE = (torch.tensor(IMAGENET_INPUT[name])[:, None, None] for name in ("mean", "scale"))

View = dict[str, Any]


def view_of(picture: Array, distances: list[Array], number: int, rng: np.random.Generator) -> View:
    """Odd views are mirrored. From the third on they are also scaled, turned and recoloured."""
    (height, width), step = picture.shape[:2], -1 if number % 2 else 1
    picture, distances = picture[:, ::step].copy(), [each[:, ::step].copy() for each in distances]
    known: Array = np.ones((height, width), np.uint8)
    if number > 1:
        scale = math.exp(rng.uniform(math.log(0.7), math.log(1.35)))
        angle = rng.uniform(-20, 20) * (rng.random() < 0.7) + (90 * rng.integers(1, 4) if number in (4, 7) else 0)
        centre = ((width - 1) / 2, (height - 1) / 2)
        frame = np.array([height, width] if round(angle / 90) % 2 else [width, height])
        matrix, size = cv2.getRotationMatrix2D(centre, angle, scale), np.minimum(frame * scale, frame).astype(int)
        matrix[:, 2] += (size - 1) / 2 - centre + rng.uniform(-0.5, 0.5, 2) * (frame * scale - size)

        def warped(plane: Array, flags: int, border: int = cv2.BORDER_REFLECT_101) -> Array:
            return cv2.warpAffine(plane, matrix, size.tolist(), flags=flags, borderMode=border)

        distances = [warped(each, cv2.INTER_LINEAR) * scale for each in distances]
        known, colours = warped(known, cv2.INTER_NEAREST, cv2.BORDER_CONSTANT), warped(picture, cv2.INTER_CUBIC)
        grey = colours.mean(2, keepdims=True)
        colours = (grey + (colours - grey) * rng.uniform(0.4, 1.4) - 128) * rng.uniform(0.7, 1.3) + 128
        picture = ((colours + rng.normal(0, 12)) * rng.uniform(0.87, 1.13, 3)).clip(0, 255).astype(np.uint8)
    stored = (np.stack(distances) * _SUBPIXELS).round().clip(0, 255).astype(np.uint8)
    return {"picture": torch.tensor(picture), "known": torch.tensor(known), "distances": torch.tensor(stored)}


def _prepared(picture: Tensor) -> Tensor:
    return (picture.permute(2, 0, 1) - _MEAN) * _SCALE


def stored_views(bsds: Path, split: str, folder: Path, count: int, device: str | None) -> Iterator[View]:
    """Each with the encoder's features as bytes, (H, W, C), and each channel's lowest value and step."""
    engine, scenes = None, read_scenes(bsds, split)
    for number in range(count):
        for index, scene in enumerate(scenes):
            if not (path := folder / f"{scene.name}_{number}.pt").exists():
                engine = engine or open_engine(ModelSource.find("edges-large"), list(FEATURES), device)
                blank = (read_annotated(scene.objects).annotators == 0).astype(np.uint8)
                distances = [cv2.distanceTransform(each, cv2.DIST_L2, 5) for each in blank]
                view = view_of(read_image(scene.image), distances, number, np.random.default_rng([number, index]))
                for name, blob in engine({"data": _prepared(view["picture"])[None].numpy()}).items():
                    values = torch.from_numpy(blob[0]).permute(1, 2, 0).contiguous()
                    low = values.amin((0, 1))
                    step = (values.amax((0, 1)) - low) / 255 + 1e-8
                    view[name] = ((values - low) / step).round().byte(), low, step
                with atomic_path(path) as draft:
                    torch.save(view, draft)
            yield torch.load(path, mmap=True)
        logger.info("Features of view %d of %d", number + 1, count)


def sample(view: View, side: int, rng: np.random.Generator) -> dict[str, Tensor]:
    """A crop that starts on the coarsest feature's grid. Those at the borders are drawn more often."""
    lasts = [(length - side) // _GRID for length in view["known"].shape]
    top, left = (_GRID * int(np.clip(rng.integers(-2, last + 3), 0, last)) for last in lasts)

    def at_stride(stride: int) -> tuple[slice, ...]:
        return tuple(slice(start // stride, -(-(start + side) // stride)) for start in (top, left))

    lines = (view["distances"][:, *at_stride(1)] / (_SUBPIXELS * SPREAD)).square().mul(-0.5).exp()
    blobs = {"data": _prepared(view["picture"][at_stride(1)]), "known": view["known"][at_stride(1)][None]}
    for level, name in enumerate(FEATURES):
        values, low, step = view[name]
        blobs[name] = torch.addcmul(low, values[at_stride(2 << level)], step).bfloat16().permute(2, 0, 1)
    return blobs | {"label": lines.mean(0, keepdim=True)}


def main(bsds: Path, work: Path, split: str = "train+val", views: int = 8, iterations: int = 3500) -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    keep_between_iterations()
    torch.manual_seed(0)
    rng, stored = np.random.default_rng(0), list(stored_views(bsds, split, work / "features", views, None))
    net = load(Path(__file__).with_name("head.prototxt"), phase="train")
    move(net, torch.device("cpu"))
    blobs = [blob for blob in net.parameters() if blob.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [blob for blob in blobs if (blob.ndim > 1) == decays], "weight_decay": DECAY * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, RATE, (0.9, 0.99))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / (0.04 * iterations), (1 + math.cos(math.pi * done / iterations)) / 2)
    )
    # Annotators differ in how much they draw. An offset for each picture takes that up, so the head need not learn it.
    offsets = torch.zeros(len(stored) // views, requires_grad=True)
    offset_optimizer, average = torch.optim.SGD([offsets], OFFSET_RATE), AveragedModel(net)
    remainders = np.array([view["known"].shape for view in stored]) % _GRID
    for iteration in range(1, iterations + 1):
        # A crop reaches a view's far border only if its side leaves the same remainder. Unless the head sees the
        # features there, it draws a frame.
        spare = rng.choice(remainders[rng.integers(len(stored))])
        reaching = np.flatnonzero((remainders == spare).any(1))
        chosen = np.concatenate([rng.choice(reaching, BATCH // 2), rng.integers(len(stored), size=BATCH // 2)])
        samples = [sample(stored[index], CROP + spare, rng) for index in chosen]
        batch = laid_out({name: torch.stack([each[name] for each in samples]) for name in samples[0]})
        label, known = batch.pop("label"), batch.pop("known")
        with torch.autocast("cpu", torch.bfloat16):
            logits = net.run(batch)["logits"]
        logits = logits.float() + (offsets - offsets.mean())[chosen % len(offsets), None, None, None]
        loss = functional.binary_cross_entropy_with_logits(logits, label, known.float())
        loss.backward()  # type: ignore[no-untyped-call, unused-ignore]
        for each in (optimizer, offset_optimizer):
            each.step()
            each.zero_grad()
        schedule.step()
        if iteration >= 0.75 * iterations:
            average.update_parameters(net)
        if iteration % 200 == 0:
            logger.info("Iteration %d, loss %.4f", iteration, loss.item())
    net.load_state_dict(average.module.state_dict())
    write_weights(work / "edges-large.caffemodel", weights_of(net), "edges-large")


if __name__ == "__main__":
    typer.run(main)
