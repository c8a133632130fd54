"""What ten times the input costs, in CPU time and in memory."""

import gc
import tempfile
import time
import tracemalloc
from collections.abc import Iterator
from pathlib import Path

from benchmarks import agent_reconciles, inputs
from benchmarks.inputs import Job
from benchmarks.row import Row, milliseconds

ROUNDS = 5
MOST = 13  # ten, and room for caches and for tables that grow by doubling
_LEAST_MILLISECONDS = 20  # shorter jobs are repeated
CASES = (
    ("Config", inputs.config_file, 20, "sharing rules"),
    ("Assignments file", inputs.assignments_file, 100, "assignments"),
    ("Drop-ins", inputs.drop_ins, 100, "files"),
    ("CSV list", inputs.csv_list, 300, "lines"),
    ("Vendor spec", inputs.vendor_spec, 300, "mounts"),
    ("Fabric file", inputs.fabric_file, 100, "pools"),
    ("Host file", inputs.host_file, 16, "GPUs"),
    ("Checkpoint", inputs.kubelet_checkpoint, 100, "pods"),
    ("Ledger", inputs.ledger, 100, "holds"),
    ("Journal", inputs.event_journal, 1000, "events"),
    ("Helper request", inputs.helper_request, 25, "atoms"),
    ("Claim config", inputs.claim_config, 16, "limits"),
    ("Selector", inputs.selector, 10, "terms"),
    ("Fabric annotation", inputs.fabric_annotation, 16, "GPUs"),
    ("Agent reconcile", agent_reconciles.new_holds, 100, "new holds"),
    ("Agent reconcile", agent_reconciles.bound_holds, 100, "bound holds"),
    ("Agent reconcile", agent_reconciles.replaced_holds, 100, "replaced holds"),
    ("Agent reconcile", agent_reconciles.refused_edits, 100, "refused edits"),
)


def _cpu_milliseconds(job: Job, times: int) -> float:
    def repeated() -> None:
        for _ in range(times):
            job()

    gc.collect()
    return milliseconds(repeated, time.process_time) / times


def _peak_bytes(job: Job) -> int:
    gc.collect()
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def rows() -> Iterator[Row]:
    for name, make, size, things in CASES:
        with tempfile.TemporaryDirectory(prefix="gp-") as small, tempfile.TemporaryDirectory(prefix="gp-") as large:
            one, ten = make(Path(small), size), make(Path(large), 10 * size)
            one(), ten()  # imports
            times = 1 + int(_LEAST_MILLISECONDS / _cpu_milliseconds(ten, 1))
            rounds = [(_cpu_milliseconds(one, 10 * times), _cpu_milliseconds(ten, times)) for _ in range(ROUNDS)]
            time_one, time_ten = map(min, zip(*rounds, strict=True))
            memory_one, memory_ten = _peak_bytes(one), _peak_bytes(ten)
        what = f"{name}, {10 * size} {things} against {size}"
        yield Row(f"{what}: CPU", "ms", time_ten, time_one, ratio_limit=MOST)
        yield Row(f"{what}: memory", "KiB", memory_ten / 1024, memory_one / 1024, ratio_limit=MOST)
