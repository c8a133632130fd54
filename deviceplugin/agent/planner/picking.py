"""Picks the GPUs of a hold that gives only their number.

"Idle" is a forecast from the cheap sources, and proves nothing: a picked GPU still has to be found free like any other.
A pod can land on it before it is withdrawn, so admission picks again for as long as the hold waits.
"""

from collections.abc import Collection, Iterator, Sequence

from deviceplugin.agent.planner import reasons
from deviceplugin.agent.planner.holders import holders_of, is_active
from deviceplugin.agent.planner.observation import Observation
from deviceplugin.agent.planner.workload import OtherHolds, used_by_hold, used_on_host
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.atoms import Atom, any_overlap, atom
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.inventory import Gpu, Links
from deviceplugin.model.ledger import Allocation, Ledger
from deviceplugin.model.owners import KUBELET_PLUGINS, Owner
from deviceplugin.model.partition import best_group
from deviceplugin.model.status import Blocker

_NOBODY_ELSE = OtherHolds([])


def candidates(ledger: Ledger, observed: Observation) -> list[Gpu]:
    """The GPUs that a count can ever get. One in MIG mode is of no use as a whole."""
    excluded = {gpu_id for report in observed.reports for gpu_id in report.excluded}
    return [gpu for gpu in observed.gpus if not (gpu.mig_enabled or gpu.id in excluded or gpu.id in ledger.fabric)]


def why_not_idle(gpu: Gpu, request: Assignment, ledger: Ledger, observed: Observation) -> Blocker | None:
    """The caller looks for other allocations that name the GPU. A reason in `reasons.UNREADABLE` means unknown."""
    return next(_uses(gpu, request, ledger, observed), None)


def _uses(gpu: Gpu, request: Assignment, ledger: Ledger, observed: Observation) -> Iterator[Blocker]:
    whole = Atom(gpu.id)
    if gpu.passed_through:
        yield Blocker(reasons.NOT_IDLE, "it is bound to vfio-pci")
    if gpu.fault or any(gpu.id in report.faults for report in observed.reports):
        yield Blocker(reasons.NOT_IDLE, "it is unhealthy")
    yield from _pods_on(whole, ledger, observed)
    for hold in ledger.allocations.values():  # The processes' marks are read only once it is terminating.
        if hold.is_hold and hold.has_files and hold.id != request.id and any_overlap(hold.parsed, [whole]):
            yield Blocker(reasons.NOT_IDLE, f"hold {hold.id} has it")
    # A GPU whose hold is leaving counts once the workload has gone, or it would return to the pods ahead of the queue.
    for old in (terminating.allocation for terminating in ledger.terminating):
        if old.is_hold and any_overlap(old.parsed, [whole]):
            yield from used_by_hold(old, _NOBODY_ELSE, observed)
    yield from used_on_host(Allocation(request, (gpu.id,), ()), _NOBODY_ELSE, observed)


def _pods_on(whole: Atom, ledger: Ledger, observed: Observation) -> Iterator[Blocker]:
    entry = ledger.units.get(str(whole))
    owner = (entry.taken_from if entry.forced else entry.owner) if entry else Owner.KUBERNETES
    if owner not in KUBELET_PLUGINS or not observed.capabilities.kubernetes:
        return
    if isinstance(observed.pods, Unknown):
        yield Blocker(reasons.API, observed.pods.why)
    if owner == Owner.KUBERNETES and isinstance(observed.checkpoint, Unknown):
        yield Blocker(reasons.CHECKPOINT, observed.checkpoint.why)
    if owner == Owner.DRA and isinstance(observed.prepared, Unknown):
        yield Blocker(reasons.CLAIMS_FILE, observed.prepared.why)
    for holder in holders_of(whole, frozenset(map(atom, ledger.units)) | {whole}, observed):
        if is_active(holder.uid, observed.pods):
            yield Blocker(reasons.PODS, f"pod {holder.name or holder.uid} holds it")


def pick(idle: Sequence[str], earlier: Collection[str], count: int, links: Links) -> tuple[str, ...]:
    """By the same objective as for a pod. The idle GPUs of an earlier pick stay, since their moves have begun."""
    score = {frozenset((first, second)): value for first, second, value in links}
    scores = [[score.get(frozenset((row, column)), 0) for column in idle] for row in idle]
    required = [number for number, gpu_id in enumerate(idle) if gpu_id in earlier][:count]
    return tuple(idle[number] for number in best_group(scores, required, count))
