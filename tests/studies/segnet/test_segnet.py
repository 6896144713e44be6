import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

import caffe_compat
from caffe_compat.converters.weights.formats import read_weights
from caffe_compat.converters.weights.stored import Weights
from caffe_compat.errors import CaffeCompatError
from caffe_compat.inference.segmenter import Segmenter
from caffe_compat.models import ModelSource
from caffe_compat.prototxt.segnet.tables import markdown
from caffe_compat.prototxt.segnet.write import CAMVID
from caffe_compat.schema.messages import pb
from caffe_compat.studies.narrowing import fit_narrow_encoder
from caffe_compat.studies.segnet.arrays import InMemoryFeed
from caffe_compat.studies.segnet.runs import DataSet, Run
from caffe_compat.studies.segnet.study import Study

CHANNELS = {"": 3, "edges": 6, "flow": 5, "motion": 4}


def camvid(source, iterations):
    return DataSet("CamVid", source, ("train", "test"), tuple(CAMVID), iterations)


def random_vgg(widths=(20, 40, 70, 130)):
    rng, blobs, inputs = np.random.default_rng(0), {}, 3
    for stage, (width, count) in enumerate(zip(widths, (2, 2, 3, 3), strict=True), 1):
        for index in range(1, count + 1):
            filters = rng.normal(0, (2 / 9 / inputs) ** 0.5, (width, inputs, 3, 3)).astype("f4")
            blobs[f"conv{stage}_{index}"], inputs = [filters, np.zeros(width, "f4")], width
    return Weights(blobs, imagenet_layer="conv1_1")


@pytest.mark.parametrize("model", ["segnet", "segnet/basic", "segnet/narrow", "segnet/resnet"])
@pytest.mark.parametrize("stage", CHANNELS)
def test_each_network_takes_each_input(cli, model, stage):
    result = cli("check", "--model", model, "--shape", "37x45", *(["--stage", stage] if stage else []))
    assert f" 1x{CHANNELS[stage]}x37x45" in result.out and "prob 1x11x37x45" in result.out


def test_the_full_network_has_the_published_weights_shapes(shared):
    def shapes(net):
        return [step.layer.blobs[0].shape for step in net.steps if step.layer.spec.type == "Convolution"]

    theirs = caffe_compat.load(shared / "caffe/wild/alexgkendall+SegNet-Tutorial/Models/segnet_inference.prototxt")
    assert shapes(caffe_compat.load("segnet")) == shapes(theirs)


def test_every_epoch_holds_every_sample_once():
    feed = InMemoryFeed({"data": torch.arange(9)}, pb.ModelInfo(), batch_size=6, seed=1)
    epochs = torch.cat([feed.read()["data"] for _ in range(12)]).view(8, 9)
    assert (epochs.sort().values == torch.arange(9)).all() and len(epochs.unique(dim=0)) == 8


@pytest.fixture(scope="module")
def study(toy, tmp_path_factory):
    study = Study(tmp_path_factory.mktemp("study"), boundaries="flowmb", edges=str(toy / "blue.prototxt"), device="cpu")
    data = camvid(str(toy / "CamVid"), 2)
    for split in data.splits:
        study.compute_inputs(data, split)
    return study, data


@pytest.mark.parametrize("stage", ["edges", "flow", "motion"])
def test_the_study_feeds_what_segment_computes(study, toy, stage, monkeypatch):
    monkeypatch.setenv("CAFFE_COMPAT_BACKEND", "torch")
    study, data = study
    source = ModelSource.find("segnet/narrow", stages=[stage], random_weights=True)
    segmenter = Segmenter(source, device="cpu", boundaries={"edges": study.edges, "motion": "flowmb"}.get(stage))
    seen, run = [], segmenter.network.engine.run_whole
    monkeypatch.setattr(segmenter.network.engine, "run_whole", lambda blobs: seen.append(blobs) or run(blobs))
    frames = sorted((toy / "CamVid/test").iterdir())
    segmenter(frames[1], frames[2], frames[0])
    segmenter(frames[3], None, frames[2])
    (batch,) = study._feed(Run(data, 1, stage, 1), "test", torch.device("cpu")).in_order()
    for blobs, index in zip(seen, (1, 3), strict=True):
        for name in ("data", stage):
            np.testing.assert_allclose(batch[name][index], blobs[name][0], atol=0.01)


def test_table_2_starts_from_imagenet_and_the_earlier_runs_filter(study, tmp_path, monkeypatch):
    study, data = study
    monkeypatch.setattr(
        "caffe_compat.studies.segnet.study.read_weights",
        lambda path: random_vgg() if path == tmp_path else read_weights(path),
    )
    study = Study(study.folder, imagenet=tmp_path, device="cpu", shrink=2)
    second = Run(camvid(data.source, 1), 2, "motion", 1)
    study.fit_encoder(data)
    study.train_and_score(second.earlier)
    monkeypatch.setattr("caffe_compat.training.solver.Solver.solve", lambda solver: None)
    study.train_and_score(second)
    first, start, imagenet = (
        read_weights(path).blobs
        for path in (study.weights_file(second.earlier), study.weights_file(second), study.encoder_file)
    )
    np.testing.assert_array_equal(
        start["conv1_1"][0], np.concatenate([imagenet["conv1_1"][0], first["conv1_1"][0][:, 3:]], 1)
    )
    np.testing.assert_array_equal(start["conv4_3"][0], imagenet["conv4_3"][0])
    assert json.loads(study.scores_file(second).read_text())["images"] == 4


def test_narrowing_recovers_filters_that_can_be_recovered():
    vgg = random_vgg()
    pictures = torch.randn(4, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    found = torch.tensor(fit_narrow_encoder(vgg, {"conv1_1": 16}, pictures).blobs["conv1_1"][0]).flatten(1)
    likeness = torch.cosine_similarity(found[:, None], torch.tensor(vgg.blobs["conv1_1"][0]).flatten(1), 2)
    assert likeness.amax(1).min() > 0.999 and len(likeness.argmax(1).unique()) == 16


def test_a_folder_holds_one_study(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("caffe_compat.studies.segnet.study.run_tasks", lambda tasks, jobs: None)
    first, other = ([Run(camvid(str(toy / "CamVid"), iterations), 1, "", 1)] for iterations in (2, 3))
    Study(tmp_path).run(first, jobs=1)
    Study(tmp_path, device="cpu").run(first, jobs=2)
    with pytest.raises(CaffeCompatError, match="other settings"):
        Study(tmp_path).run(other, jobs=1)


def test_tables_give_mean_spread_and_the_papers_figures():
    keys = ("global_average", "class_average", "mean_IoU", "band_accuracy")
    results = {Run(camvid("", 1), 1, "motion", seed): dict.fromkeys(keys, seed / 10) for seed in (1, 2, 3)}
    assert f"| +MotionBoundary |{' 20.0 ± 10.0 |' * 4} 79.1, 56.5, 43.1 |" in markdown(results)


@pytest.mark.slow
def test_the_command_learns_the_toy_task_and_resumes(toy, tmp_path):
    options = f"--davis {toy}/DAVIS --davis-iterations 40 --seeds 1 --jobs 2 --boundaries flowmb --device cpu"
    command = [sys.executable, "-m", "caffe_compat.prototxt.segnet.tables", "-o", tmp_path, *options.split()]
    first = subprocess.run([*command, "--edges", toy / "blue.prototxt"], check=True, capture_output=True, text=True)
    scores = [json.loads(path.read_text())["mean_IoU"] for path in (tmp_path / "DAVIS").glob("*.json")]
    assert len(scores) == 4 and min(scores) > 0.6
    again = subprocess.run([*command, "--edges", toy / "blue.prototxt"], check=True, capture_output=True, text=True)
    assert again.stdout == first.stdout and "+3edges" in first.stdout and "to go" not in again.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "stage"),
    [("segnet", "motion"), ("segnet/basic", "edges"), ("segnet/narrow", ""), ("segnet/resnet", "flow")],
)
def test_each_network_trains_and_exports_at_odd_sizes(cli, toy, tmp_path, monkeypatch, model, stage):
    monkeypatch.setenv("MAPS", str(tmp_path))
    for role in ("motion_boundary", "three_edges"):
        for split in ("train", "val"):
            shutil.copytree(toy / f"CamVid/{split}annot", tmp_path / role, dirs_exist_ok=True)
    stages = ["--stage", stage] if stage else []
    changes = ["max_iter: 3 statistics_iter: 2 base_lr: 0.001", "scenes.scene_data_param.batch_size=4"]
    changes += ["scenes.augment_param.crop_size=33"] * (model == "segnet/resnet")
    options = [*stages, *(word for change in changes for word in ("--set", change)), "--data", toy / "CamVid"]
    result = cli("train", "-solver", model, *options, "-o", tmp_path / "run")
    assert not result.status, result.err
    weights = tmp_path / "run.caffemodel"
    result = cli("export", "--model", model, "--weights", weights, *stages, "-o", tmp_path / "a.onnx")
    assert not result.status, result.err
    net, session = (
        caffe_compat.load(model, weights, stages=stages[1:]),
        onnxruntime.InferenceSession(tmp_path / "a.onnx"),
    )
    for size in ((37, 45), (67, 33)):
        rng = np.random.default_rng(0)
        inputs = {name: rng.normal(size=(1, shape[1], *size)).astype("f4") for name, shape in net.inputs.items()}
        # In float64, so that only the export's own rounding counts.
        expected = net.double()({name: torch.tensor(x).double() for name, x in inputs.items()})["prob"].detach()
        np.testing.assert_allclose(session.run(["prob"], inputs)[0], expected, atol=1e-4)
