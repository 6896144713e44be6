"""Uses a model, and then has other processes use it. Run as: forking.py FOLDER START_METHOD BACKEND..."""

import gc
import multiprocessing
import os
import sys
import threading
from pathlib import Path

import cv2
import numpy as np
import torch

from caffe_compat import Detector, Segmenter, pycaffe

# Wide enough for every library to start its threads, and for pycaffe to use an engine.
NETWORK = """
input: "data" input_shape { dim: [1, 3, 160, 160] }
layer { name: "a" type: "Convolution" bottom: "data" top: "a"
  convolution_param { num_output: 32 kernel_size: 3 pad: 1 weight_filler { type: "xavier" } } }
layer { name: "b" type: "Convolution" bottom: "a" top: "b"
  convolution_param { num_output: 32 kernel_size: 3 pad: 1 weight_filler { type: "xavier" } } }
"""
PICTURE = np.random.default_rng(0).integers(0, 256, (160, 160, 3), np.uint8)
models = {}


def use(name):
    if name == "opencv":
        return cv2.resize(PICTURE, (1500, 1500))
    if name == "pycaffe":
        return models[name].forward(data=PICTURE.T[None].astype(np.float32))["b"].copy()
    return models[name](PICTURE)


def use_and_drop(name):
    results = [use(name) for _ in range(3)]
    models.pop(name, None)
    gc.collect()
    return results[-1]


def keep_busy(names, stop):
    while not stop.is_set():
        for name in names:
            use(name)


def main(folder, method, *backends):
    torch.set_num_threads(2)
    cv2.setNumThreads(2)
    files = Path(folder, "net.prototxt"), Path(folder, "net.caffemodel")
    files[0].write_text(NETWORK)
    pycaffe.Net(str(files[0]), pycaffe.TEST).save(str(files[1]))
    for backend in backends:
        os.environ["CAFFE_COMPAT_BACKEND"] = backend
        models[f"{backend} detector"] = Detector(*files, "cpu", channel=0)
        models[f"{backend} segmenter"] = Segmenter(*files, "cpu")
    names = list(models)
    context = multiprocessing.get_context(method)
    if method == "spawn":
        with context.Pool(1) as pool:
            for name in names:
                np.testing.assert_allclose(pool.apply_async(models[name], [PICTURE]).get(60), use(name), atol=1e-3)
        return
    models["pycaffe"] = pycaffe.Net(*map(str, files), pycaffe.TEST)
    expected = {name: use(name) for name in [*models, "opencv"]}
    for name in expected:
        # The fork comes while another thread is inside the model.
        stop = threading.Event()
        busy = threading.Thread(target=keep_busy, args=([name] * (name != "pycaffe"), stop))
        busy.start()
        try:
            with context.Pool(1) as pool:
                stop.set()
                found = pool.apply_async(use_and_drop, [name]).get(20)
        finally:
            stop.set()
            busy.join()
        np.testing.assert_allclose(found, expected[name], atol=1e-3, err_msg=name)
    assert cv2.getNumThreads() == 2 and torch.get_num_threads() == 2


if __name__ == "__main__":
    main(*sys.argv[1:])
