"""The native back end under several threads, callers and forks."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from caffe_compat.backends.native import suitability, thread_pool
from caffe_compat.backends.native.compiling import Target
from caffe_compat.threads import keeps_to_one_core
from tests.backends.test_native_kernels import engine_for
from tests.networks import (
    SIDES,
    assert_same,
    built,
    noise,
)

pytestmark = pytest.mark.skipif(suitability.machine_obstacle() is not None, reason="needs Linux, x86-64 and AVX2")


def test_results_are_the_same_for_any_number_of_threads_and_callers(monkeypatch):
    net, inputs = built(SIDES), [{"data": noise(1, 3, 20 + 7 * seed, 50, seed=seed)} for seed in range(12)]
    monkeypatch.setenv("CAFFE_COMPAT_THREADS", "1")
    expected = list(map(engine_for(net), inputs))
    for threads in ("2", "5"):
        monkeypatch.setenv("CAFFE_COMPAT_THREADS", threads)
        with ThreadPoolExecutor(3) as callers:
            for found, alone in zip(callers.map(engine_for(net), inputs), expected, strict=True):
                assert_same(found, alone, 0)


@pytest.mark.parametrize(("budget", "shares"), [(1 << 30, False), (1 << 12, True)])
def test_callers_keep_to_a_core_each_while_their_blobs_fit(monkeypatch, budget, shares):
    net, inputs = built(SIDES), [{"data": noise(1, 3, 20 + 7 * seed, 50, seed=seed)} for seed in range(12)]
    monkeypatch.setenv("CAFFE_COMPAT_THREADS", "2")
    expected, engine = list(map(engine_for(net), inputs)), engine_for(net)
    engine.memory_budget = budget
    monkeypatch.setattr(thread_pool, "_pools", {})
    with ThreadPoolExecutor(3, initializer=keeps_to_one_core.set, initargs=[True]) as callers:
        for found, together in zip(callers.map(engine.run_whole, inputs), expected, strict=True):
            assert_same(found, together, 0)
    assert bool(thread_pool._pools) == shares


def test_callers_that_start_at_once_get_the_same_pool(monkeypatch):
    both_are_making_one = threading.Barrier(2, timeout=30)
    monkeypatch.setattr(thread_pool, "_pools", {})
    monkeypatch.setattr(thread_pool, "ThreadPool", lambda *_: [both_are_making_one.wait()])
    with ThreadPoolExecutor(2) as callers:
        first, second = callers.map(thread_pool.shared_pool, [Target.here()] * 2, [2, 2])
    assert first is second


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_can_go_on(monkeypatch):
    monkeypatch.setenv("CAFFE_COMPAT_THREADS", "2")
    engine, blobs = engine_for(built(SIDES)), {"data": noise(1, 3, 30, 30)}
    expected = engine(blobs)["edges"]
    if not (child := os.fork()):
        os._exit(int(not np.array_equal(engine(blobs)["edges"], expected)))
    assert os.waitpid(child, 0)[1] == 0
