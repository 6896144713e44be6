"""The SceneData layer: frame, flow and label together, under one random augmentation."""

import math
import os
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from caffe_compat.data.augment import Draw
from caffe_compat.data.label_losses import losses_reading
from caffe_compat.data.labels import boundary_label, read_votes
from caffe_compat.data.samples import Samples
from caffe_compat.data.scene_source import Frame, SceneSource
from caffe_compat.data.scenes import Scene
from caffe_compat.data.truth import read_true_flow
from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.evaluation.reading import require_size
from caffe_compat.media import Array
from caffe_compat.media.frame_pair import FramePair
from caffe_compat.media.images import read_image, read_map
from caffe_compat.media.inputs import mean_and_scale, needs, network_input, role_of
from caffe_compat.schema.messages import Message, copied, pb

_BOUNDARIES = ("MOTION_BOUNDARIES", "OBJECT_BOUNDARIES")
_MAP_SUFFIXES = (".png", ".npy")
_LIMITS = {"consensus": 1, "ignore_band": 64, "spread": 16, "hold_out": 0.5, "crop_sizes": 32, "redraws": 32}
_LONGEST_EPOCH = 1 << 22
_CHECKED_SAMPLES = 32


class SceneSamples(Samples):
    def __init__(self, layer: Message, net: Message) -> None:
        super().__init__(layer, net)
        self.settings = settings = layer.scene_data_param
        for name, most in _LIMITS.items():
            if not 0 <= getattr(settings, name) <= most:
                raise CaffeCompatError(f"{name} must be from 0 to {most}, not {getattr(settings, name):g}")
        if settings.spread_each and (not settings.spread or settings.one_annotator or settings.consensus > 1e-6):
            raise CaffeCompatError("spread_each needs a spread, and goes with neither one_annotator nor consensus")
        if not all(level > 0 for level in settings.flow_level) or len(settings.flow_level) > 32:
            raise CaffeCompatError("flow_level takes up to 32 values above 0")
        self.batch_size = settings.batch_size
        self.shuffle = settings.shuffle if settings.HasField("shuffle") else net.state.phase == pb.TRAIN

        self.tops = list(layer.top)
        self.inputs = _inputs(layer, net)
        self.plain_inputs = {top: _without_normalization(info) for top, info in self.inputs.items()}
        self.labels = _labels(layer, self.inputs)
        self.needs = needs(self.inputs.values())
        self.losses = losses_reading(net, self.labels)
        self.ignore_label = self._ignore_label()

        mix = _mix(layer)
        self.sources = [SceneSource(each, self.needs, net.model_info.flow) for each in mix]
        for source in self.sources:
            if settings.hold_out:
                source.hold_out(settings.hold_out, for_test=net.state.phase != pb.TRAIN)
            source.keep_usable(self.labels.values(), self.needs)
        # An epoch has room for every scene of every source, and small sources repeat to fill their share.
        shares = np.divide([each.weight for each in mix], sum(each.weight for each in mix))
        sizes = [len(source.scenes) for source in self.sources]
        length = min(max(sizes / shares), max(_LONGEST_EPOCH, sum(sizes)))
        self.starts = [0, *accumulate(max(round(length * share), 1) for share in shares)]

    def _ignore_label(self) -> int:
        """The value that the losses skip. Soft labels are refused if a loss would skip them too."""
        soft = not self.settings.consensus or self.settings.spread or "MAPS" in self.labels.values()
        for loss in self.losses if soft else ():
            if loss.binary:
                raise CaffeCompatError(
                    f"makes soft labels, but {loss.spec.name!r} uses only 0 and 1; use SigmoidCrossEntropyLoss"
                )
        declared = (loss.ignored for loss in self.losses if loss.ignored is not None)
        own: int = self.settings.ignore_label
        return own if self.settings.HasField("ignore_label") else next(declared, own)

    def __len__(self) -> int:
        return self.starts[-1]

    def _locate(self, index: int) -> tuple[SceneSource, Scene]:
        number = bisect_right(self.starts, index) - 1
        source = self.sources[number]
        return source, source.scenes[(index - self.starts[number]) % len(source.scenes)]

    def describe(self, index: int) -> str:
        return str(self._locate(index)[1].image)

    def normalization(self) -> dict[str, tuple[ArrayLike, ArrayLike]]:
        return {top: mean_and_scale(info) for top, info in self.inputs.items() if info.mean or info.scale}

    def check(self) -> None:
        """Every source's files fit together, and some of its samples have a boundary."""
        rng = np.random.default_rng(0)
        for source, start in zip(self.sources, self.starts, strict=False):
            source.check_files(self.needs)
            wanted = [] if source.settings.still else [top for top, kind in self.labels.items() if kind in _BOUNDARIES]
            for offset in rng.permutation(len(source.scenes)).take(range(_CHECKED_SAMPLES), mode="wrap"):
                tops = dict(zip(self.tops, self.sample(min(start + offset, len(self) - 1), rng), strict=True))
                if not (wanted := [top for top in wanted if not ((tops[top] > 0) & (tops[top] <= 1)).any()]):
                    break
            else:
                raise CaffeCompatError(
                    f"{source.origin}: {wanted[0]!r} has no boundary pixel in {_CHECKED_SAMPLES} samples, so there is "
                    "nothing to learn; check the label files, consensus and flow_level"
                )

    def sample(self, index: int, rng: np.random.Generator) -> list[Array]:
        for _ in range(self.settings.redraws + 1):
            tops = self._drawn(index, rng)
            marked = (((tops[top] > 0) & (tops[top] != self.ignore_label)).any() for top in self.labels)
            if not self.settings.redraws or any(marked):
                break
        return [tops[top] for top in self.tops]

    def _drawn(self, index: int, rng: np.random.Generator) -> dict[str, Array]:
        source, scene = self._locate(index)
        image = read_image(scene.image)
        draw = source.augmenter.draw(rng, image.shape)
        pair = self._frame_pair(source, scene, image, draw)
        roles = {role_of(info) for info in self.inputs.values()} & {"MOTION_BOUNDARY", "THREE_EDGES"}
        maps = {role: draw.soft(_read_maps(source, scene, image, role)) for role in roles}
        tops = {top: network_input(pair, info, maps, compact=True) for top, info in self.plain_inputs.items()}
        for top, kind in self.labels.items():
            tops[top] = self._label(kind, source, scene, image, draw, rng)
            self._require_heeded(top, tops[top], scene)
        return tops

    def trimmed(self, batch: int, sample: Sequence[Array]) -> Sequence[Array]:
        if self.settings.crop_sizes <= 1:
            return sample
        if min(sample[0].shape[1:]) < 32:
            raise CaffeCompatError("crop_sizes needs crops of at least 32x32")
        # Odd steps leave every remainder of 2, 4, 8... once in that many turns.
        turn = batch % self.settings.crop_sizes
        height, width = np.subtract(sample[0].shape[1:], (13 * turn % 32, (21 * turn + 31) % 32))
        return [array[:, :height, :width] for array in sample]

    def _frame_pair(self, source: SceneSource, scene: Scene, image: Array, draw: Draw) -> FramePair:
        picture = draw.picture(image)
        if source.settings.still:
            rest = np.zeros((*draw.size, 2), np.float32)
            return FramePair(picture, picture, picture, flow=rest, reverse_flow=rest, backward_flow=rest)

        def frame(path: Path | None, *uses: str) -> Frame | None:
            if path and source.needs_neighbour(self.needs & {*uses}):
                return path, cache(lambda: require_size(read_image(path), path, image, scene.image))
            return None

        this, following = (scene.image, lambda: image), frame(scene.next_image, "next_image", "flow", "reverse_flow")
        previous = frame(scene.previous_image or scene.next_image, "previous_image", "backward_flow")
        flows = {}
        if "flow" in self.needs:
            flow = source.forward_flow(scene, this, following)
            flows["flow"] = require_size(flow, Path(f"the flow of {scene.name}"), image, scene.image)
        if "reverse_flow" in self.needs and following:
            flows["reverse_flow"] = source.estimated_flow(following, this)
        if "backward_flow" in self.needs and previous:
            flows["backward_flow"] = source.estimated_flow(this, previous)
        neighbours = (
            draw.picture(neighbour[1](), number) if neighbour and need in self.needs else None
            for number, (neighbour, need) in enumerate(((following, "next_image"), (previous, "previous_image")), 1)
        )
        turned = {name: draw.flow(flow) for name, flow in flows.items()}
        return FramePair(picture, *neighbours, **turned)  # type: ignore[arg-type]

    def _label(
        self, kind: str, source: SceneSource, scene: Scene, image: Array, draw: Draw, rng: np.random.Generator
    ) -> Array:
        def fitting(truth: Array, path: Path | None) -> Array:
            return require_size(truth, path or scene.image, image, scene.image)

        if source.settings.still:
            return np.zeros((2 if kind == "FLOW" else 1, *draw.size), np.float32)
        if kind == "FLOW":
            return draw.flow(fitting(read_true_flow(scene), scene.flow), outside=math.nan).transpose(2, 0, 1)
        if kind == "CLASSES" and scene.classes:
            classes = fitting(source.read_classes(scene.classes), scene.classes)
            return draw.classes(classes.astype(np.float32), self.ignore_label)[None]
        if kind == "MAPS":
            outside = draw.classes(np.zeros(image.shape[:2], np.uint8), 1)
            soft = draw.soft(_read_maps(source, scene, image))
            return np.where(outside | np.isnan(soft), np.float32(self.ignore_label), soft)[None]
        votes, path = read_votes(scene, kind == "MOTION_BOUNDARIES", self.settings)
        return boundary_label(fitting(votes[rng.integers(len(votes))], path), draw, self.settings, self.ignore_label)[
            None
        ]

    def _require_heeded(self, top: str, label: Array, scene: Scene) -> None:
        """A loss that took the mark of an ignored pixel for a label would learn nonsense without a sign."""
        for loss in self.losses if self.labels[top] != "FLOW" else ():
            heeds = loss.binary or loss.ignored == self.ignore_label
            if top in loss.spec.bottom and not heeds and (label == self.ignore_label).any():
                raise CaffeCompatError(
                    f"{scene.image}: some pixels of {top!r} are to be ignored; "
                    f"give {loss.spec.name!r} a loss_param {{ ignore_label: {self.ignore_label} }}"
                )


def _inputs(layer: Message, net: Message) -> dict[str, Message]:
    """The InputInfo of each top that is an input. If `model_info` names none, the first is a BGR picture."""
    infos = {info.name: info for info in net.model_info.input if info.name in layer.top}
    transform = layer.transform_param
    allowed = () if infos else ("mean_value", "scale")
    if refused := [field.name for field, _ in transform.ListFields() if field.name not in allowed]:
        raise CaffeCompatError(f"transform_param's {listing(refused)} does not apply; use model_info and augment_param")
    if not infos:
        infos[layer.top[0]] = pb.InputInfo(name=layer.top[0], mean=transform.mean_value, scale=[transform.scale])
    for info in infos.values():
        mean_and_scale(info)  # refuses the wrong number of values
    return infos


def _without_normalization(info: Message) -> Message:
    """The loader subtracts and scales on the device, so that samples travel as bytes."""
    info = copied(info)
    del info.mean[:], info.scale[:]
    return info


def _labels(layer: Message, inputs: dict[str, Message]) -> dict[str, str]:
    tops = [top for top in layer.top if top not in inputs]
    kinds = [pb.SceneDataParameter.Label.Name(label) for label in layer.scene_data_param.label]
    if len(tops) != len(kinds):
        raise CaffeCompatError(
            f"needs one `label` for each top that model_info does not name ({listing(tops) or 'none'}), "
            f"but has {len(kinds)}"
        )
    if layer.scene_data_param.flow_as_objects:
        kinds = [kind.replace("OBJECT", "MOTION") for kind in kinds]
    return dict(zip(tops, kinds, strict=True))


def _mix(layer: Message) -> list[Message]:
    """The layer's sources, each with the layer's settings where it has none of its own."""
    settings = layer.scene_data_param
    mix = []
    for given in settings.mix or [pb.SceneSource()]:
        source = pb.SceneSource(source=settings.source, flow=settings.flow, map_folder=settings.map_folder)
        source.split, source.labels = ("", "") if given.source else (settings.split, settings.labels)
        source.augment_param.CopyFrom(layer.augment_param)
        source.MergeFrom(given)
        if not source.source:
            raise CaffeCompatError("needs a source: a data set's folder or a list file")
        if not 0 < source.weight < math.inf:
            raise CaffeCompatError(f"the weight of {source.source} must be above 0")
        if source.still and {*settings.label} - {settings.MOTION_BOUNDARIES, settings.FLOW}:
            raise CaffeCompatError("`still` goes only with the labels MOTION_BOUNDARIES and FLOW")
        mix.append(source)
    return mix


def _read_maps(source: SceneSource, scene: Scene, image: Array, role: str = "") -> Array:
    """The scene's map; for THREE_EDGES also its neighbours'. A role may have a subfolder of its own."""
    folder = Path(os.path.expandvars(source.settings.map_folder))
    folder = folder / role.lower() if (folder / role.lower()).is_dir() else folder
    frames = [scene.image]
    if role == "THREE_EDGES":
        before, after = scene.previous_image, scene.next_image
        frames = [before or after or scene.image, scene.image, after or before or scene.image]
    paths = (source.file_for(scene, frame, folder, _MAP_SUFFIXES) for frame in frames)
    maps = [require_size(read_map(path), path, image, scene.image) for path in paths]
    return np.dstack(maps) if len(maps) > 1 else maps[0]
