import copy
import pickle

import pytest
import torch

import caffe_compat
from caffe_compat import CaffeCompatError
from caffe_compat.converters.weights.caffemodel import encode_blob, write_caffemodel
from caffe_compat.converters.weights.fitting import weights_of
from caffe_compat.layers.modules import as_layer
from caffe_compat.layers.registry import LAYER_TYPES
from caffe_compat.schema.definition import define
from caffe_compat.schema.messages import pb
from caffe_compat.schema.text import parse_text
from caffe_compat.tf32 import without_tf32
from tests.layers.golden_cases import CASES, Case, assert_close
from tests.layers.small_nets import build, layer, noise, run

NORMALISED = layer("BatchNorm", "x", "n") + layer("Scale", "n", "y", "scale_param { bias_term: true }")


def dense(top, param, outputs=3, bottom="x"):
    return layer("InnerProduct", bottom, top, f"param {{ {param} }} inner_product_param {{ num_output: {outputs} }}")


def test_v1_weights_give_the_recorded_results():
    case = Case("bvlc/v1_classifier", "weights_v1.caffemodel")
    for name, found in case.net.run(case.inputs, case.group("out")).items():
        assert_close(found, case.recorded[f"out/{name}"])


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("hed/crop", "hed/fcn", "hed/five"))])
def test_crop_offsets_are_the_hed_forks(name):
    case = Case(name)
    offsets = [list(step.layer.op.offsets) for step in case.net.steps if step.layer.spec.type == "AutoCrop"]
    assert offsets == case.recorded["meta/crop_offsets"].tolist()


def test_any_user_of_a_shared_param_may_set_its_multipliers():
    net = build(dense("a", 'name: "w" decay_mult: 3') + dense("b", 'name: "w" lr_mult: 0'), x=(2, 4))
    assert [(param.lr_mult, param.decay_mult) for param in net.params] == [(0, 3), (1, 1), (1, 1)]
    assert not net.params[0].tensor.requires_grad


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (dense("b", 'name: "w" lr_mult: 3'), "lr_mult 3 here and 2 in 'a'"),
        (dense("b", 'name: "w"', 4, "a"), "4x3 here and 3x4 in 'a'; share_mode: PERMISSIVE"),
        (dense("b", 'name: "w" share_mode: PERMISSIVE', 5), "5x4 here and 3x4 in 'a'$"),
    ],
)
def test_sharing_that_caffe_refuses(second, message):
    with pytest.raises(CaffeCompatError, match=message):
        build(dense("a", 'name: "w" lr_mult: 2') + second, x=(2, 4))


def test_batch_norm_and_scale_give_the_same_fused_and_apart():
    fused = build(NORMALISED, "train", x=(2, 3, 4, 5))
    fused.params[3].tensor.data, fused.params[4].tensor.data = noise(3), noise(3, seed=1)
    apart, x, results = copy.deepcopy(fused), noise(2, 3, 4, 5).requires_grad_(), []
    for net, wanted in ((fused, ["y"]), (apart, ["y", "n"])):
        y = net.run({"x": x}, wanted)["y"]
        learned = [x, *(blob for blob in net.parameters() if blob.requires_grad)]
        results.append([y, *torch.autograd.grad(y, learned, noise(*y.shape, seed=2)), *net.parameters()])
    assert "BatchNorm" in results[0][0].grad_fn.name()
    assert "BatchNorm" not in results[1][0].grad_fn.name()
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("biases", ["true", "false"])
def test_stored_statistics_fold_into_a_convolution_with_the_same_gradients(biases):
    text = layer("Convolution", "x", "c", f"convolution_param {{ num_output: 3 kernel_size: 2 bias_term: {biases} }}")
    text += layer("BatchNorm", "c", "c", "batch_norm_param { use_global_stats: true }")
    net = build(text + layer("Scale", "c", "y", f"scale_param {{ bias_term: {biases} }}"), "train", x=(2, 3, 4, 5))
    for seed, param in enumerate(net.params):
        param.tensor.data = noise(*param.tensor.shape, seed=seed).abs() + 0.5
    x, results = noise(2, 3, 4, 5).requires_grad_(), []
    for _ in ("folded", "watched"):
        y = net(x=x)["y"]
        learned = [x, *(blob for blob in net.parameters() if blob.requires_grad)]
        results.append([y, *torch.autograd.grad(y, learned, noise(*y.shape, seed=2))])
        for step in net.steps:
            step.layer.register_forward_hook(lambda *_: None)
    assert ["Convolution" in each[0].grad_fn.name() for each in results] == [True, False]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_a_users_annotations_need_not_be_defined(monkeypatch):
    monkeypatch.setattr("caffe_compat.layers.registry.LAYER_TYPES", dict(LAYER_TYPES))

    @caffe_compat.register_layer("Twice")
    class Twice(torch.nn.Module):
        def __init__(self, factor: Factor = 2):  # noqa: F821
            super().__init__()
            self.factor = factor

        def forward(self, x: Blob):  # noqa: F821
            return x * self.factor

    torch.testing.assert_close(build(layer("Twice"), x=(2, 3))(x=noise(2, 3))["y"], 2 * noise(2, 3))


def test_a_network_can_be_pickled_for_another_process():
    net, x = build(NORMALISED, x=(2, 3)), noise(2, 3)
    torch.testing.assert_close(pickle.loads(pickle.dumps(net))(x=x), net(x=x))


def test_gradients_match_finite_differences_in_float64():
    net = build(NORMALISED + layer("BatchNorm", "y", "z"), "train", x=(3, 2, 2, 1)).double()
    assert torch.autograd.gradcheck(lambda x: net(x=x)["z"], noise(3, 2, 2, 1).double().requires_grad_())


@pytest.mark.parametrize("kind", pb.V1LayerParameter.LayerType.keys()[1:])
def test_each_v1_type_becomes_a_known_one(kind):
    old = parse_text(f"layers {{ type: {kind} }}", pb.NetParameter)
    assert define(old, dialect="bvlc").proto.layer[0].type in LAYER_TYPES


def test_users_modules_and_callers_can_view_their_blobs(monkeypatch):
    class Mirror(torch.nn.Module):
        def forward(self, x):
            return x.view(len(x), -1).flip(1).view(x.shape)

    monkeypatch.setitem(LAYER_TYPES, "Mirror", as_layer(Mirror))
    x = noise(2, 3, 140, 150)  # large enough to be run channels-last
    tops = build(layer("Mirror", "x", "y") + layer("ReLU", "x", "z"), x=x.shape)(x=x)
    assert torch.equal(tops["y"], x.flip(1, 2, 3))
    assert torch.equal(tops["z"].view(-1), x.relu().view(-1))


def test_a_hook_sees_its_own_layers_top():
    net, seen = build(NORMALISED, x=(2, 3)), []
    net.layers[2].register_forward_hook(lambda layer, bottoms, top: seen.append(top))
    assert [net(x=noise(2, 3))["y"]] == seen


def test_eval_leaves_a_layers_own_phase_alone():
    net = build(layer("Dropout", "x", "a", "phase: TRAIN") + layer("Dropout", "x", "b"), x=(1, 3))
    assert [[each.training for each in net.train(mode).layers[1:]] for mode in (True, False)] == [
        [True, True],
        [True, False],
    ]


def test_a_recurrent_layer_goes_on_from_its_last_call_until_told_to_forget():
    text = layer("LSTM", "x markers", "y", "recurrent_param { num_output: 3 }")
    x, markers = noise(4, 2, 5), torch.ones(4, 2)
    whole, net = run(text, x=x, markers=markers), build(text, x=(2, 2, 5), markers=(2, 2))
    for _ in range(2):
        torch.testing.assert_close(torch.cat([net(x=half, markers=markers[:2])["y"] for half in x.chunk(2)]), whole)
        net.forget()


def test_weights_written_in_the_prototxt_are_used():
    net = build(layer("Scale", settings="blobs { shape { dim: 2 } data: [2, 3] }"), x=(1, 2))
    assert net(x=torch.ones(1, 2))["y"].tolist() == [[2, 3]]


def test_a_writer_makes_its_bottoms_outputs_and_no_file(tmp_path):
    writer = layer("HDF5Output", "y x", "", f'hdf5_output_param {{ file_name: "{tmp_path.as_posix()}/out.h5" }}')
    assert list(build(layer("ReLU") + writer, x=(1, 2))(x=noise(1, 2))) == ["y", "x"]
    assert not list(tmp_path.iterdir())


def test_infogain_matrix_from_a_file(tmp_path):
    matrix, given = noise(1, 1, 3, 3), {"x": noise(2, 3), "label": torch.tensor([2.0, 0])}
    (tmp_path / "H").write_bytes(encode_blob(matrix.numpy()))
    text = layer("InfogainLoss", "x label", "y", f'infogain_loss_param {{ source: "{tmp_path.as_posix()}/H" }}')
    assert run(text, **given) == run(layer("InfogainLoss", "x label H"), **given, H=matrix)


def test_debug_info_logs_each_top(caplog):
    caplog.set_level("INFO")
    run("debug_info: true " + layer("AbsVal"), x=torch.tensor([-1.0, 3]))
    assert "top y: mean magnitude 2" in caplog.text


@pytest.mark.parametrize(
    ("filler", "mean", "deviation"),
    [
        ('type: "uniform" min: 1 max: 4', 2.5, 3 / 12**0.5),
        ('type: "gaussian" mean: 1 std: 2', 1, 2),
        ('type: "gaussian" sparse: 25', 0, 0.5),
        ('type: "xavier"', 0, 1 / 20),
        ('type: "xavier" variance_norm: FAN_OUT', 0, 1 / 10),
        ('type: "msra" variance_norm: AVERAGE', 0, (2 / 250) ** 0.5),
        ('type: "positive_unitball"', 1 / 400, 1 / 400 / 3**0.5),
    ],
)
def test_random_fillers(filler, mean, deviation):
    text = layer("InnerProduct", settings=f"inner_product_param {{ num_output: 100 weight_filler {{ {filler} }} }}")
    weights = build(text, x=(1, 400)).params[0].tensor
    assert weights.mean().item() == pytest.approx(mean, abs=deviation / 50)
    assert weights.std().item() == pytest.approx(deviation, rel=0.03)


@pytest.mark.parametrize(
    ("kind", "settings", "shapes"),
    [
        (
            "Data",
            "data_param { batch_size: 4 } transform_param { crop_size: 9 force_gray: true }",
            [(4, 1, 9, 9), (4,)],
        ),
        ("ImageData", "image_data_param { new_height: 5 new_width: 7 }", [(1, 3, 5, 7), (1,)]),
        ("ImageLabelmapData", "image_data_param { is_color: false }", [(1, 1, 256, 256)] * 2),
        ("DenseImageData", "dense_image_data_param { batch_size: 2 }", [(2, 3, 360, 480), (2, 1, 360, 480)]),
        ("MemoryData", "memory_data_param { batch_size: 2 channels: 5 height: 3 width: 4 }", [(2, 5, 3, 4), (2,)]),
        ("SceneData", "scene_data_param { label: FLOW } augment_param { crop_size: 8 }", [(1, 3, 8, 8), (1, 2, 8, 8)]),
    ],
)
def test_a_data_layers_tops_are_inputs(kind, settings, shapes):
    net = build(layer(kind, "", "x label", settings) + layer("ReLU"))
    assert list(net.inputs.values()) == shapes
    assert net(x=-torch.ones(1, 1, 2, 2))["y"].sum() == 0


def test_only_a_sole_input_needs_no_name():
    one, two = (
        build(layer("Input", "", tops, "input_param { shape { dim: 2 } }") + layer("ReLU")) for tops in ("x", "x label")
    )
    assert one(torch.tensor([-1.0, 2]))["y"].tolist() == [0, 2]
    with pytest.raises(CaffeCompatError, match=r"by name: .*x.*label"):
        two(torch.zeros(2))


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32), (5, 41, 41)])
def test_weights_tell_the_size_that_a_data_layer_leaves_open(shape, tmp_path):
    text = layer("Convolution", "x", "c", "convolution_param { num_output: 2 kernel_size: 5 stride: 2 }")
    text += dense("y", "", bottom="c")
    write_caffemodel(tmp_path / "w.caffemodel", weights_of(build(text, x=(1, *shape))))
    (tmp_path / "net.prototxt").write_text(layer("Data", "", "x label", "data_param { batch_size: 8 }") + text)
    assert caffe_compat.load(tmp_path / "net.prototxt", tmp_path / "w.caffemodel").inputs["x"] == (8, *shape)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CASES if "duplicate" not in name])
def test_cuda_gives_what_the_cpu_gives(name):
    case = Case(name)
    on_cuda = copy.deepcopy(case.net).cuda()
    with without_tf32("cuda"):
        found = on_cuda({blob: value.cuda() for blob, value in case.inputs.items()})
    for blob, expected in case.net(case.inputs).items() if not case.is_random else ():
        assert_close(found[blob].cpu(), expected, blob)
