"""The parts of a training or test file that running it does not need: reading data, and scoring the results."""

import re
from collections.abc import Sequence

from caffe_compat.layers import registry
from caffe_compat.layers.base import Layer
from caffe_compat.layers.sources import ForeignData
from caffe_compat.layers.support import missing_in
from caffe_compat.schema.messages import Message
from caffe_compat.schema.state import active_layers

_SCORING_NAME = re.compile("loss|accuracy|evaluat", re.IGNORECASE)
_LABEL_NAME = re.compile(r"label|\bgt", re.IGNORECASE)
# A data layer's transform gives the default preprocessing, which such a field might change.
_COLOUR_FIELD = re.compile(r"\w*(rgb|bgr|mean|std|norm|gr[ae]y)\w*+(?!\s*:\s*false)", re.IGNORECASE)


def reads_data(spec: Message) -> bool:
    """Whether it is a data layer, of whichever fork. Input is none."""
    if spec.bottom or not spec.top:
        return False
    if spec.type in registry.LAYER_TYPES:
        return spec.type == "Python" or (registry.LAYER_TYPES[spec.type].is_source and spec.type != "Input")
    blocks = [field.name for field, _ in spec.ListFields()] + [block.name for block in spec.custom_block]
    return "Data" in spec.type or any(name.endswith(("data_param", "transform_param")) for name in blocks)


def can_stand_as_input(spec: Message) -> bool:
    """Whether it is a data layer, and what we lack of it matters only for reading its data."""
    colours = (each.place[:1] == ["transform_param"] and _COLOUR_FIELD.match(each.text) for each in spec.unknown_field)
    return reads_data(spec) and not any(colours) and not _has_typo(spec)


def stand_in_for(spec: Message) -> type[Layer] | None:
    """The class to build a data layer with, if its own type or plugin is missing."""
    return ForeignData if any(each.kind != "field" for each in missing_in(spec)) else None


def _has_typo(spec: Message) -> bool:
    return any(each.is_typo for each in (*missing_in(spec), *spec.unknown_field))


def with_data_layers(net: Message, state: Message) -> list[Message]:
    """The layers that take part in `state`. If none of them is a source, those of another phase or stage come first."""
    specs = active_layers(net, state)
    if not all(spec.bottom for spec in specs):
        return specs
    read, borrowed = {name for spec in specs for name in spec.bottom}, type(net)()
    for spec in filter(reads_data, net.layer):
        if read.intersection(spec.top):
            read.difference_update(spec.top)
            borrowed.layer.append(spec)
            del borrowed.layer[-1].include[:], borrowed.layer[-1].exclude[:]
    return active_layers(borrowed, state) + specs


def scoring_layers(specs: Sequence[Message]) -> set[int]:
    """The places of losses and evaluation layers, of what follows them, and of what only prepares their labels."""
    judges: dict[int, list[str]] = {}  # each with the predictions that it reads
    learned: set[str] = set()
    scores: set[str] = set()
    read = {name for spec in specs for name in spec.bottom}
    for index, spec in enumerate(specs):
        predictions = [name for name in spec.bottom if name in learned and name not in scores]
        if scores.intersection(spec.bottom):
            judges[index] = predictions
        elif _is_judge(spec, is_last=read.isdisjoint(spec.top)):
            judges[index] = predictions or spec.bottom[:1]
        elif spec.type == "Silence" and not predictions:
            judges[index] = []
        if index in judges:
            scores.update(spec.top)
        elif predictions or spec.convolution_param.num_output or spec.inner_product_param.num_output:
            learned.update(spec.top)
    if all(specs[index].type == "Silence" for index in judges):
        return set()
    scoring, needed, scored = set(judges), set[str](), set[str]()
    for index, spec in reversed(list(enumerate(specs))):
        if index in judges or (spec.bottom and needed.isdisjoint(spec.top) and scored.intersection(spec.top)):
            scoring.add(index)
            needed.update(judges.get(index, ()))
            scored.update(spec.bottom)
        else:
            needed.update(spec.bottom)
    return scoring


def _is_judge(spec: Message, is_last: bool) -> bool:
    """A type that we lack is known by its name, by its loss weight, or by reading labels for no further layer."""
    if not spec.bottom or _has_typo(spec):
        return False
    if spec.type in registry.LAYER_TYPES and spec.type != "Python":
        return bool(registry.LAYER_TYPES[spec.type].default_loss_weight or spec.type.endswith("Accuracy"))
    name = spec.python_param.layer if spec.type == "Python" else spec.type
    reads_labels = is_last and any(map(_LABEL_NAME.search, spec.bottom[1:]))
    return bool(_SCORING_NAME.search(name) or any(spec.loss_weight) or reads_labels)
