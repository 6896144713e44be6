"""Public data sets, read in the layouts in which they are published."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

from caffe_compat.data.labelled import find_labelled, labelled_scenes
from caffe_compat.data.lists import read_list
from caffe_compat.data.scene_lists import LIST_NAME, read_scene_list
from caffe_compat.data.scenes import Annotation, Scene
from caffe_compat.data.truth import annotations_of
from caffe_compat.errors import CaffeCompatError, listing, suggest
from caffe_compat.files import PathLike, explained, natural_key, visible_files
from caffe_compat.media.image_files import IMAGE_SUFFIXES, UNREADABLE_SUFFIXES
from caffe_compat.media.images import image_size

_FRAMES = (".png", ".jpg", ".jpeg", ".ppm", ".webp", ".bmp", ".tif", ".tiff")
_TRUTHS = (*_FRAMES, ".flo", ".pfm", ".pgm", ".mat")
_DAVIS_INDEXES = ("480p", "2016", "2017")
_Splits = dict[str, Callable[[], Iterator[Scene]]]


def _folders(folder: Path) -> list[Path]:
    with explained("list", folder):
        entries = list(folder.iterdir()) if folder.is_dir() else []
    return sorted((entry for entry in entries if entry.is_dir() and entry.name[0] != "."), key=natural_key)


def _by_stem(folder: Path, suffixes: tuple[str, ...] = _TRUTHS) -> dict[str, Path]:
    """Pictures of any other format count too, where no file with one of the `suffixes` has their name."""
    others = {*IMAGE_SUFFIXES, *UNREADABLE_SUFFIXES} if ".png" in suffixes else ()
    files = visible_files(folder, {*suffixes, *others}) if folder.is_dir() else []
    found = {path.stem: path for path in files}
    for preferred in (IMAGE_SUFFIXES, suffixes):
        found |= {path.stem: path for path in files if path.suffix.lower() in preferred}
    for path in found.values():
        if path.suffix.lower() in UNREADABLE_SUFFIXES:
            image_size(path)  # raises, with the format and the cure
    return found


def _numbered(folder: Path, suffixes: tuple[str, ...] = _TRUTHS) -> dict[int, Path]:
    """A folder's files by the last number in their names."""
    numbers = ((re.findall(r"\d+", stem), path) for stem, path in _by_stem(folder, suffixes).items())
    return {int(found[-1]): path for found, path in numbers if found}


def _video(name: str, folder: Path) -> Iterator[tuple[int, Scene]]:
    """Each frame with its number and its neighbours."""
    frames = _numbered(folder, _FRAMES)
    for number, image in frames.items():
        yield number, Scene(f"{name}/{image.stem}", image, frames.get(number + 1), frames.get(number - 1))


def _with_truth(name: str, folder: Path, truths: dict[int, Path]) -> Iterator[tuple[Scene, Path]]:
    """The frames of a video whose numbers are in `truths`, each with its file."""
    return ((scene, truths[number]) for number, scene in _video(name, folder) if number in truths)


def _drawn(path: Path | None) -> tuple[Annotation, ...]:
    return (Annotation(path),) if path else ()


def _regions(path: Path | None) -> tuple[Annotation, ...]:
    return (Annotation(path, "regions"),) if path else ()


def _splits(read: Callable[[Path], Iterator[Scene]], places: dict[str, Path]) -> _Splits:
    return {name.lower(): partial(read, place) for name, place in places.items()}


def _annotated_pictures(images: Path, truth: Path) -> Iterator[Scene]:
    truths = _by_stem(truth)
    annotations = annotations_of(list(truths.values()))
    for stem, image in _by_stem(images, _FRAMES).items():
        yield Scene(stem, image, objects=(annotations[truths[stem]],) if stem in truths else ())


def _bsds(root: Path) -> _Splits:
    def read(images: Path) -> Iterator[Scene]:
        return _annotated_pictures(images, root / "groundTruth" / images.name)

    return _splits(read, {folder.name: folder for folder in _folders(root / "images")})


def _biped(root: Path) -> _Splits:
    def read(images: Path) -> Iterator[Scene]:
        images = images / "real" if (images / "real").is_dir() else images  # beside it may lie augmented copies
        return _annotated_pictures(images, root / "edge_maps" / images.relative_to(root / "imgs"))

    return _splits(read, {folder.name: folder / "rgbr" for folder in _folders(root / "imgs")})


def _multicue(root: Path) -> _Splits:
    """Its two splits are two tasks on the same pictures, whose annotators are NAME.1.png, NAME.2.png, ..."""

    def read(truth: Path) -> Iterator[Scene]:
        annotators = defaultdict(list)
        for stem, path in _by_stem(truth).items():
            annotators[Path(stem).stem].append(Annotation(path))
        for stem, image in _by_stem(root / "images", _FRAMES).items():
            if stem in annotators:
                yield Scene(stem, image, objects=tuple(annotators[stem]))

    return _splits(read, {folder.name: folder for folder in _folders(root / "ground-truth/images")})


def _camvid(root: Path) -> _Splits:
    def read(images: Path) -> Iterator[Scene]:
        labels = _by_stem(root / f"{images.name}annot")
        for _, video in groupby(_by_stem(images, _FRAMES).values(), key=lambda image: image.stem.split("_")[0]):
            frames = list(video)
            for previous, image, following in zip([None, *frames], frames, [*frames[1:], None], strict=False):
                label = labels.get(image.stem)
                yield Scene(image.stem, image, following, previous, objects=_regions(label), classes=label)

    return _splits(read, {folder.name: folder for folder in _folders(root) if (root / f"{folder.name}annot").is_dir()})


def _davis(root: Path) -> _Splits:
    def read(index: Path) -> Iterator[Scene]:
        # The 2016 release lists frames, and later ones list videos.
        listed = (Path(line.fields()[0]) for line in read_list(index))
        for video in dict.fromkeys(entry.parent.name or entry.name for entry in listed):
            masks = _numbered(root / "Annotations/480p" / video)
            for scene, mask in _with_truth(video, root / "JPEGImages/480p" / video, masks):
                yield replace(scene, motion=_regions(mask), objects=_regions(mask), classes=mask)

    indexes = next(filter(None, (_by_stem(root / "ImageSets" / name, (".txt",)) for name in _DAVIS_INDEXES)), {})
    return _splits(read, {name: index for name, index in indexes.items() if name != "trainval"})


def _sintel(root: Path) -> _Splits:
    def read(rendering: Path) -> Iterator[Scene]:
        for video in _folders(rendering):
            flows = _numbered(root / "flow" / video.name)
            for scene, flow in _with_truth(f"{rendering.name}/{video.name}", video, flows):
                yield replace(scene, flow=flow)

    return _splits(read, {name: root / name for name in ("clean", "final") if (root / name).is_dir()})


def _flying_chairs(root: Path) -> _Splits:
    def read(code: str | None) -> Iterator[Scene]:
        files = _by_stem(root)
        codes = dict(enumerate((line.text for line in read_list(indexes[0])), 1)) if indexes else {}
        for number in (stem.removesuffix("_img1") for stem in files if re.fullmatch(r"\d+_img1", stem)):
            if codes.get(int(number)) == code:
                image, next_image = files[f"{number}_img1"], files.get(f"{number}_img2")
                yield Scene(number, image, next_image, flow=files.get(f"{number}_flow"))

    places = (root, root.parent, root.parent.parent)
    indexes = [index for place in places if (index := place / "FlyingChairs_train_val.txt").is_file()]
    return {"train": lambda: read("1"), "val": lambda: read("2")} if indexes else {"train": lambda: read(None)}


def _rendered_video(name: str, frames: Path, *truths: Path) -> Iterator[Scene]:
    """`truths` are the folders of its flow, its motion boundaries and its object indices."""
    flows, motion, objects = map(_numbered, truths)
    for index, scene in _video(name, frames):
        outlines = _regions(objects.get(index))
        yield replace(scene, flow=flows.get(index), motion=_drawn(motion.get(index)), objects=outlines)


def _scene_flow(root: Path) -> _Splits:
    """FlyingThings3D, Monkaa and Driving: the same files under folders of different depth."""

    def cameras(folder: Path) -> Iterator[Path]:
        for child in _folders(folder):
            yield from [child] if child.name in ("left", "right") else cameras(child)

    def read(part: Path) -> Iterator[Scene]:
        for rendering in renderings:
            for camera in cameras(rendering / part):
                video = camera.parent.relative_to(rendering)
                future = video / "into_future" / camera.name
                motion = (root / kind / future for kind in ("optical_flow", "motion_boundaries"))
                objects = root / "object_index" / video / camera.name
                yield from _rendered_video(camera.relative_to(root).as_posix(), camera, *motion, objects)

    renderings = [folder for folder in _folders(root) if folder.name.startswith("frames_")]
    parts = {name: Path(name) for name in ("TRAIN", "TEST") if any((each / name).is_dir() for each in renderings)}
    return _splits(read, parts or {"train": Path()})


def _scene_flow_sampler(root: Path) -> _Splits:
    truths = [root / kind for kind in ("optical_flow/forward", "motion_boundaries", "object_index")]
    return {"train": partial(_rendered_video, "left", root / "RGB_cleanpass/left", *truths)}


def _vsb100(root: Path) -> _Splits:
    def read(part: Path) -> Iterator[Scene]:
        for video in _folders(part / "Groundtruth"):
            for scene, truth in _with_truth(video.name, part / "Images" / video.name, _numbered(video, (".mat",))):
                yield replace(scene, objects=_drawn(truth))

    parts = [folder for folder in (root, *_folders(root)) if (folder / "Groundtruth").is_dir()]
    parts.sort(key=lambda part: "fullres" in part.name)  # the full resolution takes the split's name
    return _splits(read, {"train" if "train" in part.absolute().name.lower() else "test": part for part in parts})


def _middlebury(root: Path) -> _Splits:
    def read() -> Iterator[Scene]:
        for video in _folders(root / "other-gt-flow"):
            for scene, flow in _with_truth(video.name, root / "other-data" / video.name, _numbered(video, (".flo",))):
                yield replace(scene, flow=flow)

    return {"train": read}


def _kitti(root: Path) -> _Splits:
    def read() -> Iterator[Scene]:
        images = _by_stem(root / "image_2") or _by_stem(root / "colored_0") or _by_stem(root / "image_0")
        for stem, flow in _by_stem(root / "flow_occ").items():
            if stem in images:
                yield Scene(stem, images[stem], images.get(f"{stem[:-2]}11"), flow=flow)

    return {"train": read}


@dataclass(frozen=True)
class Layout:
    name: str
    marks: tuple[str, ...]
    """Patterns that all match in its folder."""
    splits: Callable[[Path], _Splits]
    below: tuple[str, ...] = ()
    """Where that folder may lie in the unpacked archive."""


LAYOUTS = (
    Layout("BSDS500", ("groundTruth", "images"), _bsds, ("data", "BSDS500/data", "BSR/BSDS500/data")),
    Layout("BIPED", ("imgs/*/rgbr", "edge_maps"), _biped, ("edges", "BIPED/edges", "BIPEDv2/BIPED/edges")),
    Layout("Multicue", ("ground-truth/images", "images"), _multicue, ("multicue",)),
    Layout("CamVid", ("*annot",), _camvid),
    Layout("DAVIS", ("JPEGImages/480p", "ImageSets"), _davis),
    Layout("Sintel", ("flow/*/frame_*.flo",), _sintel, ("training",)),
    Layout("FlyingChairs", ("*_img1.*",), _flying_chairs, ("data", "FlyingChairs_release/data")),
    Layout("FlyingThings3D or Monkaa", ("frames_*pass*",), _scene_flow),
    Layout("the Scene Flow sampler", ("RGB_cleanpass",), _scene_flow_sampler, ("Sampler/FlyingThings3D",)),
    Layout("VSB100", ("Groundtruth", "Images"), _vsb100),
    Layout("VSB100", ("*/Groundtruth", "*/Images"), _vsb100),
    Layout("Middlebury", ("other-gt-flow",), _middlebury),
    Layout("KITTI", ("flow_occ",), _kitti, ("training",)),
)


def find_splits(folder: Path) -> _Splits | None:
    """A reader for each split of the public data set in `folder`, or None if it holds none."""
    for layout in LAYOUTS:
        for root in (folder / below for below in ("", *layout.below)):
            if all(any(root.glob(mark)) for mark in layout.marks):
                return layout.splits(root)
    return None


def default_split(splits: Collection[str], *preferred: str) -> str:
    """The first of the `preferred` splits that a set has, or else the whole set. Multicue's tasks are not mixed."""
    return next((name for name in (*preferred, "boundaries") if name in splits), "+".join(splits))


def has_splits(source: Path) -> bool:
    """Whether it is a public data set, and not a list or a user's own folder."""
    return source.is_dir() and not (source / LIST_NAME).exists() and find_splits(source) is not None


def own_folders(source: Path, labels: str = "") -> tuple[Path, Path] | None:
    """The pictures and the labels, if `source` is neither a list nor a public data set but holds them."""
    if labels:
        return source, Path(labels)
    return None if has_splits(source) or (source / LIST_NAME).exists() or not source.exists() else find_labelled(source)


def read_scenes(source: PathLike, split: str = "", labels: str = "") -> list[Scene]:
    """The scenes of a data set, each with the paths `image`, `next_image` and `flow`, and its annotations.

    Args:
        source: A public data set's folder, a list file, or a folder of pictures.
        split: Such as "val" or "train+val". Default: the training split, so that test data is never used unasked.
        labels: For a folder of pictures, their labels as `finetune` takes them.

    Raises:
        CaffeCompatError: The layout is unknown, there is no such split, or a file is missing.
    """
    source = Path(source)
    if not source.exists():
        raise CaffeCompatError(f"{source}: there is no such data set folder or list file")
    if folders := own_folders(source, labels):
        if split:
            raise CaffeCompatError(f"{source}: has no splits, but the split {split!r} was asked for")
        return labelled_scenes(*folders)
    if (index := source / LIST_NAME if source.is_dir() else source).exists():
        if split:
            raise CaffeCompatError(f"{index}: a list has no splits, but the split {split!r} was asked for")
        return read_scene_list(index)
    if (splits := find_splits(source)) is None:
        known = listing(dict.fromkeys(layout.name for layout in LAYOUTS), len(LAYOUTS))
        raise CaffeCompatError(
            f"{source}: holds no {LIST_NAME} and is not laid out like {known}; "
            "name a folder of pictures and then their labels, or use a list file"
        )
    scenes: list[Scene] = []
    for name in re.findall(r"[^+, ]+", split.lower()) or re.findall(r"[^+]+", default_split(splits, "train")):
        if name not in splits:
            raise CaffeCompatError(f"{source}: has no split {name!r}, only {listing(splits)}.{suggest(name, splits)}")
        scenes += splits[name]()
    if not scenes:
        raise CaffeCompatError(f"{source}: found no frames that go with its truth; is the data set complete?")
    return scenes
