"""Errors that a person can act on. Each message names the cause and the fix."""


class GpuplugError(Exception):
    """Refused or failed."""

    exit_code = 1


class BadInputError(GpuplugError):
    """A setting, argument or edited file is wrong."""

    exit_code = 2


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__
