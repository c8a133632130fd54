"""Telling "it is not there" from "cannot look"."""

import errno

# Besides the plain ones, what readlink says of a file that is no link, and sysfs of a value that a device lacks.
_ABSENT = frozenset(
    {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG}
    | {errno.EINVAL, errno.ENODEV, errno.ENXIO, errno.ENODATA, errno.EOPNOTSUPP}
)


class CannotLookError(OSError):
    """Whether a path exists is unknown, as for want of descriptors or memory, or on a failing disk."""


def raise_unless_absent(error: OSError, path: str) -> None:
    if error.errno not in _ABSENT:
        raise CannotLookError(error.errno, f"cannot be examined: {error.strerror}", path) from error
