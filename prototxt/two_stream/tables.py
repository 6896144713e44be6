"""Reruns the thesis's Tables 5.1 to 5.3: python -m caffe_compat.prototxt.two_stream.tables --help"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from caffe_compat.errors import CaffeCompatError
from caffe_compat.prototxt.two_stream.networks import DYNAMIC, STREAM_LAYERS, Build, network_files
from caffe_compat.studies.command import Device, Jobs, Output, run_command
from caffe_compat.studies.results import Scores, markdown_table, read_scores, write_tables
from caffe_compat.studies.two_stream.runs import FLOWMB, FOREST, HED, Cell, Data, Lesson, Plan, Training

ENCODINGS = {"rgbflow": "RGBFlow", "flow": "Flow"}
FUSIONS = {"vanilla": "VF", "selection": "SF", "residual": "RF"}
TITLES = {
    "5.1": "Table 5.1: motion boundaries",
    "5.2": "Table 5.2: residual fusion on three qualities of flow",
    "5.3": "Table 5.3: object boundaries",
}


def table_trainings(plan: Plan) -> list[Training]:
    """Each comes after those that it starts from."""
    hed = [Training(HED, "spatial", [Lesson(plan.edges)], ("objects",))] if plan.edges else []
    return [*hed, *_motion_trainings(plan), *_object_trainings(plan)]


def _motion_trainings(plan: Plan) -> Iterator[Training]:
    data, worst, from_hed = plan.motion_train, plan.flows[-1], (("", HED),)
    plain = [Lesson(data, worst)]
    yield Training("dynamic_flow", "dynamic_flow", [Lesson(data, flow) for flow in ("true", *plan.flows)], length=2)
    yield Training("dynamic_direct", "dynamic_flow", plain, length=2)
    yield Training("spatial", "spatial", [Lesson(data)], starts=from_hed, length=0.5)
    yield Training("dynamic_rgbflow", "dynamic_rgbflow", plain, starts=from_hed)
    for encoding in ENCODINGS:
        for fusion in FUSIONS:
            starts = ("", "spatial"), (DYNAMIC, f"dynamic_{encoding}")
            stages = () if fusion == "residual" else (fusion,)
            last = Training(f"{fusion}_{encoding}", f"fusion_{encoding}", plain, stages, starts, freeze=STREAM_LAYERS)
            yield last
    yield replace(last, name="residual_direct", starts=(("", "spatial"), (DYNAMIC, "dynamic_direct")))
    for number, flow in enumerate(plan.flows[:-1]):
        yield replace(last, name=f"residual_flow_{number}", lessons=[Lesson(data, flow)])


def _object_trainings(plan: Plan) -> Iterator[Training]:
    """Each network is kept as it is before the real video ("early") and after it ("late")."""
    if not plan.object_trains:
        return
    *made, real = (Lesson(data, plan.flows[0]) for data in plan.object_trains)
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
            network, frozen = f"fusion_{encoding}", [f"{DYNAMIC}*"]
            yield Training(f"{when}_{encoding}", network, [lesson], stages, streams, length, frozen)


def table_cells(plan: Plan) -> Iterator[Cell]:
    """In the order of the tables' rows. The thesis's figures are on its own data."""
    worst = plan.flows[-1]
    fused = iter((0.701, 0.708, 0.723, 0.731, 0.738, 0.744))
    rows: list[tuple[str, str, str, str, float | None]] = [
        ("5.1", "FlowMB", FLOWMB, worst, 0.594),
        ("5.1", "HED (RGB)", HED, "", 0.386),
        ("5.1", "Spatial stream, fine-tuned", "spatial", "", None),
        ("5.1", "Flow", "dynamic_flow", worst, 0.573),
        ("5.1", "Flow, no curriculum", "dynamic_direct", worst, None),
        ("5.1", "RGBFlow", "dynamic_rgbflow", worst, 0.552),
    ]
    if plan.forest:
        rows.insert(1, ("5.1", "Structured forest", FOREST, worst, 0.722))
    for fusion, short in FUSIONS.items():
        for encoding, shown in ENCODINGS.items():
            rows.append(("5.1", f"{short} {shown} + RGB", f"{fusion}_{encoding}", worst, next(fused)))
    rows.append(("5.1", "RF Flow + RGB, no curriculum", "residual_direct", worst, None))
    rows.append(("5.2", Path(worst).name, "residual_flow", worst, 0.744))
    for number, figure in ((1, 0.778), (0, 0.791)):
        rows.append(("5.2", Path(plan.flows[number]).name, f"residual_flow_{number}", plan.flows[number], figure))
    for table, row, training, flow, thesis in rows:
        yield from (Cell(table, row, training, test, flow, thesis) for test in plan.motion_tests)
    yield from _object_cells(plan)


def _object_cells(plan: Plan) -> Iterator[Cell]:
    tests = plan.object_tests
    for row, network, figures in (
        ("HED", "spatial", (0.796, 0.748, 0.708)),
        ("HED, first and last set only", "", (None, None, 0.643)),
        ("RF RGBFlow + RGB", "rgbflow", (0.774, 0.748, 0.692)),
        ("RF Flow + RGB", "flow", (0.827, 0.783, 0.731)),
    ):
        for test, figure in zip(tests, (*(None,) * len(tests), *figures)[-len(tests) :], strict=False):
            late, flow = test == tests[-1], plan.flows[0] if network in ENCODINGS else ""
            if network or late:
                name = f"{'late' if late else 'early'}_{network}" if network else "short_spatial"
                yield Cell("5.3", row, name, test, flow, figure, "objects")


def markdown(results: Mapping[Cell, Scores]) -> str:
    """Each table, with the thesis's figures in its last column."""
    cells, lines = list(results), []
    for table in dict.fromkeys(cell.table for cell in cells):
        own = [cell for cell in cells if cell.table == table]
        tests = list(dict.fromkeys(cell.test for cell in own))
        rows = []
        for row in dict.fromkeys(cell.row for cell in own):
            found = {cell.test: cell for cell in own if cell.row == row}
            figures = [f"{cell.thesis:.3f}" for cell in found.values() if cell.thesis]
            ours = (f"{results[found[test]]['annotator_mAP']:.3f}" if test in found else "" for test in tests)
            rows.append([row, *ours, ", ".join(figures if table == "5.3" else figures[:1])])
        lines += [f"### {TITLES[table]}", "", markdown_table(["mAP", *map(str, tests), "Thesis"], rows)]
    return "\n".join(lines)


def _data(texts: Sequence[str] | None) -> list[Data]:
    return [Data.parse(text) for text in texts or ()]


def command(
    output: Output,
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
    jobs: Jobs = 1,
    seed: Annotated[int, typer.Option(min=0)] = 1,
    device: Device = None,
) -> None:
    """Train and score every network of the thesis's Tables 5.1 to 5.3, and print the tables."""
    from caffe_compat.studies.two_stream.study import Study  # imports torch, which --help does not need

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
    cells = list(table_cells(plan))
    study.run(network_files(Build(study.width, like_hed=hed is not None)), table_trainings(plan), cells, jobs)
    write_tables(output, markdown({cell: read_scores(study.scores_file(cell)) for cell in cells}))


if __name__ == "__main__":
    run_command(command)
