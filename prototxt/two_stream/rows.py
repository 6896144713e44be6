"""Which networks the thesis's Tables 5.1 to 5.3 need, how each is trained, and the cells that their scores fill."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from caffe_compat.prototxt.two_stream.networks import DYNAMIC, STREAM_LAYERS
from caffe_compat.studies.two_stream.runs import (
    DIFFERENCES,
    FLOWMB,
    FOREST,
    HED,
    NARROWED,
    UNTUNED,
    Cell,
    Lesson,
    Plan,
    Training,
)

ENCODINGS = {"rgbflow": "RGBFlow", "flow": "Flow"}
FUSIONS = {"vanilla": "VF", "selection": "SF", "residual": "RF"}
FIGURE = ("spatial_continued", "dynamic_flow_continued", "residual_flow_seed1")
_FROM_HED = (("", HED),)


def table_trainings(plan: Plan) -> list[Training]:
    """Every row gets two trainings of one length: its streams, and then their fusion or else the same stream again."""
    start = (("", NARROWED),) if plan.narrowed else ()
    hed = [Training(HED, "spatial", [Lesson(plan.edges)], ("objects",), start)] if plan.edges else []
    found = [*hed, *_motion_trainings(plan), *_object_trainings(plan)]
    found = [_on_differences(each) for each in found] if plan.differences else found
    return [repeated for each in found for repeated in _repeats(each, plan.seeds)]


def _on_differences(training: Training) -> Training:
    is_new = training.network == "dynamic_flow" and not training.starts
    return replace(training, starts=(("", DIFFERENCES),)) if is_new else training


def _seed_names(name: str, seeds: int) -> list[str]:
    return [f"{name}_seed{number + 1}" for number in range(seeds)]


def _repeats(training: Training, seeds: int) -> list[Training]:
    if not training.is_fusion:
        return [training]
    return [
        replace(training, name=name, repeat=number) for number, name in enumerate(_seed_names(training.name, seeds))
    ]


def _continued(stream: Training, lessons: Sequence[Lesson]) -> Training:
    return replace(stream, name=f"{stream.name}_continued", lessons=lessons, starts=(("", stream.name),), repeat=1)


def _motion_trainings(plan: Plan) -> Iterator[Training]:
    best, usual, worst = (Lesson(plan.motion_train, flow, plan.motion_video) for flow in plan.flows)
    for stream in (
        Training("spatial", "spatial", [usual._replace(flow="")], starts=_FROM_HED),
        Training("dynamic_flow", "dynamic_flow", [Lesson(plan.motion_train, "true"), best, usual]),
        Training("dynamic_direct", "dynamic_flow", [usual]),
        Training("dynamic_rgbflow", "dynamic_rgbflow", [usual], starts=_FROM_HED),
    ):
        yield from (stream, _continued(stream, stream.lessons[-1:]))
    for encoding in ENCODINGS:
        for fusion in FUSIONS:
            starts = ("", "spatial"), (DYNAMIC, f"dynamic_{encoding}")
            stages = () if fusion == "residual" else (fusion,)
            last = Training(f"{fusion}_{encoding}", f"fusion_{encoding}", [usual], stages, starts, freeze=STREAM_LAYERS)
            yield last
    yield replace(last, name="residual_direct", starts=(("", "spatial"), (DYNAMIC, "dynamic_direct")))
    yield replace(last, name="residual_best", lessons=[best])
    yield replace(last, name="residual_worst", lessons=[worst])


def _object_trainings(plan: Plan) -> Iterator[Training]:
    """Each network is kept as it is before the real video ("early") and after it ("late"), which takes half as long."""
    if not plan.object_trains:
        return
    *made, real = (Lesson(data, plan.flows[0]) for data in plan.object_trains)
    stages, graded = ("objects",), [Lesson(made[0].data, "true"), *made]
    for name, network, lessons, starts in (
        ("dynamic_flow", "dynamic_flow", graded, ()),
        ("dynamic_rgbflow", "dynamic_rgbflow", graded, _FROM_HED),
        ("spatial", "spatial", made, _FROM_HED),
        ("short", "spatial", made[:1], _FROM_HED),
    ):
        early = Training(f"early_{name}", network, lessons, stages, starts)
        late = Training(f"late_{name}", network, [real], stages, (("", early.name),), 0.5)
        yield from (early, _continued(early, lessons[-1:]), late, _continued(late, [real]))
    for when, lesson, length in (("early", made[-1], 1), ("late", real, 0.5)):
        for encoding in ENCODINGS:
            streams = ("", f"{when}_spatial"), (DYNAMIC, f"{when}_dynamic_{encoding}")
            network, frozen = f"fusion_{encoding}", [f"{DYNAMIC}*"]
            yield Training(f"{when}_{encoding}", network, [lesson], stages, streams, length, frozen)


def table_cells(plan: Plan) -> Iterator[Cell]:
    """In the order of the tables' rows. The thesis's figures are on its own data."""
    best, usual, worst = plan.flows
    single: list[tuple[str, str, str, float | None]] = [
        ("FlowMB", FLOWMB, usual, 0.594),
        ("HED (RGB)", UNTUNED if plan.differences and not plan.edges else HED, "", 0.386),
        ("Spatial stream, fine-tuned", "spatial_continued", "", None),
        ("Flow", "dynamic_flow_continued", usual, 0.573),
        ("Flow, no curriculum", "dynamic_direct_continued", usual, None),
        ("RGBFlow", "dynamic_rgbflow_continued", usual, 0.552),
    ]
    if plan.forest:
        single.insert(1, ("Structured forest", FOREST, usual, 0.722))
    figures = iter((0.701, 0.708, 0.723, 0.731, 0.738, 0.744))
    fused: list[tuple[str, str, str, str, float | None]] = [
        ("5.1", f"{short} {shown} + RGB", f"{fusion}_{encoding}", usual, next(figures))
        for fusion, short in FUSIONS.items()
        for encoding, shown in ENCODINGS.items()
    ]
    fused += [
        ("5.1", "RF Flow + RGB, no curriculum", "residual_direct", usual, None),
        ("5.2", Path(worst).name, "residual_worst", worst, 0.744),
        ("5.2", Path(usual).name, "residual_flow", usual, 0.778),
        ("5.2", Path(best).name, "residual_best", best, 0.791),
    ]
    for row, name, flow, thesis in single:
        yield from (Cell("5.1", row, name, test, flow, thesis) for test in plan.motion_tests)
    for table, row, fusion, flow, thesis in fused:
        for name in _seed_names(fusion, plan.seeds):
            yield from (Cell(table, row, name, test, flow, thesis) for test in plan.motion_tests)
    yield from _object_cells(plan)


def _object_cells(plan: Plan) -> Iterator[Cell]:
    tests = plan.object_tests
    for row, network, figures in (
        ("HED", "spatial", (0.796, 0.748, 0.708)),
        ("HED, first and last set only", "short", (None, None, 0.643)),
        ("RF RGBFlow + RGB", "rgbflow", (0.774, 0.748, 0.692)),
        ("RF Flow + RGB", "flow", (0.827, 0.783, 0.731)),
    ):
        for test, figure in zip(tests, (*(None,) * len(tests), *figures)[-len(tests) :], strict=False):
            late, fused = test == tests[-1], network in ENCODINGS
            name = f"{'late' if late else 'early'}_{network}"
            if late or network != "short":
                for each in _seed_names(name, plan.seeds) if fused else [f"{name}_continued"]:
                    yield Cell("5.3", row, each, test, plan.flows[0] if fused else "", figure, "objects")
