"""What an ONNX file of ours says about itself, so that `detect` needs nothing else."""

from collections.abc import Mapping
from dataclasses import dataclass

from google.protobuf import json_format

from caffe_compat.errors import CaffeCompatError
from caffe_compat.graph.locality import Locality
from caffe_compat.schema.signature import Signature

_PREFIX = "caffe_compat."


@dataclass(frozen=True)
class Metadata:
    signature: Signature
    locality: Locality | None = None
    # "fp32", "fp16" or "int8".
    numbers: str = "fp32"

    def entries(self) -> dict[str, str]:
        locality = self.locality.to_json() if self.locality else ""
        fields = {"signature": self.signature.to_json(), "locality": locality, "numbers": self.numbers}
        return {_PREFIX + key: text for key, text in fields.items()}

    @classmethod
    def read(cls, entries: Mapping[str, str]) -> Metadata | None:
        """None for another tool's file."""
        if f"{_PREFIX}signature" not in entries:
            return None
        try:
            signature, locality, numbers = (entries[_PREFIX + key] for key in ("signature", "locality", "numbers"))
            return cls(Signature.from_json(signature), Locality.from_json(locality) if locality else None, numbers)
        except (ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError, json_format.ParseError) as error:
            raise CaffeCompatError("its metadata is damaged; export it again") from error
