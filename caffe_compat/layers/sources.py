"""The layers whose tops are a network's inputs. Reading the data itself is the job of `caffe_compat.data`."""

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Shape, Source
from caffe_compat.layers.registry import register_layer


@register_layer("Input")
class Input(Source):
    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        shapes = [tuple(shape.dim) for shape in self.spec.input_param.shape]
        if len(shapes) not in (1, len(self.spec.top)):
            raise CaffeCompatError("needs one shape, or one for each top; give them in the prototxt or with --shape")
        return shapes * (len(self.spec.top) // len(shapes))


@register_layer("ImageLabelmapData")
class ImageLabelmapData(Source):
    tops = (2, 2)

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        settings = self.spec.image_data_param
        size = (settings.new_height or 224, settings.new_width or 224)
        return [(settings.batch_size, 3 if settings.is_color else 1, *size), (settings.batch_size, 1, *size)]
