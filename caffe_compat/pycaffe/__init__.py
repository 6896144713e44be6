"""pycaffe's interface: `import caffe_compat.pycaffe as caffe`."""

from caffe_compat.pycaffe.net_spec import NetSpec, layers, params, to_proto

__all__ = ["NetSpec", "layers", "params", "to_proto"]
