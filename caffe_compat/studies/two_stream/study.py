"""Trains and scores the networks of the thesis's tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from caffe_compat.data.scene_source import SceneSource
from caffe_compat.errors import located
from caffe_compat.files import write_text
from caffe_compat.inference.detector import Detector
from caffe_compat.inference.scoring import score_model
from caffe_compat.models import ModelSource
from caffe_compat.schema.messages import Message, pb
from caffe_compat.studies.results import record_settings, write_scores
from caffe_compat.studies.scheduler import Task, run_tasks
from caffe_compat.studies.two_stream.runs import FLOWMB, FOREST, HED, Cell, Data, Plan, Training
from caffe_compat.training.run import train
from caffe_compat.training.settings import overridden, read_settings


@dataclass(frozen=True)
class Study:
    """The settings that all trainings share. `folder` gets a subfolder for each, with its weights and scores."""

    plan: Plan
    folder: Path
    width: float
    hed: Path | None
    iterations: int
    crop: int
    seed: int = 1
    device: str | None = None

    def run(
        self, networks: Mapping[str, object], trainings: Sequence[Training], cells: Sequence[Cell], jobs: int
    ) -> None:
        """Check the data and the folder, write `networks` under their file names, and train and score what is left."""
        lessons = {lesson for training in trainings for lesson in training.lessons}
        for data, flow in lessons | {(cell.test, cell.flow) for cell in cells}:
            _source(data, flow)
        record_settings(self.folder, {"study": replace(self, folder=Path(), device=None)})
        for name, network in networks.items():
            write_text(self.folder / name, str(network))
        tasks, by_name = [], {training.name: training for training in trainings}
        for name, training in by_name.items():
            needs = [self.weights_file(start) for _, start in training.starts]
            tasks.append(Task(self.weights_file(name), partial(self._train, training, jobs), needs))
        for cell in cells:
            work = partial(self._score, cell, by_name.get(cell.training))
            tasks.append(Task(self.scores_file(cell), work, [self.weights_file(cell.training)]))
        run_tasks(tasks, jobs)

    def weights_file(self, name: str) -> Path:
        return self.hed if name == HED and self.hed else (self.folder / name / "model.caffemodel").absolute()

    def _solver(self, training: Training) -> Message:
        """Adam, with a cosine for each lesson: the thesis's SGD would need tens of thousands of steps."""
        lessons = []
        for number, (data, flow) in enumerate(training.lessons, 1):
            lesson: dict[str, Any] = {"name": f"lesson{number}", "source": str(Path(data.source).absolute())}
            lesson |= {"split": data.split} | ({"flow": data.flow(flow)} if flow else {})
            if "objects" in training.stages and not any(scene.objects for scene in _source(data).scenes):
                lesson["solver"] = {"set": ["train_scenes.scene_data_param.flow_as_objects=true"]}
            lessons.append(lesson)
        changes = ("scene_data_param.hold_out=0", f"augment_param.crop_size={self.crop}")
        return pb.SolverParameter(
            net=f"../{training.network}.prototxt",
            train_state={"stage": training.stages},
            set=[f"train_scenes.{change}" for change in changes],
            weights=[f"{prefix}={self.weights_file(name)}".removeprefix("=") for prefix, name in training.starts],
            freeze=training.freeze,
            graduated_dsn=not training.freeze,
            type="Adam",
            base_lr=3e-5 if self.hed else min(2.5e-4 / self.width, 3e-3),
            momentum=0.9,
            lr_policy="cosine",
            warmup_share=0.05,
            max_iter=max(1, round(self.iterations * training.length / len(lessons))),
            random_seed=self.seed,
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

    def _score(self, cell: Cell, training: Training | None) -> None:
        if cell.training == FLOWMB:
            model = ModelSource.find(FLOWMB)
        elif cell.training == FOREST:
            model = ModelSource.find("forest/motion", self.plan.forest)
        else:
            network, stages = (training.network, training.stages) if training else ("spatial", ())
            weights = self.weights_file(cell.training)
            model = ModelSource.find(self.folder / f"{network}.prototxt", weights, stages=stages)
        detector = Detector(model, device=self.device, flow=cell.test.flow(cell.flow) if cell.flow else None)
        scores = score_model(detector, cell.test.source, split=cell.test.split, target=cell.target)
        write_scores(self.scores_file(cell), scores.summary())


def _source(data: Data, flow: str = "") -> SceneSource:
    settings = pb.SceneSource(source=data.source, split=data.split, flow=flow and data.flow(flow))
    return SceneSource(settings, ["flow"], "dis")
