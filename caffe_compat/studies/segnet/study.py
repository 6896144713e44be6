"""Trains and scores the networks of the paper's two tables."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch
from torch.nn import functional

from caffe_compat.converters.weights.fitting import apply_weights
from caffe_compat.converters.weights.formats import read_weights, write_weights
from caffe_compat.converters.weights.stored import Weights
from caffe_compat.data.scenes import Scene
from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.evaluation import score_labels
from caffe_compat.inference.detector import Detector
from caffe_compat.inference.frame_model import names_a_folder
from caffe_compat.media import Array
from caffe_compat.media.images import read_map
from caffe_compat.models import ModelSource
from caffe_compat.net import Net, laid_out
from caffe_compat.schema.definition import Definition, read_definition
from caffe_compat.studies.narrowing import fit_narrow_encoder
from caffe_compat.studies.results import Scores, record_settings, write_scores
from caffe_compat.studies.scheduler import Task, run_tasks
from caffe_compat.studies.segnet.arrays import InMemoryFeed, labelled_scenes, load_array, write_arrays
from caffe_compat.studies.segnet.runs import DataSet, Run
from caffe_compat.training.class_weights import median_frequency_weights
from caffe_compat.training.nets import apply_changes
from caffe_compat.training.processes import training_device
from caffe_compat.training.settings import RunSettings, overridden, read_settings
from caffe_compat.training.solver import Solver

BATCH_SIZE = 6
_FITTING_PICTURES = 16


class _InMemorySolver(Solver):
    def __init__(self, settings: RunSettings, feed: InMemoryFeed) -> None:
        self._given_feed = feed
        super().__init__(settings)

    def _feed(self, number: int, workers: int) -> InMemoryFeed:
        return self._given_feed


@dataclass(frozen=True)
class Study:
    """The settings that all runs share. `folder` gets their inputs, weights and scores."""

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

    def run(self, runs: Sequence[Run], jobs: int) -> None:
        """Check the data and the folder, then train and score the runs that have no scores yet."""
        datasets = list(dict.fromkeys(run.data for run in runs))
        for data in datasets:
            for split in data.splits:
                labelled_scenes(data.source, split)
        settings: dict[str, object] = {data.name: data for data in datasets}
        settings["study"] = replace(self, folder=Path(), device=None, imagenet=None)
        record_settings(self.folder, settings | ({"imagenet": self.imagenet.name} if self.imagenet else {}))
        run_tasks(self._tasks(datasets, runs), jobs)

    def _tasks(self, datasets: Sequence[DataSet], runs: Sequence[Run]) -> Iterator[Task]:
        inputs = []
        for data in datasets:
            for split in data.splits:
                inputs.append(path := self.arrays_file(data, split))
                yield Task(path, partial(self.compute_inputs, data, split))
        if self.imagenet:
            yield Task(self.encoder_file, partial(self.fit_encoder, datasets[0]), inputs)
            inputs = [*inputs, self.encoder_file]
        for run in runs:
            earlier = [self.scores_file(run.earlier)] if run.earlier else []
            yield Task(self.scores_file(run), partial(self.train_and_score, run), [*inputs, *earlier])

    @property
    def encoder_file(self) -> Path:
        """The weights that Table 2 starts from."""
        assert self.imagenet is not None
        return self.folder / "narrow_vgg16.safetensors" if self.network == "segnet/narrow" else self.imagenet

    def arrays_file(self, data: DataSet, split: str) -> Path:
        return self.folder / data.name / f"{split}.npz"

    def weights_file(self, run: Run) -> Path:
        return self.folder / run.data.name / f"{run.name}.caffemodel"

    def scores_file(self, run: Run) -> Path:
        return self.weights_file(run).with_suffix(".json")

    def compute_inputs(self, data: DataSet, split: str) -> None:
        """Write the pictures, labels, flow and maps of one split to its `arrays_file`."""
        edges = _detector(self.edges, None, self.device)
        write_arrays(self.arrays_file(data, split), labelled_scenes(data.source, split), edges, self._motion(data))

    def _motion(self, data: DataSet) -> Callable[[Scene], Array]:
        if names_a_folder(self.boundaries):
            return lambda scene: read_map(Path(self.boundaries, data.name, f"{scene.name}.png"))
        detector = _detector(self.boundaries, self.boundary_weights, self.device)
        return lambda scene: detector(scene.image, scene.next_image, scene.previous_image)

    def fit_encoder(self, data: DataSet) -> None:
        """Write `encoder_file`: VGG-16 narrowed on the training pictures. Weights of our own are used as they are."""
        assert self.imagenet is not None
        weights, net = read_weights(self.imagenet), self._deploy(data).proto
        if weights.imagenet_layer:
            pictures = load_array(self.arrays_file(data, data.splits[0]), "data", shrink=self.shrink)
            sample = {"data": pictures[:: -(-len(pictures) // _FITTING_PICTURES)]}
            (batch,) = InMemoryFeed(sample, net.model_info, _FITTING_PICTURES).in_order()
            widths = {layer.name: layer.convolution_param.num_output for layer in net.layer}
            weights = fit_narrow_encoder(weights, widths, batch["data"])
        write_weights(self.encoder_file, weights)

    def _deploy(self, data: DataSet) -> Definition:
        definition = read_definition(ModelSource.find(self.network).path)
        apply_changes([definition], [_class_count_change(data)])
        return definition

    def _feed(self, run: Run, split: str, device: torch.device) -> InMemoryFeed:
        path = self.arrays_file(run.data, split)
        arrays = {name: load_array(path, name, device, self.shrink) for name in ("data", *run.stages, "label")}
        return InMemoryFeed(arrays, self._deploy(run.data).proto.model_info, BATCH_SIZE, run.seed)

    def _solver(self, run: Run) -> Solver:
        data = run.data
        weights = _class_weights(self.arrays_file(data, data.splits[0]), len(data.classes))
        changes = [
            _class_count_change(data),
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
        return _InMemorySolver(replace(settings, device=self.device), self._feed(run, data.splits[0], device))

    def train_and_score(self, run: Run) -> None:
        """Train one network, and score it on the data set's other split."""
        with located(f"{run.data.name}/{run.name}"):
            solver = self._solver(run)
            if run.table == 2:
                earlier = read_weights(self.weights_file(run.earlier)) if run.earlier else False
                fit = apply_weights(solver.net, read_weights(self.encoder_file), True, widen=earlier)
                if fit.mismatched or not fit.loaded:
                    raise CaffeCompatError(f"{self.imagenet} does not fit {self.network}: {fit}")
            solver.solve()
            weights = solver.result()
            scores = self._score(run, weights, solver.device)
            write_weights(self.weights_file(run), weights)
            write_scores(self.scores_file(run), {**scores, "iterations": solver.iter, "loss": solver.journal.loss})

    @torch.no_grad()
    def _score(self, run: Run, weights: Weights, device: torch.device) -> Scores:
        net = Net(self._deploy(run.data), stages=run.stages, fill=False)
        apply_weights(net, weights)
        net.to(device)
        feed = self._feed(run, run.data.splits[1], device)
        batches = (laid_out({name: batch[name] for name in net.inputs}) for batch in feed.in_order())
        truth = load_array(self.arrays_file(run.data, run.data.splits[1]), "label")[:, 0].numpy()
        scores = (functional.interpolate(net(batch)["prob"], truth.shape[1:], mode="bilinear") for batch in batches)
        found = torch.cat([each.max(1).indices.byte() for each in scores]).cpu().numpy()
        return score_labels(found, truth, classes=run.data.classes).summary()


def _class_count_change(data: DataSet) -> str:
    return f"score.convolution_param.num_output={len(data.classes)}"


@cache
def _detector(model: str, weights: Path | None, device: str | None) -> Detector:
    return Detector(model, weights, device)


@cache
def _class_weights(arrays: Path, classes: int) -> list[float]:
    labels = load_array(arrays, "label").numpy()
    return [float(weight) for weight in median_frequency_weights(labels, classes)]
