"""Planning MIG layouts for eight H100s. It is a pure function, so its CPU time is what it takes on a quiet machine."""

import itertools
import time
from collections import Counter
from collections.abc import Iterator
from statistics import median

from benchmarks.row import Row, milliseconds
from deviceplugin.maintenance.mig.placement import plan_gpu
from deviceplugin.model.inventory import Gpu
from deviceplugin.model.mig import Layout
from tests.maintenance.mig import oracle
from tests.maintenance.mig.cards import H100, layout, partitioned

GPUS = 8
ROUNDS = 15


def _cost(gpu: Gpu, wanted: Layout, rounds: int) -> float:
    return median(
        milliseconds(lambda: [plan_gpu(gpu, wanted) for _ in range(GPUS)], time.process_time) for _ in range(rounds)
    )


def rows() -> Iterator[Row]:
    # Seven equal instances give the most choices of what to keep, and an empty GPU the most places for new ones.
    full = partitioned(H100, *(("1g.10gb", start) for start in range(7)))
    layouts = {layout(Counter(name for name, _ in spots)) for spots in oracle.geometries(H100)}
    slowest = max(itertools.product((full, partitioned(H100)), layouts), key=lambda case: _cost(*case, rounds=3))
    yield Row("MIG plan, 8 GPUs, the slowest layout", "ms", _cost(*slowest, ROUNDS), limit=50)
    yield Row("MIG plan, 8 GPUs that have their layout", "ms", _cost(full, layout({"1g.10gb": 7}), ROUNDS))
