"""Who has which GPU, and whose each process is, as the agent last observed it."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from deviceplugin.agent.planner.holders import grants_by_uid, is_active
from deviceplugin.agent.planner.observation import Observation
from deviceplugin.model.atoms import Atom, atom_of
from deviceplugin.model.evidence import HIDDEN, Grant, Pod, Process, Unknown, known_or
from deviceplugin.model.ledger import Allocation
from deviceplugin.model.stats import HolderStats

HoldingKey = tuple[Atom, str]


class Holding(Struct, frozen=True):
    """One pod or hold on one GPU or GPU instance."""

    unit: Atom
    id: str  # a pod's UID, or a hold's id with its bind, so that a later one of that name starts a new idle time
    shown: HolderStats | None  # without figures; None for a pod while its name is unknown
    hold: Allocation | None = None

    @property
    def key(self) -> HoldingKey:
        return self.unit, self.id


class Holdings(Struct, frozen=True, kw_only=True):
    by_gpu: dict[str, list[Holding]] = {}
    processes: dict[int, Process] = {}  # those that were seen on a GPU, by PID
    hidden: frozenset[Atom] = frozenset()  # the units that have a process which the driver may not list
    pod_names: dict[str, str] = {}  # by UID
    pods_unknown: bool = False
    complete: bool = False  # whether `by_gpu` has every holder, if only by its UID


def holdings_of(observed: Observation) -> Holdings:
    by_gpu = defaultdict(list)
    for holding in (*_of_pods(observed), *_of_holds(observed)):
        by_gpu[holding.unit.gpu].append(holding)
    on_gpus = [(gpu_id, one) for gpu_id, found in observed.gpu_processes.items() for one in known_or(found, ())]
    pids = {process.pid for _, process in on_gpus}
    kubernetes = observed.capabilities.kubernetes
    grants_unknown = kubernetes and any(isinstance(s, Unknown) for s in (observed.checkpoint, observed.prepared))
    return Holdings(
        by_gpu=dict(by_gpu),
        processes={p.pid: p for p in known_or(observed.processes, ()) if p.pid in pids and not p.outside},
        hidden=frozenset(Atom(gpu_id, p.gi) for gpu_id, p in on_gpus if p.pid == HIDDEN and p.compute),
        pod_names={uid: pod.name for uid, pod in known_or(observed.pods, {}).items()},
        pods_unknown=grants_unknown or (kubernetes and isinstance(observed.pods, Unknown)),
        complete=not grants_unknown and observed.ledger is not None,
    )


def _of_pods(observed: Observation) -> Iterator[Holding]:
    """Pods are followed by UID while the API server is away, so that an outage does not restart their idle clocks."""
    grants: dict[HoldingKey, list[Grant]] = defaultdict(list)
    for grant in grants_by_uid(observed):
        if is_active(grant.pod, observed.pods) and (placed := atom_of(grant.device_id, observed.inventory)):
            grants[placed.unit, grant.pod].append(grant)
    pods = known_or(observed.pods, {})
    for (unit, uid), own in grants.items():
        yield Holding(unit, uid, _shown_pod(pods[uid], unit, own) if uid in pods else None)


def _shown_pod(pod: Pod, unit: Atom, grants: list[Grant]) -> HolderStats:
    namespace, _, name = pod.name.partition("/")
    claims = {grant.claim for grant in grants if grant.claim}
    containers = {grant.container for grant in grants if grant.container}
    containers |= {container for claim, container in pod.claim_containers if claim in claims}
    return HolderStats(
        kind="pod",
        name=name,
        namespace=namespace,
        containers=tuple(sorted(containers - set(pod.init_containers) or containers)),
        claims=tuple(sorted(claim.partition("/")[2] for claim in claims)),
        instance=unit.gi,
    )


def _of_holds(observed: Observation) -> Iterator[Holding]:
    """Cordons and maintenance are meant to be idle, and are left out. So is a terminating hold whose id is reused."""
    seen = set()
    for hold in observed.ledger.holds_in_use if observed.ledger else ():
        if hold.assignment.cordon or hold.assignment.action:
            continue
        for unit in (held.unit for held in hold.parsed):
            if (unit, hold.id) not in seen:
                seen.add((unit, hold.id))
                shown = HolderStats(kind="hold", name=hold.id, instance=unit.gi)
                yield Holding(unit, " ".join((hold.id, *hold.binds[-1:])), shown, hold)
