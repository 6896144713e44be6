"""The schema's message classes, as `pb.NetParameter`, `pb.TRAIN` and so on."""

import copyreg
from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.internal.enum_type_wrapper import EnumTypeWrapper

from caffe_compat.schema.build import DESCRIPTORS

# The classes are made at run time, so a type checker cannot know their fields.
Message = Any


def _classes() -> SimpleNamespace:
    # A pool of our own: the default one may hold another package's `caffe.*` names.
    pool = descriptor_pool.DescriptorPool()
    found: dict[str, object] = {}
    for source in descriptor_pb2.FileDescriptorSet.FromString(DESCRIPTORS.read_bytes()).file:
        file = pool.AddSerializedFile(source.SerializeToString())
        found |= {name: message_factory.GetMessageClass(kind) for name, kind in file.message_types_by_name.items()}
        for name, enum in file.enum_types_by_name.items():
            found |= {name: EnumTypeWrapper(enum)} | {value.name: value.number for value in enum.values}
    return SimpleNamespace(**found)


def _unpickled(name: str, serialised: bytes) -> Message:
    return getattr(pb, name).FromString(serialised)


def _pickled(message: Message) -> tuple[Any, ...]:
    """Pickle would look for the class in a generated module, which we do not have."""
    return _unpickled, (message.DESCRIPTOR.name, message.SerializePartialToString())


pb = _classes()
for _kind in vars(pb).values():
    if isinstance(_kind, type):
        copyreg.pickle(_kind, _pickled)


def copied(message: Message) -> Message:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def enum_name(message: Message, field: str) -> str:
    """The name of an enum field's value, such as "MAX"."""
    return str(message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number[getattr(message, field)].name)


def describe(layer: Message) -> str:
    """A layer as errors name it."""
    kind = repr(layer.type)[1:-1]  # control characters stay out of the message
    return f"{f'line {layer.source_line}: ' if layer.source_line else ''}layer {layer.name!r} ({kind})"
