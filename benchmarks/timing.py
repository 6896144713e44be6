"""What every benchmark shares: interleaved timing and Markdown tables."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("CAFFE_COMPAT_DATA", ROOT.parent / "shared"))
COMMAND = (sys.executable, "-m", "caffe_compat")


class Unavailable(Exception):
    """A topic cannot run on this machine. The runner prints the reason and goes on."""


class Seconds(float):
    """What a runner returns if it has timed itself."""


def interpreter(variable: str) -> str:
    """The Python that PEERS_PYTHON or CAFFE_PYTHON names."""
    if not Path(os.environ.get(variable, "")).is_file():
        raise Unavailable(f"set {variable}")
    return os.environ[variable]


def shared(relative: str) -> Path:
    """A file or folder of the public models and data."""
    if not (SHARED / relative).exists():
        raise Unavailable(f"needs {relative}: set CAFFE_COMPAT_DATA")
    return SHARED / relative


def race(
    runners: Mapping[str, Callable[[], object]], rounds: int = 5, warm_up: int = 1, calls: int = 1, pause: float = 0.1
) -> dict[str, float]:
    """Each runner's median seconds a call. They take turns of `calls` calls, so that drift hits all alike.

    The `pause` before a turn lets the last runner's threads stop spinning.
    """
    for runner in runners.values():
        for _ in range(warm_up):
            runner()
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            time.sleep(pause)
            for _ in range(calls):
                start = time.perf_counter()
                result = runner()
                seconds[name].append(result if isinstance(result, Seconds) else time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def process(*arguments: object) -> Callable[[], str]:
    """A runner that starts a whole process and gives what it printed."""

    def run() -> str:
        done = subprocess.run([str(argument) for argument in arguments], capture_output=True, text=True, cwd=ROOT)
        if done.returncode:
            raise RuntimeError(f"{done.args} failed:\n{done.stderr}")
        return done.stdout

    return run


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in chain([header, ["---"] * len(header)], rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)


def ratios(title: str, seconds: Mapping[str, float], baseline: str, **columns: Mapping[str, object]) -> None:
    """A table of times and of speeds against `baseline`, with any further columns."""
    rows = [
        [name, milliseconds(taken), f"{seconds[baseline] / taken:.2f}x", *(c.get(name, "") for c in columns.values())]
        for name, taken in seconds.items()
    ]
    table(title, ["Runner", "ms", f"Against {baseline}", *(name.replace("_", " ") for name in columns)], rows)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f}"
