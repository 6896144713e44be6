"""Reruns Tables 1 and 2 of Huang et al.: python -m caffe_compat.prototxt.segnet.tables --help"""

from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Literal

import typer

from caffe_compat.errors import CaffeCompatError
from caffe_compat.prototxt.segnet.write import CAMVID
from caffe_compat.studies.command import Device, Jobs, Output, run_command
from caffe_compat.studies.results import Scores, markdown_table, mean_and_spread, read_scores, write_tables
from caffe_compat.studies.segnet.runs import DataSet, Run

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
    return mean_and_spread([100 * value for value in values if value is not None], 1)


def command(
    output: Output,
    camvid: Annotated[Path | None, typer.Option(help="CamVid, in SegNet's layout.")] = None,
    davis: Annotated[Path | None, typer.Option(help="DAVIS, for object against background.")] = None,
    imagenet: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="timm's or torchvision's VGG-16. Adds Table 2.")
    ] = None,
    network: Annotated[Literal["segnet/narrow", "segnet/basic", "segnet"], typer.Option()] = "segnet/narrow",
    boundaries: Annotated[str, typer.Option(help="A model, or a folder with CamVid/SCENE.png and so on.")] = "motion",
    boundary_weights: Annotated[Path | None, typer.Option(help="The weights of the --boundaries model.")] = None,
    edges: Annotated[str, typer.Option(help="The model behind +3edges.")] = "edges",
    iterations: Annotated[int, typer.Option(min=1, help="Of a training on CamVid, in batches of 6.")] = 2000,
    davis_iterations: Annotated[int, typer.Option(min=1, help="Of a training on DAVIS.")] = 1000,
    shrink: Annotated[int, typer.Option(min=1, max=8, help="Divide the pictures' sides by this, to save time.")] = 1,
    seeds: Annotated[int, typer.Option(min=1, max=100)] = 3,
    jobs: Jobs = 1,
    device: Device = None,
) -> None:
    """Train and score SegNet with each of the paper's inputs, and print the tables."""
    from caffe_compat.studies.segnet.study import Study  # imports torch, which --help does not need

    datasets = []
    if camvid:
        datasets.append(DataSet("CamVid", str(camvid.resolve()), ("train", "test"), tuple(CAMVID), iterations))
    if davis:
        classes = ("background", "object")
        datasets.append(DataSet("DAVIS", str(davis.resolve()), ("train", "val"), classes, davis_iterations))
    if not datasets:
        raise CaffeCompatError("give --camvid, --davis or both")
    if imagenet and network == "segnet/basic":
        raise CaffeCompatError("SegNet-Basic has no VGG-16 in it, so it cannot start from --imagenet")
    study = Study(output, network, boundaries, boundary_weights, edges, imagenet, device, shrink)
    groups = product((1, 2) if imagenet else (1,), datasets, range(1, seeds + 1))
    runs = [Run(data, table, stage, seed) for table, data, seed in groups for stage in PAPER[table]]
    study.run(runs, jobs)
    write_tables(output, markdown({run: read_scores(study.scores_file(run)) for run in runs}))


if __name__ == "__main__":
    run_command(command)
