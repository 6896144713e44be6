"""The schema's messages and constants, as protoc would have written them."""

from typing import Any

from caffe_compat.schema.messages import pb

__all__ = ["DESCRIPTOR", *vars(pb)]

DESCRIPTOR = pb.NetParameter.DESCRIPTOR.file


def __getattr__(name: str) -> Any:
    return getattr(pb, name)


def __dir__() -> list[str]:
    return __all__
