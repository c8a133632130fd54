"""Checks that the device plugin is registered, and that it has a free GPU for a new pod."""

import os
from collections.abc import Iterator

from deviceplugin.doctor.access import AS_ROOT, is_closed
from deviceplugin.doctor.facts import NodeFacts
from deviceplugin.doctor.finding import Finding, failure, ok, unchecked, warning
from deviceplugin.host.process_table import read_processes
from deviceplugin.kubelet import evidence
from deviceplugin.model.atoms import Atom
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.inventory import Gpu
from deviceplugin.model.ledger import Ledger
from deviceplugin.model.owners import Owner
from deviceplugin.model.report import PluginReport, ResourceReport
from deviceplugin.model.status import GpuStatus
from deviceplugin.sharing.shapes import eligible
from deviceplugin.state import stored

_LOG = "read the plugin's log"


def check_plugin(facts: NodeFacts) -> Iterator[Finding]:
    reports, folder = facts.reports, facts.settings.plugin_dir
    if is_closed(folder):
        closed, others = [folder], []
    else:
        sockets = evidence.foreign_plugins(folder, [report.instance for report in reports])
        # A socket to which we may not connect can be a dead plugin's.
        closed = [path for path in sockets if is_closed(path, os.W_OK)]
        others = [path for path in sockets if path not in closed]
    if closed:
        yield unchecked(f"which plugins serve: {closed[0]} is closed to this user", AS_ROOT)
    unreported = [path for path in others if os.path.basename(path).startswith("gpuplug-") and not reports]
    for path in (path for path in others if path not in unreported):
        fix = "remove that plugin's DaemonSet from this node; it does not respect holds"
        yield failure("other-plugin", f"another GPU plugin serves on {path}", fix)
    if len(reports) > 1:
        fix = "wait for the rolling update to end, or keep one DaemonSet"
        yield failure("other-plugin", f"{len(reports)} gpuplug plugins run here", fix)
    if unreported:
        unshared = f"a plugin serves on {unreported[0]}, but does not share {facts.settings.run_dir}"
        yield unchecked(unshared, "run this beside it")
    elif not reports and not closed:
        yield failure("plugin-not-registered", f"no `gpuplug serve` has a socket in {folder}", f"start it, or {_LOG}")
    for report in reports:
        yield from _check_report(facts, report)


def _check_report(facts: NodeFacts, report: PluginReport) -> Iterator[Finding]:
    for resource in report.resources:
        if resource.registered:
            yield registered(resource)
        else:
            fix = f"check that the kubelet runs, and that its socket is {facts.settings.kubelet_socket}"
            yield failure("plugin-not-registered", f"the kubelet is not watching {resource.name}", fix)
    not_ready = report.not_ready or ""
    if not report.resources:
        yield failure("plugin-not-registered", f"the plugin offers nothing: {not_ready or 'no GPU'}", _LOG)
    elif not_ready and all(resource.registered for resource in report.resources):
        yield failure("plugin-not-ready", not_ready, _LOG)
    elif not any(resource.healthy for resource in report.resources):
        yield _nothing_offered(facts, report)
    yield from (warning("plugin-warning", text, _LOG) for text in report.warnings if text not in not_ready)


def registered(resource: ResourceReport) -> Finding:
    return ok(f"{resource.name} is registered: {resource.healthy} healthy, {resource.unhealthy} unhealthy")


def _nothing_offered(facts: NodeFacts, report: PluginReport) -> Finding:
    """Finds out why a plugin has no healthy device."""
    ledger = stored.load(facts.paths.ledger, Ledger)
    gpus = eligible(facts.inventory, facts.settings) if facts.inventory else None
    if gpus == []:
        return warning("no-gpu-offered", "the plugin offers no GPU: all are excluded", "check --exclude-devices")
    atoms = [Atom(gpu_id) for gpu_id in report.gpus] if gpus is None else [a for gpu in gpus for a in _atoms_of(gpu)]
    if ledger and not any(map(ledger.view(Owner.KUBERNETES).may_offer, atoms)):
        return ok("the plugin offers no GPU, because the ledger gives none to it; `gpuplug status` shows their owners")
    reasons = [f"{where}: {why}" for where, why in report.faults.items()] or list(report.warnings)
    reason = "; ".join(reasons) or "it gives no reason, so its settings may exclude them"
    return failure("no-gpu-offered", f"the node has GPUs, and the plugin offers no healthy one: {reason}", _LOG)


def _atoms_of(gpu: Gpu) -> list[Atom]:
    return [Atom(gpu.id), *(Atom(gpu.id, instance.gi, instance.ci) for instance in gpu.instances)]


def check_capacity(facts: NodeFacts) -> Iterator[Finding]:
    all_gpus = facts.status.gpus if facts.status else ()
    gpus = tuple(gpu for gpu in all_gpus if set(gpu.owners.values()) != {Owner.DRA})
    if all_gpus and not gpus:
        yield ok("DRA has every GPU; `gpuplug explain POD` tells why a claim waits")
        return
    for hold in facts.status.assignments if facts.status else ():
        if hold.action and hold.state != "refused" and all(gpu.id in hold.atoms for gpu in gpus):
            yield unchecked(f"who has which GPU: {hold.id} takes them all for maintenance")
            return
    if len(gpus) < len(all_gpus) and _are_held_from_dra(facts, gpus):
        yield ok("DRA has every GPU that is not held; `gpuplug explain POD` tells why a claim waits")
        return
    users = _users_by_agent(facts, gpus) or _users_by_checkpoint(facts)
    if isinstance(users, Unknown):
        yield unchecked(f"who has which GPU: {users.why}")
    elif not users:
        yield unchecked("who has which GPU: the kubelet lists no healthy one")
    elif all(users.values()):
        who = "; ".join(f"{name}: {user}" for name, user in users.items())
        yield failure("all-gpus-taken", who, "end one of these; until then a new GPU pod stays Pending")
    else:
        yield ok(f"{sum(not user for user in users.values())} of {len(users)} are free")


def _are_held_from_dra(facts: NodeFacts, gpus: tuple[GpuStatus, ...]) -> bool:
    """Whether holds have them all, and the plugin would get none if those ended."""
    owners = {unit: owner for gpu in gpus for unit, owner in gpu.owners.items() if owner != Owner.DRA}
    if set(owners.values()) != {Owner.HOLD} or not (ledger := stored.load(facts.paths.ledger, Ledger)):
        return False
    if (ledger.unassigned or facts.settings.unassigned) == Owner.DRA:
        return True
    return all(unit in ledger.units and ledger.units[unit].taken_from == Owner.DRA for unit in owners)


def _users_by_agent(facts: NodeFacts, gpus: tuple[GpuStatus, ...]) -> dict[str, str]:
    """Who has each GPU, with "" for a free one. Empty unless the plugin offers exactly the agent's whole GPUs.

    The agent knows pods by name, but not the replicas, MIG instances and exclusions that the plugin offers.
    """
    whole = sum(Owner.KUBERNETES in gpu.owners.values() and not gpu.fault for gpu in gpus)
    offered = sum(resource.healthy for resource in facts.plugin.resources)
    # The counts can agree by chance, such as with two replicas beside an excluded GPU, so the IDs must agree too.
    checkpoint = evidence.checkpoint_view(facts.settings.plugin_dir)
    same_ids = isinstance(checkpoint, Unknown) or checkpoint.registered <= {gpu.id for gpu in gpus}
    if not same_ids or offered != whole or any(gpu.pods is None for gpu in gpus):
        return {}
    return {_name_of(gpu, gpus): _taken_by(gpu) for gpu in gpus}


def _name_of(gpu: GpuStatus, gpus: tuple[GpuStatus, ...]) -> str:
    """The UUID where the index is not unique: a missing GPU keeps the index that another has taken over."""
    is_shared = any(other.index == gpu.index and other.id != gpu.id for other in gpus)
    return gpu.id if is_shared else f"GPU {gpu.index}"


def _taken_by(gpu: GpuStatus) -> str:
    users = [f"pod {pod.name}" for pod in gpu.pods or ()] + [f"hold {name}" for name in gpu.holds]
    if not users and Owner.KUBERNETES not in gpu.owners.values():
        users = ["not given to Kubernetes"]
    return ", ".join(users) or ("unhealthy" if gpu.fault else "")


def _users_by_checkpoint(facts: NodeFacts) -> dict[str, str] | Unknown:
    """Who has each device. The pod-resources API is not used, because its List call changes the kubelet's state."""
    if is_closed(facts.settings.kubelet_socket, os.W_OK):
        return Unknown(f"{facts.settings.kubelet_socket} is closed to this user; {AS_ROOT}")
    checkpoint = evidence.checkpoint_view(facts.settings.plugin_dir)
    if isinstance(checkpoint, Unknown):
        return checkpoint
    running = _running_pods(facts)
    if isinstance(running, Unknown):
        return running
    given = {grant.device_id: running[grant.pod] for grant in checkpoint.grants if grant.pod in running}
    return {device_id: given.get(device_id, "") for device_id in sorted(checkpoint.registered)}


def _running_pods(facts: NodeFacts) -> dict[str, str] | Unknown:
    """The name of each running pod, by UID. The checkpoint alone would also list pods that have ended."""
    if facts.running_pods is not None:
        return {pod.uid: f"pod {pod.name}" for pod in facts.running_pods}
    if facts.runtime and facts.runtime.name == "CRI-O":
        return Unknown("CRI-O does not answer, and under it a pod that runs may have no process")
    processes = evidence.hidden_processes(facts.settings.kubelet_socket) or read_processes(facts.settings.proc_root)
    if isinstance(processes, Unknown):
        return processes
    return {process.pod_uid: f"the pod with UID {process.pod_uid}" for process in processes if process.pod_uid}
