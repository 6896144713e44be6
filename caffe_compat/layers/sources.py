"""The layers whose tops are a network's inputs. Reading the data itself is the job of `caffe_compat.data`.

Most data layers leave sizes to their files. The shapes here then stand in until the caller gives the real ones.
"""

from typing import Any, ClassVar

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Count, Sink, Source, require_positive
from caffe_compat.layers.registry import built_in
from caffe_compat.schema.custom import block_settings
from caffe_compat.schema.messages import Message, pb
from caffe_compat.schema.shapes import Shape

USUAL_SIZE = 256
CAMVID_SIZE = (360, 480)


@built_in("Input")
class Input(Source):
    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        shapes = [tuple(shape.dim) for shape in self.spec.input_param.shape]
        if len(shapes) not in (1, len(self.spec.top)):
            raise CaffeCompatError("needs one shape, or one for each top; give them in the prototxt or with --shape")
        return shapes * (len(self.spec.top) // len(shapes))


class Pictures(Source):
    """A batch of pictures, and perhaps a label for each."""

    tops: ClassVar[Count] = (1, 2)

    def picture(self, batch: int, color: bool = True, height: int = 0, width: int = 0) -> Shape:
        if len(stated := self.spec.input_param.shape) and len(stated[0].dim) == 4:  # as in files written for Netscope
            return tuple(stated[0].dim)
        transform = self.spec.transform_param
        grey = transform.force_gray or not (color or transform.force_color)
        channels = len(transform.mean_value) if len(transform.mean_value) > 1 else 1 if grey else 3
        self.guesses_channels = len(transform.mean_value) < 2 and not (grey or transform.force_color)
        height, width = _forks_size(self.spec) or (height, width)
        self.guesses_size = not (transform.crop_size or height or width)
        return batch or 1, channels, *(transform.crop_size or length or USUAL_SIZE for length in (height, width))

    def remark(self) -> str:
        return "its shape is a guess" if self.guesses_size else ""

    def with_class(self, picture: Shape) -> list[Shape]:
        return [picture, picture[:1]][: len(self.spec.top)]

    def with_map(self, picture: Shape) -> list[Shape]:
        return [picture, (picture[0], 1, *picture[2:])][: len(self.spec.top)]


@built_in("Data")
class Data(Pictures):
    """Training reads LMDB, raw or encoded, with the `lmdb` extra.

    As an input, a data layer has its crop or new size. Else it has the channels and square size that the weights need,
    or 3x256x256. `--shape` overrides that.
    """

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return self.with_class(self.picture(self.spec.data_param.batch_size))


@built_in("WindowData")
class WindowData(Pictures):
    """It serves as an input only: training cannot read its data."""

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return self.with_class(self.picture(self.spec.window_data_param.batch_size))


@built_in("ImageData")
class ImageData(Pictures):
    """Training reads lines of `picture number`."""

    def listed_picture(self) -> Shape:
        settings = self.spec.image_data_param
        return self.picture(settings.batch_size, settings.is_color, settings.new_height, settings.new_width)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return self.with_class(self.listed_picture())


@built_in("ImageLabelmapData")
class ImageLabelmapData(ImageData):
    """HED's. Training reads lines of `picture label`.

    A label is its grey value over 255, rounded; in a BSDS .mat file that value is the share of the annotators. For
    RCF's loss, pixels above 0 and below half are skipped.
    """

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        return self.with_map(self.listed_picture())


@built_in("FloData")
class FloData(ImageData):
    """It serves as an input only: training cannot read its data."""

    tops = (1, 1)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        batch, _, *size = self.listed_picture()
        return [(batch, 2, *size)]


@built_in("DenseImageData")
class DenseImageData(Pictures):
    """SegNet's. Training reads lines of `picture label`, with class numbers as grey values or palette indices.

    As an input it is 360x480 by default.
    """

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        settings = self.spec.dense_image_data_param
        height = settings.crop_height or settings.new_height or CAMVID_SIZE[0]
        width = settings.crop_width or settings.new_width or CAMVID_SIZE[1]
        return self.with_map(self.picture(settings.batch_size, settings.is_color, height, width))


@built_in("MemoryData")
class MemoryData(Pictures):
    """Training reads the arrays of pycaffe's `set_input_arrays`."""

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        settings = self.spec.memory_data_param
        require_positive(settings, "batch_size", "channels", "height", "width")
        return self.with_class((settings.batch_size, settings.channels, settings.height, settings.width))


@built_in("HDF5Data")
class HDF5Data(Pictures):
    """Training reads a list of HDF5 files, or one such file, with the `hdf5` extra.

    Unlike Caffe, it shuffles across all the files.
    """

    tops = (1, None)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        picture = self.picture(self.spec.hdf5_data_param.batch_size)
        return [picture, *[picture[:1]] * (len(self.spec.top) - 1)]


class ForeignData(Pictures):
    """Stands in for a data layer that we lack. Its further tops get the shapes that their names suggest."""

    tops = (1, None)
    built_in = True

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        settings = _merged_settings(self.spec)
        batch, height, width = (_count(settings, name) for name in ("batch_size", "new_height", "new_width"))
        picture = self.picture(batch, settings.get("is_color") is not False, height, width)
        return [picture, *(_shape_by_name(name.lower(), picture) for name in self.spec.top[1:])]

    def remark(self) -> str:
        return "; ".join(filter(None, ["stands as an input", super().remark()]))


def _shape_by_name(name: str, picture: Shape) -> Shape:
    batch, channels, *size = picture
    if name in ("im_info", "rois"):  # as in Faster R-CNN
        return batch, 3 if name == "im_info" else 5
    is_picture = any(word in name for word in ("data", "im", "color", "rgb", "hha")) and "label" not in name
    return batch, channels if is_picture else 1, *size


def _merged_settings(spec: Message) -> dict[str, Any]:
    return {name: value for block in block_settings(spec) for name, value in block.items()}


def _count(settings: Any, name: str) -> int:
    value = settings.get(name) if isinstance(settings, dict) else None
    return value if isinstance(value, int) and value > 0 else 0


def _forks_size(spec: Message) -> tuple[int, int] | None:
    """The size that the SSD fork's `crop_h` and `crop_w`, or its `resize_param`, give."""
    settings = _merged_settings(spec) if spec.unknown_field else {}
    resize = settings.get("resize_param")
    resize = resize[0] if isinstance(resize, list) and resize else resize  # YOLO's forks list several
    sizes = (
        (_count(settings, "crop_h"), _count(settings, "crop_w")),
        (_count(resize, "height"), _count(resize, "width")),
    )
    return next(filter(all, sizes), None)


@built_in("SceneData")
class SceneData(Source):
    """Tops that `model_info` names have their role's channels. The others are the labels."""

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        from caffe_compat.media.inputs import channel_count  # OpenCV is slow to import, and only this layer needs it

        settings, augment = self.spec.scene_data_param, self.spec.augment_param
        size = [length or augment.crop_size or USUAL_SIZE for length in (augment.crop_height, augment.crop_width)]
        channels = {info.name or self.spec.top[0]: channel_count(info) for info in self.model_info.input}
        if not channels.keys() & set(self.spec.top):
            channels = {self.spec.top[0]: 3}
        labels = [name for name in self.spec.top if name not in channels]
        for name, kind in zip(labels, settings.label, strict=False):
            channels[name] = 2 if kind == pb.SceneDataParameter.FLOW else 1
        return [(settings.batch_size, channels.get(name, 1), *size) for name in self.spec.top]


@built_in("HDF5Output", "FLOWriter")
class Writer(Sink):
    """In Caffe it writes its bottoms to a file. A prototxt never makes us do that, so they become outputs."""

    shows_bottoms = "always"
