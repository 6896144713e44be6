"""The `caffe-compat` command: picks a subcommand and prints users' errors without a traceback."""

import logging
import signal
import sys
from importlib import import_module

import typer

from caffe_compat.errors import CaffeCompatError
from caffe_compat.terminal import plain

COMMANDS = (
    *("detect", "segment", "flow", "export", "check", "draw", "models"),
    *("train", "test", "time", "evaluate", "synthesize", "run"),
)


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


def _overview() -> None:
    """Run, edit, train and export Caffe networks on PyTorch, and find object and motion boundaries."""


def build_app(names: tuple[str, ...] = COMMANDS) -> typer.Typer:
    """Each command's module has a function `command`, and may have click's `CONTEXT_SETTINGS` for it."""
    app = typer.Typer(
        callback=_overview,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in names:
        module = import_module(f"caffe_compat.cli.{name}")
        app.command(name, context_settings=getattr(module, "CONTEXT_SETTINGS", None))(module.command)
    return app


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    handler = logging.StreamHandler()
    handler.setFormatter(_PlainFormatter())
    logger = logging.getLogger("caffe_compat")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    # Unwinding, unlike the default, removes half-written drafts.
    on_termination = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        chosen = tuple(name for name in arguments[:1] if name in COMMANDS)
        build_app(chosen or COMMANDS)(arguments, prog_name="caffe-compat")
    except CaffeCompatError as error:
        print(f"error: {plain(str(error))}", file=sys.stderr)
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, on_termination)
        logger.removeHandler(handler)
