"""Running a script that says `import caffe`."""

import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from caffe_compat.errors import CaffeCompatError
from caffe_compat.plugins import as_caffe, importing_from, load_plugins
from caffe_compat.pycaffe import process


def run_script(
    script: Path, arguments: Sequence[str], device: str | None, dialect: str | None, plugins: Sequence[Path]
) -> None:
    """As `python SCRIPT ARGUMENTS` would. `device` overrides the script's own choice."""
    if not script.is_file():
        raise CaffeCompatError(f"{script}: no such script")
    load_plugins(plugins)
    own_arguments, sys.argv = sys.argv, [str(script), *arguments]
    try:
        with process.overridden(device, dialect), as_caffe(), importing_from(script.resolve().parent):
            runpy.run_path(str(script), run_name="__main__")
    except CaffeCompatError as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(script)]
        raise CaffeCompatError(f"{script}: line {lines[-1]}: {error}" if lines else str(error)) from error
    except Exception as error:  # the script's own, so its author wants to see where
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_filename != str(script):
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)
        sys.exit(1)
    finally:
        sys.argv = own_arguments
