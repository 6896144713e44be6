"""Phases, levels and stages: which layers of a prototxt take part."""

from collections.abc import Iterable

from caffe_compat.errors import CaffeCompatError
from caffe_compat.schema.messages import Message, copied, describe, pb


def net_state(net: Message, phase: str | None, level: int | None = None, stages: Iterable[str] = ()) -> Message:
    """The prototxt's own `state`, with the phase and level replaced where given, and the stages added."""
    state = copied(net.state)
    if phase is not None:
        if phase.upper() not in ("TRAIN", "TEST"):
            raise CaffeCompatError(f"the phase is 'train' or 'test', not {phase!r}")
        state.phase = pb.Phase.Value(phase.upper())
    if level is not None:
        state.level = level
    state.stage.extend(stages)
    return state


def active_layers(net: Message, state: Message) -> list[Message]:
    """Copies of the layers that take part in `state`, each with its phase set."""
    layers = [copied(layer) for layer in net.layer if _takes_part(layer, state)]
    for layer in layers:
        if not layer.HasField("phase"):
            layer.phase = state.phase
    return layers


def _takes_part(layer: Message, state: Message) -> bool:
    if layer.include and layer.exclude:
        raise CaffeCompatError(f"{describe(layer)}: give include rules or exclude rules, not both")
    if layer.include:
        return any(_meets(rule, state) for rule in layer.include)
    return not any(_meets(rule, state) for rule in layer.exclude)


def _meets(rule: Message, state: Message) -> bool:
    return (
        (not rule.HasField("phase") or rule.phase == state.phase)
        and (not rule.HasField("min_level") or state.level >= rule.min_level)
        and (not rule.HasField("max_level") or state.level <= rule.max_level)
        and set(rule.stage) <= set(state.stage)
        and not set(rule.not_stage) & set(state.stage)
    )
