"""What each Xid means for a GPU's health.

To add an Xid, put its number into the set of its class. To add a class, add a row to `_CLASSES`. Then change the
table in docs/guides/health.md, and `OUT` or `KEEP` in tests/health/test_health_decision.py; tests there check both.
The classes follow the immediate actions of NVIDIA's Xid catalog. A node keeps a reset fault that it has already
stored, unless the Xid moves to `APPLICATION`.
"""

from typing import Literal

from msgspec import Struct

RESET_REMEDY = "`gpuplug reset`, a reboot or `gpuplug health clear` brings it back"
CONTAINED_ECC = 94


class XidClass(Struct, frozen=True):
    """Xids that have the same effect."""

    # "reset": the GPU is unhealthy until somebody applies `remedy`.
    # "passing": the GPU is unhealthy for a quiet period, unless the driver reports recovery actions, which then decide.
    # None: the GPU stays healthy.
    fault: Literal["reset", "passing"] | None
    xids: set[int]
    remedy: str = RESET_REMEDY


# Errors of a program. The catalog wants a reset for 109, but that one occurs on sound GPUs under load.
APPLICATION = {8, 11, 13, 25, 31, 32, *range(39, 42), 60, *range(68, 73), *range(75, 78), 80, *range(82, 87), 88, 89}
APPLICATION |= {CONTAINED_ECC, *range(96, 106), 109, *range(126, 136), 139}

_NEEDS_RESET = XidClass("reset", {46, 48, 54, 62, 64, 74, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158})
_CLASSES = (
    _NEEDS_RESET,
    XidClass("reset", {79, 151}, "a reboot or `gpuplug health clear` brings it back"),
    XidClass(None, APPLICATION),
    # Harmless notices.
    XidClass(None, {14, 37, 38, 43, 44, 45, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161}),
)


def classify(xid: int | None) -> XidClass:
    """An Xid that is not listed is a passing fault. None is a double-bit ECC error, which comes without an Xid."""
    if xid is None:
        return _NEEDS_RESET
    return next((row for row in _CLASSES if xid in row.xids), XidClass("passing", set()))
