"""The data sets, trainings and table cells of the two-stream study."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

HED, FLOWMB, FOREST = "hed", "flowmb", "forest"
NARROWED, DIFFERENCES = "narrowed", "differences"
"""Weights that are made without training: HED at the study's width, and a first layer for raw flow."""
UNTUNED = "untuned"
"""HED at the study's width, to be scored. The start of a training is softened below the scorer's lowest threshold."""


class Data(NamedTuple):
    source: str
    split: str = ""

    @classmethod
    def parse(cls, text: str) -> Data:
        """PATH, or PATH:SPLIT."""
        source, _, split = text.rpartition(":")
        return cls(source, split) if source and not Path(text).exists() else cls(text)

    @property
    def name(self) -> str:
        return Path(self.source).absolute().stem

    def __str__(self) -> str:
        return f"{self.name} {self.split}".strip()

    def flow(self, method: str) -> str:
        """A folder of flow has a subfolder for each data set."""
        return str(Path(method) / self.name) if Path(method).is_dir() else method


class Lesson(NamedTuple):
    """One stage of a training's curriculum."""

    data: Data
    flow: str = ""
    video: Data | None = None
    """Real video to mix in."""


@dataclass(frozen=True)
class Training:
    name: str
    network: str
    lessons: Sequence[Lesson]
    stages: tuple[str, ...] = ()
    starts: tuple[tuple[str, str], ...] = ()
    """The trainings whose weights it starts from, each after the prefix for its layer names."""
    length: float = 1
    """As a share of the usual number of iterations, which its lessons divide evenly."""
    freeze: Sequence[str] = ()
    repeat: int = 0
    """Added to the study's seed."""
    crop_divisor: int = 1
    """Divides the side of the crops. The batch grows to hold as many pixels."""

    @property
    def is_fusion(self) -> bool:
        return self.network.startswith("fusion")


@dataclass(frozen=True)
class Cell:
    """A training's score on a test set, and the thesis's figure. A table averages those of one row and test."""

    table: str
    row: str
    training: str
    test: Data
    flow: str
    thesis: float | None = None
    target: Literal["motion", "objects"] = "motion"


@dataclass(frozen=True)
class Plan:
    """The data and the flow estimators that a study uses."""

    flows: Sequence[str]
    """From the best estimator to the worst."""
    motion_train: Data
    motion_tests: Sequence[Data]
    object_trains: Sequence[Data]
    """From easy to hard. The last is real video."""
    object_tests: Sequence[Data]
    """The last goes with the last of `object_trains`."""
    edges: Data | None
    """What HED learns from, unless its weights are given."""
    forest: Path | None = None
    """The weights of a structured forest, for the row of the thesis's baseline."""
    motion_video: Data | None = None
    """Real video that is mixed into `motion_train`."""
    seeds: int = 3
    """How often each fusion is trained."""
    narrowed: bool = False
    """Whether HED starts from the weights NARROWED."""
    differences: bool = False
    """Whether the first layer on raw flow starts from the weights DIFFERENCES."""
