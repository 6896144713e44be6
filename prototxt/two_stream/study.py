"""Trains and scores the networks of a plan, several at a time. Whatever is finished is kept, so a study resumes."""

import json
import logging
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

from caffe_compat.data.scene_source import SceneSource
from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.files import read_text, write_text
from caffe_compat.inference.detector import Detector
from caffe_compat.inference.scoring import Target, score_model
from caffe_compat.models import ModelSource
from caffe_compat.prototxt.draft import message_text
from caffe_compat.prototxt.studies import worker_pool
from caffe_compat.prototxt.two_stream import networks
from caffe_compat.prototxt.two_stream.experiments import FLOWMB, FOREST, HED, Cell, Data, Plan, Training
from caffe_compat.schema.messages import pb

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Study:
    plan: Plan
    folder: Path
    width: float
    hed: Path | None
    iterations: int
    crop: int
    seed: int = 1
    device: str | None = None

    def prepare(self) -> None:
        """Write the networks, and make sure that the data is there and that the folder holds no other study."""
        record, described = self.folder / "study.txt", f"{replace(self, folder=Path(), device=None)}\n"
        if record.exists() and read_text(record) != described:
            raise CaffeCompatError(f"{self.folder}: holds a study with other settings; choose a new folder")
        lessons = {lesson for training in self.plan.trainings() for lesson in training.lessons}
        for data, flow in lessons | {(cell.test, cell.flow) for cell in self.plan.cells()}:
            _source(data, flow)
        write_text(record, described)
        build = networks.Build(self.width, like_hed=self.hed is not None)
        write_text(self.folder / "spatial.prototxt", str(networks.stream("data", build)))
        for encoding in ("flow", "rgbflow"):
            write_text(self.folder / f"dynamic_{encoding}.prototxt", str(networks.stream(encoding, build)))
            write_text(self.folder / f"fusion_{encoding}.prototxt", str(networks.fusion(encoding, build)))

    def weights(self, name: str) -> Path:
        return self.hed if name == HED and self.hed else (self.folder / name / "model.caffemodel").absolute()

    def solver(self, training: Training) -> str:
        """Adam, with a cosine for each lesson: the thesis's SGD would need tens of thousands of steps."""
        objects, fuses = "objects" in training.stages, training.network.startswith("fusion")
        lessons = []
        for number, (data, flow) in enumerate(training.lessons, 1):
            lesson: dict[str, Any] = {"name": f"lesson{number}", "source": str(Path(data.source).absolute())}
            lesson |= {"split": data.split} | ({"flow": data.flow(flow)} if flow else {})
            if objects and not any(scene.objects for scene in _source(data).scenes):
                lesson["solver"] = {"set": ["train_scenes.scene_data_param.flow_as_objects=true"]}
            lessons.append(lesson)
        changes = ("scene_data_param.hold_out=0", f"augment_param.crop_size={self.crop}")
        return message_text(
            pb.SolverParameter,
            net=f"../{training.network}.prototxt",
            train_state={"stage": training.stages},
            set=[f"train_scenes.{change}" for change in changes],
            weights=[f"{prefix}={self.weights(name)}".removeprefix("=") for prefix, name in training.starts],
            freeze=([f"{networks.DYNAMIC}*"] if objects else networks.STREAM_LAYERS) if fuses else [],
            graduated_dsn=not fuses,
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

    def train(self, training: Training, workers: int | None) -> None:
        from caffe_compat.training.run import train
        from caffe_compat.training.settings import overridden, read_settings

        result = self.weights(training.name)
        write_text(solver := result.with_name("solver.prototxt"), self.solver(training))
        precision = "exact" if self.device == "cpu" else "fast"
        fields = {"snapshot_prefix": str(result.with_suffix("")), "workers": workers, "precision": precision}
        with located(training.name):
            settings = overridden(read_settings(solver), (), None, (), **fields)
            train(replace(settings, device=self.device), resume=True)

    def score_file(self, cell: Cell) -> Path:
        return self.folder / cell.training / f"{self._tests.index(cell.test)}_{cell.test.name}.json"

    @property
    def _tests(self) -> list[Data]:
        return [*self.plan.motion_tests, *self.plan.object_tests]

    def score(self, cell: Cell) -> None:
        if cell.training == FLOWMB:
            model = ModelSource.find(FLOWMB)
        elif cell.training == FOREST:
            model = ModelSource.find("forest/motion", self.plan.forest)
        else:
            training = {each.name: each for each in self.plan.trainings()}.get(cell.training)
            network, stages = (training.network, training.stages) if training else ("spatial", ())
            model = ModelSource.find(self.folder / f"{network}.prototxt", self.weights(cell.training), stages=stages)
        detector = Detector(model, device=self.device, flow=cell.test.flow(cell.flow) if cell.flow else None)
        target: Target = "objects" if cell.table == "5.3" else "motion"
        scores = score_model(detector, cell.test.source, split=cell.test.split, target=target)
        write_text(self.score_file(cell), json.dumps(scores.summary(), indent=1))

    def run(self, jobs: int) -> None:
        """Start each task once the weights that it needs exist: motion before objects, and trainings before scores."""
        workers = None if jobs == 1 else 0
        tasks: list[tuple[bool, Path, list[str], Callable[[], None]]] = []
        for each in self.plan.trainings():
            later, needed = "objects" in each.stages and each.name != HED, [name for _, name in each.starts]
            tasks.append((later, self.weights(each.name), needed, partial(self.train, each, workers)))
        for cell in self.plan.cells():
            tasks.append((cell.table == "5.3", self.score_file(cell), [cell.training], partial(self.score, cell)))
        tasks.sort(key=itemgetter(0))
        waiting = {result: (needed, task) for _, result, needed, task in tasks if not result.exists()}
        running: dict[Future[None], Path] = {}
        began = time.monotonic()
        with worker_pool(jobs) as pool:
            while waiting or running:
                unfinished = {*waiting, *running.values()}
                ready = [key for key, task in waiting.items() if unfinished.isdisjoint(map(self.weights, task[0]))]
                for result in ready[: jobs - len(running)]:
                    running[pool.submit(waiting.pop(result)[1])] = result
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    future.result()
                    done = running.pop(future)
                    left = len(waiting) + len(running)
                    log.info("%4.0f s, %d to go: %s/%s", time.monotonic() - began, left, done.parent.name, done.name)


def _source(data: Data, flow: str = "") -> SceneSource:
    settings = pb.SceneSource(source=data.source, split=data.split, flow=flow and data.flow(flow))
    return SceneSource(settings, ["flow"], "dis")
