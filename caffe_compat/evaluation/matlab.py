"""Annotations in the MATLAB files of BSDS and VSB100."""

import io
from typing import Literal

import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.evaluation.truth import Truth, as_truth, truth_from_mask
from caffe_compat.files import PathLike, read_bytes
from caffe_compat.media import Array

MOST_BYTES = 2**28

Field = Literal["Boundaries", "Segmentation"]


def read_annotators(path: PathLike, field: Field = "Boundaries") -> list[Array]:
    """Each annotator's (H, W) `groundTruth{k}.Boundaries` or `.Segmentation`."""
    fields = _read_fields(path)
    if field not in fields:
        raise CaffeCompatError(f"{path}: its groundTruth has no {field}")
    return fields[field]


def read_matlab_truth(path: PathLike) -> Truth:
    """The boundaries that the file holds, or else those of its segmentations."""
    fields = _read_fields(path)
    if "Boundaries" in fields:
        return as_truth(fields["Boundaries"])
    return as_truth([truth_from_mask(regions).annotators[0] for regions in fields["Segmentation"]])


def _read_fields(path: PathLike) -> dict[str, list[Array]]:
    from scipy.io import loadmat  # slow to import, and `detect --nms` has no use for it

    content = io.BytesIO(read_bytes(path, MOST_BYTES))
    try:
        stored = loadmat(content, variable_names=["groundTruth"]).get("groundTruth", np.empty(0))
    except NotImplementedError as error:
        raise CaffeCompatError(f"{path}: MATLAB's v7.3 format is not supported; save the file with -v7") from error
    except Exception as error:  # SciPy answers damage with many types, from zlib.error to TypeError
        raise CaffeCompatError(f"{path}: damaged, or not a MATLAB file: {error}") from error
    # Annotators come as a cell array of structs, or as one struct array.
    structs = [struct for entry in np.ravel(stored) for struct in np.ravel(entry)] if stored.dtype.kind in "OV" else []
    fields = {
        field: [struct[field] for struct in structs]
        for field in ("Boundaries", "Segmentation")
        if structs and all(field in (getattr(struct, "dtype", np.dtype(int)).names or ()) for struct in structs)
    }
    maps = [one for field in fields.values() for one in field]
    plain = all(isinstance(one, np.ndarray) and one.ndim == 2 and one.size and one.dtype.kind in "buif" for one in maps)
    if not plain or len({one.shape for one in maps}) != 1:
        raise CaffeCompatError(f"{path}: expected groundTruth{{k}}.Boundaries or .Segmentation, as maps of one size")
    return fields
