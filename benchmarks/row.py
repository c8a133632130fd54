"""One line of the table."""

import os
import sys
import time
from collections.abc import Callable
from typing import NamedTuple


class Row(NamedTuple):
    name: str
    unit: str
    value: float
    floor: float | None = None  # the least that the same job can cost, from the same run
    limit: float | None = None  # the target, in `unit`
    ratio_limit: float | None = None  # the target, in floors

    @property
    def met(self) -> bool:
        return (self.limit is None or self.value <= self.limit) and (
            self.ratio_limit is None or self.value <= self.ratio_limit * self.floor
        )

    def cells(self) -> tuple[str, ...]:
        targets = [f"{self.limit:g} {self.unit}"] if self.limit is not None else []
        targets += [f"{self.ratio_limit:g} x"] if self.ratio_limit else []
        return (
            self.name,
            self._figure(self.value),
            "" if self.floor is None else self._figure(self.floor),
            f"{self.value / self.floor:.2f}" if self.floor else "",
            ", ".join(targets),
            ("met" if self.met else "MISSED") if targets else "",
        )

    def _figure(self, value: float) -> str:
        return f"{value:.{0 if value >= 100 or isinstance(value, int) else 1 if value >= 10 else 2}f} {self.unit}"


def can_start_a_node() -> bool:
    """If not, it says why the rows that need one are missing."""
    is_root = os.geteuid() == 0
    if not is_root:
        print("  left out: the real node makes namespaces and device nodes, which needs root", file=sys.stderr)
    return is_root


def milliseconds(call: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    call()
    return (clock() - start) * 1000
