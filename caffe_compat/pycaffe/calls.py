"""What holds while a script's call runs the network."""

from contextlib import ExitStack

from caffe_compat.backends.out_of_memory import out_of_memory_explained
from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.python import IN_PYCAFFE, UserLayerError


def as_pycaffe() -> ExitStack:
    """Meanwhile Python layers are imported by name, and their own exceptions reach the script as they were raised.

    This is no generator, because one could not raise a data layer's StopIteration.
    """
    stack = ExitStack()
    stack.callback(IN_PYCAFFE.reset, IN_PYCAFFE.set(True))
    stack.push(_raise_layers_own)
    stack.enter_context(out_of_memory_explained("use a smaller batch or smaller inputs"))
    return stack


def _raise_layers_own(kind: object, error: BaseException | None, traceback: object) -> None:
    while isinstance(error, CaffeCompatError) and not isinstance(error, UserLayerError):
        error = error.__cause__
    own = error.__cause__ if isinstance(error, UserLayerError) else None
    if own is not None and not isinstance(own, CaffeCompatError):
        raise own from own.__cause__
