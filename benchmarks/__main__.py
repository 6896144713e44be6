"""Runs the topics: every module here that has a function `run(smoke)`."""

import argparse
import ast
import os
import platform
import subprocess
import sys
from importlib import import_module
from pathlib import Path

from benchmarks.timing import ROOT, Unavailable


def topics() -> dict[str, str]:
    """Each topic's name and first line, found without importing it."""
    modules = {path.stem: ast.parse(path.read_bytes()) for path in sorted(Path(__file__).parent.glob("*.py"))}
    return {
        name: (ast.get_docstring(module) or "").partition("\n")[0]
        for name, module in modules.items()
        if any(isinstance(statement, ast.FunctionDef) and statement.name == "run" for statement in module.body)
    }


def run_topic(name: str, smoke: bool) -> None:
    print(f"\n## {name}: {topics()[name]}\n\n{platform.machine()}, {os.cpu_count()} cores.", flush=True)
    if smoke:
        print("A smoke run: its times mean nothing.", flush=True)
    try:
        import_module(f"benchmarks.{name}").run(smoke)
    except Unavailable as reason:
        print(f"Not run: {reason}.")


def main() -> int:
    known = topics()
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        epilog="topics:\n" + "\n".join(f"  {name:12}{summary}" for name, summary in known.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("topic", nargs="*", help="by default, all")
    parser.add_argument("--smoke", action="store_true", help="only show, on tiny inputs, that the benchmarks work")
    options = parser.parse_args()
    if unknown := set(options.topic) - set(known):
        parser.error(f"no topic {', '.join(sorted(unknown))}; there are {', '.join(known)}")
    if len(options.topic) == 1:
        run_topic(options.topic[0], options.smoke)
        return 0
    # A process each, so that no topic inherits another's threads and memory.
    command = [sys.executable, "-m", "benchmarks", *["--smoke"] * options.smoke]
    failed = [name for name in options.topic or known if subprocess.run([*command, name], cwd=ROOT).returncode]
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return len(failed)


if __name__ == "__main__":
    sys.exit(main())
