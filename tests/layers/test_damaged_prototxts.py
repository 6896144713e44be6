"""Whatever happens to a prototxt, it gives a network that runs or a CaffeCompatError of one line."""

import math
import random
import re
import sys

import pytest
import torch

from caffe_compat import CaffeCompatError
from caffe_compat.layers.registry import LAYER_TYPES
from caffe_compat.net import Net
from caffe_compat.schema.definition import read_definition
from caffe_compat.schema.messages import pb
from tests.layers.fork_samples import SAMPLES
from tests.layers.golden_cases import CASES, GOLDEN
from tests.layers.small_nets import build, inputs_text, layer

NUMBERS = ["0", "1", "2", "3", "-1", "-2", "7", "33", "0.5", "1e38", "nan", "-inf", "99999", "2147483647", "4294967295"]
TEXTS = [(GOLDEN / name / "net.prototxt").read_text() for name in CASES]
TEXTS += [inputs_text(shapes) + text for text, shapes in SAMPLES.values()] * 3
TYPES = sorted(LAYER_TYPES)
BLOCKS = [field for field in pb.LayerParameter.DESCRIPTOR.fields if field.name.endswith("_param")]


def replaced(rng, text, pattern, change):
    found = list(re.finditer(pattern, text))
    if not found:
        return text
    match = rng.choice(found)
    return text[: match.start()] + change(match[0]) + text[match.end() :]


def with_another_field(rng, opening):
    block = next((field for field in BLOCKS if opening.startswith(field.name)), BLOCKS[0])
    field = rng.choice(block.message_type.fields)
    value = "{ }" if field.message_type else rng.choice(field.enum_type.values).name if field.enum_type else None
    return f"{opening} {field.name}: {value or rng.choice(NUMBERS)} "


def damaged(seed):
    rng = random.Random(seed)
    text = rng.choice(TEXTS)
    changes = [
        *[(r"(?<![\w.])-?\d[\d.]*", lambda old: rng.choice(NUMBERS))] * 3,
        *[(r"\w+_param \{", lambda old: with_another_field(rng, old))] * 2,
        *[(r'(?<=type: ")[A-Z]\w+', lambda old: rng.choice(TYPES))] * 2,
        (r'\w+: ("[^"]*"|[\w.-]+)', lambda old: rng.choice(["", f"{old} {old}"])),
        (r"(dim: \d+ )+", lambda old: rng.choice(["", "dim: 2 ", old * 2])),
        (r"dim: \[.*?\]", lambda old: f"dim: {[rng.randint(1, 4) for _ in range(rng.randint(0, 5))]}"),
        (r"(?s).", lambda old: rng.choice(["", "{", "}", '"', "\\", "$", "\udcff", chr(rng.randrange(128))])),
    ]
    for _ in range(rng.randint(1, 2)):
        text = replaced(rng, text, *rng.choice(changes))
    return (text[: rng.randrange(len(text))] if rng.random() < 0.03 else text).encode(errors="surrogateescape")


def outcome(path):
    try:
        net = Net(read_definition(path), None, fill=False)
        sizes = [*map(math.prod, net.shapes.values()), *(param.tensor.numel() for param in net.params)]
        if max(sizes, default=0) > 100_000:
            return "large"
        net.fill(seed=0)
        outputs = net({name: torch.ones(shape) for name, shape in net.inputs.items()})
    except CaffeCompatError as error:
        assert "\n" not in str(error)
        assert str(error).startswith(str(path))
        return "refused"
    if not any(step.layer.sizes_vary for step in net.steps):
        assert {name: blob.shape for name, blob in outputs.items()} == {name: net.shapes[name] for name in outputs}
    return "ran"


@pytest.mark.parametrize(
    "seeds", [range(600), pytest.param(range(600, 8000), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_damage_gives_a_result_or_a_refusal(seeds, tmp_path):
    path, outcomes = tmp_path / "net.prototxt", []
    for seed in seeds:
        path.write_bytes(damaged(seed))
        try:
            outcomes.append(outcome(path))
        except Exception as error:
            raise AssertionError(f"seed {seed}: {damaged(seed)}") from error
    assert min(outcomes.count("ran"), outcomes.count("refused")) > len(seeds) / 10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (layer("ReLU", "later", "y") + layer("ReLU", "y", "later"), "line 2: layer 'y'.*'later' is made later.*cycle"),
        (layer("ReLU", "xx"), "no earlier layer has the top 'xx'. Did you mean 'x'"),
        (layer("ReLU") + layer("TanH"), "line 3.*already made"),
        (layer("Split", tops="y y"), "same top twice"),
        (layer("Relu"), "Did you mean 'ReLU'"),
        (layer("ReLU", settings="relu_params { }"), "line 2.*no field 'relu_params'. Did you mean 'relu_param'"),
        (layer("ReLU", "x x"), r"needs 1 bottom\(s\), not 2"),
        (layer("Tile", settings="tile_param { tiles: 2000000000 }"), "1 to 2,147,483,647 values"),
        (layer("InnerProduct", settings="inner_product_param { num_output: 4000000000 }"), "1 to 2,147,483,647 values"),
        (layer("InnerProduct", settings="inner_product_param { num_output: 9000000 }"), "536,870,912 weights"),
        (layer("Convolution", settings="convolution_param { num_output: 1 kernel_size: 9 }"), "kernel 9x9.*1x3x4x5"),
        (layer("Pooling", settings="pooling_param { kernel_size: 4000000000 }"), "from 1 to 1,048,576"),
        (layer("Reshape", settings=f"reshape_param {{ shape {{ dim: {[2**60] * 1000} }} }}"), "up to 32 axes"),
        (layer("EuclideanLoss", "x x", settings="loss_param { ignore_label: 0 }"), "ignore_label is not supported"),
    ],
    ids=lambda text: text[:40],
)
def test_faults_name_line_layer_and_cause(text, message):
    with pytest.raises(CaffeCompatError, match=message):
        build(text, x=(1, 3, 4, 5))


def calls_to_load(blocks):
    """Calls, of C functions too, stand in for time, which a busy machine would blur."""
    unit = 'convolution_param { num_output: 2 kernel_size: 3 pad: 1 } param { name: "shared" }'
    text = "".join(
        layer("Convolution", f"b{n}", f"c{n}", unit)
        + layer("BatchNorm", f"c{n}", f"c{n}")
        + layer("ReLU", f"c{n}", f"c{n}")
        + layer("Crop", f"c{n} b0", f"d{n}")
        + layer("Eltwise", f"b{n} d{n}", f"b{n + 1}", "eltwise_param { coeff: [0.5, 0.1] }")
        for n in range(blocks)
    )
    calls = 0

    def count(*event):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        assert build(text, b0=(1, 2, 4, 4))(b0=torch.ones(1, 2, 4, 4))[f"b{blocks}"].isfinite().all()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.slow
def test_five_thousand_layers_load_and_run_in_linear_time():
    calls_to_load(1)  # imports
    assert calls_to_load(1000) < 10.5 * calls_to_load(100)
