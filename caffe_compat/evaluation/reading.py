"""Predictions and truth as files hold them. Training reads its truth through these functions too."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.evaluation.drawings import PictureKind, ink, kind_of
from caffe_compat.evaluation.labels import WHITE
from caffe_compat.evaluation.matlab import read_matlab
from caffe_compat.evaluation.truth import Truth, as_truth, joined, truth_from_flow, truth_from_mask
from caffe_compat.files import PathLike, explained
from caffe_compat.media import Array, Flow, size_text
from caffe_compat.media.flow_files import read_flow, read_pfm
from caffe_compat.media.image_files import opened
from caffe_compat.media.images import IMAGE_SUFFIXES, read_labels, read_map

# Where two files differ only in their suffix, the earlier suffix is the more exact, and wins.
_MAP_SUFFIXES = (".npy", ".png", ".tif", ".tiff", *sorted(IMAGE_SUFFIXES))
PREDICTION_SUFFIXES = (*_MAP_SUFFIXES, ".mat")
TRUTH_SUFFIXES = (".mat", ".flo", ".pfm", *_MAP_SUFFIXES)

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
ARRAY_SUFFIXES = (".npy", ".mat", ".pfm")
_DEEP_COLOUR_PNG = (16, 2)
_PNG_WITH_ALPHA = ((8, 4), (8, 6))
_FILES_SAMPLED = 8


def read_prediction(path: PathLike) -> Array:
    """A soft map. Grey levels stay whole numbers: in float32 some would fall on the wrong side of a threshold."""
    if Path(path).suffix.lower() in ARRAY_SUFFIXES:
        soft = _read_array(Path(path))
        # MATLAB stores logical maps, and doubles that are whole numbers, as integers.
        return soft.astype(np.float32) if soft.dtype.kind != "f" and soft.max() <= 1 else soft
    soft = read_map(path)
    return np.asarray(np.rint(soft * np.float32(65535)), np.uint16) if 0 <= soft.min() <= soft.max() <= 1 else soft


def read_truth(*paths: PathLike, kind: PictureKind | None = None, ignore: Sequence[int] = ()) -> Truth:
    """One picture's true boundaries, from a .mat file, a flow file, or a picture for each annotator.

    `kind` says whether pictures draw lines or fill regions; by default their content tells. `ignore` lists the void
    labels of masks.
    """
    files = [Path(path) for path in paths]
    kind = kind or picture_kind(files)
    return read_annotations([(path, kind) for path in files], ignore)


def read_annotations(files: Sequence[tuple[Path, PictureKind]], ignore: Sequence[int] = ()) -> Truth:
    """`read_truth` for files that each have a kind of their own."""
    truths = [_read_one(path, kind, ignore) for path, kind in files]
    for (path, _), truth in zip(files, truths, strict=True):
        require_size(truth.annotators[0], path, truths[0].annotators[0], files[0][0])
    return joined(truths)


def read_regions(path: PathLike) -> Array:
    """A label map. A mask that was saved as JPEG, or drawn in the alpha channel, is black and white."""
    path = Path(path)
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return _read_array(path)
    if path.suffix.lower() in JPEG_SUFFIXES:
        return (read_map(path) >= 0.5) * np.int32(WHITE)
    return read_labels(path) if (alpha := _drawn_in_alpha(path)) is None else (alpha > WHITE // 2) * np.int32(WHITE)


def read_true_flow(path: Path) -> Flow:
    """With NaN where it is unknown or marked as invalid."""
    flow = read_flow(path)
    if marks := invalid_marks(path):
        flow[require_size(read_map(marks), marks, flow, path) > 0] = np.nan
    return flow


def invalid_marks(flow: Path) -> Path | None:
    """Sintel marks unknown flow in pictures of their own: invalid/SCENE/FRAME.png beside flow/SCENE/FRAME.flo."""
    scene = flow.resolve().parent if ".." in flow.parts else flow.absolute().parent
    marks = scene.parent.parent / "invalid" / scene.name / f"{flow.stem}.png"
    return marks if scene.parent.name == "flow" and marks.is_file() else None


def require_size(array: Array, path: Path, like: Array, other: Path) -> Array:
    if array.shape[:2] != like.shape[:2]:
        raise CaffeCompatError(f"{path} is {size_text(array)}, but {other} is {size_text(like)}; they must match")
    return array


def is_picture(path: Path) -> bool:
    """Whether a truth file holds one plain map, and not MATLAB's annotations or flow."""
    return "matrix" in read_matlab(path) if path.suffix.lower() == ".mat" else not is_flow(path)


def is_flow(path: Path) -> bool:
    if _png_samples(path) == _DEEP_COLOUR_PNG:
        with opened(path) as file:
            return bool(np.asarray(file.decode())[..., 2].max() <= 1)  # KITTI's blue says which pixels are valid
    return path.suffix.lower() == ".flo" or _start(path).startswith(b"PF")


def picture_kind(paths: Sequence[Path], thick_lines: bool = True) -> PictureKind:
    """Judged on a few files that are not blank. Without `thick_lines`, strokes wider than six pixels are masks."""

    def pictures() -> Iterator[Array]:
        for path in dict.fromkeys([*sample_of(paths), *paths]):
            with suppress(CaffeCompatError):  # damage is reported when the file's own turn comes
                if not is_picture(path):
                    return
                if np.ptp((labels := read_regions(path)).astype(np.float32)):
                    yield labels

    return kind_of(islice(pictures(), _FILES_SAMPLED), thick_lines)


def sample_of(paths: Sequence[Path]) -> Sequence[Path]:
    return paths[:: max(-(-len(paths) // _FILES_SAMPLED), 1)]


def _start(path: Path) -> bytes:
    with explained("read", path), path.open("rb") as file:
        return file.read(26)


def _png_samples(path: Path) -> tuple[int, ...]:
    """A PNG file's bit depth and colour type; nothing for other files."""
    return tuple(start[24:]) if (start := _start(path)).startswith(b"\x89PNG") else ()


def _read_one(path: Path, kind: PictureKind, ignore: Sequence[int]) -> Truth:
    suffix = path.suffix.lower()
    if suffix == ".mat" and "matrix" not in (fields := read_matlab(path)):
        if "Segmentation" in fields and (kind == "masks" or "Boundaries" not in fields):
            return joined([truth_from_mask(regions, ignore) for regions in fields["Segmentation"]])
        return as_truth(fields["Boundaries"])
    if is_flow(path):
        return truth_from_flow(read_true_flow(path))
    if kind == "masks":
        return truth_from_mask(read_regions(path), ignore)
    votes = ink(_read_array(path) if suffix in ARRAY_SUFFIXES else _read_tones(path), suffix in JPEG_SUFFIXES)[None]
    return Truth(votes > 0, votes=votes)


def _read_array(path: Path) -> Array:
    if path.suffix.lower() == ".mat":
        if "matrix" not in (fields := read_matlab(path)):
            raise CaffeCompatError(f"{path}: holds annotators' truth, but one plain matrix is needed here")
        array = fields["matrix"][0]
    else:
        array = read_map(path) if path.suffix.lower() == ".npy" else np.atleast_3d(read_pfm(path))[..., 0]
    if not np.isfinite(array).all():
        raise CaffeCompatError(f"{path}: holds NaN or infinite values")
    return np.ascontiguousarray(array)


def _read_tones(path: Path) -> Array:
    return read_map(path) if (alpha := _drawn_in_alpha(path)) is None else alpha / np.float32(WHITE)


def _drawn_in_alpha(path: Path) -> Array | None:
    """The alpha channel of a PNG that has one colour on a transparent ground, as a drawing program's layer has."""
    if _png_samples(path) not in _PNG_WITH_ALPHA:
        return None
    with opened(path) as file:
        channels = np.asarray(file.decode())
    alpha = channels[..., -1]
    colours = channels[alpha > WHITE // 2][:, :-1]
    return alpha if not alpha.all() and (colours == colours[:1]).all() else None
