"""The runs behind Tables 1 and 2 of Huang et al., and their scores set beside the paper's."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any

from caffe_compat.prototxt.segnet.write import CAMVID
from caffe_compat.prototxt.studies import markdown_table

# By stage, the paper's name for each input.
INPUTS = {"": "RGB", "edges": "+3edges", "flow": "+OpticalFlow", "motion": "+MotionBoundary"}
TITLES = {1: "Table 1, from scratch", 2: "Table 2, from ImageNet"}
MEASURES = {
    "global_average": "Global avg.",
    "class_average": "Class avg.",
    "mean_IoU": "Mean IoU",
    "band_accuracy": "Near boundaries",
}
# The first three measures, on CamVid, by table and stage.
PAPER = {
    1: {"": (78.5, 54.8, 41.3), "edges": (75.5, 57.9, 40.9), "flow": (76.4, 56.9, 41.2), "motion": (79.1, 56.5, 43.1)},
    2: {"": (88.5, 65.2, 55.6), "flow": (86.7, 70.6, 55.6), "motion": (87.3, 69.4, 56.3)},
}

Scores = Mapping[str, Any]


@dataclass(frozen=True)
class DataSet:
    name: str
    source: str
    # To train on, and to score.
    splits: tuple[str, str]
    classes: tuple[str, ...]
    iterations: int

    @classmethod
    def camvid(cls, source: str, iterations: int) -> "DataSet":
        return cls("CamVid", source, ("train", "test"), tuple(CAMVID), iterations)

    @classmethod
    def davis(cls, source: str, iterations: int) -> "DataSet":
        return cls("DAVIS", source, ("train", "val"), ("background", "object"), iterations)


@dataclass(frozen=True)
class Run:
    data: DataSet
    table: int
    stage: str
    seed: int

    @property
    def name(self) -> str:
        return f"table{self.table}_{self.stage or 'rgb'}_seed{self.seed}"

    @property
    def stages(self) -> tuple[str, ...]:
        return (self.stage,) if self.stage else ()

    @property
    def earlier(self) -> "Run | None":
        """The run whose filters for the extra channels this one starts from."""
        return replace(self, table=1) if self.table == 2 and self.stage else None


def runs_of(datasets: Sequence[DataSet], tables: Iterable[int], seeds: int) -> list[Run]:
    return [
        Run(data, table, stage, seed)
        for table in tables
        for data in datasets
        for seed in range(1, seeds + 1)
        for stage in PAPER[table]
    ]


def markdown(results: Mapping[Run, Scores]) -> str:
    """Percentages: the mean over the seeds, and their standard deviation."""
    groups: dict[tuple[int, DataSet], dict[str, list[Scores]]] = {}
    for run, scores in results.items():
        groups.setdefault((run.table, run.data), {}).setdefault(run.stage, []).append(scores)
    parts = []
    for (table, data), by_stage in groups.items():
        on_camvid, rows = data.name == "CamVid", []
        for stage, seeds in by_stage.items():
            paper = [", ".join(map(str, PAPER[table][stage]))] * on_camvid
            rows.append([INPUTS[stage], *(_spread([each[key] for each in seeds]) for key in MEASURES), *paper])
        parts.append(f"### {TITLES[table]}: {data.name} {data.splits[1]}\n")
        parts.append(markdown_table(["Input", *MEASURES.values(), *["Paper (first three)"] * on_camvid], rows))
        if table == 2 and on_camvid:
            by_class = [
                [name, *(_spread([each["class_IoU"][name] for each in seeds]) for seeds in by_stage.values())]
                for name in data.classes
            ]
            parts.append(markdown_table(["IoU", *(INPUTS[stage] for stage in by_stage)], by_class))
    return "\n".join(parts)


def _spread(values: Sequence[float | None]) -> str:
    known = [100 * value for value in values if value is not None]
    return f"{fmean(known):.1f} ± {stdev(known):.1f}" if len(known) > 1 else f"{known[0]:.1f}" if known else ""
