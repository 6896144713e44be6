"""Runs part of a graph by a plan for each size, in memory that the plans share."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from caffe_compat.backends.native.memory import Arena, Floats, OutOfRoom, aligned
from caffe_compat.backends.native.plan import Plan, run_plans
from caffe_compat.backends.native.planning import GraphPlanner, Planned, is_planar
from caffe_compat.backends.native.thread_pool import ThreadPool
from caffe_compat.schema.signature import Blobs

_MOST_PLANS = 16
# In words. Memory is reserved in at least this size, and given back only if more is idle.
_LEAST_MEMORY = 16 << 20


@dataclass
class _Workspace:
    """Memory, and the plans that take turns in it."""

    memory: Floats = field(default_factory=lambda: aligned((_LEAST_MEMORY,), at_once=False))
    plans: dict[object, Planned] = field(default_factory=dict)
    used: int = 0


class PlannedStage:
    """Its results are valid until its next run."""

    def __init__(self, planner: GraphPlanner) -> None:
        self.planner = planner
        # A pool's lock guards its workspaces, of which each sample that runs side by side has one.
        self._workspaces = WeakKeyDictionary[ThreadPool, dict[int, _Workspace]]()

    def __call__(self, blobs: Blobs, pool: ThreadPool) -> Blobs:
        return self.side_by_side([blobs], pool)[0]

    def words_alone(self, blobs: Blobs, pool: ThreadPool) -> int:
        """The memory that these inputs take on a thread of their own."""
        return self._planned(0, blobs, pool, 1).plan.arena.used

    def side_by_side(self, samples: Sequence[Blobs], pool: ThreadPool) -> list[Blobs]:
        """Several samples get a thread each, and one gets them all."""
        threads = pool.threads if len(samples) == 1 else 1
        planned = [self._planned(number, blobs, pool, threads) for number, blobs in enumerate(samples)]
        for each, blobs in zip(planned, samples, strict=True):
            for name, load in each.loaders.items():
                load(blobs[name])
        run_plans([each.plan for each in planned], pool)
        return [each.outputs for each in planned]

    def _planned(self, number: int, blobs: Blobs, pool: ThreadPool, threads: int) -> Planned:
        spaces = self._workspaces.setdefault(pool, defaultdict(_Workspace))
        space, key = spaces[number], (threads, *((blob.shape, is_planar(blob)) for blob in blobs.values()))
        while key not in space.plans:
            arena = Arena(space.memory)
            try:
                planned = self.planner(Plan(pool.target, threads, arena), blobs)
            except OutOfRoom as wanted:
                space = spaces[number] = _Workspace(aligned((self._room(blobs, *wanted.args),), False))
                continue
            if space.used > 4 * arena.used + _LEAST_MEMORY:
                space = spaces[number] = _Workspace()
                continue
            if len(space.plans) == _MOST_PLANS:
                del space.plans[next(iter(space.plans))]
            space.plans[key], space.used = planned, max(space.used, arena.used)
        return space.plans[key]

    def _room(self, blobs: Blobs, least: int) -> int:
        """A guess that is mostly enough. What is reserved but not used costs nothing."""
        shapes = self.planner.graph.shapes({name: blob.shape for name, blob in blobs.items()})
        return max(2 * least, 4 * max(map(math.prod, shapes.values())))
