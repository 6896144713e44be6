"""Phases, levels and stages: which layers of a prototxt take part."""

from collections.abc import Iterable, Sequence

from caffe_compat.errors import CaffeCompatError, listing, suggest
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
    state.stage.extend(checked_stages([net], stages, level))
    return state


def named_stages(*nets: Message) -> list[str]:
    """The stages that any layer's rules mention."""
    return sorted({name for rule in _rules(nets) for name in (*rule.stage, *rule.not_stage)})


def checked_stages(nets: Sequence[Message], stages: Iterable[str], level: int | None = None) -> list[str]:
    """`stages`, parted at commas as Caffe's -stage is. A stage or level that no rule of `nets` looks at is an error."""
    if level and not any(rule.HasField("min_level") or rule.HasField("max_level") for rule in _rules(nets)):
        raise CaffeCompatError(f"level {level} would change nothing: no rule has a min_level or max_level")
    known = named_stages(*nets)
    given = [stages] if isinstance(stages, str) else stages
    names = [name for each in given for name in ([each] if each in known else map(str.strip, each.split(","))) if name]
    for name in names:
        if name not in known:
            hint = f" The stages are {listing(known, 12)}." if known else " The network has no stages."
            raise CaffeCompatError(f"no rule names the stage {name!r}.{suggest(name, known) or hint}")
    return names


def _rules(nets: Iterable[Message]) -> list[Message]:
    return [rule for net in nets for layer in net.layer for rule in (*layer.include, *layer.exclude)]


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
