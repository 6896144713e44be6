import pytest
from numba.core.caching import CacheImpl

from caffe_compat.jit import compiled


def double(x):
    return 2 * x


def test_a_kernel_runs_where_no_cache_can_be_written(monkeypatch):
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])
    assert compiled(double)(2) == 4


def test_numbas_other_errors_are_raised(monkeypatch):
    def fail(*arguments):
        raise RuntimeError("unknown cache locator class")

    monkeypatch.setattr(CacheImpl, "__init__", fail)
    with pytest.raises(RuntimeError, match="unknown cache locator"):
        compiled(double)
