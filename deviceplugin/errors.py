"""Errors that a person can act on."""


class GpuplugError(Exception):
    """Something was refused or has failed. `problem` says what is wrong, and `remedy` what to do about it."""

    exit_code = 1

    def __init__(self, problem: str, remedy: str = "") -> None:
        super().__init__(f"{problem}; {remedy}" if remedy else problem)
        self.problem = problem
        self.remedy = remedy


class BadInputError(GpuplugError):
    """A setting, argument or edited file is wrong."""

    exit_code = 2


class DriverReplacedError(GpuplugError):
    """NVML cannot be unloaded, so only a new process can use the new driver."""


def describe(error: Exception) -> str:
    """Any error as one message for people, without Python's `[Errno 2]`."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__
