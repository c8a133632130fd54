"""The tests for "free". Each returns what stands in the way; nothing means free in this round.

No single source is right at all times: the checkpoint keeps pods that are gone, pod-resources drops
pods whose processes live on and is empty after a restart, and neither sees processes.
"""

from collections.abc import Iterator

from deviceplugin.agent.planner.claims import prepared_claims, still_published
from deviceplugin.agent.planner.holders import by_name, grants_by_uid, is_active, lies_on, may_lie_on
from deviceplugin.agent.planner.observation import Observation
from deviceplugin.agent.planner.reasons import (
    API,
    CHECKPOINT,
    CLAIMS,
    NOT_ACKNOWLEDGED,
    NVML,
    POD_RESOURCES,
    PODS,
    PROCESSES,
    WORKLOAD,
)
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.evidence import HIDDEN, Pod, PodResourcesView, Process, Unknown, UsageSnapshot
from deviceplugin.model.ledger import Holder, Ledger
from deviceplugin.model.owners import Owner, units_of
from deviceplugin.model.status import MPS_RUNNING, Blocker


def unacknowledged(unit: Atom, ledger: Ledger, seen: Observation, look: UsageSnapshot) -> Iterator[Blocker]:
    """Why the unit might still be handed to a new pod."""
    units, entry = frozenset(map(atom, ledger.units)), ledger.units[str(unit)]
    if isinstance(seen.offers, Unknown):
        yield Blocker(NOT_ACKNOWLEDGED, seen.offers.why)
        return
    if entry.owner == Owner.KUBERNETES and not any(offer.kubelet_plugin == Owner.KUBERNETES for offer in seen.offers):
        yield Blocker(NOT_ACKNOWLEDGED, "no `gpuplug serve` is running that shares the agent's run folder")
    for socket in look.foreign_plugins:
        yield Blocker(NOT_ACKNOWLEDGED, f"the plugin on {socket} does not follow the ledger; stop it")
    offered = set()
    for offer in seen.offers:
        devices = [device for devices in offer.resources.values() for device in devices]
        offered |= {device.id for device in devices if offer.kubelet_plugin == entry.owner}
        still = any(unit in units_of(atom(device.atom), units) for device in devices)
        if still or offer.epoch != ledger.epoch or offer.sequence < (entry.leaving_since or 0):
            yield Blocker(NOT_ACKNOWLEDGED, f"plugin {offer.instance} has not applied the withdrawal yet")
    if entry.owner == Owner.DRA:
        yield from still_published(look, offered)
    elif isinstance(seen.checkpoint, Unknown):
        yield Blocker(CHECKPOINT, seen.checkpoint.why)
    # Any ID that is not ours, not only this unit's: another plugin leaves an unhealthy one out.
    elif others := sorted(seen.checkpoint.registered - offered):
        yield Blocker(NOT_ACKNOWLEDGED, f"the kubelet still offers {others[0]}")


def used_by_pods(
    unit: Atom, units: frozenset[Atom], holders: tuple[Holder, ...], seen: Observation, look: UsageSnapshot
) -> Iterator[Blocker]:
    pods = seen.pods
    if isinstance(seen.checkpoint, Unknown):
        yield Blocker(CHECKPOINT, seen.checkpoint.why)
    if isinstance(pods, Unknown):
        yield Blocker(API, pods.why)
        return
    active = [pods[holder.uid] for holder in holders if is_active(holder.uid, pods)]
    yield from (_pod_blocker(pod, seen) for pod in active)
    for grant in grants_by_uid(seen):
        if is_active(grant.pod, pods) and may_lie_on(grant.device_id, unit, seen.inventory):
            yield Blocker(PODS, f"{pods[grant.pod].name} holds {grant.device_id}, which may be on this GPU")

    listing = look.pod_resources
    if isinstance(listing, Unknown):
        yield Blocker(POD_RESOURCES, listing.why)
    elif absent := _unlisted(listing, pods, seen.capabilities.own_pod):
        yield Blocker(POD_RESOURCES, f"pod-resources does not list {absent} yet, so it may be incomplete")
    else:
        explained = {pod.name for pod in active} | {name for name, pod in by_name(pods).items() if pod.ended}
        for grant in listing.grants:
            if grant.pod not in explained and lies_on(grant.device_id, unit, units, seen.inventory):
                yield Blocker(POD_RESOURCES, f"the kubelet still lists {grant.pod} as a holder")
        yield from _foreign_claims(listing, seen)

    if isinstance(seen.processes, Unknown):
        yield Blocker(PROCESSES, seen.processes.why)
        return
    reported = {pod.uid for pod in active}
    names = {holder.uid: holder.name for holder in holders}
    for process in seen.processes:
        # `sees` finds a force-deleted pod that the checkpoint forgot before we could record it.
        if process.pod_uid not in reported and (process.pod_uid in names or unit.gpu in process.sees):
            pod = names.get(process.pod_uid or "") or process.pod_uid
            yield Blocker(PODS, f"{process.name} of the ended pod {pod} still runs", pids=(process.pid,))

    contexts = seen.contexts.get(unit.gpu, ())
    if isinstance(contexts, Unknown):
        yield Blocker(NVML, contexts.why)
        return
    processes = {process.pid: process for process in seen.processes}
    for context in (c for c in contexts if unit in units_of(Atom(unit.gpu, c.gi), units)):
        user = processes.get(context.pid)
        if context.pid == HIDDEN:
            if context.compute:  # a pod that only draws is known as a holder, and a desktop must not block
                yield hidden_user(unit)
        elif user is None:
            yield Blocker(PROCESSES, f"process {context.pid} uses the GPU and cannot be seen from here")
        elif user.pod_uid and user.pod_uid not in reported and not is_our_mps(user, unit.gpu, seen):
            pod = pods[user.pod_uid].name if user.pod_uid in pods else user.pod_uid
            yield Blocker(WORKLOAD, f"{user.name} of pod {pod} uses the GPU", pids=(user.pid,))


def used_by_mps(gpu_id: str, seen: Observation) -> Iterator[Blocker]:
    """`gpuplug mps` stops its daemon when this is all that a release waits for."""
    if isinstance(seen.mps, Unknown):
        yield Blocker(MPS_RUNNING, seen.mps.why)
    elif gpu_id in seen.mps:
        yield Blocker(MPS_RUNNING, "`gpuplug mps` has to stop the GPU's daemon and restore its compute mode")


def is_our_mps(process: Process, gpu_id: str, seen: Observation) -> bool:
    """Its context is no reason of its own to wait, or the daemon would never be told to stop."""
    return process.is_mps and not isinstance(seen.mps, Unknown) and gpu_id in seen.mps


def hidden_user(where: Atom) -> Blocker:
    remedy = "find it with `nvidia-smi` on the host, and if it is only a desktop, give the agent the host's /proc"
    return Blocker(PROCESSES, f"a process outside the agent's PID namespace may be using {where}; {remedy}")


def _foreign_claims(listing: PodResourcesView, seen: Observation) -> Iterator[Blocker]:
    """NVIDIA's DRA driver has the same name as ours, and its device names do not tell the GPU."""
    ours = {claim.name for claim in prepared_claims(seen)}
    ended = {name for name, pod in by_name(seen.pods).items() if pod.ended}
    for grant in listing.claims:
        if grant.device_id not in ours and grant.pod not in ended:
            claim = f"claim {grant.device_id} of another DRA driver"
            yield Blocker(CLAIMS, f"{grant.pod} has {claim}, which may be on this GPU; end that pod")


def _unlisted(listing: PodResourcesView, pods: dict[str, Pod], own_pod: str | None) -> str | None:
    running = [pod.name for pod in pods.values() if pod.phase == "Running" and pod.grace_ends is None]
    return next((name for name in ([own_pod] if own_pod else running) if name not in listing.pods), None)


def _pod_blocker(pod: Pod, seen: Observation) -> Blocker:
    if pod.static:
        return Blocker(PODS, f"the static pod {pod.name} cannot be evicted; remove its manifest")
    if pod.grace_ends is not None:
        return Blocker(PODS, f"evicting {pod.name}", until=pod.grace_ends)
    if error := seen.eviction_errors.get(pod.uid):
        return Blocker(PODS, f"cannot evict {pod.name} yet: {error}")
    return Blocker(PODS, f"{pod.name} holds it")
