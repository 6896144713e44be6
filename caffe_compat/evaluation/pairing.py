"""Finding which truth files go with which prediction."""

import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.evaluation.reading import PREDICTION_SUFFIXES, TRUTH_SUFFIXES
from caffe_compat.files import visible_files

logger = logging.getLogger(__name__)

Key = tuple[str, ...]  # a path below its folder, without suffix or letter case

# Middlebury, FlyingChairs and FlyingThings3D name a flow differently from its frame.
_FRAME_NAMES = (
    (r"flow(\d+)", r"frame\1"),
    (r"(\d+)_flow", r"\1_img1"),
    (r"opticalflowintofuture_(\d+)_[lr]", r"\1"),
)


class Pair(NamedTuple):
    name: str
    prediction: Path
    truths: list[Path]  # one file, or one for each annotator


def pair_files(predictions: Path, truth: Path, skip_missing: bool = False) -> list[Pair]:
    """Pair two files, or the files below two folders.

    Files pair when one's path ends with the other's, so either folder may be given a level higher. Annotators of NAME
    are NAME_1, NAME-2, NAME.3, ... or the files in a folder NAME. Truth without a prediction is an error unless
    `skip_missing`.
    """
    predicted, true = _index(predictions, PREDICTION_SUFFIXES), _index(truth, TRUTH_SUFFIXES)
    # Many methods publish each map twice, as png/NAME.png and mat/NAME.mat.
    pictured = {key[-1] for key, path in predicted.items() if path.suffix.lower() != ".mat"}
    predicted = {
        key: path for key, path in predicted.items() if path.suffix.lower() != ".mat" or key[-1] not in pictured
    }
    if predictions.is_file() and truth.is_file():
        return [Pair(predictions.stem, predictions, [truth])]
    by_ending: dict[Key, list[Key]] = defaultdict(list)
    for key in predicted:
        for start in range(len(key)):
            by_ending[key[start:]].append(key)

    def matches(name: Key) -> list[Key]:
        if name in predicted or name not in by_ending:
            return next(([name[start:]] for start in range(len(name)) if name[start:] in predicted), [])
        return by_ending[name]

    claims: dict[Key, dict[Key, list[Path]]] = defaultdict(lambda: defaultdict(list))
    missing = []
    for key, path in true.items():
        name = next(filter(matches, picture_names(key)), None)
        if name is None:
            missing.append(path)
            continue
        for match in matches(name):
            claims[match][name].append(path)
    if missing and not ((skip_missing or predictions.is_file()) and claims):
        names = listing((path.relative_to(truth if truth.is_dir() else truth.parent) for path in missing), 3)
        cure = "; --skip-missing scores the rest" if claims else "; a prediction needs its truth's name and subfolder"
        raise CaffeCompatError(f"{predictions}: no prediction for {len(missing)} of {len(true)} truths: {names}{cure}")
    if missing or len(claims) < len(predicted):
        unused = len(predicted) - len(claims)
        logger.info("Left out: %d truths without a prediction, %d predictions without truth", len(missing), unused)

    pairs = []
    for key in sorted(claims):
        groups = list(claims[key].values())
        if key in claims[key]:
            groups = [claims[key][key]]
        elif len(groups) > 1:
            raise CaffeCompatError(
                f"{predicted[key]} could go with {listing((group[0] for group in groups), 2)}; "
                "give the predictions the truth's subfolders, or name a deeper truth folder"
            )
        pairs.append(Pair("/".join(key), predicted[key], groups[0]))
    _refuse_shared_truth(pairs, predictions)
    return pairs


def _refuse_shared_truth(pairs: Sequence[Pair], folder: Path) -> None:
    """A truth may serve twice, as for Sintel's two passes, but not one video's truth for every video's frames."""
    users: dict[Path, list[Pair]] = defaultdict(list)
    for pair in pairs:
        users[pair.truths[0]].append(pair)
    for truth, sharing in users.items():
        if len(sharing) > 1 and any(pair.prediction.parent.name != truth.parent.name for pair in sharing):
            names = listing((pair.prediction.relative_to(folder) for pair in sharing), 2)
            raise CaffeCompatError(f"{truth} could go with {names} in {folder}; name a deeper folder of predictions")


def picture_names(key: Key) -> Iterator[Key]:
    """What the picture may be called that a truth file describes, the likeliest first."""
    *folders, stem = key
    yield key
    for pattern, replacement in (*_FRAME_NAMES, (r"(.+)[-_.]\d{1,2}", r"\1")):
        if found := re.fullmatch(pattern, stem):
            yield (*(folder for folder in folders if folder != "into_future"), found.expand(replacement))
    if folders:
        yield tuple(folders)


def _index(place: Path, suffixes: Sequence[str]) -> dict[Key, Path]:
    if not place.exists():
        raise CaffeCompatError(f"{place}: no such file or folder")
    files = [place] if place.is_file() else visible_files(place, suffixes, recursive=True)
    if not files or files[0].suffix.lower() not in suffixes:
        raise CaffeCompatError(f"{place}: found no {listing(dict.fromkeys(suffixes), 5)} files")
    return index_files(files, place, suffixes)


def key_of(path: PurePath) -> Key:
    return tuple(unicodedata.normalize("NFC", part).casefold() for part in (*path.parent.parts, path.stem))


def index_files(files: Sequence[Path], place: Path, suffixes: Sequence[str]) -> dict[Key, Path]:
    """Files by their paths below `place`. Of two that differ only in their suffix, the earlier suffix wins."""
    index: dict[Key, Path] = {}
    for path in files:
        key = key_of(Path(path.name) if path == place else path.relative_to(place))
        rival = index.setdefault(key, path)
        if rival != path and rival.suffix.lower() == path.suffix.lower():
            raise CaffeCompatError(f"{rival} and {path} differ only in letter case, so they cannot be told apart")
        index[key] = min(rival, path, key=lambda file: suffixes.index(file.suffix.lower()))
    return index
