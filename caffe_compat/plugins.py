"""Running the Python files that `--plugin` names."""

import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path

from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import PathLike
from caffe_compat.layers.python import PLUGIN_MODULES

_CAFFE_MODULES = ("", ".classifier", ".coord_map", ".draw", ".io", ".net_spec", ".proto", ".proto.caffe_pb2")
_lock = threading.RLock()
_loaded: set[Path] = set()


def load_plugins(paths: Iterable[PathLike]) -> None:
    """Run each file once. It may say `import caffe`, and import the files beside it."""
    for path in map(Path, paths):
        if not path.is_file():
            raise CaffeCompatError(f"{path}: no such plugin file")
        with _lock:
            if (place := path.resolve()) not in _loaded:
                with as_caffe(), importing_from(place.parent):
                    _run(place)
                _loaded.add(place)


@contextmanager
def as_caffe() -> Iterator[None]:
    """Meanwhile `import caffe` gives our pycaffe, even where the real one is installed."""
    # By name, because it is the user's code that needs pycaffe; nothing in this package's lower parts does.
    ours = {f"caffe{name}": import_module(f"caffe_compat.pycaffe{name}") for name in _CAFFE_MODULES}
    before = {name: sys.modules[name] for name in ours if name in sys.modules}
    sys.modules.update(ours)
    try:
        yield
    finally:
        for name in ours:
            sys.modules.pop(name, None)
        sys.modules.update(before)


@contextmanager
def importing_from(folder: Path) -> Iterator[None]:
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        if str(folder) in sys.path:
            sys.path.remove(str(folder))


def _run(path: Path) -> None:
    known = sys.modules.get(path.stem)
    if known is not None and Path(getattr(known, "__file__", None) or "").resolve() == path:
        PLUGIN_MODULES[path.stem] = known  # another plugin has imported it
        return
    # A file that is called like a library must not replace it.
    name = path.stem if known is None else f"{path.stem}_plugin{len(_loaded)}"
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    sys.modules[name] = module = module_from_spec(spec)
    try:
        loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"line {lines[-1]}: " if lines else ""
        raise CaffeCompatError(f"{path}: {place}{type(error).__name__}: {error}") from error
    PLUGIN_MODULES[path.stem] = module
