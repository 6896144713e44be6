"""Running a script that says `import caffe`, or that reads a Caffe network with OpenCV."""

import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import cv2

from caffe_compat import dnn
from caffe_compat.errors import CaffeCompatError


def run_script(
    script: Path, arguments: Sequence[str], device: str | None, dialect: str | None, plugins: Sequence[Path]
) -> None:
    """As `python SCRIPT ARGUMENTS` would. `device` overrides the script's own choice."""
    if not script.is_file():
        raise CaffeCompatError(f"{script}: no such script")
    with (
        _pycaffe(device, dialect, plugins),
        _replaced(sys, argv=[str(script), *arguments], path=[str(script.resolve().parent), *sys.path]),
        _caffe_in_opencv(device, dialect),
    ):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except CaffeCompatError as error:
            lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == str(script)]
            raise CaffeCompatError(f"{script}: line {lines[-1]}: {error}" if lines else str(error)) from error
        except Exception as error:  # the script's own, so its author wants to see where
            trace = error.__traceback__
            while trace and trace.tb_frame.f_code.co_filename != str(script):
                trace = trace.tb_next
            traceback.print_exception(type(error), error, trace)
            sys.exit(1)


@contextmanager
def _pycaffe(device: str | None, dialect: str | None, plugins: Sequence[Path]) -> Iterator[None]:
    """Meanwhile `import caffe` gives ours. It brings torch, so with no option it waits until the script asks."""
    with ExitStack() as stack:

        def install() -> None:
            from caffe_compat.plugins import as_caffe, load_plugins
            from caffe_compat.pycaffe import process

            stack.enter_context(process.overridden(device, dialect))
            stack.enter_context(as_caffe())
            load_plugins(plugins)

        if device or dialect or plugins or "caffe" in sys.modules:
            install()
        else:
            sys.meta_path.insert(0, finder := _CaffeFinder(install))
            stack.callback(sys.meta_path.remove, finder)
        yield


class _CaffeFinder(MetaPathFinder, Loader):
    """Answers `import caffe` by calling `install`, which puts the module into `sys.modules`."""

    def __init__(self, install: Callable[[], None]) -> None:
        self._install = install

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == "caffe" else None

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules["caffe"]
        self._install()


@contextmanager
def _caffe_in_opencv(device: str | None, dialect: str | None) -> Iterator[None]:
    """Meanwhile cv2 hands Caffe networks to `caffe_compat.dnn`, and keeps those of other frameworks."""
    read_other, register, unregister = cv2.dnn.readNet, cv2.dnn_registerLayer, cv2.dnn_unregisterLayer
    read_caffe = partial(dnn.readNetFromCaffe, device=device, dialect=dialect)

    def read(*arguments: Any, **named: Any) -> object:
        files = dnn.caffe_files(*arguments, **named)
        return read_caffe(*files) if files else read_other(*arguments, **named)

    def register_in_both(kind: str, layer_class: type) -> None:
        register(kind, layer_class)
        dnn.registerLayer(kind, layer_class)

    def unregister_in_both(kind: str) -> None:
        unregister(kind)
        dnn.unregisterLayer(kind)

    with (
        _replaced(cv2.dnn, readNetFromCaffe=read_caffe, readNet=read),
        _replaced(cv2, dnn_registerLayer=register_in_both, dnn_unregisterLayer=unregister_in_both),
        _replaced(dnn, _registered={}),
    ):
        yield


@contextmanager
def _replaced(module: ModuleType, **values: object) -> Iterator[None]:
    """Meanwhile the module has these attributes."""
    before = {name: getattr(module, name) for name in values if hasattr(module, name)}
    vars(module).update(values)
    try:
        yield
    finally:
        for name in values:
            delattr(module, name)
        vars(module).update(before)
