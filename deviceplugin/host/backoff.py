"""Waits that differ from node to node, so that thousands which fail together do not return together."""

import random


def jittered(seconds: float) -> float:
    return seconds * random.uniform(0.5, 1.5)
