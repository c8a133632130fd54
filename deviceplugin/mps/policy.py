"""Which GPUs are to have a daemon. Pure."""

from collections.abc import Collection, Iterable

from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.ledger import Allocation, Ledger
from deviceplugin.model.owners import Owner
from deviceplugin.model.status import MPS_RUNNING, Status


def keeps_its_daemon(gpu_id: str, ledger: Ledger) -> bool:
    """Whether a config change has to wait. The plugin keeps a shape only for pods, not for a hold's workload."""
    return _has_slot_hold(gpu_id, [*ledger.allocations.values(), *(d.allocation for d in ledger.terminating)])


def _has_slot_hold(gpu_id: str, allocations: Iterable[Allocation]) -> bool:
    holds = (held for a in allocations if a.is_hold and a.state != "waiting" for held in a.parsed)
    return any(held.gpu == gpu_id and held.slot is not None for held in holds)


def wants_daemon(gpu_id: str, ledger: Ledger | None, status: Status | None, started: Collection[str]) -> bool:
    """For a GPU that is configured for MPS. No ledger means that Kubernetes has every GPU."""
    if ledger is None or ledger.view(Owner.KUBERNETES).may_offer(Atom(gpu_id)):
        return True
    if _has_slot_hold(gpu_id, ledger.allocations.values()):
        return True
    if gpu_id not in started:
        return False
    # Its clients keep the daemon until the agent waits for nothing else.
    leaving = any(unit.leaving_since for name, unit in ledger.units.items() if atom(name).gpu == gpu_id) or any(
        held.gpu == gpu_id for departure in ledger.terminating for held in departure.allocation.parsed
    )
    releases = [r for r in status.releases if any(atom(a).gpu == gpu_id for a in r.atoms)] if status else []
    only_us = releases and all(blocker.reason == MPS_RUNNING for r in releases for blocker in r.waiting_for)
    return leaving and not only_us
