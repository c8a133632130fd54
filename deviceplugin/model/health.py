"""Faults, as they are reported and remembered."""

from typing import Literal

from msgspec import Struct

from deviceplugin.model.assignments import Record
from deviceplugin.model.atoms import atom


class GpuEvent(Struct, frozen=True):
    atom: str
    xid: int | None  # None: a double-bit ECC error


class Fault(Record, frozen=True, kw_only=True):
    atom: str
    reason: str
    kind: Literal["passing", "reset"]
    returns_at: float | None = None  # of a passing fault, once it has stopped
    xid: int | None = None
    timed_out: bool = False
    at: float | None = None  # when a fault that needs a reset was last heard

    def __post_init__(self) -> None:
        atom(self.atom)


class History(Record, frozen=True, kw_only=True):
    faults: tuple[Fault, ...] = ()
    flaps: int = 0
    last_fault: float = 0
    accepted: tuple[str, ...] = ()  # readings that an operator cleared, or that the GPU contained
    ecc_since: float = 0  # when an ECC count that is not accepted was first seen
    contained_at: float = 0
    wanted_reset: bool = False
    cleared: str = ""  # the last request to clear that was applied


class HealthMemory(Record, frozen=True):
    """`faults.json`."""

    version: Literal[1]
    boot_id: str = ""
    gpus: dict[str, History] = {}


class ClearRequest(Record, frozen=True):
    token: str  # new for each request
    at: float
    cause: Literal["operator", "reset"] = "operator"


class Cleared(Record, frozen=True):
    """`cleared.json`: the last request for each GPU."""

    version: Literal[1]
    gpus: dict[str, ClearRequest] = {}
