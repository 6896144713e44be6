"""Run by another interpreter, so in Python 3.6: `run_peer.py caffe|opencv FOLDER...`.

Each folder has net.prototxt, net.caffemodel and job.npz, with in/BLOB and a top_diff/BLOB for each wanted output.
It gets result.npz, with the keys of tests/golden, unless the peer refuses the network.
"""

import os
import sys

import numpy as np


def group(job, prefix):
    return {key[len(prefix) :]: job[key] for key in job if key.startswith(prefix)}


def with_caffe(job):
    net = caffe.Net("net.prototxt", caffe.TEST, weights="net.caffemodel")
    inputs, diffs = group(job, "in/"), group(job, "top_diff/")
    for name, blob in inputs.items():
        net.blobs[name].data[...] = blob
    net.forward()
    result = {"out/" + name: np.array(net.blobs[name].data) for name in diffs}
    if "backward" in job:
        for name, diff in diffs.items():
            net.blobs[name].diff[...] = diff if diff.shape == net.blobs[name].diff.shape else 0
        net.backward()
        result.update({"in_diff/" + name: np.array(net.blobs[name].diff) for name in inputs})
        for name, blobs in net.params.items():
            result.update({f"param_diff/{name}/{index}": np.array(blob.diff) for index, blob in enumerate(blobs)})
    return result


def with_opencv(job):
    net = cv2.dnn.readNetFromCaffe("net.prototxt", "net.caffemodel")
    net.enableWinograd(False)
    for name, blob in group(job, "in/").items():
        net.setInput(blob, name)
    layers = list(group(job, "top_diff/"))  # OpenCV goes by the names of layers
    return {"out/" + name: net.forward(name) for name in layers}


if __name__ == "__main__":
    if sys.argv[1] == "caffe":
        import caffe
    else:
        import cv2
    for folder in sys.argv[2:]:
        child = os.fork()  # Caffe aborts where it refuses
        if child:
            os.waitpid(child, 0)
            continue
        os.chdir(folder)
        np.savez("result.npz", **(with_caffe if sys.argv[1] == "caffe" else with_opencv)(dict(np.load("job.npz"))))
        os._exit(0)
