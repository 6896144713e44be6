"""Option groups, and what the commands do with the names of their outputs."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from caffe_compat.cli.groups import expand_groups

NET = """
model_info { input { name: "data" channels: GREY scale: 0.00392156863 } }
input: "data" input_shape { dim: [1, 1, 8, 8] }
layer { name: "copy" type: "Power" bottom: "data" top: "copy" }
layer { name: "more" type: "Power" bottom: "copy" top: "more" include { stage: "selection" } }
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.prototxt").write_text(NET)
    for name in ("maps/a.png", "truth/a.png", "b.png"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(255 * np.eye(40, dtype=np.uint8)).save(name)


def users_file(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    os.utime(name, (1e9, 1e9))
    return Path(name)


def test_nested_groups_become_flat_options():
    @dataclass
    class Inner:
        count: int = 1

    @dataclass
    class Outer:
        inner: Inner
        name: str = "a"

    def command(place: str, outer: Outer):
        print(place, outer.name, outer.inner.count + 1)

    app = typer.Typer()
    app.command()(expand_groups(command))
    assert CliRunner().invoke(app, ["here", "--count", "4"]).output == "here a 5\n"


@pytest.mark.parametrize(
    ("line", "output"),
    [
        ("detect b.png --model net.prototxt -o out", "out/b.png"),
        ("segment b.png --model net.prototxt -o out --legend key.png", "key.png"),
        ("flow b.png b.png -o out", "out/b.flo"),
        ("draw --model net.prototxt -o net.dot", "net.dot"),
        ("evaluate maps truth -o out", "out/eval_bdry.txt"),
        ("evaluate maps truth truth -o out", "out/maps/eval_bdry_img.txt"),
        ("evaluate maps truth --plot curves.svg", "curves.svg"),
    ],
)
def test_a_users_file_is_replaced_only_with_overwrite(cli, line, output):
    mine = users_file(output)
    refused = cli(*line.split())
    assert refused.status == 1 and "--overwrite" in refused.err and mine.read_text() == "mine"
    assert cli(*line.split(), "--overwrite").status == 0 and mine.read_bytes() != b"mine"
    assert cli(*line.split()).status == 0


def test_overwrite_spares_inputs(cli):
    result = cli("detect", "b.png", "--model", "net.prototxt", "-o", ".", "--overwrite")
    assert result.status == 1 and "would overwrite an input" in result.err


def test_export_replaces_the_file_that_it_is_given_but_no_input(cli):
    earlier = users_file("stock.prototxt")
    assert cli("export", "--model", "net.prototxt", "-o", earlier).status == 0 and "Power" in earlier.read_text()
    assert cli("export", "--model", "net.prototxt", "-o", "net.prototxt").status == 1
    assert Path("net.prototxt").read_text() == NET


@pytest.mark.parametrize("folder", ["name.old/", "name.png/"])
@pytest.mark.parametrize(
    "line",
    [
        "detect b.png --model net.prototxt",
        "segment b.png --model net.prototxt",
        "flow b.png b.png",
        "evaluate maps truth",
        "synthesize -n 1 --width 32 --height 32 --jobs 1",
    ],
)
def test_a_final_slash_means_a_folder(cli, line, folder):
    assert cli(*line.split(), "-o", folder).status == 0
    assert any(Path(folder).iterdir())


@pytest.mark.parametrize("line", ["export -o x.onnx/", "draw -o x.dot/", "evaluate maps truth --plot x.png/"])
def test_a_folder_is_refused_where_one_file_is_written(cli, line):
    result = cli(*line.split())
    assert result.status == 1 and "names a folder" in result.err and not list(Path().glob("x.*"))


@pytest.mark.parametrize("name", ["raw.DNG", "bright.exr"])
def test_synthesize_names_the_photos_that_it_cannot_read(cli, name):
    users_file(f"maps/{name}")
    result = cli("synthesize", "-o", "out", "-n", 1, "--width", 32, "--height", 32, "--jobs", 1, "--photos", "maps")
    assert result.status == 0 and "left out" in result.err and name in result.err


def test_train_refuses_a_misspelt_stage(cli):
    Path("solver.prototxt").write_text('net: "net.prototxt" base_lr: 0.1 lr_policy: "fixed" max_iter: 1')
    result = cli("train", "--solver", "solver.prototxt", "--stage", "selecton")
    assert result.status == 1 and "no rule names the stage 'selecton'. Did you mean 'selection'?" in result.err
