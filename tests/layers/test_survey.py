"""Public prototxts that were picked without regard to their content."""

import csv
import re
from contextlib import suppress

import numpy as np
import pytest
import torch

from caffe_compat import CaffeCompatError
from caffe_compat.converters.onnx.export import export_onnx
from caffe_compat.loading import read_source, shaped_net
from caffe_compat.models import ModelSource
from caffe_compat.schema.shapes import show_shape
from tests.layers.golden_cases import assert_close
from tests.layers.peers import run_jobs, write_job
from tests.layers.small_nets import noise

FILES = 79
# By repository, what the error must name.
UNSUPPORTED = {"shenjianbing/PDB-ConvLSTM": "ConvLSTM"}
SMALL_SIDES = (35, 32, 67, 64, 99, 96, 131, 128)


def smallest(source):
    """The network for one picture of the least size that it takes, which also shrinks fully connected layers."""
    definition = read_source(source)[0]
    declared = shaped_net(definition, source, "test")[0]
    pictures = {name: shape[1] for name, shape in declared.inputs.items() if len(shape) == 4 and min(shape[2:]) > 35}
    for side in SMALL_SIDES:
        with suppress(CaffeCompatError):
            shapes = [f"{name}={show_shape((1, channels, side, side))}" for name, channels in pictures.items()]
            return shaped_net(definition, source, "test", shapes)[0]
    return declared


@torch.no_grad()
def seed_weights(net):
    """Unlike most files' fillers, these neither fade the signal nor leave biases at zero."""
    generator = torch.Generator().manual_seed(0)
    for param in net.params:
        blob, kind = param.tensor, param.layer.spec.type
        if param.layer.has_filters and param.index == 0:
            limit = (3 * len(blob) / blob.numel()) ** 0.5
            blob.uniform_(-limit, limit, generator=generator)
        elif (kind == "Scale" and param.index == 0) or "BN" in kind or "Norm" in kind:
            blob.uniform_(0.7, 1.0, generator=generator)
        else:
            blob.uniform_(-0.1, 0.1, generator=generator)


def sample_inputs(net):
    height, width = next((shape[2:] for shape in net.inputs.values() if len(shape) == 4), (0, 0))
    given = {"im_info": [height, width, 1.0], "rois": [0.0, 2, 3, width - 2, height - 4]}
    return {
        name: torch.tensor(given[name]).reshape(shape) if name in given else noise(*shape, seed=seed)
        for seed, (name, shape) in enumerate(net.inputs.items())
    }


def comparable_blobs(net):
    """The outputs and what the last filters give, but nothing that depends on how near ties among boxes are broken."""
    sorted_blobs, wanted = set(), list(net.outputs)
    for step in net.steps:
        if step.layer.sizes_vary or sorted_blobs.intersection(step.bottoms):
            wanted += step.bottoms[:2] if step.layer.sizes_vary else []
            sorted_blobs.update(step.tops)
    wanted += [step.tops[0] for step in net.steps if step.layer.has_filters][-1:]
    firsts = {top for step in net.steps if not step.is_input for top in step.tops[:1]}  # OpenCV gives no other by name
    return [name for name in dict.fromkeys(wanted) if name in firsts - sorted_blobs]


@pytest.mark.slow
@pytest.mark.parametrize("index", range(FILES))
def test_file_checks_runs_exports_and_matches_opencv(shared, peers_python, cli, index, tmp_path):
    folder = shared / "caffe" / "survey"
    with (folder / "MANIFEST.tsv").open(encoding="utf-8") as manifest:
        rows = list(csv.DictReader(manifest, delimiter="\t"))
    assert len(rows) == FILES
    path = folder / rows[index]["file"]
    checked = cli("check", "--model", path)
    print(path)
    if missing := UNSUPPORTED.get(rows[index]["repository"]):
        assert checked.status == 1 and missing in checked.err
        return
    assert checked.status == 0, checked.err

    # The widest layers hold most of the weights, and take most of the time to write and read.
    text = re.sub(r"num_output\s*:\s*4096", "num_output: 128", path.read_text(errors="replace"))
    text = re.sub(r"(?m)^\s*k: \S+$", "", text)  # OpenCV ignores this setting of LRN
    (tmp_path / "narrow.prototxt").write_text(text)
    net = smallest(ModelSource.find(tmp_path / "narrow.prototxt", dialect="bvlc"))  # OpenCV never aligns a Crop
    seed_weights(net)
    inputs, blobs = sample_inputs(net), comparable_blobs(net)
    with torch.no_grad():
        ours = net.run(inputs, [*net.outputs, *blobs])
    assert net.outputs and blobs
    assert all(blob.isfinite().all() for blob in ours.values())
    export_onnx(net, tmp_path / "net.onnx", fixed=net.inputs)  # which compares the file with the network
    (tmp_path / "net.onnx").unlink()

    makers = {top: step.layer.spec.name for step in net.steps for top in step.tops}
    write_job(tmp_path, text, net, inputs, dict.fromkeys(map(makers.get, blobs), 0))
    (theirs,), complaints = run_jobs(peers_python, "opencv", [tmp_path])
    (tmp_path / "net.caffemodel").unlink()
    print("OpenCV runs it" if theirs else f"OpenCV refuses it: {complaints.strip()[-200:]}")
    for name in blobs if theirs else ():
        assert_close(ours[name].squeeze(), np.squeeze(theirs[f"out/{makers[name]}"]), name)
