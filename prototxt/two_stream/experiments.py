"""The trainings and the scores behind the thesis's Tables 5.1 to 5.3."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from caffe_compat.prototxt.two_stream.networks import DYNAMIC

ENCODINGS = {"rgbflow": "RGBFlow", "flow": "Flow"}
FUSIONS = {"vanilla": "VF", "selection": "SF", "residual": "RF"}
HED, FLOWMB, FOREST = "hed", "flowmb", "forest"


class Data(NamedTuple):
    source: str
    split: str = ""

    @classmethod
    def parse(cls, text: str) -> "Data":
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
    data: Data
    flow: str = ""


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


@dataclass(frozen=True)
class Cell:
    table: str
    row: str
    training: str
    test: Data
    flow: str
    thesis: float | None = None


@dataclass(frozen=True)
class Plan:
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

    def trainings(self) -> list[Training]:
        """Each comes after those that it starts from."""
        hed = [Training(HED, "spatial", [Lesson(self.edges)], ("objects",))] if self.edges else []
        return [*hed, *self._motion_trainings(), *self._object_trainings()]

    def _motion_trainings(self) -> Iterator[Training]:
        data, worst, from_hed = self.motion_train, self.flows[-1], (("", HED),)
        plain = [Lesson(data, worst)]
        yield Training("dynamic_flow", "dynamic_flow", [Lesson(data, flow) for flow in ("true", *self.flows)], length=2)
        yield Training("dynamic_direct", "dynamic_flow", plain, length=2)
        yield Training("spatial", "spatial", [Lesson(data)], starts=from_hed, length=0.5)
        yield Training("dynamic_rgbflow", "dynamic_rgbflow", plain, starts=from_hed)
        for encoding in ENCODINGS:
            for fusion in FUSIONS:
                starts = ("", "spatial"), (DYNAMIC, f"dynamic_{encoding}")
                stages = () if fusion == "residual" else (fusion,)
                yield (last := Training(f"{fusion}_{encoding}", f"fusion_{encoding}", plain, stages, starts))
        yield replace(last, name="residual_direct", starts=(("", "spatial"), (DYNAMIC, "dynamic_direct")))
        for number, flow in enumerate(self.flows[:-1]):
            yield replace(last, name=f"residual_flow_{number}", lessons=[Lesson(data, flow)])

    def _object_trainings(self) -> Iterator[Training]:
        """Each network is kept as it is before the real video ("early") and after it ("late")."""
        if not self.object_trains:
            return
        *made, real = (Lesson(data, self.flows[0]) for data in self.object_trains)
        stages, from_hed = ("objects",), (("", HED),)
        graded = [Lesson(made[0].data, "true"), *made]
        for network, lessons, starts in (
            ("dynamic_flow", graded, ()),
            ("dynamic_rgbflow", graded, from_hed),
            ("spatial", made, from_hed),
        ):
            yield Training(f"early_{network}", network, lessons, stages, starts)
            yield Training(f"late_{network}", network, [real], stages, (("", f"early_{network}"),), 0.25)
        yield Training("short_spatial", "spatial", [made[0], real], stages, from_hed, 0.5)
        for when, lesson, length in (("early", made[-1], 1), ("late", real, 0.25)):
            for encoding in ENCODINGS:
                streams = ("", f"{when}_spatial"), (DYNAMIC, f"{when}_dynamic_{encoding}")
                yield Training(f"{when}_{encoding}", f"fusion_{encoding}", [lesson], stages, streams, length)

    def cells(self) -> Iterator[Cell]:
        """In the order of the tables' rows. The thesis's figures are on its own data."""
        worst = self.flows[-1]
        fused = iter((0.701, 0.708, 0.723, 0.731, 0.738, 0.744))
        rows: list[tuple[str, str, str, str, float | None]] = [
            ("5.1", "FlowMB", FLOWMB, worst, 0.594),
            ("5.1", "HED (RGB)", HED, "", 0.386),
            ("5.1", "Spatial stream, fine-tuned", "spatial", "", None),
            ("5.1", "Flow", "dynamic_flow", worst, 0.573),
            ("5.1", "Flow, no curriculum", "dynamic_direct", worst, None),
            ("5.1", "RGBFlow", "dynamic_rgbflow", worst, 0.552),
        ]
        if self.forest:
            rows.insert(1, ("5.1", "Structured forest", FOREST, worst, 0.722))
        for fusion, short in FUSIONS.items():
            for encoding, shown in ENCODINGS.items():
                rows.append(("5.1", f"{short} {shown} + RGB", f"{fusion}_{encoding}", worst, next(fused)))
        rows.append(("5.1", "RF Flow + RGB, no curriculum", "residual_direct", worst, None))
        rows.append(("5.2", Path(worst).name, "residual_flow", worst, 0.744))
        for number, figure in ((1, 0.778), (0, 0.791)):
            rows.append(("5.2", Path(self.flows[number]).name, f"residual_flow_{number}", self.flows[number], figure))
        for table, row, training, flow, thesis in rows:
            yield from (Cell(table, row, training, test, flow, thesis) for test in self.motion_tests)
        yield from self._object_cells()

    def _object_cells(self) -> Iterator[Cell]:
        tests = self.object_tests
        for row, network, figures in (
            ("HED", "spatial", (0.796, 0.748, 0.708)),
            ("HED, first and last set only", "", (None, None, 0.643)),
            ("RF RGBFlow + RGB", "rgbflow", (0.774, 0.748, 0.692)),
            ("RF Flow + RGB", "flow", (0.827, 0.783, 0.731)),
        ):
            for test, figure in zip(tests, (*(None,) * len(tests), *figures)[-len(tests) :], strict=False):
                late, flow = test == tests[-1], self.flows[0] if network in ENCODINGS else ""
                if network or late:
                    name = f"{'late' if late else 'early'}_{network}" if network else "short_spatial"
                    yield Cell("5.3", row, name, test, flow, figure)
