"""Faults, as they are reported and remembered."""

from typing import Literal

from msgspec import Struct

from deviceplugin.model.assignments import Record
from deviceplugin.model.atoms import atom


class GpuEvent(Struct, frozen=True):
    """An error that NVML has announced."""

    atom: str
    xid: int | None  # None: a double-bit ECC error

    @property
    def reason(self) -> str:
        return "a double-bit ECC error" if self.xid is None else f"Xid {self.xid}"


class Fault(Record, frozen=True, kw_only=True):
    """A fault that has to be remembered, because no reading of the GPU shows it again."""

    atom: str
    reason: str
    kind: Literal["passing", "reset"]
    returns_at: float | None = None  # of a passing fault, once it has stopped
    xid: int | None = None
    timed_out: bool = False
    at: float | None = None  # when a fault that needs a reset last occurred

    def __post_init__(self) -> None:
        atom(self.atom)


class History(Record, frozen=True, kw_only=True):
    """What is remembered of one GPU's health. A reboot ends all of it but `cleared`."""

    faults: tuple[Fault, ...] = ()
    flaps: int = 0  # relapses in a row, each of which doubles the quiet period
    last_fault: float = 0  # when the GPU last recovered
    accepted: tuple[str, ...] = ()  # readings that an operator cleared, or that the GPU contained
    ecc_since: float = 0  # when an ECC count that is not accepted was first seen
    contained_at: float = 0  # when the GPU last reported a contained ECC error
    wanted_reset: bool = False  # the driver has asked for a reset
    cleared: str = ""  # the last request to clear that was applied


class HealthMemory(Record, frozen=True):
    """`faults.json`: each GPU's history during one boot."""

    version: Literal[1]
    boot_id: str = ""
    gpus: dict[str, History] = {}


class ClearRequest(Record, frozen=True):
    """A request to forget a GPU's faults, from `gpuplug health clear` or after a reset."""

    token: str  # new for each request
    at: float
    cause: Literal["operator", "reset"] = "operator"


class Cleared(Record, frozen=True):
    """`cleared.json`: the last request for each GPU."""

    version: Literal[1]
    gpus: dict[str, ClearRequest] = {}
