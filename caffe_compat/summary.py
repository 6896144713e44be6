"""What `check` says of a network: each layer's shapes and cost, the dialect, the preprocessing and the weights' fit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from caffe_compat.converters.weights.adapting import model_info, weighted_steps
from caffe_compat.converters.weights.fitting import Fit, apply_weights, misfit
from caffe_compat.converters.weights.stored import Weights, merged
from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.loading import read_source, shaped_net
from caffe_compat.models import ModelSource
from caffe_compat.net import Net, Step
from caffe_compat.schema.messages import Message
from caffe_compat.schema.shapes import Shape, show_shape
from caffe_compat.schema.signature import Signature
from caffe_compat.schema.usage import describe_input

COLUMNS = ("layer", "type", "top", "shape", "parameters", "operations", "notes")


@dataclass
class Summary:
    rows: list[tuple[str, ...]] = field(default_factory=list)
    facts: list[tuple[str, str]] = field(default_factory=list)
    # To be raised once the summary has been shown.
    misfit: CaffeCompatError | None = None


def summarise(
    source: ModelSource, phase: str | None = "test", shapes: Iterable[str] = (), start: Sequence[Weights] = ()
) -> Summary:
    """Nothing is computed, and nothing is downloaded.

    `start` replaces the source's weights. As for training, those files may leave layers out.
    """
    definition, weights = read_source(source, download=False, weights=merged(start) if start else None)
    net, no_weights = shaped_net(definition, source, phase, shapes, weights)[0], "none given"
    info = definition.proto.model_info
    lacks_trunk = source.built_in and info.download.trunk and not source.trunk_file(info, download=False)
    if lacks_trunk and weights and not weights.blobs.keys() >= weighted_steps(net).keys():
        weights, no_weights = None, "the trunk's are downloaded when they are first needed"
    fit = apply_weights(net, weights, partial=True) if weights else None
    notes = _weight_notes(net, fit) if fit else {}
    rows = [_row(step, notes.get(id(step), "")) for step in net.steps]
    total = sum(param.tensor.numel() for param in net.params)
    facts = [
        ("dialect", f"{definition.dialect}, because {definition.dialect_reason}"),
        *_usage(model_info(net), net.inputs, {name: net.shapes[name] for name in net.outputs}),
        ("parameters", f"{total:,} ({total * 4 / 1e6:,.1f} MB)"),
        ("operations", f"{sum(step.cost for step in net.steps):,} (a multiply-add counts as one)"),
        ("weights", f"{weights.origin}: {fit}" if weights else no_weights),
    ]
    if net.left_out:
        facts.append(("left out", listing(f"{spec.name} ({spec.type})" for spec in net.left_out)))
    if not (weights and fit) or source.partial or (start and fit.loaded and not fit.mismatched):
        return Summary(rows, facts)
    return Summary(rows, facts, misfit(net, weights, fit))


def summarise_exported(signature: Signature) -> Summary:
    """An ONNX file knows its inputs and outputs, but not its layers' costs."""
    facts = [("dialect", signature.dialect), *_usage(signature.model_info, signature.inputs, signature.outputs)]
    free = (f"{name}: {', '.join(map(str, axes)) or 'none'}" for name, axes in signature.free_axes.items())
    return Summary(facts=[*facts, ("free axes", "; ".join(free))])


def _row(step: Step, weight_note: str) -> tuple[str, ...]:
    spec = step.layer.spec
    notes = [step.layer.remark()]
    if any(step.loss_weights):
        notes.append(f"loss weight {', '.join(f'{weight:g}' for weight in step.loss_weights)}")
    counts = (sum(blob.numel() for blob in step.layer.blobs), step.cost)
    return (
        *(spec.name, spec.type, ", ".join(step.tops), ", ".join(map(show_shape, step.top_shapes))),
        *(f"{count:,}" if count else "" for count in counts),
        "; ".join(filter(None, [*notes, weight_note])),
    )


def _weight_notes(net: Net, fit: Fit) -> dict[int, str]:
    steps = weighted_steps(net)
    notes = dict.fromkeys(fit.missing, "no weights") | {
        key: f"wrong shape: {how}" for key, how in fit.mismatched.items()
    }
    return {id(steps[key]): note for key, note in notes.items()}


def _usage(info: Message, inputs: dict[str, Shape], outputs: dict[str, Shape]) -> list[tuple[str, str]]:
    described = {each.name: f": {describe_input(each)}" for each in info.input}
    facts = [("input", f"{name} {show_shape(shape)}{described.get(name, '')}") for name, shape in inputs.items()]
    facts += [("output", f"{name} {show_shape(shape)}") for name, shape in outputs.items()]
    return [*facts, ("default output", info.output)] if info.output else facts
