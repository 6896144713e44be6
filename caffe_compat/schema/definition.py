"""A prototxt, read and upgraded to the one form that the rest of the package knows."""

from collections.abc import Collection
from dataclasses import dataclass

from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.files import PathLike
from caffe_compat.schema.dialects import apply_dialect, decide_dialect, evident_fork
from caffe_compat.schema.messages import Message, copied, pb
from caffe_compat.schema.spellings import resolve_spellings
from caffe_compat.schema.text import read_message
from caffe_compat.schema.upgrade import upgrade_syntax


@dataclass(frozen=True)
class Definition:
    """`proto` is a NetParameter in current syntax, with the layers of all phases. Its types need no dialect."""

    proto: Message
    origin: str = "network"
    dialect: str = "bvlc"
    dialect_reason: str = ""
    # The fork that the files show, whichever dialect they are read in. The default preprocessing follows it.
    written_for: str = ""


def define(
    net: Message, origin: PathLike = "network", dialect: str | None = None, weight_types: Collection[str] = ()
) -> Definition:
    """Upgrade a copy of a parsed NetParameter."""
    net = copied(net)
    with located(origin):
        upgrade_syntax(net)
        if not net.layer:
            raise CaffeCompatError("there are no layers in it")
        resolve_spellings(net)
        dialect, reason = decide_dialect(net, dialect, weight_types)
        fork = evident_fork(net, weight_types)
        apply_dialect(net, dialect)
    return Definition(net, str(origin), dialect, reason, fork[0] if fork else "")


def read_definition(path: PathLike, dialect: str | None = None, weight_types: Collection[str] = ()) -> Definition:
    return define(read_message(path, pb.NetParameter), path, dialect, weight_types)
