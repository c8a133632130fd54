"""Decides which MPS daemons to start and which to stop."""

from collections.abc import Collection, Iterable

from msgspec import Struct

from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.ledger import Allocation, Ledger
from deviceplugin.model.owners import Owner
from deviceplugin.model.sharing import MpsRecord, Shapes, mps_folder
from deviceplugin.model.status import MPS_RUNNING, Status


class Observation(Struct, frozen=True, kw_only=True):
    """What one reconcile has read."""

    shapes: Shapes  # of the GPUs that are present
    ledger: Ledger | None  # None means that Kubernetes has every GPU
    status: Status | None  # None unless an agent runs
    records: dict[str, MpsRecord]  # the GPUs that may have a daemon already


class Action(Struct, frozen=True):
    """What to do for one GPU. A daemon whose replicas or folder change is stopped, and then started."""

    gpu_id: str
    stop: MpsRecord | None
    replicas: int | None  # None: it is to have no daemon
    folder: str


def configured_replicas(observation: Observation) -> dict[str, int]:
    """The GPUs that MPS shares, whoever owns them now."""
    replicas = {gpu: s.replicas for gpu, shape in observation.shapes.items() for s in shape if s.mode == "mps"}
    # The plugin delays a new shape only for pods, so the daemon of a slot hold is kept as it is here.
    if ledger := observation.ledger:
        allocations = [*ledger.allocations.values(), *(ending.allocation for ending in ledger.terminating)]
        replicas |= {gpu: r.replicas for gpu, r in observation.records.items() if _has_slot_hold(gpu, allocations)}
    return replicas


def wanted_daemons(observation: Observation) -> dict[str, int]:
    """The GPUs that are to have a daemon now, with their replicas."""
    ledger, status, started = observation.ledger, observation.status, observation.records
    return {gpu: n for gpu, n in configured_replicas(observation).items() if wants_daemon(gpu, ledger, status, started)}


def actions(wanted: dict[str, int], records: dict[str, MpsRecord], mps_root: str) -> list[Action]:
    """What leads from the recorded daemons to the wanted ones."""
    found = []
    for gpu_id in wanted | records:
        replicas, folder = wanted.get(gpu_id), mps_folder(mps_root, gpu_id)
        record = records.get(gpu_id)
        is_current = record and (record.replicas, record.folder) == (replicas, folder)
        found.append(Action(gpu_id, None if is_current else record, replicas, folder))
    return found


def _has_slot_hold(gpu_id: str, allocations: Iterable[Allocation]) -> bool:
    holds = (held for a in allocations if a.is_hold and a.state != "waiting" for held in a.parsed)
    return any(held.gpu == gpu_id and held.slot is not None for held in holds)


def wants_daemon(gpu_id: str, ledger: Ledger | None, status: Status | None, started: Collection[str]) -> bool:
    """Whether a GPU that is configured for MPS has an owner that uses the daemon."""
    if ledger is None or ledger.view(Owner.KUBERNETES).may_offer(Atom(gpu_id)):
        return True
    if _has_slot_hold(gpu_id, ledger.allocations.values()):
        return True
    if gpu_id not in started:
        return False
    # While the GPU moves, its pods or workloads may still run. The daemon stays until the move waits for it alone.
    leaving = any(unit.leaving_since for name, unit in ledger.units.items() if atom(name).gpu == gpu_id)
    terminating = any(held.gpu == gpu_id for ending in ledger.terminating for held in ending.allocation.parsed)
    releases = [r for r in status.releases if any(atom(a).gpu == gpu_id for a in r.atoms)] if status else []
    waits_only_for_mps = releases and all(blocker.reason == MPS_RUNNING for r in releases for blocker in r.waiting_for)
    return (leaving or terminating) and not waits_only_for_mps
