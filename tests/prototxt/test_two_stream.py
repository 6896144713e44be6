import json

import numpy as np
import pytest
import torch

import caffe_compat
from caffe_compat.converters.weights.formats import read_weights
from caffe_compat.data.synthetic.scenes import Synthesizer, write_scenes
from caffe_compat.models import PROTOTXT
from caffe_compat.net import Net
from caffe_compat.prototxt.two_stream.networks import Build, fusion, stream
from caffe_compat.schema.definition import read_definition
from caffe_compat.training import nets
from caffe_compat.training.curriculum import stages_of
from caffe_compat.training.settings import read_settings
from caffe_compat.training.solver import Solver

FOLDER = PROTOTXT / "two_stream"
VARIANTS = [
    *[(name, []) for name in ("spatial", "dynamic_flow", "dynamic_rgbflow", "multiscale_flow")],
    *[("fusion_flow", stages) for stages in (["objects", "sides"], ["vanilla"], ["selection", "objects"])],
    *[("fusion_rgbflow", stages) for stages in ([], ["vanilla", "objects"], ["selection"])],
]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes") / "made"
    list(write_scenes(Synthesizer(size=(48, 64), effects=False), folder, 4))
    return folder


def narrow(tmp_path, stages, **options):
    (tmp_path / "net.prototxt").write_text(str(fusion("flow", Build(0.03, like_hed=False), **options)))
    net = Net(read_definition(tmp_path / "net.prototxt"), stages=stages, input_shapes=shapes())
    generator = torch.Generator().manual_seed(0)
    for param in net.params:
        if param.lr_mult:
            param.tensor.data.normal_(0, 0.3, generator=generator)
    return net, {name: torch.randn(shape, generator=generator) for name, shape in shapes().items()}


def shapes():
    return {"data": (1, 3, 21, 34), "flow": (1, 2, 21, 34)}


@pytest.mark.parametrize("stages", [[], ["objects"], ["selection"], ["vanilla"]])
def test_fusions_follow_the_thesis(tmp_path, stages):
    net, inputs = narrow(tmp_path, stages)
    wanted = ["decoder", "new-score-weighting", "flow_new-score-weighting", "boundaries"]
    features, static, moving, result = net.run(inputs, wanted).values()
    head = next(layer for layer in net.layers if layer.spec.bottom == ["decoder"])
    predicted = torch.nn.functional.conv2d(features, *head.blobs)
    expected = {
        "": lambda: moving + predicted,
        "objects": lambda: static + predicted,
        "selection": lambda: torch.maximum(predicted[:, :1] * static, predicted[:, 1:] * moving),
        "vanilla": lambda: predicted,
    }["".join(stages)]()
    assert result.shape == (1, 1, 21, 34) and result.std() > 1e-4
    torch.testing.assert_close(result, expected.sigmoid())


def test_the_scales_share_their_weights(tmp_path):
    single, multiple = (narrow(tmp_path, [], shrinks=shrinks)[0] for shrinks in ([], [2, 4]))
    counts = [sum(param.tensor.numel() for param in net.params if param.lr_mult) for net in (single, multiple)]
    assert counts[1] == counts[0] + 3 + 1


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*_solver.prototxt")), ids=lambda path: path.stem)
def test_solvers_validate_on_the_data_of_each_stage(path):
    for stage in stages_of(read_settings(path)):
        training, testing = (nets.active_layers(net.proto, net.proto.state)[0] for net in nets.definitions(stage))
        assert (training.name, testing.name) == ("train_scenes", "val_scenes")
        testing.scene_data_param.batch_size = 10
        assert training.scene_data_param == testing.scene_data_param


@pytest.mark.slow
def test_the_spatial_stream_is_hed(shared):
    weights, picture = shared / "hed/hed_standin.caffemodel", next((shared / "hed/expected").glob("*.png"))
    found = caffe_compat.Detector(FOLDER / "spatial.prototxt", weights)(picture)
    np.testing.assert_allclose(found, np.load(picture.with_suffix(".npz"))["sigmoid-fuse"].squeeze(), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "stages"), VARIANTS, ids=lambda value: "+".join(np.atleast_1d(value)))
def test_at_full_width_the_loss_falls_and_the_export_matches(tmp_path, scenes, name, stages):
    import onnxruntime

    from caffe_compat.converters.onnx.export import export_onnx
    from caffe_compat.converters.weights.fitting import apply_weights

    (tmp_path / "one.txt").write_text(
        "image next_image flow object_boundaries\n"
        + "\t".join(str(next((scenes / kind).glob("*1.*"))) for kind in ("image", "next_image", "flow"))
        + f"\t{scenes}/object_boundaries/000001.png"
    )
    data = [f"source={tmp_path}/one.txt", "split=", "hold_out=0", "batch_size=1", "flow=true", "flow_level=0.2"]
    # A pad of 1 in place of HED's 35 changes no weight's shape, and saves four fifths of the time on so small a frame.
    changes = [*(f"train_scenes.scene_data_param.{each}" for each in data), "train_scenes.augment_param="]
    changes += ["*conv1_1.convolution_param.pad=1"]
    (tmp_path / "solver.prototxt").write_text(
        f'net: "{FOLDER / name}.prototxt" train_state {{ stage: {json.dumps(stages)} }} set: {json.dumps(changes)} '
        'base_lr: 1e-6 lr_policy: "fixed" max_iter: 3 random_seed: 1 solver_mode: CPU'
    )
    solver, losses = Solver(tmp_path / "solver.prototxt"), []
    for _ in range(3):
        solver.step(1)
        losses.append(solver.journal.loss)
    assert losses[0] > losses[1] > losses[2]

    inputs = {key: value for key, value in next(solver.feed).items() if key != "label"}
    net = Net(read_definition(FOLDER / f"{name}.prototxt"), stages=stages, fill=False)
    apply_weights(net, solver.result())
    export_onnx(net, tmp_path / "net.onnx", ["boundaries"])
    feed = {key: value.numpy() for key, value in inputs.items()}
    (exported,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, feed)
    np.testing.assert_allclose(exported, net(inputs)["boundaries"].detach(), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "frozen", "trained"), [("motion", "", "flow_"), ("objects", "flow_", "")])
def test_fusion_joins_the_trained_streams_and_freezes_one(shared, scenes, tmp_path, monkeypatch, task, frozen, trained):
    monkeypatch.chdir(tmp_path)
    for name in ("spatial", "dynamic_rgbflow"):
        (tmp_path / f"{task}_{name}.caffemodel").symlink_to(shared / "hed/hed_standin.caffemodel")
    data = (f"source={scenes}", "split=", "flow=dis", "batch_size=1", "hold_out=0.5")
    changes = [*(f"*_scenes.scene_data_param.{each}" for each in data), "train_scenes.augment_param.crop_size=32"]
    changes += ["*conv1_1.convolution_param.pad=1", "test_initialization: false solver_mode: CPU"]
    solver = Solver(read_settings(f"two_stream/{task}_fusion_rgbflow", changes))
    solver.step(3)
    start, result = read_weights(shared / "hed/hed_standin.caffemodel").blobs, solver.result().blobs
    for layer in ("conv1_1", "conv3_3", "score-dsn3"):
        assert np.array_equal(result[frozen + layer][0], start[layer][0])
        assert 0 < np.abs(result[trained + layer][0] - start[layer][0]).max() < 0.01


def test_the_networks_have_names(cli):
    assert "MaxSelection" in cli("check", "--model", "two_stream/fusion_flow", "--stage", "selection").out


def test_check_takes_the_streams_as_train_does(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, width in (("narrow", 0.0625), ("wider", 0.125)):
        build = Build(width, like_hed=False)
        (tmp_path / f"{name}.prototxt").write_text(str(fusion("flow", build)))
    (tmp_path / "stream.prototxt").write_text(str(stream("flow", Build(0.0625, like_hed=False))))
    assert cli("export", "--model", "stream.prototxt", "--random-weights", "-o", "flow.caffemodel").status == 0
    done = cli("check", "--model", "narrow.prototxt", "-weights", "flow_=flow.caffemodel")
    notes = {line.split()[0]: "no weights" in line for line in done.out.splitlines() if " Convolution " in line}
    assert (done.status, notes["flow_conv1_1"], notes["conv1_1"]) == (0, False, True)
    assert "does not fit" in cli("check", "--model", "wider.prototxt", "-weights", "flow_=flow.caffemodel").err
    assert cli("check", "--model", "narrow.prototxt", "-weights", "odd_=flow.caffemodel").status == 1
