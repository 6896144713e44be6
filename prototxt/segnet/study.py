"""Trains and scores the networks of the paper's two tables. Whatever is finished is kept, so a study resumes."""

import gc
import json
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from caffe_compat.converters.fitting import apply_weights
from caffe_compat.converters.formats import read_weights, write_weights
from caffe_compat.converters.stored import Weights
from caffe_compat.data.scenes import Scene
from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.evaluation import score_labels
from caffe_compat.files import read_text, write_text
from caffe_compat.inference.detector import Detector
from caffe_compat.inference.frame_model import names_a_folder
from caffe_compat.media import Array
from caffe_compat.media.images import read_map
from caffe_compat.models import ModelSource
from caffe_compat.net import Net, laid_out
from caffe_compat.prototxt.segnet.held import HeldFeed, held, labelled_scenes, write_arrays
from caffe_compat.prototxt.segnet.narrowing import narrowed
from caffe_compat.prototxt.segnet.plan import DataSet, Run
from caffe_compat.schema.definition import Definition, read_definition
from caffe_compat.training.class_weights import median_frequency_weights
from caffe_compat.training.nets import apply_changes
from caffe_compat.training.processes import training_device
from caffe_compat.training.settings import Settings, overridden, read_settings
from caffe_compat.training.solver import Solver

logger = logging.getLogger(__name__)

BATCH_SIZE = 6
_FITTING_PICTURES = 16


class _HeldSolver(Solver):
    def __init__(self, settings: Settings, feed: HeldFeed) -> None:
        self._held = feed
        super().__init__(settings)

    def _feed(self, number: int, workers: int) -> HeldFeed:
        return self._held


@dataclass(frozen=True)
class Study:
    folder: Path
    # A built-in model that has a solver.
    network: str = "segnet/narrow"
    # A model, or a folder with DATASET/SCENE.png.
    boundaries: str = "motion"
    boundary_weights: Path | None = None
    edges: str = "edges"
    imagenet: Path | None = None
    device: str | None = None
    # The networks see pictures this many times smaller. Scores are always taken at full size.
    shrink: int = 1

    def claim_folder(self, datasets: Sequence[DataSet]) -> None:
        """Make sure that the data is there, and that the folder holds no other study."""
        for data in datasets:
            for split in data.splits:
                labelled_scenes(data.source, split)
        records = {f"{data.name}.txt": f"{data}\n" for data in datasets}
        records["study.txt"] = f"{replace(self, folder=Path(), device=None, imagenet=None)}\n"
        if self.imagenet:
            records["imagenet.txt"] = f"{self.imagenet.name}\n"
        if any((self.folder / name).exists() and read_text(self.folder / name) != x for name, x in records.items()):
            raise CaffeCompatError(f"{self.folder}: holds a study with other settings; choose a new folder")
        for name, text in records.items():
            write_text(self.folder / name, text)

    def arrays_file(self, data: DataSet, split: str) -> Path:
        return self.folder / data.name / f"{split}.npz"

    def weights_file(self, run: Run) -> Path:
        return self.folder / run.data.name / f"{run.name}.caffemodel"

    def scores_file(self, run: Run) -> Path:
        return self.weights_file(run).with_suffix(".json")

    def prepare(self, data: DataSet, split: str) -> None:
        """Work out the flow and the maps of one split."""
        if not (path := self.arrays_file(data, split)).exists():
            edges = _detector(self.edges, None, self.device)
            write_arrays(path, labelled_scenes(data.source, split), edges, self._motion(data))

    def _motion(self, data: DataSet) -> Callable[[Scene], Array]:
        if names_a_folder(self.boundaries):
            return lambda scene: read_map(Path(self.boundaries, data.name, f"{scene.name}.png"))
        detector = _detector(self.boundaries, self.boundary_weights, self.device)
        return lambda scene: detector(scene.image, scene.next_image, scene.previous_image)

    def imagenet_start(self, data: DataSet) -> Path:
        """`imagenet`, or for the narrow network what `narrowed` makes of it with the data set's training pictures."""
        assert self.imagenet is not None
        if (path := self.folder / "narrow_vgg16.safetensors").exists():
            return path
        vgg = read_weights(self.imagenet)
        if self.network != "segnet/narrow" or not vgg.imagenet_layer:
            return self.imagenet
        pictures = held(self.arrays_file(data, data.splits[0]), "data", torch.device("cpu"), self.shrink)
        sample = {"data": pictures[:: -(-len(pictures) // _FITTING_PICTURES)]}
        feed = HeldFeed(sample, self._deploy(data).proto.model_info, _FITTING_PICTURES)
        write_weights(path, narrowed(vgg, next(feed.in_order())["data"]))
        return path

    def _deploy(self, data: DataSet) -> Definition:
        definition = read_definition(ModelSource.find(self.network).path)
        apply_changes([definition], [f"score.convolution_param.num_output={len(data.classes)}"])
        return definition

    def _feed(self, run: Run, split: str, device: torch.device) -> HeldFeed:
        path = self.arrays_file(run.data, split)
        arrays = {name: held(path, name, device, self.shrink) for name in ("data", *run.stages, "label")}
        return HeldFeed(arrays, self._deploy(run.data).proto.model_info, BATCH_SIZE, run.seed)

    def solver(self, run: Run) -> Solver:
        gc.collect()  # now, since freeing the last run's CUDA graph would break the recording of this one's
        data = run.data
        weights = _class_weights(self.arrays_file(data, data.splits[0]), len(data.classes))
        changes = [
            f"score.convolution_param.num_output={len(data.classes)}",
            f"loss.loss_param.class_weighting={weights}",
            "loss.loss_param.weight_by_label_freqs=true",
        ]
        settings = overridden(
            read_settings(self.network, changes),
            run.stages,
            max_iter=data.iterations,
            random_seed=run.seed,
            median_frequency_weights=False,
            statistics_iter=min(60, data.iterations),
            precision="fast",
            snapshot=0,
            snapshot_after_train=False,
        )
        device = training_device(settings.proto, self.device)
        return _HeldSolver(replace(settings, device=self.device), self._feed(run, data.splits[0], device))

    def perform(self, run: Run) -> None:
        """Train one network, and score it on the data set's other split."""
        with located(f"{run.data.name}/{run.name}"):
            solver = self.solver(run)
            if run.table == 2:
                earlier = read_weights(self.weights_file(run.earlier)) if run.earlier else False
                fit = apply_weights(solver.net, read_weights(self.imagenet_start(run.data)), True, widen=earlier)
                if fit.mismatched or not fit.loaded:
                    raise CaffeCompatError(f"{self.imagenet} does not fit {self.network}: {fit}")
            solver.solve()
            weights = solver.result()
            scores = self._score(run, weights, solver.device) | {"iterations": solver.iter, "loss": solver.journal.loss}
            write_weights(self.weights_file(run), weights)
            write_text(self.scores_file(run), json.dumps(scores, indent=1))

    @torch.no_grad()
    def _score(self, run: Run, weights: Weights, device: torch.device) -> dict[str, Any]:
        net = Net(self._deploy(run.data), stages=run.stages, fill=False)
        apply_weights(net, weights)
        net.to(device)
        feed = self._feed(run, run.data.splits[1], device)
        batches = (laid_out({name: batch[name] for name in net.inputs}) for batch in feed.in_order())
        truth = held(self.arrays_file(run.data, run.data.splits[1]), "label", torch.device("cpu"))[:, 0].numpy()
        scores = (functional.interpolate(net(batch)["prob"], truth.shape[1:], mode="bilinear") for batch in batches)
        found = torch.cat([each.max(1).indices.byte() for each in scores]).cpu().numpy()
        return score_labels(found, truth, classes=run.data.classes).summary()

    def perform_all(self, runs: Sequence[Run], pool: Executor, jobs: int) -> None:
        """In the order given, as far as each has the earlier run that it needs."""
        waiting = [run for run in runs if not self.scores_file(run).exists()]
        running: dict[Future[None], Run] = {}
        began = time.monotonic()
        while waiting or running:
            ready = [run for run in waiting if run.earlier not in (*waiting, *running.values())]
            for run in ready[: jobs - len(running)]:
                waiting.remove(run)
                running[pool.submit(self.perform, run)] = run
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                future.result()
                run, left = running.pop(future), len(waiting) + len(running)
                logger.info("%4.0f s, %d to go: %s/%s", time.monotonic() - began, left, run.data.name, run.name)


@cache
def _detector(model: str, weights: Path | None, device: str | None) -> Detector:
    return Detector(model, weights, device)


@cache
def _class_weights(arrays: Path, classes: int) -> list[float]:
    labels = held(arrays, "label", torch.device("cpu")).numpy()
    return [float(weight) for weight in median_frequency_weights(labels, classes)]
