import re
from pathlib import Path

TESTS = Path(__file__).resolve().parents[1]


def test_every_test_that_the_page_names_exists():
    named = re.findall(r"`([\w/]+\.py)::(\w+)`", (TESTS.parent / "docs/dev/field-faults.md").read_text())
    assert len(named) >= 34
    assert [(file, name) for file, name in named if f"def {name}(" not in (TESTS / file).read_text()] == []
