"""What the comparison with real pycaffe leaves out: the forks' cases, errors, `run` and drawing."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.autograd.graph import get_gradient_edge

import caffe_compat.pycaffe as caffe
from caffe_compat.errors import CaffeCompatError
from caffe_compat.pycaffe import layers as L
from caffe_compat.pycaffe.graph_layout import lay_out

GOLDEN, STORED = Path(__file__).parents[1] / "golden", Path(__file__).parents[1] / "converters/stored"
CASES = ("hed/five_stage_train", "hed/five_stage_reshaped", "segnet/encoder_decoder_train", "bvlc/v1_classifier")


@pytest.mark.parametrize("case", CASES)
def test_golden_cases_through_blobs(case):
    recorded = np.load(GOLDEN / case / "case.npz")
    files = (GOLDEN / case / "net.prototxt", GOLDEN / case / "weights.caffemodel")
    net = caffe.Net(*files, getattr(caffe, str(recorded["meta/phase"]).upper()), dialect=str(recorded["meta/dialect"]))

    def entries(kind):
        return [(key.removeprefix(kind), recorded[key]) for key in recorded if key.startswith(kind)]

    for name, values in entries("in/"):
        net.blobs[name].reshape(*values.shape)
        net.blobs[name].data[...] = values
    net.forward()
    for name, values in entries("top_diff/"):
        net.blobs[name].diff[...] = values
    net.backward()
    pairs = [(net.blobs[name].data, values) for name, values in entries("out/")]
    pairs += [(net.blobs[name].diff, values) for name, values in entries("in_diff/")]
    pairs += [(net.params[name[:-2]][int(name[-1])].diff, values) for name, values in entries("param_diff/")]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, atol=1e-4 * max(1, np.abs(expected).max()))


def test_mistakes_are_explained(tmp_path, caplog):
    net = caffe.Net(STORED / "net.prototxt", STORED / "weights.caffemodel", caffe.TEST)
    for mistake, words in (
        (lambda: net.forward(end="nrom"), "'norm'?"),
        (lambda: net.forward(image=np.zeros((1, 3, 5, 6))), "data, not image"),
        (lambda: net.forward(data=np.zeros((2, 3, 5, 6))), "forward_all"),
        (lambda: net.copy_from(GOLDEN / "hed/five_stage_train/weights.caffemodel"), "0 layers loaded"),
        (lambda: caffe.Net(STORED / "weights.caffemodel", STORED / "net.prototxt", caffe.TEST), "swapped"),
        (lambda: caffe.Net(STORED / "net.prototxt", STORED / "weights.caffemodel"), "give the phase"),
        (lambda: L.Convolution(L.Input(), kernal_size=3).to_proto(), "'kernel_size'?"),
    ):
        with pytest.raises(CaffeCompatError) as raised:
            mistake()
        assert words in str(raised.value)
    text = (STORED / "net.prototxt").read_text(encoding="utf-8").replace('name: "fc"', 'name: "new"')
    (tmp_path / "net.prototxt").write_text(text, encoding="utf-8")
    assert caffe.Net(tmp_path / "net.prototxt", STORED / "weights.pt", caffe.TEST).params["new"][0].data.any()
    assert "no weights for layer 'new'" in caplog.text


def test_forward_backward_all_drops_the_padding(tmp_path):
    n = caffe.NetSpec()
    n.x = L.Input(shape={"dim": [2, 1]})
    n.y = L.Power(n.x, power=2)
    (tmp_path / "net.prototxt").write_text(f"force_backward: true {n.to_proto()}")
    x = np.arange(1.0, 6.0)[:, None]
    values, gradients = caffe.Net(tmp_path / "net.prototxt", caffe.TEST).forward_backward_all(x=x, y=-x)
    np.testing.assert_allclose([values["y"], gradients["x"]], [x**2, -2 * x**2], rtol=1e-6)


def test_forward_keeps_no_autograd_node_of_a_parameter(tmp_path):
    """Such a node belongs to the stream of its pass, and would break a solver's recording of a CUDA graph."""
    (tmp_path / "net.prototxt").write_text("force_backward: true\n" + (STORED / "net.prototxt").read_text("utf-8"))
    net = caffe.Net(tmp_path / "net.prototxt", STORED / "weights.caffemodel", caffe.TEST)
    net.forward()
    for weights in (each for each in net.module.parameters() if each.requires_grad):
        get_gradient_edge(weights).node.metadata["old"] = True
        assert "old" not in get_gradient_edge(weights).node.metadata
    net.copy_from(STORED / "weights.caffemodel")
    assert net.backward(fc=np.ones(net.blobs["fc"].shape))["data"].any()


def test_backward_never_guesses_what_forward_would_have_left(tmp_path):
    n = caffe.NetSpec()
    n.x = L.Input(shape={"dim": [2, 3]})
    n.fc = L.InnerProduct(n.x, num_output=2)
    n.squashed = L.Sigmoid(n.fc, in_place=True)
    n.loss = L.Reduction(n.squashed, loss_weight=1)
    (tmp_path / "net.prototxt").write_text(str(n.to_proto()))
    (tmp_path / "solver.prototxt").write_text('net: "net.prototxt" base_lr: 0.1')
    solver = caffe.SGDSolver(tmp_path / "solver.prototxt")
    with pytest.raises(CaffeCompatError, match=r"squashed.*call forward before backward"):
        solver.net.backward()
    solver.net.forward()
    solver.step(1)
    with pytest.raises(CaffeCompatError, match="call forward before backward"):
        solver.net.backward()


def test_coord_map_raises_what_scripts_catch():
    data = L.Input()
    with pytest.raises(RuntimeError, match="no common ancestor"):
        caffe.coord_map.coord_map_from_to(L.InnerProduct(data, num_output=1), data)
    with pytest.raises(AssertionError, match="stride 2"):
        caffe.coord_map.crop(L.Pooling(data, kernel_size=2, stride=2), data)


def test_drawings_can_show_learning_rates(tmp_path):
    net = L.Convolution(L.Input(), kernel_size=3, param=[{"lr_mult": 1}, {"lr_mult": 2.5}]).to_proto()
    caffe.draw.draw_net_to_file(net, tmp_path / "a.dot", "LR", None, True)
    assert "lr_mult 1, 2.5" in (tmp_path / "a.dot").read_text("utf-8")
    assert b"lr_mult" not in caffe.draw.draw_net(net, "LR", "dot")


def test_the_classifier_averages_ten_crops():
    classifier = caffe.Classifier(STORED / "net.prototxt", STORED / "weights.pt", image_dims=(7, 8))
    picture = np.random.default_rng(0).random((7, 8, 3), np.float32)
    crops = [picture[y : y + 5, x : x + 6] for y, x in ((0, 0), (0, 2), (2, 0), (2, 2), (1, 1))]
    scores = [
        classifier.forward(data=c.transpose(2, 0, 1)[None])["fc"].copy() for c in crops + [c[:, ::-1] for c in crops]
    ]
    np.testing.assert_allclose(classifier.predict([picture]), np.mean(scores, 0), rtol=1e-5)


def test_io_round_trips(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    np.testing.assert_allclose(caffe.io.load_image(tmp_path / "a.png"), pixels / 255, atol=1e-7)
    assert caffe.io.load_image(tmp_path / "a.png", color=False).shape == (4, 5, 1)
    for array in (pixels, pixels / 4):
        np.testing.assert_array_equal(caffe.io.datum_to_array(caffe.io.array_to_datum(array)), array)
    (back,) = caffe.io.blobprotovector_str_to_arraylist(caffe.io.arraylist_to_blobprotovector_str([pixels]))
    np.testing.assert_array_equal(back, pixels)


def test_netspec_takes_any_depth_and_starts_no_torch():
    code = """
import sys, caffe_compat.pycaffe as caffe
top = caffe.layers.Input()
for _ in range(3000): top = caffe.layers.ReLU(top)
assert top.to_proto().layer[-1].bottom == ["ReLU2999"] and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_run_passes_arguments_errors_and_status_on(cli, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import sys, caffe.io\nprint(__name__, *sys.argv[1:])\ncaffe.set_mode_gpu()\nsys.exit(3)")
    result = cli("run", "--device", "cpu", script, "--device", "x", "-h")
    assert (result.status, result.out) == (3, "__main__ --device x -h\n")
    script.write_text("import caffe\ncaffe.Net('missing.prototxt', caffe.TEST)")
    assert "script.py: line 2: missing.prototxt: cannot read" in cli("run", script).err
    script.write_text("1 / 0")
    result = cli("run", script)
    assert result.status == 1 and "ZeroDivisionError" in result.err and "runpy" not in result.err


def test_names_stay_text_in_drawings(cli, tmp_path):
    name = r"$\\frac{a}$ <b>&\"x\"\033"
    (model := tmp_path / "n.prototxt").write_text(
        (STORED / "net.prototxt").read_text("utf-8").replace("norm", name), "utf-8"
    )
    for output in ("a.svg", "a.PNG", "a.dot"):
        assert not cli("draw", "--model", model, "-o", tmp_path / output, "--direction", "lr").status
    texts = list(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    assert r'+ $\frac{a}$ <b>&"x"� (BatchNorm)' in texts and "→ conv 1x2x5x6" in texts
    assert r"$\\frac{a}$ <b>&amp;\"x\"�" in (tmp_path / "a.dot").read_text("utf-8")
    assert Image.open(tmp_path / "a.PNG").width > Image.open(tmp_path / "a.PNG").height
    assert "cannot draw to a .gif" in cli("draw", "--model", model, "-o", tmp_path / "a.gif").err


@given(st.lists(st.lists(st.integers(0, 30), max_size=3), min_size=1, max_size=20))
def test_boxes_never_overlap_and_edges_run_one_way(picks):
    parents = [[pick % node for pick in chosen] if node else [] for node, chosen in enumerate(picks)]
    nodes, places = lay_out([10.0 + node for node in range(len(picks))], parents, gap=4)
    assert all(nodes[parent].row < node.row for node, earlier in zip(nodes, parents, strict=True) for parent in earlier)
    for a, b in ((a, b) for a in places for b in places if a is not b and a.row == b.row):
        assert abs(a.position - b.position) >= (a.breadth + b.breadth) / 2 + 3.99


@pytest.fixture
def quick_and_plain(monkeypatch, tmp_path):
    """A net that takes the engine's shortcut although it is small, its twin that does not, and the layers run."""
    monkeypatch.setattr("caffe_compat.pycaffe.shortcut.LEAST_OPERATIONS", 0)
    case = shutil.copytree(GOLDEN / "hed/five_stage_37x53", tmp_path / "case")
    (case / "net.prototxt").write_text((case / "net.prototxt").read_text().replace("force_backward: true", ""))
    quick, plain = (caffe.Net(case / "net.prototxt", case / "weights.caffemodel", 1, dialect="hed") for _ in range(2))
    plain.copy_from(case / "weights.caffemodel")
    run = []
    quick._module.steps[1].layer.register_forward_hook(lambda *arguments: run.append(1))
    return quick, plain, run


def feed(net, seed, size=(9, 11)):
    net.blobs["image"].reshape(1, 3, *size)
    net.blobs["image"].data[...] = np.random.default_rng(seed).normal(size=(1, 3, *size))
    return net.forward()["prob_fused"]


def test_the_shortcut_leaves_every_blob_as_the_layers_would(quick_and_plain):
    quick, plain, run = quick_and_plain
    for seed, size in enumerate([(9, 11), (14, 5)]):
        np.testing.assert_allclose(feed(quick, seed, size), feed(plain, seed, size), atol=1e-5)
    assert not run and [blob.shape for blob in quick.blobs.values()] == [blob.shape for blob in plain.blobs.values()]
    for net in (quick, plain):  # later changes must not reach the pass that is over
        net.blobs["image"].data[...] = 0
        next(iter(net.params.values()))[0].data[...] *= 2
    for name, blob in quick.blobs.items():
        np.testing.assert_allclose(blob.data, plain.blobs[name].data, atol=1e-4)
    np.testing.assert_allclose(feed(quick, 5), feed(plain, 5), atol=1e-5)


def test_a_small_network_takes_the_shortcut_once_it_has_run_often(quick_and_plain, monkeypatch, tmp_path):
    _, plain, _ = quick_and_plain
    monkeypatch.setattr("caffe_compat.pycaffe.shortcut.LEAST_OPERATIONS", 10**12)
    net, run = caffe.Net(tmp_path / "case/net.prototxt", tmp_path / "case/weights.caffemodel", 1, dialect="hed"), []
    net._module.steps[1].layer.register_forward_hook(lambda *arguments: run.append(1))
    for seed in range(14):
        np.testing.assert_allclose(feed(net, seed), feed(plain, seed), atol=1e-5)
    assert len(run) == 10
    for name, blob in net.blobs.items():
        np.testing.assert_allclose(blob.data, plain.blobs[name].data, atol=1e-4)


@pytest.mark.parametrize("keeps_times", [False, True])
def test_the_shortcut_never_reads_a_file_that_has_changed(quick_and_plain, tmp_path, keeps_times):
    quick, plain, run = quick_and_plain
    expected = feed(plain, 0).copy()
    path, filters = tmp_path / "case/weights.caffemodel", next(iter(plain.params.values()))[0].data.tobytes()
    before, content = path.stat(), path.read_bytes()
    assert filters in content
    path.write_bytes(content.replace(filters, bytes(len(filters))))
    if keeps_times:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_allclose(feed(quick, 0), expected, atol=1e-5)
    assert run


def replace_parameters(net, zeros):
    net.module.load_state_dict(zeros.module.state_dict(), assign=True)


def assign_blobs(net, zeros):
    for name, blobs in zeros.params.items():
        for index, blob in enumerate(blobs):
            net.params[name][index] = blob


WAYS_TO_ZERO = {
    "data.zero_": lambda net, zeros: [weights.data.zero_() for weights in net.module.parameters()],
    "numpy": lambda net, zeros: [weights.detach().numpy().fill(0) for weights in net.module.parameters()],
    "new data": lambda net, zeros: [setattr(each, "data", each.data * 0) for each in net.module.parameters()],
    "new parameters": replace_parameters,
    "layers": lambda net, zeros: [blob.data.fill(0) for layer in net.layers for blob in layer.blobs],
    "items": assign_blobs,
    "share_with": lambda net, zeros: net.share_with(zeros),
}


@pytest.mark.parametrize("looks_first", [False, True])
@pytest.mark.parametrize("way", WAYS_TO_ZERO)
def test_every_way_of_changing_weights_reaches_forward(quick_and_plain, way, looks_first):
    quick, zeros, _ = quick_and_plain
    feed(zeros, 0)
    earlier = {name: blob.data.copy() for name, blob in zeros.blobs.items()}
    for weights in zeros.module.parameters():
        weights.data.zero_()
    feed(quick, 0)
    if looks_first:
        assert all(blobs[0].data.any() for blobs in quick.params.values())
    WAYS_TO_ZERO[way](quick, zeros)
    for name, blob in quick.blobs.items():
        np.testing.assert_allclose(blob.data, earlier[name], atol=1e-4)
    np.testing.assert_array_equal(feed(quick, 0), 0.5)
    assert not any(blob.data.any() for blobs in quick.params.values() for blob in blobs)
