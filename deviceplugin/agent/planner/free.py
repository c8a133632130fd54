"""The rule for "free", for a unit that leaves a kubelet plugin. `workload.py` has the rule for one that leaves a hold.

A unit is free when no new pod can get it, no earlier pod can be using it, and its MPS daemon has stopped. Each test
yields its blockers, and a source that is `Unknown` is a blocker.

No new pod can get the unit (`unacknowledged`) once every live offer shows the ledger that withdrew it, no foreign
plugin serves GPUs, and the kubelet's checkpoint, or for DRA the ResourceSlices, list nothing but what is still offered.

Whether a pod is using it (`in_use`) takes every source, because each one misses something:

- The kubelet's checkpoint says which pods were given the unit. It keeps pods that are gone, and it drops a
  force-deleted pod whose processes live on. So the release remembers every holder that was ever seen.
- The API server says whether a holder has ended. It knows nothing of devices, and a force-deleted pod vanishes from it
  at once.
- Pod-resources names the holders that the kubelet has now. It has no UIDs, omits init containers, drops pods whose
  processes live on, and is empty after a restart. So it counts only if it lists a pod that is known to run.
- `/proc` shows the processes that an ended pod has left. It ties one to the unit only by a remembered holder, or by the
  GPU's device node in its container.
- NVML lists the processes on the GPU, even of a pod that was never given it. It misses a process that has not opened
  the GPU yet. On a Jetson before Thor the list is nvmap's, if debugfs is mounted. WSL2 has none.
- The API server's claims and the DRA driver's checkpoint (`claims.py`) cover pods of DRA. The former misses a claim
  that is deallocated and still prepared, and the latter one that is allocated and not prepared yet.

The unit must be free in two usage snapshots, a second apart and under the same kubelet, and in every one between
(`Draft.confirm_free`). One is not enough: an Allocate call that was answered just before the withdrawal shows in no
source until the kubelet has recorded it, and the sources are not read at the same instant.

To add a source:

1. Give it a field of the type `X | Unknown`, in `UsageSnapshot` if it is costly to read and else in `Observation`.
2. Read it in `agent/observe.py`, through `PrivilegedOperations` if that needs root.
3. Yield its blockers from `in_use`. Give its `Unknown` a reason in `reasons.UNREADABLE`, which makes the move retry.
4. In tests/agent/planner/world.py, add it to `SOURCES`, and to `World.usage` or `World.observe`. `test_moves.py` and
   the state machines then take it down too.
5. Add it to the rule in docs/dev/ownership.md, and its reason to the blockers in docs/reference/assignments.md.
"""

from collections.abc import Iterator

from deviceplugin.agent.planner import reasons
from deviceplugin.agent.planner.claims import used_by_claims
from deviceplugin.agent.planner.holders import grants_by_uid, is_active, lies_on, may_lie_on, pods_by_name
from deviceplugin.agent.planner.observation import Observation
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.evidence import HIDDEN, Pod, Process, Unknown, UsageSnapshot, known_or
from deviceplugin.model.inventory import TEGRA
from deviceplugin.model.ledger import Holder, Ledger
from deviceplugin.model.owners import Owner, units_of
from deviceplugin.model.status import MPS_RUNNING, Blocker


def unacknowledged(unit: Atom, ledger: Ledger, observed: Observation, usage: UsageSnapshot) -> Iterator[Blocker]:
    """Why the unit might still be given to a new pod."""
    units, entry, offers = frozenset(map(atom, ledger.units)), ledger.units[str(unit)], observed.offers
    if isinstance(offers, Unknown):
        yield Blocker(reasons.NOT_ACKNOWLEDGED, offers.why)
        return
    # The DRA driver need not run: without it nothing is prepared, and the kubelet soon removes its ResourceSlices.
    if entry.owner == Owner.KUBERNETES and not any(offer.kubelet_plugin == Owner.KUBERNETES for offer in offers):
        yield Blocker(reasons.NOT_ACKNOWLEDGED, "no `gpuplug serve` is running that shares the agent's run folder")
    for socket in usage.foreign_plugins:
        yield Blocker(reasons.NOT_ACKNOWLEDGED, f"the plugin on {socket} does not follow the ledger; stop it")
    offered = set()
    for offer in offers:
        devices = [device for devices in offer.resources.values() for device in devices]
        offered |= {device.id for device in devices if offer.kubelet_plugin == entry.owner}
        has_unit = any(unit in units_of(atom(device.atom), units) for device in devices)
        if has_unit or offer.epoch != ledger.epoch or offer.sequence < (entry.leaving_since or 0):
            yield Blocker(reasons.NOT_ACKNOWLEDGED, f"plugin {offer.instance} has not applied the withdrawal yet")
    if entry.owner == Owner.DRA:
        if isinstance(usage.published, Unknown):
            yield Blocker(reasons.API, usage.published.why)
        elif others := usage.published - offered:
            yield Blocker(reasons.NOT_ACKNOWLEDGED, f"a ResourceSlice still offers {min(others)}")
    elif isinstance(observed.checkpoint, Unknown):
        yield Blocker(reasons.CHECKPOINT, observed.checkpoint.why)
    # Any ID that we do not offer blocks, and not only this unit's: a foreign plugin leaves an unhealthy ID out.
    elif others := observed.checkpoint.registered - offered:
        yield Blocker(reasons.NOT_ACKNOWLEDGED, f"the kubelet still offers {min(others)}")


def in_use(
    unit: Atom, units: frozenset[Atom], holders: tuple[Holder, ...], observed: Observation, usage: UsageSnapshot
) -> Iterator[Blocker]:
    """Why a pod may be using the unit. `units` are all those that have an entry in the ledger."""
    pods = observed.pods
    if isinstance(observed.checkpoint, Unknown):
        yield Blocker(reasons.CHECKPOINT, observed.checkpoint.why)
    if isinstance(pods, Unknown):
        yield Blocker(reasons.API, pods.why)
    else:
        # The active holders are blockers already, so the tests of the other sources skip them.
        active = {holder.uid: pods[holder.uid] for holder in holders if is_active(holder.uid, pods)}
        yield from (_active_holder(pod, observed) for pod in active.values())
        for grant in grants_by_uid(observed):
            if is_active(grant.pod, pods) and may_lie_on(grant.device_id, unit, observed.inventory):
                yield Blocker(reasons.PODS, f"{pods[grant.pod].name} holds {grant.device_id}, which may be on this GPU")
        yield from _in_pod_resources(unit, units, active, observed, usage)
        yield from _pod_processes(unit, units, holders, active, observed)
    yield from used_by_claims(unit, units, observed, usage)


def used_by_mps(gpu_id: str, observed: Observation) -> Iterator[Blocker]:
    """`gpuplug mps` stops a GPU's daemon when this is the only blocker of its release."""
    if isinstance(observed.mps, Unknown):
        yield Blocker(MPS_RUNNING, observed.mps.why)
    elif gpu_id in observed.mps:
        yield Blocker(MPS_RUNNING, "`gpuplug mps` has to stop the GPU's daemon and restore its compute mode")


def is_our_mps(process: Process, gpu_id: str, observed: Observation) -> bool:
    """Such a process must not be a blocker of its own, or `gpuplug mps` would never stop it."""
    return process.is_mps and gpu_id in known_or(observed.mps, ())


def hidden_process(where: Atom) -> Blocker:
    tool = "jtop" if where.gpu == TEGRA else "nvidia-smi"
    remedy = f"find it with `{tool}` on the host, and if it is only a desktop, give the agent the host's /proc"
    return Blocker(reasons.PROCESSES, f"a process outside the agent's PID namespace may be using {where}; {remedy}")


def _active_holder(pod: Pod, observed: Observation) -> Blocker:
    if pod.static:
        return Blocker(reasons.PODS, f"the static pod {pod.name} cannot be evicted; remove its manifest")
    if pod.grace_ends is not None:
        return Blocker(reasons.PODS, f"evicting {pod.name}", until=pod.grace_ends)
    if not observed.capabilities.evicts:
        return Blocker(reasons.PODS, f"{pod.name} holds it, and the agent runs with --no-eviction; end that pod")
    if error := observed.eviction_errors.get(pod.uid):
        return Blocker(reasons.PODS, f"cannot evict {pod.name} yet: {error}")
    return Blocker(reasons.PODS, f"{pod.name} holds it")


def _in_pod_resources(
    unit: Atom, units: frozenset[Atom], active: dict[str, Pod], observed: Observation, usage: UsageSnapshot
) -> Iterator[Blocker]:
    listing, own_pod = usage.pod_resources, observed.capabilities.own_pod
    if isinstance(listing, Unknown):
        yield Blocker(reasons.POD_RESOURCES, listing.why)
        return
    # The listing counts as complete if it has the agent's own pod or, for an agent on the host, every running pod.
    running = [p.name for p in known_or(observed.pods, {}).values() if p.phase == "Running" and p.grace_ends is None]
    if absent := [name for name in ([own_pod] if own_pod else running) if name not in listing.pods]:
        yield Blocker(reasons.POD_RESOURCES, f"pod-resources does not list {absent[0]} yet, so it may be incomplete")
        return
    ended = {name for name, pod in pods_by_name(observed.pods).items() if pod.ended}
    explained = ended | {pod.name for pod in active.values()}
    for grant in listing.grants:
        if grant.pod not in explained and lies_on(grant.device_id, unit, units, observed.inventory):
            yield Blocker(reasons.POD_RESOURCES, f"the kubelet still lists {grant.pod} as a holder")
    # NVIDIA's DRA driver has the same name as ours, and the names of its devices do not identify their GPU.
    ours = {claim.name for claim in known_or(observed.prepared, ())}
    for grant in listing.claims:
        if grant.device_id not in ours and grant.pod not in ended:
            claim = f"claim {grant.device_id} of another DRA driver"
            yield Blocker(reasons.CLAIMS, f"{grant.pod} has {claim}, which may be on this GPU; end that pod")


def _pod_processes(
    unit: Atom, units: frozenset[Atom], holders: tuple[Holder, ...], active: dict[str, Pod], observed: Observation
) -> Iterator[Blocker]:
    """The evidence of `/proc`, and then that of NVML, whose PIDs only `/proc` can tie to a pod."""
    if isinstance(observed.processes, Unknown):
        yield Blocker(reasons.PROCESSES, observed.processes.why)
        return
    names = {holder.uid: holder.name for holder in holders}
    for process in observed.processes:
        # `sees` finds a force-deleted pod that the checkpoint dropped before the release could remember it.
        if process.pod_uid not in active and (process.pod_uid in names or unit.gpu in process.sees):
            pod = names.get(process.pod_uid or "") or process.pod_uid
            yield Blocker(reasons.PODS, f"{process.name} of the ended pod {pod} still runs", pids=(process.pid,))

    on_gpu = observed.gpu_processes.get(unit.gpu, ())
    if isinstance(on_gpu, Unknown):
        yield Blocker(reasons.NVML, on_gpu.why)
        return
    by_pid, pods = {process.pid: process for process in observed.processes}, known_or(observed.pods, {})
    for gpu_process in (p for p in on_gpu if unit in units_of(Atom(unit.gpu, p.gi), units)):
        if unit.gpu == TEGRA and not gpu_process.compute:
            continue  # A Jetson's list also has the pods that use only its cameras, video engines or display.
        user = by_pid.get(gpu_process.pid)
        if gpu_process.pid == HIDDEN:
            if gpu_process.compute:  # A desktop must not block, and a pod that only draws is known as a holder.
                yield hidden_process(unit)
        elif user is None:
            yield Blocker(reasons.PROCESSES, f"process {gpu_process.pid} uses the GPU and cannot be seen from here")
        elif user.pod_uid and user.pod_uid not in active and not is_our_mps(user, unit.gpu, observed):
            pod = pods[user.pod_uid].name if user.pod_uid in pods else user.pod_uid
            yield Blocker(reasons.WORKLOAD, f"{user.name} of pod {pod} uses the GPU", pids=(user.pid,))
