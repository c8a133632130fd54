"""How many examples the costly property tests try."""

import math
import os


def examples(count):
    """`make test` tries half of `count`, and CI's `make test-thorough` four times `count`. Both are seeded."""
    return 4 * count if os.environ.get("THOROUGH") else math.ceil(count / 2)
