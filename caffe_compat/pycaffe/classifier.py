"""`caffe.Classifier`: a Net that takes pictures and gives class scores."""

from collections.abc import Sequence

import numpy as np

from caffe_compat.files import PathLike
from caffe_compat.media import Array
from caffe_compat.pycaffe import TEST, io
from caffe_compat.pycaffe.net import Net


class Classifier(Net):
    """Pictures are resized to `image_dims` and cropped to the input's size. The other options are the Transformer's."""

    def __init__(
        self,
        model_file: PathLike,
        pretrained_file: PathLike,
        image_dims: Sequence[int] | None = None,
        mean: Array | None = None,
        input_scale: float | None = None,
        raw_scale: float | None = None,
        channel_swap: Sequence[int] | None = None,
    ) -> None:
        super().__init__(model_file, TEST, weights=pretrained_file)
        name = self.inputs[0]
        self.transformer = io.Transformer({name: self.blobs[name].shape})
        options = {"mean": mean, "input_scale": input_scale, "raw_scale": raw_scale, "channel_swap": channel_swap}
        for option, value in {"transpose": (2, 0, 1), **options}.items():
            if value is not None:
                getattr(self.transformer, f"set_{option}")(name, value)
        self.crop_dims = np.array(self.blobs[name].shape[2:])
        self.image_dims = tuple(self.crop_dims if image_dims is None else image_dims)

    def predict(self, inputs: Sequence[Array], oversample: bool = True) -> Array:
        """Each picture's scores: the mean over `io.oversample`'s ten crops, or those of the centre crop."""
        if oversample:
            return np.array([self._scores(self._crops(picture)).reshape(10, -1).mean(0) for picture in inputs])
        return self._scores([self._crops(picture)[4] for picture in inputs])

    def _crops(self, picture: Array) -> list[Array]:
        return list(io.oversample([io.resize_image(picture, self.image_dims)], self.crop_dims.tolist()))

    def _scores(self, crops: Sequence[Array]) -> Array:
        name = self.inputs[0]
        batch = np.array([self.transformer.preprocess(name, crop) for crop in crops])
        return self.forward_all(None, **{name: batch})[self.outputs[0]]
