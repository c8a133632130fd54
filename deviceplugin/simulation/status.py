"""NVML's status codes."""

from enum import IntEnum


class Status(IntEnum):
    UNINITIALIZED = 1
    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NOT_FOUND = 6
    INSUFFICIENT_SIZE = 7
    DRIVER_NOT_LOADED = 9
    TIMEOUT = 10
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    MISMATCH = 18
    IN_USE = 19
    INSUFFICIENT_RESOURCES = 23


class StatusError(Exception):
    """Ends a simulated NVML call with a status other than success."""

    def __init__(self, code: int) -> None:
        self.code = int(code)
