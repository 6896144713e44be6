"""A solver's `curriculum` as one run's settings for each stage."""

import re
from dataclasses import replace

from caffe_compat.data.locations import locate, locate_flow
from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.schema.messages import Message, copied
from caffe_compat.training.settings import RunSettings, checked, override


def stages_of(settings: RunSettings) -> list[RunSettings]:
    """Just `settings` if there is no curriculum. A stage's files start with PREFIX_NAME."""
    stages: dict[str, RunSettings] = {}
    for number, stage in enumerate(settings.proto.curriculum, 1):
        name = stage.name or f"stage{number}"
        with located(f"{settings.origin}: stage {name!r}"):
            if not re.fullmatch(r"[\w.+-]+", name) or name.lower() in stages:
                raise CaffeCompatError("a stage needs a name of its own, of letters, digits and . + - _")
            stages[name.lower()] = _stage(settings, stage, name, number)
    return list(stages.values()) or [settings]


def _stage(settings: RunSettings, stage: Message, name: str, number: int) -> RunSettings:
    proto = copied(settings.proto)
    proto.ClearField("curriculum")
    if number > 1:
        proto.ClearField("weights")
    if stage.solver.curriculum or stage.solver.snapshot_prefix:
        raise CaffeCompatError("a stage cannot have a curriculum or a snapshot_prefix")
    override(proto, stage.solver)
    for field in filter(stage.HasField, ("base_lr", "max_iter")):
        setattr(proto, field, getattr(stage, field))
    proto.snapshot_prefix = f"{settings.prefix}_{name}"
    proto.snapshot_after_train = True  # it marks the stage as done
    if not stage.solver.HasField("random_seed"):
        proto.random_seed = max(proto.random_seed, 0) + number - 1
    return replace(
        settings,
        proto=checked(proto),
        stage=name,
        stage_data=locate(stage.source, settings.origin),
        split=stage.split if stage.HasField("split") else None,
        flow=locate_flow(stage.flow, settings.origin) or None,
    )
