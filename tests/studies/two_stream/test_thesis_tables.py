import subprocess
import sys
from dataclasses import replace

import pytest

from caffe_compat.media.images import read_image
from caffe_compat.prototxt.two_stream.factors import factor_table
from caffe_compat.prototxt.two_stream.rows import table_cells, table_trainings
from caffe_compat.prototxt.two_stream.tables import markdown
from caffe_compat.studies.two_stream.runs import FLOWMB, HED, UNTUNED, Cell, Data, Plan

COMMAND = [sys.executable, "-m", "caffe_compat.prototxt.two_stream.tables"]
SETS = [Data("easy"), Data("hard"), Data("real")]
PLAN = Plan(["best", "usual", "worst"], Data("scenes"), [Data("test")], SETS, SETS[1:], Data("edges"), differences=True)


def test_the_rows_of_table_5_1_have_one_flow_and_one_budget():
    trainings = {training.name: training for training in table_trainings(PLAN)}
    cells = [cell for cell in table_cells(PLAN) if cell.table == "5.1" and cell.training not in (FLOWMB, HED)]
    assert {cell.flow for cell in cells} == {"", "usual"}
    for cell in cells:
        last = trainings[cell.training]
        streams = [trainings[name] for _, name in last.starts]
        assert len(streams) == (2 if "+" in cell.row else 1)
        assert {each.length for each in (last, *streams)} == {1}
        assert [lesson.flow for lesson in last.lessons] == [cell.flow]


def test_each_fusion_has_three_seeds():
    trainings, seeds = {training.name: training for training in table_trainings(PLAN)}, {}
    for cell in table_cells(PLAN):
        if "+" in cell.row or cell.table == "5.2":
            seeds.setdefault((cell.table, cell.row, cell.test), []).append(trainings[cell.training].repeat)
    assert len(seeds) == 7 + 3 + 2 * 2
    assert all(found == [0, 1, 2] for found in seeds.values())


def test_the_row_of_a_narrowed_hed_is_not_the_softened_start():
    plan = replace(PLAN, edges=None, narrowed=True)
    assert {cell.training for cell in table_cells(plan) if cell.row == "HED (RGB)"} == {UNTUNED}


def test_each_factor_changes_one_setting():
    trainings = table_trainings(replace(PLAN, motion_video=Data("video")))
    direct = vars(next(each for each in trainings if each.name == "dynamic_direct"))
    changed = {
        each.name.removeprefix("factor_"): {key for key, value in vars(each).items() if value != direct[key]} - {"name"}
        for each in factor_table(PLAN, trainings)[0]
        if not each.is_fusion
    }
    assert changed.pop("all") == {"network", "starts", "lessons", "crop_divisor"}
    assert changed.pop("padded") == {"network", "starts"}
    assert len(changed) == 8 and all(len(keys) == 1 for keys in changed.values())


def test_a_table_gives_the_mean_and_the_spread():
    results = {Cell("5.1", "RF", f"seed{n}", Data("test"), "dis", 0.744): {"annotator_mAP": n / 10} for n in (1, 2, 3)}
    results[Cell("5.1", "FlowMB", FLOWMB, Data("test"), "dis")] = {"annotator_mAP": 0.25}
    assert "| RF | 0.200 ± 0.100 | 0.744 |\n| FlowMB | 0.250 |  |" in markdown(results)


@pytest.mark.parametrize(("options", "cure"), [([], "or --quick"), (["--quick", "--edges", "x"], "its own data")])
def test_the_command_says_what_is_wrong(tmp_path, options, cure):
    done = subprocess.run([*COMMAND, "-o", tmp_path, *options], capture_output=True, text=True)
    assert done.returncode == 1 and cure in done.stderr


@pytest.mark.slow
def test_the_quick_form_makes_the_tables_and_the_figure_and_resumes(tmp_path):
    command = [*COMMAND, "-o", tmp_path, "--quick", "--device", "cpu", "--jobs", "2"]
    first, again = (subprocess.run(command, capture_output=True, text=True) for _ in range(2))
    assert first.returncode == 0, first.stderr
    assert first.stdout == again.stdout and "to go" not in again.stderr
    rows = [line.split(" | ") for line in first.stdout.splitlines() if line.startswith("| RF Flow + RGB |")]
    assert [row[-1] for row in rows] == ["0.744 |", "0.731 |"]
    assert all(0 < float(row[1].split(" ± ")[0]) <= 1 and "±" in row[1] for row in rows)
    seeds = [(tmp_path / f"residual_flow_seed{n}/model.caffemodel").read_bytes() for n in (1, 2)]
    assert seeds[0] != seeds[1]
    assert "| The last six together | 0." in first.stdout
    assert read_image(tmp_path / "figure.png").shape == (2 * 52, 3 * 68, 3)
