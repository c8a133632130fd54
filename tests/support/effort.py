"""How many examples the costly property tests try."""

import os


def examples(quick):
    """`make test-thorough` tries four times as many, and just as seeded."""
    return quick * (4 if os.environ.get("THOROUGH") else 1)
