from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from caffe_compat.studies.scheduler import Task, run_tasks


@pytest.fixture(autouse=True)
def threads_for_processes(monkeypatch):
    """Worker processes take seconds to start. The slow tests of the two commands use real ones."""
    monkeypatch.setattr("caffe_compat.studies.scheduler.ProcessPoolExecutor", lambda jobs, *_: ThreadPoolExecutor(jobs))


def joining_task(folder, name, *needed):
    """Its result holds the text of those that it needs, and then its own name."""
    needs = [folder / each for each in needed]
    return Task(folder / name, lambda: (folder / name).write_text("".join(x.read_text() for x in needs) + name), needs)


@pytest.mark.parametrize("jobs", [1, 3])
def test_a_task_waits_for_what_it_needs(tmp_path, jobs):
    run_tasks([joining_task(tmp_path, *names) for names in ("cab", "ba", "a")], jobs)
    assert (tmp_path / "c").read_text() == "aabc"


def test_a_failure_stops_the_study_and_a_rerun_keeps_what_was_finished(tmp_path):
    first, last = joining_task(tmp_path, "a"), joining_task(tmp_path, "c", "b")
    with pytest.raises(ValueError, match="no number"):
        run_tasks([first, Task(tmp_path / "b", partial(int, "no number")), last], jobs=1)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]
    (tmp_path / "a").write_text("kept ")
    run_tasks([first, joining_task(tmp_path, "b", "a"), last], jobs=1)
    assert (tmp_path / "c").read_text() == "kept bc"
