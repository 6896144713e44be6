import pytest

from caffe_compat import CaffeCompatError, load
from caffe_compat.schema.custom import own_settings
from caffe_compat.schema.definition import define, read_definition
from caffe_compat.schema.messages import pb
from caffe_compat.schema.text import MAX_LAYERS, MAX_TEXT_BYTES, net_text, parse_text

NET = """name: "small"
input: "data"
input_shape { dim: 1 dim: 3 dim: 8 dim: 8 }
layer {
  name: "conv" type: "Convolution" bottom: "data" top: "conv"
  convolution_param { num_output: 2 kernel_size: 3 }
}
layer { name: "pool" type: "Pooling" bottom: "conv" top: "pool" pooling_param { pool: MAX kernel_size: 2 } }
"""


def read(tmp_path, content):
    path = tmp_path / "réseau 网.prototxt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_definition(path).proto


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + NET.encode(),
        NET.replace("\n", "\r\n"),
        NET.replace("\n", "\r"),
        NET.replace(" ", "\t"),
        NET.replace("\n", '  # größe { " 网\n'),
        NET.replace("\n", " # caf\xe9\n").encode("latin-1"),
        NET.rstrip(),
        NET.replace(": ", ":\xa0").replace("  ", "\xa0\xa0"),
    ],
    ids=["BOM", "CRLF", "CR", "tabs", "comments", "Latin-1", "no last newline", "pasted from a web page"],
)
def test_files_as_people_save_them(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, NET)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("num_output", "num_outputs", r"line 6: .*no field 'num_outputs'. Did you mean 'num_output'\?"),
        ("MAX", "MAXX", r"line 8: .*no value MAXX. Did you mean 'MAX'\?"),
        ("kernel_size: 3", "kernel_size: -3", "line 6: "),
        ("kernel_size: 3 }", "kernel_size: 3", "line 4: this `layer` block is never closed"),
        ('"conv" type', '"conv type', "line 5: "),
        ('name: "small"', "base_lr: 0.1", "line 1: 'base_lr' belongs in a solver file"),
        (NET, "", "no layers"),
        (NET, "<!DOCTYPE html><html>", "web page"),
        (NET, "version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (NET, "layer { " * 100_000, "nested more than 32 deep"),
        (NET, "layer { }\n" * (MAX_LAYERS + 1), "more than 20,000 layers"),
        ("small", "x" * 20_000, "over 10,000 characters"),
        (NET, "#" * (MAX_TEXT_BYTES + 1), "over the limit"),
        ("small", "\0", "binary"),
        ("dim: 8 }", 'dim: 8 } layers { name: "old" }', "cannot be mixed"),
    ],
    ids=lambda text: text[:20],
)
def test_faults_get_one_line(tmp_path, old, new, message):
    with pytest.raises(CaffeCompatError, match=message) as caught:
        read(tmp_path, NET.replace(old, new))
        load(*tmp_path.iterdir())
    assert str(caught.value).startswith(str(tmp_path))
    assert "\n" not in str(caught.value)


def test_layers_inside_a_solver_know_their_lines_and_own_blocks():
    inner = 'layer { name: "a" }\nlayer { name: "b" my_param { n: 1 } }'
    solver = parse_text(
        f"base_lr: 1\nnet_param {{\n{inner}\n}}\ntest_net_param {{ }} test_net_param {{\n{inner} }}", pb.SolverParameter
    )
    assert [layer.source_line for layer in (*solver.net_param.layer, *solver.test_net_param[1].layer)] == [3, 4, 7, 8]
    assert own_settings(solver.net_param.layer[1]) == {"n": 1}


def test_own_blocks_become_plain_values_and_survive_writing():
    text = """layer { name: "a" relu_param { negative_slope: 0.5 } my_param {
      count: -3 rate: 1e-2f on: true mode: FAST label: "a } b" "c"  # note {
      size: 1 size: 2 one: [7] none: [] inner { deep < x: inf > }, pairs: [{ a: 1 }, { a: 2 }]
    } }"""
    expected = {"negative_slope": 0.5, "count": -3, "rate": 0.01, "on": True, "mode": "FAST", "label": "a } bc"}
    expected |= {"size": [1, 2], "one": [7], "none": [], "inner": {"deep": {"x": float("inf")}}}
    expected |= {"pairs": [{"a": 1}, {"a": 2}]}
    net = parse_text(text, pb.NetParameter)
    assert own_settings(net.layer[0]) == own_settings(parse_text(net_text(net), pb.NetParameter).layer[0]) == expected


@pytest.mark.parametrize("block", ["n: ", "n: [1", ": 3", "n: 1 2"])
def test_a_broken_own_block_is_named(block):
    with pytest.raises(CaffeCompatError, match="cannot read my_param"):
        own_settings(parse_text(f"layer {{ my_param {{ {block} }} }}", pb.NetParameter).layer[0])


def test_v0_settings_reach_their_blocks():
    old = """
      layers { layer { name: "d" type: "data" source: "db" batchsize: 4 cropsize: 9 mirror: true } top: "d" }
      layers { layer { name: "p" type: "padding" pad: 2 } bottom: "d" top: "p" }
      layers { layer { name: "c" type: "conv" num_output: 5 kernelsize: 3 biasterm: false blobs_lr: 2 }
               bottom: "p" top: "c" }
    """
    data, conv = define(parse_text(old, pb.NetParameter)).proto.layer
    assert (data.type, data.data_param.batch_size, data.transform_param.crop_size) == ("Data", 4, 9)
    assert (conv.type, conv.bottom, conv.param[0].lr_mult, conv.source_line) == ("Convolution", ["d"], 2, 4)
    assert conv.convolution_param == pb.ConvolutionParameter(num_output=5, kernel_size=[3], pad=[2], bias_term=False)
    with pytest.raises(CaffeCompatError, match=r"line 4: layer 'c' \(conv\): alpha does not apply"):
        define(parse_text(old.replace("biasterm: false", "alpha: 1"), pb.NetParameter))
