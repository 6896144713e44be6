"""The weights that training starts from."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from caffe_compat.converters.weights.fitting import Fit, apply_weights, weighted_layers
from caffe_compat.converters.weights.formats import read_weights
from caffe_compat.converters.weights.stored import Weights
from caffe_compat.data.locations import locate
from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.files import PathLike
from caffe_compat.loading import read_source
from caffe_compat.models import ModelSource, names_weights
from caffe_compat.net import Net

logger = logging.getLogger(__name__)


def weight_files(entries: Iterable[str], named_in: PathLike) -> list[tuple[str, Path]]:
    """Each file with the prefix for its layer names. An entry is FILE, PREFIX=FILE, or several joined by commas."""

    def exists(name: str) -> bool:
        return Path(locate(name, named_in)).is_file()

    found = []
    for name in (name for entry in entries for name in ([entry] if exists(entry) else entry.split(","))):
        prefix, _, path = name.partition("=") if "=" in name and not exists(name) else ("", "", name)
        found.append((prefix, Path(locate(path, named_in))))
    return found


def read_start(entries: Iterable[str], named_in: PathLike) -> list[Weights]:
    """A built-in model's name stands for its weights."""
    return [_read(path).prefixed(prefix) for prefix, path in weight_files(entries, named_in)]


def _read(path: Path) -> Weights:
    own = read_source(ModelSource.find(path, path))[1] if names_weights(path) else None  # with its trunk, if any
    return own or read_weights(path)


def layer_types(files: Iterable[Weights]) -> frozenset[str]:
    return frozenset(kind for weights in files for kind in weights.types.values())


def load_start(net: Net, files: Sequence[Weights], seed: int, partial: bool = False, widen: str | None = None) -> None:
    """Copy in the layers that each file has, later files over earlier ones. The other layers get their fillers.

    With `widen`, a first convolution may have more input channels than in the files. It names the weights that have
    the added channels' filters, or is empty for zeros.
    """
    added = read_weights(widen) if widen else widen is not None
    fits = []
    for weights in files:
        fit = apply_weights(net, weights, partial=True, widen=added)
        if fit.mismatched and not partial:
            raise CaffeCompatError(
                f"{weights.origin} does not fit {net.definition.origin}: {fit.problems[0]}. "
                "Rename such a layer to train it afresh, or pass --partial or --widen"
            )
        if not fit.loaded and not fit.mismatched:
            raise CaffeCompatError(
                f"{weights.origin}: none of its layers ({listing(weights.blobs, 3)}) is in {net.definition.origin} "
                f"({listing(weighted_layers(net), 3)}). To put a prefix before their names, give it as PREFIX=FILE"
            )
        logger.info("%s: %s", weights.origin, replace(fit, missing=[]))
        fits.append(fit)
    fill_unset(net, fits, seed)
    loaded = {key for fit in fits for key in fit.loaded}
    if files and (fresh := [key for key in weighted_layers(net) if key not in loaded]):
        logger.info("From their fillers: %s", listing(fresh))


def fill_unset(net: Net, fits: Sequence[Fit], seed: int) -> None:
    """Fill only the blobs that no file has set, since a fork's filler may be one that we lack."""
    unset = [set(map(id, fit.unset)) for fit in fits]
    net.fill((param for param in net.params if all(id(param) in each for each in unset)), seed)


def fill_frozen_upsampling(net: Net) -> None:
    """Let each layer whose weights are frozen at zero replace them."""
    filled = []
    for param in net.params:
        with net.blaming(param.layer.spec):
            if not (param.index or param.lr_mult or param.tensor.any()) and param.layer.replace_frozen_zeros():
                filled.append(repr(param.layer.spec.name))
    if filled:
        logger.info("Filled the frozen all-zero Deconvolution %s with bilinear weights", listing(filled))
