"""Sources of frames that can be read only once: pipes, standard input and cameras."""

import re
import sys
from pathlib import Path
from typing import Any

from caffe_compat.errors import CaffeCompatError, listing

# FFmpeg's drivers for Linux, macOS and Windows, and its generator of test pictures.
_DRIVERS = ("v4l2", "avfoundation", "dshow", "lavfi")
_CAMERA, _STANDARD_INPUT = "camera:", "-"


def is_live(path: Path) -> bool:
    if path.exists():
        return path.is_fifo() or path.is_char_device()
    return str(path) == _STANDARD_INPUT or str(path).startswith(_CAMERA)


def live_name(path: Path) -> str:
    """What its results are named after."""
    return path.stem if path.exists() else "stdin" if str(path) == _STANDARD_INPUT else "camera"


def open_live(path: Path) -> Any:
    """A PyAV container."""
    import av

    if str(path) == _STANDARD_INPUT:
        return av.open("pipe:0")
    if path.exists():
        return av.open(path, format="v4l2" if re.fullmatch(r"/dev/video\d+", str(path.resolve())) else None)
    driver, _, device = str(path).removeprefix(_CAMERA).partition(":")
    if driver.isdecimal() and not device:
        driver, device = ("avfoundation", driver) if sys.platform == "darwin" else ("v4l2", f"/dev/video{driver}")
    drivers = [each for each in _DRIVERS if each in av.formats_available]
    if driver not in drivers or not device:
        raise CaffeCompatError(f"{path}: expected camera:NUMBER, or camera:DRIVER:NAME with one of {listing(drivers)}")
    return av.open(device, format=driver)
