"""Python layers in the usual style. They run under real Caffe too."""

import caffe
import numpy as np


class Gain(caffe.Layer):
    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.blobs[0].data[...] = float(self.param_str)

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].data.shape)

    def forward(self, bottom, top):
        top[0].data[...] = self.blobs[0].data[0] * bottom[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].diff[0] += (top[0].diff * bottom[0].data).sum()
        if propagate_down[0]:
            bottom[0].diff[...] = self.blobs[0].data[0] * top[0].diff


class Samples(caffe.Layer):
    def setup(self, bottom, top):
        self.random = np.random.RandomState(self.phase)

    def reshape(self, bottom, top):
        top[0].reshape(4, 3)
        top[1].reshape(4, 2)

    def forward(self, bottom, top):
        top[0].data[...] = self.random.randn(4, 3)
        top[1].data[...] = top[0].data[:, :2] * 2

    def backward(self, top, propagate_down, bottom):
        pass


class Counter(caffe.Layer):
    """Changes its weights in both passes, through an array that it keeps, and overwrites their gradient."""

    def setup(self, bottom, top):
        self.blobs.add_blob(1)
        self.held = self.blobs[0].data

    def reshape(self, bottom, top):
        top[0].reshape(*bottom[0].data.shape)

    def forward(self, bottom, top):
        self.held += 1
        top[0].data[...] = bottom[0].data + self.blobs[0].data

    def backward(self, top, propagate_down, bottom):
        self.blobs[0].data[...] += 0.25
        self.blobs[0].diff[...] = top[0].diff.sum()
        bottom[0].diff[...] = top[0].diff


class SquareLoss(caffe.Layer):
    def setup(self, bottom, top):
        assert len(bottom) == 2

    def reshape(self, bottom, top):
        top[0].reshape(1)

    def forward(self, bottom, top):
        self.difference = bottom[0].data - bottom[1].data
        top[0].data[...] = (self.difference**2).sum() / bottom[0].num / 2

    def backward(self, top, propagate_down, bottom):
        bottom[0].diff[...] = top[0].diff[0] * self.difference / bottom[0].num
