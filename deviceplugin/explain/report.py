"""The findings of the checks, and the `Explanation` that sums them up, which is the JSON output."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct, field

from deviceplugin.model.assignments import Record
from deviceplugin.model.evidence import Unknown

State = Literal["broken", "waiting", "unknown", "ok", "not reached"]
Outlook = Literal["never", "wait"] | None  # whether waiting can place the pod; None if that is not known

_WORST_FIRST: tuple[State, ...] = ("broken", "waiting", "unknown", "ok", "not reached")
_MOST_ITEMS = 8


class Finding(Struct, frozen=True):
    """One result of a check: its evidence, a line each, and the next step for the user."""

    state: State
    evidence: tuple[str, ...]
    next: str = ""
    outlook: Outlook = None
    missing: int = 0  # how many more GPUs on one node might mend it


def ok(*evidence: str) -> Finding:
    return Finding("ok", evidence)


def broken(*evidence: str, next: str, outlook: Outlook = None, missing: int = 0) -> Finding:
    return Finding("broken", evidence, next, outlook, missing)


def never(*evidence: str, next: str, missing: int = 0) -> Finding:
    return Finding("broken", evidence, next, "never", missing)


def waiting(*evidence: str, next: str = "") -> Finding:
    return Finding("waiting", evidence, next)


def unknown(*evidence: str, next: str = "") -> Finding:
    return Finding("unknown", evidence, next)


def unread(part: Unknown) -> Finding:
    return unknown(part.why, next="run this again with a kubeconfig that can read it")


def abridged(items: Iterable[str]) -> list[str]:
    """The first few distinct items, since a large cluster has thousands of devices."""
    unique = list(dict.fromkeys(items))
    if len(unique) <= _MOST_ITEMS + 1:
        return unique
    return [*unique[:_MOST_ITEMS], f"and {len(unique) - _MOST_ITEMS} more"]


def listed(items: Iterable[str]) -> str:
    return ", ".join(abridged(items))


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


class Boundary(Record, frozen=True):
    """The result for one stage of a GPU's way to the pod, such as allocation."""

    name: str
    state: State = "not reached"
    evidence: str = ""  # one fact a line
    next: str = ""
    outlook: Outlook = None


def boundary(name: str, findings: Sequence[Finding]) -> Boundary:
    """Sums up a boundary's findings. The worst one decides its state."""
    ordered = sorted(findings, key=lambda finding: _WORST_FIRST.index(finding.state))
    state = ordered[0].state if ordered else "not reached"
    worst = [finding for finding in ordered if finding.state == state]
    outlooks = {finding.outlook for finding in worst}
    outlook: Outlook = "never" if "never" in outlooks else "wait" if outlooks == {"wait"} else None
    evidence = _text(line for one in dict.fromkeys(ordered) for line in one.evidence)
    return Boundary(name, state, evidence, _text(dict.fromkeys(finding.next for finding in worst)), outlook)


def _text(lines: Iterable[str]) -> str:
    """A message from the cluster stays on its line, so it cannot pose as another fact."""
    return "\n".join(" ".join(line.split()) for line in lines if line)


class AllocatedDevice(Record, frozen=True, kw_only=True):
    name: str
    pool: str
    driver: str
    claim: str
    claim_uid: str = field(name="claimUID")
    request: str
    cdi_id: str | None = field(name="cdiID")
    pci_address: str | None
    uuid: str | None
    parent_uuid: str | None = field(name="parentUUID")
    containers: tuple[str, ...]


class Explanation(Record, frozen=True, kw_only=True):
    version: Literal[1]
    pod: str | None  # None for a claim that no pod uses
    status: str
    evicted: str | None  # the Event that says why gpuplug has evicted the pod
    first_broken: str | None
    boundaries: tuple[Boundary, ...]
    devices: tuple[AllocatedDevice, ...]
    warnings: tuple[str, ...]
    unread: tuple[str, ...]  # why parts of the cluster could not be read
