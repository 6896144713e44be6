"""The `caffe-compat` command: picks a subcommand and prints users' errors without a traceback."""

import logging
import signal
import sys
from copy import copy
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from caffe_compat.cli.gflags import with_second_values, without_switch_values
from caffe_compat.cli.groups import expand_groups
from caffe_compat.errors import CaffeCompatError
from caffe_compat.opencv import require_opencv
from caffe_compat.terminal import plain

COMMANDS = (
    *("detect", "segment", "predict", "flow", "export", "check", "draw", "models"),
    *("finetune", "train", "test", "time", "evaluate", "synthesize", "run"),
    *("convert_imageset", "compute_image_mean"),
)


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


class _StrictCommand(TyperCommand):
    """Refuses two values for an option that takes one, where the parser would keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        args, parser = with_second_values(without_switch_values(args, self.params), self.params), self.make_parser(ctx)
        singles = [each for each in self.params if isinstance(each, TyperOption) and not each.multiple]
        for option in map(copy, singles):
            option.multiple = True
            option.add_to_parser(parser, ctx)
        given = parser.parse_args(list(args))[0]
        for option in singles:
            values = given.get(option.name or "") or ()
            if len(set(values)) > 1:
                shown = [option.opts[0], *option.secondary_opts] if option.is_flag else values
                ctx.fail(f"{option.opts[0]} takes one value, but was given {' and '.join(shown)}")
        return super().parse_args(ctx, args)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"caffe-compat {version('caffe-compat')}")
        raise typer.Exit


def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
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
        settings = getattr(module, "CONTEXT_SETTINGS", None)
        app.command(name, cls=_StrictCommand, context_settings=settings)(expand_groups(module.command))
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
        if chosen:
            require_opencv()
        build_app(chosen or COMMANDS)(arguments, prog_name="caffe-compat")
    except CaffeCompatError as error:
        print(f"error: {plain(str(error))}", file=sys.stderr)
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, on_termination)
        logger.removeHandler(handler)
