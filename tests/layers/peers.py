"""Handing networks to real Caffe and to OpenCV 4."""

import os
import subprocess
from pathlib import Path

import numpy as np

from caffe_compat.converters.weights.caffemodel import write_caffemodel
from caffe_compat.converters.weights.fitting import weights_of


def write_job(folder, text, net, inputs, top_diffs, backward=False):
    """`net` gives the weights, or is the path of a caffemodel."""
    folder.mkdir(exist_ok=True)
    (folder / "net.prototxt").write_text(text)
    if isinstance(net, Path):
        (folder / "net.caffemodel").symlink_to(net)
    else:
        write_caffemodel(folder / "net.caffemodel", weights_of(net))
    arrays = {f"in/{name}": blob for name, blob in inputs.items()} | ({"backward": 1} if backward else {})
    np.savez(folder / "job.npz", **arrays, **{f"top_diff/{name}": diff for name, diff in top_diffs.items()})


def run_jobs(python, peer, folders):
    """Each job's results, or None where the peer refused it; and what the peer said."""
    command = [python, Path(__file__).with_name("run_peer.py"), peer, *folders]
    done = subprocess.run(
        command, capture_output=True, text=True, check=True, env=os.environ | {"GLOG_minloglevel": "2"}
    )
    paths = [folder / "result.npz" for folder in folders]
    return [dict(np.load(path)) if path.exists() else None for path in paths], done.stderr


def opencv_outputs(python, folder, text, net, inputs, layers):
    write_job(folder, text, net, inputs, dict.fromkeys(layers, 0))
    (result,), complaints = run_jobs(python, "opencv", [folder])
    (folder / "net.caffemodel").unlink()  # it may be large
    assert result is not None, complaints
    return {name: result[f"out/{name}"] for name in layers}
