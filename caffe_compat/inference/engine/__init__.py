"""A model as a function from arrays to arrays, on the fastest back end that the machine has."""

from caffe_compat.converters.calibration import Calibration
from caffe_compat.inference.engine.base import Engine, Precision
from caffe_compat.inference.engine.opening import open_engine
from caffe_compat.schema.signature import Signature

__all__ = ["Calibration", "Engine", "Precision", "Signature", "open_engine"]
