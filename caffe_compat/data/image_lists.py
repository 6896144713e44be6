"""The data layers that read pictures from a list: ImageData, HED's ImageLabelmapData and SegNet's DenseImageData."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from caffe_compat.data.augment import Augmenter, Draw
from caffe_compat.data.label_losses import losses_reading
from caffe_compat.data.lists import ListLine, read_list
from caffe_compat.data.samples import spread
from caffe_compat.data.scenes import Annotation
from caffe_compat.data.transform import TransformedSamples
from caffe_compat.data.truth import read_annotated
from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.files import read_bytes
from caffe_compat.media import MAX_PIXELS, Array, size_text
from caffe_compat.media.images import IMAGE_SUFFIXES, decode_like_caffe, image_size, read_labels, read_map
from caffe_compat.schema.messages import Message
from caffe_compat.threads import in_threads

# Before training, every file's header is read, and this many labels in full.
_CHECKED_LABELS = 2000
# The balanced loss skips every label but 0 and 1.
_SKIPPED = np.uint8(2)


@dataclass(frozen=True, slots=True)
class _Entry:
    line: ListLine
    image: Path
    label: Path | float


class _ListedImages(TransformedSamples):
    block = "image_data_param"

    def __init__(self, layer: Message, net: Message) -> None:
        super().__init__(layer, net)
        self.settings = settings = getattr(layer, self.block)
        self.batch_size, self.shuffle, self.random_skip = settings.batch_size, settings.shuffle, settings.rand_skip
        self.size = (settings.new_width, settings.new_height)
        if any(self.size) != all(self.size):
            raise CaffeCompatError("give both new_height and new_width, or neither")
        if self.size[0] * self.size[1] > MAX_PIXELS:
            raise CaffeCompatError(f"new_height by new_width is over the limit of {MAX_PIXELS:,} pixels")
        if not settings.source or Path(settings.source).is_dir():
            raise CaffeCompatError(
                f"{self.block} needs a list file as its source; a data set's folder is read by a SceneData layer"
            )
        self.augmenter = Augmenter(layer.augment_param) if layer.HasField("augment_param") else None
        self.entries = [self._entry(line) for line in read_list(settings.source)]

    def _entry(self, line: ListLine) -> _Entry:
        image, label = (line.file(field, self.settings.root_folder) for field in line.fields(2))
        return _Entry(line, image, label)

    def __len__(self) -> int:
        return len(self.entries)

    def describe(self, index: int) -> str:
        return f"{self.entries[index].image} ({self.entries[index].line.where})"

    def _read(self, entry: _Entry) -> Array:
        """(H, W, C), in BGR order or grey."""
        with located(entry.line.where):
            return decode_like_caffe(read_bytes(entry.image), str(entry.image), self.settings.is_color)

    def _resized(self, array: Array, interpolation: int = cv2.INTER_LINEAR) -> Array:
        if not all(self.size):
            return array
        return cv2.resize(array, self.size, interpolation=interpolation).reshape(*self.size[::-1], *array.shape[2:])


class ImageSamples(_ListedImages):
    """Each line is a picture and a number."""

    def _entry(self, line: ListLine) -> _Entry:
        try:
            name, label = line.text.rsplit(None, 1)
            number = float(label)
        except ValueError:
            raise CaffeCompatError(f"{line.where}: expected a picture and then its label, a number") from None
        if not np.isfinite(number):
            raise CaffeCompatError(f"{line.where}: the label is {label}")
        return _Entry(line, line.file(name.strip('"'), self.settings.root_folder), number)

    def sample(self, index: int, rng: np.random.Generator) -> Sequence[Array]:
        picture = self._resized(self._read(self.entries[index]))
        if self.augmenter:
            picture = self.augmenter.draw(rng, picture.shape).picture(picture)
        picture, _ = self.transformed(picture.transpose(2, 0, 1), rng, index)
        return picture, np.array(self.entries[index].label, np.float32)


class _ListedPairs(_ListedImages):
    """Each line is a picture and a label map of its size."""

    all_zero = "every label is 0 throughout, so there is nothing to learn; check the label files"

    def __init__(self, layer: Message, net: Message) -> None:
        super().__init__(layer, net)
        losses = losses_reading(net, layer.top[1:])
        self.ignored = next((loss.ignored for loss in losses if loss.ignored is not None), None)
        self.can_skip = self.ignored is not None or all(loss.binary for loss in losses)

    def _unlabelled(self, mask: Array) -> Array:
        if not self.can_skip and mask.any():
            raise CaffeCompatError("augment_param leaves pixels without a label; give the loss an ignore_label")
        return mask

    def _read_label(self, path: Path) -> Array:
        raise NotImplementedError

    def _augmented(self, label: Array, draw: Draw) -> Array:
        raise NotImplementedError

    def _label(self, entry: _Entry) -> Array:
        with located(entry.line.where):
            return self._read_label(Path(str(entry.label)))

    def _pair(self, entry: _Entry) -> tuple[Array, Array]:
        picture, label = self._read(entry), self._label(entry)
        if label.shape != picture.shape[:2] and not all(self.size):
            raise CaffeCompatError(
                f"{entry.line.where}: sizes differ: {entry.image} is {size_text(picture)}, but its label "
                f"{entry.label} is {size_text(label)}; save the label at the picture's size"
            )
        return self._resized(picture), self._resized(label, cv2.INTER_NEAREST)

    def sample(self, index: int, rng: np.random.Generator) -> Sequence[Array]:
        picture, label = self._pair(self.entries[index])
        if self.augmenter:
            draw = self.augmenter.draw(rng, picture.shape)
            picture, label = draw.picture(picture), self._augmented(label, draw)
        picture, cut = self.transformed(picture.transpose(2, 0, 1), rng, index)
        return picture, cut(label[None])

    def _check_headers(self, entry: _Entry) -> None:
        label = Path(str(entry.label))
        with located(entry.line.where):
            size = image_size(entry.image)
            agree = label.suffix.lower() not in IMAGE_SUFFIXES or image_size(label) == size
        if not agree:
            self._pair(entry)  # the picture may be stored on its side

    def check(self) -> None:
        for entry in self.entries:
            self._check_headers(entry)
        some = (self.entries[index] for index in spread(len(self), _CHECKED_LABELS))
        marked = list(in_threads(self._is_marked, some))
        if not any(marked) and (len(marked) == len(self) or not any(in_threads(self._is_marked, self.entries))):
            raise CaffeCompatError(f"{self.settings.source}: {self.all_zero}")

    def _is_marked(self, entry: _Entry) -> bool:
        return bool(self._label(entry).any())


class BoundarySamples(_ListedPairs):
    """A label is its grey value over 255, rounded. In a BSDS .mat file that value is the share of the annotators."""

    all_zero = "no label has a positive pixel, so the loss would be 0. Boundaries must be white (128 or more) on black"

    def __init__(self, layer: Message, net: Message) -> None:
        super().__init__(layer, net)
        # RCF's loss leaves out the pixels that only a minority marked.
        self.skips_weak = any(each.loss_param.HasField("negative_weight") for each in net.layer)

    def _read_label(self, path: Path) -> Array:
        is_matlab = path.suffix.lower() == ".mat"
        values = read_annotated([Annotation(path)]).strengths.mean(0) if is_matlab else read_map(path)
        if 0 < values.max() < 1.5 / 255:
            raise CaffeCompatError(
                f"{path} holds labels 0 and 1, but this layer reads 0 and 255, so the loss would be 0; "
                "multiply the labels by 255"
            )
        label = np.asarray(values >= 0.5, np.uint8)
        return np.where((values > 0) & (values < 0.5), _SKIPPED, label) if self.skips_weak else label

    def _is_marked(self, entry: _Entry) -> bool:
        return bool((self._label(entry) == 1).any())

    def _augmented(self, label: Array, draw: Draw) -> Array:
        lines = draw.lines((label == 1).view(np.uint8))
        skipped = self._unlabelled(draw.classes((label == _SKIPPED).view(np.uint8), 1) > lines)
        return np.where(skipped, _SKIPPED if self.ignored is None else self.ignored, lines).astype(np.float32)


class ClassMapSamples(_ListedPairs):
    """A label is a class number."""

    block = "dense_image_data_param"

    def __init__(self, layer: Message, net: Message) -> None:
        super().__init__(layer, net)
        if self.settings.mean_file:
            raise CaffeCompatError("mean_file belongs in transform_param")
        self.mirror |= self.settings.mirror
        if self.settings.crop_height or self.settings.crop_width:
            self.crop, self.crops_at_random = (self.settings.crop_height, self.settings.crop_width), True

    def _read_label(self, path: Path) -> Array:
        labels = read_labels(path)
        if labels.max() > 65535:
            raise CaffeCompatError(f"{path} is a colour picture; a label map holds class numbers as grey values")
        return labels.astype(np.float32)

    def _augmented(self, label: Array, draw: Draw) -> Array:
        label = draw.classes(label, np.nan)
        return np.where(self._unlabelled(np.isnan(label)), np.float32(self.ignored or 0), label)
