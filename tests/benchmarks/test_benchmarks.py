"""CI runs no benchmark, so a move in the source could break one unseen."""

import importlib
from pathlib import Path

import pytest

import benchmarks


@pytest.mark.parametrize("name", sorted(path.stem for path in Path(benchmarks.__file__).parent.glob("bench_*.py")))
def test_benchmark_loads(name):
    assert callable(importlib.import_module(f"benchmarks.{name}").rows)
