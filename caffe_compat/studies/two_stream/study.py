"""Trains and scores the networks of the thesis's tables."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from caffe_compat.converters.weights.formats import write_weights
from caffe_compat.converters.weights.stored import Weights
from caffe_compat.data.scene_source import SceneSource
from caffe_compat.data.scenes import Scene
from caffe_compat.errors import located
from caffe_compat.files import write_text
from caffe_compat.inference.detector import Detector
from caffe_compat.inference.scoring import score_model
from caffe_compat.media import Flow
from caffe_compat.media.flow import DIS_METHODS
from caffe_compat.media.images import read_image, write_image
from caffe_compat.models import ModelSource
from caffe_compat.schema.messages import Message, pb
from caffe_compat.studies.results import record_settings, write_scores
from caffe_compat.studies.scheduler import Task, run_tasks
from caffe_compat.studies.two_stream.figure import figure
from caffe_compat.studies.two_stream.runs import FLOWMB, FOREST, HED, Cell, Data, Lesson, Plan, Training
from caffe_compat.training.run import train
from caffe_compat.training.settings import overridden, read_settings

_VIDEO_SHARE = 0.2
_VIDEO_SCALES = {"min": 0.6, "max": 1.3}


@dataclass(frozen=True)
class Study:
    """The settings that all trainings share. `folder` gets a subfolder for each, with its weights and scores."""

    plan: Plan
    folder: Path
    width: float
    hed: Path | None
    """HED's weights, if the networks take them as they are."""
    iterations: int
    crop: int
    seed: int = 1
    device: str | None = None
    batch: int = 10

    def run(
        self,
        networks: Mapping[str, object],
        starts: Mapping[str, Callable[[], Weights]],
        trainings: Sequence[Training],
        cells: Sequence[Cell],
        jobs: int,
    ) -> None:
        """Check the data and the folder, write `networks` under their file names, and train and score what is left.

        `starts` make the weights that need no training. The cells are finished in their order, as far as may be.
        """
        used = {source for training in trainings for source in _sources(training)}
        for data, flow in used | {(cell.test, cell.flow) for cell in cells}:
            _source(data, flow)
        record_settings(self.folder, {"study": replace(self, folder=Path(), device=None)})
        for name, network in networks.items():
            write_text(self.folder / name, str(network))
        by_name = {training.name: training for training in trainings}

        def tasks_for(name: str) -> Iterator[Task]:
            result = self.weights_file(name)
            if name in starts:
                yield Task(result, partial(_write_start, result, starts[name]))
            elif (training := by_name.get(name)) and not result.exists():
                flows = [task for source in _sources(training) for task in self._flow_tasks(*source, jobs)]
                yield from flows
                for _, start in training.starts:
                    yield from tasks_for(start)
                needs = [*(task.result for task in flows), *(self.weights_file(start) for _, start in training.starts)]
                yield Task(result, partial(self._train, training, jobs), needs)

        # Scoring is short, so it fills the gaps that a table's trainings leave.
        tasks: list[Task] = []
        for table in dict.fromkeys(cell.table for cell in cells):
            left = [cell for cell in cells if cell.table == table and not self.scores_file(cell).exists()]
            tasks += (task for cell in left for task in tasks_for(cell.training))
            for cell in left:
                work = partial(self._score, cell, by_name.get(cell.training))
                tasks.append(Task(self.scores_file(cell), work, [self.weights_file(cell.training)]))
        run_tasks(tasks, jobs)

    def weights_file(self, name: str) -> Path:
        return self.hed if name == HED and self.hed else (self.folder / name / "model.caffemodel").absolute()

    def _flow_tasks(self, data: Data, flow: str, jobs: int) -> Iterator[Task]:
        """They fill the cache of flow, which trainings that run side by side would each do for themselves."""
        for part in range(jobs if flow in DIS_METHODS else 0):
            done = self.folder / "flow" / f"{data}, {flow}, {part + 1} of {jobs}"
            yield Task(done, partial(_estimate_flow, data, flow, slice(part, None, jobs), done))

    def _solver(self, training: Training) -> Message:
        """AdamW, with a cosine for each lesson: the thesis's SGD would need tens of thousands of steps."""
        lessons = [
            {"name": f"lesson{number}", "solver": {"set": _data_changes(lesson, "objects" in training.stages)}}
            for number, lesson in enumerate(training.lessons, 1)
        ]
        batch, crop = self.batch * training.crop_divisor**2, self.crop // training.crop_divisor
        changes = ["hold_out=0", "source=", "split=", f"batch_size={batch}"]
        changes = [*(f"scene_data_param.{each}" for each in changes), f"augment_param.crop_size={crop}"]
        return pb.SolverParameter(
            net=f"../{training.network}.prototxt",
            train_state={"stage": training.stages},
            set=[f"train_scenes.{change}" for change in changes],
            weights=[f"{prefix}={self.weights_file(name)}".removeprefix("=") for prefix, name in training.starts],
            freeze=training.freeze,
            graduated_dsn=not training.is_fusion,
            type="AdamW",
            base_lr=3e-5 if self.hed else min(2.5e-4 / self.width, 3e-3),
            momentum2=0.99,
            weight_decay=0.05,
            clip_gradients=1,
            lr_policy="cosine",
            warmup_share=0.07,
            max_iter=max(1, round(self.iterations * training.length / len(lessons))),
            random_seed=self.seed + training.repeat,
            display=50,
            average_loss=50,
            curriculum=lessons,
        )

    def _train(self, training: Training, jobs: int) -> None:
        result = self.weights_file(training.name)
        write_text(solver := result.with_name("solver.prototxt"), str(self._solver(training)))
        precision, workers = "exact" if self.device == "cpu" else "fast", None if jobs == 1 else 0
        prefix = str(result.with_suffix(""))
        with located(training.name):
            settings = overridden(read_settings(solver), snapshot_prefix=prefix, workers=workers, precision=precision)
            train(replace(settings, device=self.device), resume=True)

    def scores_file(self, cell: Cell) -> Path:
        number = [*self.plan.motion_tests, *self.plan.object_tests].index(cell.test)
        return self.folder / cell.training / f"{number}_{cell.test.name}.json"

    def _detector(self, cell: Cell, training: Training | None) -> Detector:
        if cell.training == FLOWMB:
            model = ModelSource.find(FLOWMB)
        elif cell.training == FOREST:
            model = ModelSource.find("forest/motion", self.plan.forest)
        else:
            network, stages = (training.network, training.stages) if training else ("spatial", ())
            weights = self.weights_file(cell.training)
            model = ModelSource.find(self.folder / f"{network}.prototxt", weights, stages=stages)
        return Detector(model, device=self.device, flow=cell.test.flow(cell.flow) if cell.flow else None)

    def draw(self, data: Data, flow: str, trainings: Sequence[Training]) -> None:
        """Write figure.png for a data set's first scene, from a spatial stream, a dynamic one and their fusion."""
        if (path := self.folder / "figure.png").exists():
            return
        source = _source(data, flow)
        source.keep_usable(["MOTION_BOUNDARIES"], ["flow"])
        scene = source.scenes[0]
        detectors = (self._detector(Cell("", "", each.name, data, ""), each) for each in trainings)
        write_image(path, figure(scene, _forward_flow(source, scene), *detectors))

    def _score(self, cell: Cell, training: Training | None) -> None:
        detector = self._detector(cell, training)
        scores = score_model(detector, cell.test.source, split=cell.test.split, target=cell.target)
        write_scores(self.scores_file(cell), scores.summary())


def _write_start(path: Path, make: Callable[[], Weights]) -> None:
    write_weights(path, make())


def _estimate_flow(data: Data, flow: str, part: slice, done: Path) -> None:
    source = _source(data, flow)
    for scene in source.scenes[part]:
        if scene.next_image:
            _forward_flow(source, scene)
    write_text(done, "")


def _forward_flow(source: SceneSource, scene: Scene) -> Flow:
    following = (scene.next_image, partial(read_image, scene.next_image)) if scene.next_image else None
    return source.forward_flow(scene, (scene.image, partial(read_image, scene.image)), following)


def _sources(training: Training) -> list[tuple[Data, str]]:
    return [(data, lesson.flow) for lesson in training.lessons for data in (lesson.data, lesson.video) if data]


def _data_changes(lesson: Lesson, objects: bool) -> list[str]:
    """What makes the training data layer read a lesson."""

    def block(data: Data, **settings: Any) -> str:
        place = {"source": str(Path(data.source).absolute()), "split": data.split}
        source = pb.SceneSource(**place, flow=(lesson.flow and data.flow(lesson.flow)) or None, **settings)
        return f"{{ {text_format.MessageToString(source, as_one_line=True)} }}"

    mix = [block(lesson.data, weight=1 - _VIDEO_SHARE)]
    if lesson.video:
        mix.append(block(lesson.video, weight=_VIDEO_SHARE, augment_param={"scale": _VIDEO_SCALES}))
    changes = [f"mix=[{', '.join(mix)}]"]
    if objects and not any(scene.objects for scene in _source(lesson.data).scenes):
        changes.append("flow_as_objects=true")
    return [f"train_scenes.scene_data_param.{change}" for change in changes]


def _source(data: Data, flow: str = "") -> SceneSource:
    settings = pb.SceneSource(source=data.source, split=data.split, flow=flow and data.flow(flow))
    return SceneSource(settings, ["flow"], "dis")
