"""What a small training needs: the dynamic stream and a fusion, each with one setting of the study changed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from caffe_compat.prototxt.two_stream.networks import DYNAMIC, Build, stream
from caffe_compat.studies.two_stream.runs import Cell, Plan, Training

TABLE = "factors"


def factor_networks(build: Build) -> dict[str, object]:
    """The dynamic stream with the thesis's own settings in place of `build`'s, by file name."""
    builds = {
        "balanced": replace(build, balanced=True),
        "augmented": replace(build, light_augmentation=False),
        "padded": replace(build, pad_flow=True),
        "all": replace(build, balanced=True, light_augmentation=False, pad_flow=True),
    }
    return {f"dynamic_flow_{name}.prototxt": stream("flow", each) for name, each in builds.items()}


def factor_table(plan: Plan, trainings: Sequence[Training]) -> tuple[list[Training], list[Cell]]:
    """The trainings that it needs beyond those of the thesis's tables, and its cells."""
    by_name = {training.name: training for training in trainings}
    rows = list(_rows(plan, by_name["dynamic_direct"], by_name["residual_flow_seed1"]))
    cells = [
        Cell(TABLE, title, training.name, test, training.lessons[-1].flow)
        for title, training in rows
        for test in plan.motion_tests
    ]
    return [training for _, training in rows if training.name not in by_name], cells


def _rows(plan: Plan, direct: Training, fusion: Training) -> Iterator[tuple[str, Training]]:
    """Each row's title and training. The unchanged stream has all the seeds, to show what is noise."""

    def changed(name: str, **changes: Any) -> Training:
        return replace(direct, name=f"factor_{name}", **changes)

    (lesson,) = direct.lessons
    coarse, synthetic = lesson._replace(flow=plan.flows[-1]), lesson._replace(video=None)
    for number in range(plan.seeds):
        yield "Flow, one training", changed(f"seed{number + 1}", repeat=number) if number else direct
    yield "Twice the iterations", changed("longer", length=2)
    yield "Four times the crops, at half the side", changed("small_crops", crop_divisor=2)
    yield "The worst flow", changed("coarse", lessons=[coarse])
    yield "No real video", changed("synthetic", lessons=[synthetic])
    yield "The thesis's augmentation", changed("augmented", network="dynamic_flow_augmented")
    yield "The class-balanced loss", changed("balanced", network="dynamic_flow_balanced")
    yield "A random first layer, padded with zeros", changed("padded", network="dynamic_flow_padded", starts=())
    lessons = [coarse._replace(video=None)]
    yield (
        "The last six together",
        changed("all", network="dynamic_flow_all", starts=(), lessons=lessons, crop_divisor=2),
    )
    starts = tuple(start for start in fusion.starts if start[0] == DYNAMIC)
    yield "RF Flow + RGB, the spatial stream frozen untrained", replace(fusion, name="factor_untrained", starts=starts)
