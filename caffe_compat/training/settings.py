"""A solver prototxt: reading it, overriding its fields, and refusing what makes no sense."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from caffe_compat.errors import CaffeCompatError, listing, located, suggest
from caffe_compat.files import PathLike
from caffe_compat.models import built_in_files, find_file
from caffe_compat.schema.messages import Message, copied, enum_name, pb
from caffe_compat.schema.text import parse_text, read_message

SOLVER_TYPES = ("SGD", "Nesterov", "AdaGrad", "RMSProp", "AdaDelta", "Adam", "AdamW")
POLICIES = ("fixed", "step", "multistep", "exp", "inv", "poly", "sigmoid", "cosine", "plateau")
NET_FIELDS = ("net", "net_param", "train_net", "train_net_param")
MAX_ITER_SIZE = 65536
MAX_WORKERS = 256

_RANGES = {
    **dict.fromkeys(("warmup_share", "average_share", "final_lr_ratio", "plateau_threshold"), (0, 1)),
    **dict.fromkeys(("momentum", "momentum2", "rms_decay"), (0, 1)),
    **dict.fromkeys(("base_lr", "weight_decay", "delta", "max_iter", "max_seconds"), (0, math.inf)),
    **dict.fromkeys(("display", "snapshot", "test_interval"), (0, math.inf)),
    **dict.fromkeys(("average_loss", "plateau_patience", "statistics_iter"), (1, math.inf)),
    "iter_size": (1, MAX_ITER_SIZE),
    "workers": (0, MAX_WORKERS),
}
_ASSIGNMENT = re.compile(r"\s*([^=:{\s][^=:{]*?)\s*=(.*)", re.DOTALL)


@dataclass(frozen=True)
class RunSettings:
    """All that decides a run. `proto` is the SolverParameter; the rest has no place in it."""

    proto: Message
    origin: str = "solver"
    dialect: str | None = None
    # None leaves the choice to `solver_mode`.
    device: str | None = None
    # Where the data layers read instead. `data` also moves the test layers that shared the training layers' source.
    # Each is one path, or a pair of a folder of pictures and their labels.
    data: str | tuple[str, str] = ""
    test_data: str | tuple[str, str] = ""
    # Start from weights that fit only in part, leaving the rest to the fillers.
    partial: bool = False
    # Let the first convolution gain input channels, with filters from this file or, if it is empty, zeros.
    widen: str | None = None
    # The layer types in the weights that the whole run began with, which can decide the dialect.
    weight_types: frozenset[str] = frozenset()
    # A curriculum's stage: its name, and what it changes in the data layers.
    stage: str = ""
    stage_data: str = ""
    split: str | None = None
    flow: str | None = None

    @property
    def prefix(self) -> str:
        """What the names of all the run's files start with."""
        prefix: str = self.proto.snapshot_prefix
        if not prefix or prefix.endswith(("/", "\\")) or Path(prefix).is_dir():
            return str(Path(prefix) / Path(self.origin).stem)
        return prefix


def read_settings(path: PathLike, changes: Iterable[str] = ()) -> RunSettings:
    """The settings of a training run, for `train` and `Solver`.

    Args:
        path: A solver file, or a built-in recipe's name.
        changes: As for --set: solver text, "field=value", or "LAYER.field.field=value" for the network.

    Raises:
        CaffeCompatError: The file cannot be parsed, or a change names no field.
    """
    path = find_file(path, built_in_files("solver"), "solver")
    proto = read_message(path, pb.SolverParameter)
    for change in changes:
        with located(f"--set {change!r}"):
            assignment = _ASSIGNMENT.fullmatch(change)
            if assignment is None:
                override(proto, parse_text(change, pb.SolverParameter, "solver text"))
            elif "." not in assignment[1] or assignment[1].partition(".")[0] in proto.DESCRIPTOR.fields_by_name:
                assign(proto, assignment[1].split("."), assignment[2])
            else:
                proto.set.append(change)
    return RunSettings(proto, str(path))


def split_stages(stages: Iterable[str]) -> list[str]:
    """Caffe's -stage takes several, joined by commas."""
    return [name for each in stages for name in each.split(",")]


def overridden(
    settings: RunSettings,
    stages: Iterable[str] = (),
    level: int | None = None,
    freeze: Iterable[str] = (),
    **fields: object,
) -> RunSettings:
    """With more stages and frozen layers, another level, and those of the solver's `fields` that are not None."""
    proto = copied(settings.proto)
    try:
        override(proto, pb.SolverParameter(**fields))
    except ValueError as error:
        raise CaffeCompatError(str(error)) from None
    proto.freeze.extend(freeze)
    if state := pb.NetState(stage=split_stages(stages), level=level).SerializeToString():
        for _ in range(len(proto.test_state), len(proto.test_iter)):
            proto.test_state.add()
        for each in (proto.train_state, *proto.test_state):
            each.MergeFromString(state)
    return replace(settings, proto=proto)


def override(proto: Message, changes: Message) -> None:
    """Replace the fields that `changes` sets. Only changes to the network add up."""
    names = {field.name for field, _ in changes.ListFields()} - {"set"}
    for alternatives in (NET_FIELDS, ("type", "solver_type"), ("warmup_iter", "warmup_share")):
        names.update(alternatives if names.intersection(alternatives) else ())
    for name in names:
        proto.ClearField(name)
    proto.MergeFrom(changes)


def assign(message: Message, path: list[str], value: str) -> None:
    """Set a field, given as a path of names, from its text. Strings need no quotes, and an empty value clears it."""
    *parents, name = path
    for parent in parents:
        _require_field(message, parent)
        if message.DESCRIPTOR.fields_by_name[parent].message_type is None:
            raise CaffeCompatError(f"{parent} has no fields")
        message = getattr(message, parent)
        if not hasattr(message, "DESCRIPTOR"):
            message = message[0] if message else message.add()
    field = _require_field(message, name)
    message.ClearField(name)
    if not (value := value.strip()):
        return
    if field.type == field.TYPE_STRING and value[0] not in "\"'[":
        value = '"{}"'.format(value.replace("\\", "\\\\").replace('"', '\\"'))
    message.MergeFrom(parse_text(f"{name}: {value}", type(message), "the value"))


def _require_field(message: Message, name: str) -> Message:
    fields = message.DESCRIPTOR.fields_by_name
    if name not in fields:
        raise CaffeCompatError(f"{message.DESCRIPTOR.name} has no field {name!r}.{suggest(name, fields)}")
    return fields[name]


def checked(proto: Message) -> Message:
    """A copy in current syntax, with the defaults that depend on other fields filled in."""
    proto = copied(proto)
    if proto.HasField("solver_type"):
        if proto.HasField("type"):
            raise CaffeCompatError("give `type` or the old `solver_type`, not both")
        proto.type = enum_name(proto, "solver_type")
        proto.ClearField("solver_type")
    proto.type = _one_of("type", proto.type, SOLVER_TYPES)
    proto.lr_policy = _one_of("lr_policy", proto.lr_policy or "fixed", POLICIES)
    proto.regularization_type = _one_of("regularization_type", proto.regularization_type, ("L1", "L2"))
    proto.precision = _one_of("precision", proto.precision, ("exact", "fast"))
    if proto.type == "AdamW" and not proto.HasField("momentum"):
        proto.momentum = 0.9
    if proto.lr_policy == "plateau" and not proto.HasField("gamma"):
        proto.gamma = 0.1
    for field, value in proto.ListFields():
        least, most = _RANGES.get(field.name, (-math.inf, math.inf))
        if isinstance(value, int | float) and not (least <= value <= most and math.isfinite(value)):
            bounds = f"from {least} to {most}" if most < math.inf else f"at least {least}" if least >= 0 else "finite"
            raise CaffeCompatError(f"{field.name} must be {bounds}, not {value:g}")
    for wrong, message in _contradictions(proto):
        if wrong:
            raise CaffeCompatError(message)
    return proto


def _one_of(field: str, value: str, known: tuple[str, ...]) -> str:
    for name in known:
        if name.lower() == value.lower():
            return name
    raise CaffeCompatError(f"{field} is one of {listing(known, len(known))}, not {value!r}.{suggest(value, known)}")


def _contradictions(proto: Message) -> list[tuple[object, str]]:
    policy, length = proto.lr_policy, proto.max_iter or proto.max_seconds
    follows_progress = policy in ("poly", "cosine") or proto.warmup_share or proto.average_share or proto.graduated_dsn
    return [
        (sum(map(proto.HasField, NET_FIELDS)) != 1, f"name the network with exactly one of {listing(NET_FIELDS)}"),
        (proto.type in ("AdaGrad", "RMSProp") and proto.momentum, f"{proto.type} takes no momentum"),
        (proto.type.startswith("Adam") and 1 in (proto.momentum, proto.momentum2), "Adam's momenta must be below 1"),
        (policy == "step" and proto.stepsize < 1, 'lr_policy "step" needs a stepsize of at least 1'),
        (policy not in ("fixed", "sigmoid") and proto.gamma < 0, "gamma must not be negative"),
        (policy == "poly" and proto.power < 0, "power must not be negative"),
        (follows_progress and not length, "this schedule follows the run's progress, so set max_iter or max_seconds"),
        (
            policy == "plateau" and not (proto.test_interval and any(proto.test_iter[:1])),
            'lr_policy "plateau" watches the validation loss, so set test_iter and test_interval',
        ),
        (proto.warmup_iter and proto.warmup_share, "give warmup_iter or warmup_share, not both"),
        (proto.side_loss and not proto.graduated_dsn, "side_loss has no effect without graduated_dsn: true"),
        (min(proto.test_iter, default=0) < 0, "test_iter must not be negative"),
        (proto.snapshot_diff, "snapshot_diff is not supported; snapshots hold weights and history, not gradients"),
    ]
