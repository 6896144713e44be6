"""Reruns the thesis's Tables 5.1 to 5.3: python -m caffe_compat.prototxt.two_stream.tables --help"""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import read_text, write_text
from caffe_compat.prototxt.studies import markdown_table, run_command
from caffe_compat.prototxt.two_stream.experiments import Cell, Data, Plan
from caffe_compat.prototxt.two_stream.study import Study

TITLES = {
    "5.1": "Table 5.1: motion boundaries",
    "5.2": "Table 5.2: residual fusion on three qualities of flow",
    "5.3": "Table 5.3: object boundaries",
}


def markdown(cells: Iterable[Cell], score: Callable[[Cell], float]) -> str:
    """Each table, with the thesis's figures in its last column."""
    cells, lines = list(cells), []
    for table in dict.fromkeys(cell.table for cell in cells):
        own = [cell for cell in cells if cell.table == table]
        tests = list(dict.fromkeys(cell.test for cell in own))
        rows = []
        for row in dict.fromkeys(cell.row for cell in own):
            found = {cell.test: cell for cell in own if cell.row == row}
            figures = [f"{cell.thesis:.3f}" for cell in found.values() if cell.thesis]
            ours = (f"{score(found[test]):.3f}" if test in found else "" for test in tests)
            rows.append([row, *ours, ", ".join(figures if table == "5.3" else figures[:1])])
        lines += [f"### {TITLES[table]}", "", markdown_table(["mAP", *map(str, tests), "Thesis"], rows)]
    return "\n".join(lines)


def _data(texts: Sequence[str] | None) -> list[Data]:
    return [Data.parse(text) for text in texts or ()]


def command(
    output: Annotated[Path, typer.Option("-o", "--output", help="For networks, weights and tables.md. Resumes.")],
    motion_train: Annotated[str, typer.Option(help="A data set with true flow, as PATH or PATH:SPLIT.")],
    motion_test: Annotated[list[str], typer.Option(help="Scored for motion boundaries; may be repeated.")],
    object_train: Annotated[
        list[str] | None, typer.Option(help="Two or more, from easy to hard. The first needs true flow.")
    ] = None,
    object_test: Annotated[
        list[str] | None, typer.Option(help="The last is scored after the last --object-train, the others before it.")
    ] = None,
    edges: Annotated[str | None, typer.Option(help="A data set, such as BSDS500, to train HED on first.")] = None,
    hed: Annotated[Path | None, typer.Option(help="HED's weights, in place of --edges. Means full width.")] = None,
    forest: Annotated[Path | None, typer.Option(help="Weights of forest/motion, for a further row.")] = None,
    flow: Annotated[
        list[str] | None,
        typer.Option(help="Three, best first: DIS methods, or folders with a subfolder for each data set."),
    ] = None,
    width: Annotated[float | None, typer.Option(min=0.01, max=1, help="A share of VGG-16's. Default: 0.25.")] = None,
    iterations: Annotated[int, typer.Option(min=1, help="Of a usual training, in batches of 10.")] = 1000,
    crop: Annotated[int, typer.Option(min=16, help="The side of training samples.")] = 192,
    jobs: Annotated[int, typer.Option(min=1, max=64, help="Trainings at a time.")] = 1,
    seed: Annotated[int, typer.Option(min=0)] = 1,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")] = None,
) -> None:
    """Train and score every network of the thesis's Tables 5.1 to 5.3, and print the tables."""
    flows = [
        str(Path(each).absolute()) if Path(each).is_dir() else each
        for each in flow or ("dis-fine", "dis", "dis-coarse")
    ]
    for fault, message in (
        ((edges is None) == (hed is None), "give either --edges or --hed"),
        *((given and not given.is_file(), f"{given}: there is no such file") for given in (hed, forest)),
        (hed and width not in (None, 1), "HED's weights fit only --width 1"),
        (len({Path(each).name for each in flows}) != 3 or len(flows) != 3, "give three different --flow, or none"),
        (
            (object_train or object_test) and (len(object_train or ()) < 2 or not object_test),
            "Table 5.3 needs at least two --object-train and one --object-test",
        ),
    ):
        if fault:
            raise CaffeCompatError(message)
    sets = Data.parse(motion_train), _data(motion_test), _data(object_train), _data(object_test)
    plan = Plan(flows, *sets, Data.parse(edges) if edges else None, forest)
    study = Study(plan, output, width or (1 if hed else 0.25), hed and hed.absolute(), iterations, crop, seed, device)
    study.prepare()
    study.run(jobs)
    tables = markdown(plan.cells(), lambda cell: json.loads(read_text(study.score_file(cell)))["annotator_mAP"])
    write_text(output / "tables.md", tables)
    print(tables)


if __name__ == "__main__":
    run_command(command)
