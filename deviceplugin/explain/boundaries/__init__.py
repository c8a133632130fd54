"""The check of each boundary: a stage at which one component hands a pod's GPUs to the next.

Each module's `check` takes `PodFacts` and yields findings. If it yields none, the boundary is "not reached".
"""
