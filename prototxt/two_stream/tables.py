"""Reruns the thesis's Tables 5.1 to 5.3: python -m caffe_compat.prototxt.two_stream.tables --help"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from caffe_compat.converters.weights.stored import Weights
from caffe_compat.errors import CaffeCompatError
from caffe_compat.prototxt.two_stream import factors
from caffe_compat.prototxt.two_stream.networks import FULL, narrow_build, network_files
from caffe_compat.prototxt.two_stream.rows import FIGURE, table_cells, table_trainings
from caffe_compat.studies.command import Device, Jobs, Output, run_command
from caffe_compat.studies.results import Scores, markdown_table, mean_and_spread, read_scores, write_tables
from caffe_compat.studies.two_stream.runs import DIFFERENCES, HED, NARROWED, UNTUNED, Cell, Data, Plan

TITLES = {
    "5.1": "Table 5.1: motion boundaries",
    "5.2": "Table 5.2: residual fusion on three qualities of flow",
    "5.3": "Table 5.3: object boundaries",
    factors.TABLE: "One setting changed at a time",
}


def markdown(results: Mapping[Cell, Scores]) -> str:
    """Each table, with the mean and standard deviation over the seeds, and the thesis's figures in its last column."""
    cells, lines = list(results), []
    for table in dict.fromkeys(cell.table for cell in cells):
        own = [cell for cell in cells if cell.table == table]
        tests = list(dict.fromkeys(cell.test for cell in own))
        header, rows = ["mAP", *map(str, tests)], []
        if any(cell.thesis for cell in own):
            header.append("Thesis")
        for row in dict.fromkeys(cell.row for cell in own):
            found = [[cell for cell in own if (cell.row, cell.test) == (row, test)] for test in tests]
            figures = [f"{seeds[0].thesis:.3f}" for seeds in found if seeds and seeds[0].thesis]
            ours = (mean_and_spread([results[cell]["annotator_mAP"] for cell in seeds], 3) for seeds in found)
            rows.append([row, *ours, ", ".join(figures if table == "5.3" else figures[:1])])
        lines += [f"### {TITLES[table]}", "", markdown_table(header, (row[: len(header)] for row in rows))]
    return "\n".join(lines)


def _data(texts: Sequence[str] | None) -> list[Data]:
    return [Data.parse(text) for text in texts or ()]


def command(
    output: Output,
    motion_train: Annotated[str, typer.Option(help="A data set with true flow, as PATH or PATH:SPLIT.")] = "",
    motion_video: Annotated[str | None, typer.Option(help="Real video, for a fifth of those samples.")] = None,
    motion_test: Annotated[
        list[str] | None, typer.Option(help="Scored for motion boundaries; may be repeated.")
    ] = None,
    object_train: Annotated[
        list[str] | None, typer.Option(help="Two or more, from easy to hard. The first needs true flow.")
    ] = None,
    object_test: Annotated[
        list[str] | None, typer.Option(help="The last is scored after the last --object-train, the others before it.")
    ] = None,
    edges: Annotated[str | None, typer.Option(help="A data set, such as BSDS500, to train HED on first.")] = None,
    hed: Annotated[Path | None, typer.Option(help="HED's weights, which are narrowed to --width.")] = None,
    forest: Annotated[Path | None, typer.Option(help="Weights of forest/motion, for a further row.")] = None,
    flow: Annotated[
        list[str] | None,
        typer.Option(help="Three, best first: DIS methods, or folders with a subfolder for each data set."),
    ] = None,
    width: Annotated[
        float | None, typer.Option(min=0.01, max=1, help="A share of VGG-16's. Default: 0.25; with --hed, 1.")
    ] = None,
    iterations: Annotated[int, typer.Option(min=1, help="Of a usual training.")] = 1000,
    batch: Annotated[int, typer.Option(min=1, help="Samples in an iteration.")] = 10,
    crop: Annotated[int, typer.Option(min=16, help="The side of training samples.")] = 192,
    jobs: Jobs = 1,
    seed: Annotated[int, typer.Option(min=0)] = 1,
    seeds: Annotated[int, typer.Option(min=1, help="How often each fusion is trained.")] = 3,
    figure: Annotated[
        str | None, typer.Option(help="figure.png shows its first scene. Default: the first test.")
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Every step at a toy size, on scenes that it makes.")] = False,
    device: Device = None,
) -> None:
    """Train and score every network of the thesis's Tables 5.1 to 5.3, and print the tables."""
    # These import torch and OpenCV, which --help does not need.
    from caffe_compat.prototxt.two_stream.start import flow_differences, narrowed_hed
    from caffe_compat.studies.two_stream.study import Study

    if quick:
        if motion_train or motion_video or motion_test or object_train or object_test or edges:
            raise CaffeCompatError("--quick makes its own data")
        motion_train = motion_video = edges = _quick_scenes(output / "scenes")
        motion_test, object_train, object_test = [edges], [edges, edges], [edges]
        width, iterations, batch, crop, seeds = 0.03, 2, 2, 32, min(seeds, 2)
    if not motion_train or not motion_test:
        raise CaffeCompatError("give --motion-train and --motion-test, or --quick")
    flows = [
        str(Path(each).absolute()) if Path(each).is_dir() else each
        for each in flow or ("dis-fine", "dis", "dis-coarse")
    ]
    for fault, message in (
        (not edges and not hed, "give --edges, --hed or both"),
        *((given and not given.is_file(), f"{given}: there is no such file") for given in (hed, forest)),
        (len({Path(each).name for each in flows}) != 3 or len(flows) != 3, "give three different --flow, or none"),
        (
            (object_train or object_test) and (len(object_train or ()) < 2 or not object_test),
            "Table 5.3 needs at least two --object-train and one --object-test",
        ),
    ):
        if fault:
            raise CaffeCompatError(message)
    width = width or (1 if hed else 0.25)
    as_it_is = hed is not None and width == 1 and not edges
    build = FULL if as_it_is else narrow_build(width)
    sets = Data.parse(motion_train), _data(motion_test), _data(object_train), _data(object_test)
    pictures, video = (Data.parse(text) if text else None for text in (edges, motion_video))
    plan = Plan(flows, *sets, pictures, forest, video, seeds, narrowed=bool(hed), differences=not as_it_is)
    starts: dict[str, Callable[[], Weights]] = {DIFFERENCES: partial(flow_differences, build)}
    if hed and not as_it_is:
        for name, form in ((NARROWED if edges else HED, build), (UNTUNED, replace(build, balanced=True))):
            starts[name] = partial(narrowed_hed, hed, form, *(pictures or plan.motion_train))
    study = Study(
        plan, output, width, hed.absolute() if hed and as_it_is else None, iterations, crop, seed, device, batch
    )
    cells, trainings, networks = list(table_cells(plan)), table_trainings(plan), network_files(build)
    if not as_it_is:  # at full width, the settings are the thesis's already
        more_trainings, more_cells = factors.factor_table(plan, trainings)
        trainings += more_trainings
        cells += more_cells
        networks |= factors.factor_networks(build)
    study.run(networks, starts, trainings, cells, jobs)
    write_tables(output, markdown({cell: read_scores(study.scores_file(cell)) for cell in cells}))
    shown = [next(each for each in trainings if each.name == name) for name in FIGURE]
    study.draw(Data.parse(figure or motion_test[0]), flows[1], shown)


def _quick_scenes(folder: Path) -> str:
    from caffe_compat.data.synthetic.scenes import Synthesizer, write_scenes

    if not folder.exists():
        list(write_scenes(Synthesizer(size=(48, 64), effects=False), folder, 4, jobs=1))
    return str(folder)


if __name__ == "__main__":
    run_command(command)
