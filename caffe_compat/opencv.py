"""The check for OpenCV, which is an extra so that installing leaves a user's own cv2 alone."""

from importlib.util import find_spec

from caffe_compat.errors import CaffeCompatError


def require_opencv() -> None:
    """Say how to install OpenCV if it is missing. This does not import it."""
    if not find_spec("cv2"):
        raise CaffeCompatError(
            "OpenCV (cv2) is not installed. In the caffe-compat folder, run: pip install '.[opencv]'"
        )
