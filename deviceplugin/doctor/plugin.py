"""The plugin's registration, and whether a GPU is left to give."""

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
from deviceplugin.model.owners import EVERYTHING, Owner
from deviceplugin.model.report import PluginReport
from deviceplugin.model.status import GpuStatus
from deviceplugin.sharing.shapes import eligible
from deviceplugin.state import stored

_LOG = "read the plugin's log"


def check_plugin(facts: NodeFacts) -> Iterator[Finding]:
    settings, reports = facts.settings, facts.reports
    folder = settings.plugin_dir
    others = evidence.foreign_plugins(folder, [report.instance for report in reports]) if not is_closed(folder) else ()
    # A socket that we may not dial can be a dead plugin's.
    closed = [folder] if is_closed(folder) else [path for path in others if is_closed(path, os.W_OK)]
    if closed:
        yield unchecked(f"which plugins serve: {closed[0]} is closed to this user", AS_ROOT)
    others = tuple(path for path in others if path not in closed)
    unreported = [path for path in others if os.path.basename(path).startswith("gpuplug-") and not reports]
    for path in (path for path in others if path not in unreported):
        fix = "remove that plugin's DaemonSet from this node; it does not respect holds"
        yield failure("other-plugin", f"another GPU plugin serves on {path}", fix)
    if len(reports) > 1:
        yield failure("other-plugin", f"{len(reports)} gpuplug plugins run here", "keep one, and set maxSurge: 0")
    if unreported:
        yield unchecked(
            f"a plugin serves on {unreported[0]}, but does not share {settings.run_dir}", "run this beside it"
        )
    elif not reports and not closed:
        yield failure("plugin-not-registered", f"no `gpuplug serve` has a socket in {folder}", f"start it, or {_LOG}")
    for report in reports:
        if not report.resources:
            yield failure("plugin-not-registered", f"the plugin offers nothing: {report.not_ready or 'no GPU'}", _LOG)
        for resource in report.resources:
            if resource.registered:
                yield ok(f"{resource.name} is registered: {resource.healthy} healthy, {resource.unhealthy} unhealthy")
            else:
                fix = f"check that the kubelet runs, and that its socket is {settings.kubelet_socket}"
                yield failure("plugin-not-registered", f"the kubelet is not watching {resource.name}", fix)
        if report.not_ready and report.resources and all(resource.registered for resource in report.resources):
            yield failure("plugin-not-ready", report.not_ready, _LOG)
        elif report.resources and not any(resource.healthy for resource in report.resources):
            yield _nothing_offered(facts, report)
        said = report.not_ready or ""
        yield from (warning("plugin-warning", text, _LOG) for text in report.warnings if text not in said)


def _nothing_offered(facts: NodeFacts, report: PluginReport) -> Finding:
    """For a plugin that is ready, and has no healthy device."""
    ledger = stored.load(facts.paths.ledger, Ledger)
    owners = ledger.view(Owner.KUBERNETES) if ledger else EVERYTHING
    gpus = eligible(facts.inventory, facts.settings) if facts.inventory else None
    if gpus == []:
        return warning("no-gpu-offered", "the plugin offers no GPU: all are excluded", "check --exclude-devices")
    atoms = [Atom(gpu_id) for gpu_id in report.gpus] if gpus is None else [a for gpu in gpus for a in _atoms_of(gpu)]
    if ledger and not any(map(owners.may_offer, atoms)):
        return ok("the plugin offers no GPU, because the ledger gives none to it; `gpuplug status` shows their owners")
    reasons = [f"{where}: {why}" for where, why in report.faults.items()] or list(report.warnings)
    evidence = "; ".join(reasons) or "it gives no reason, so its settings may exclude them"
    return failure("no-gpu-offered", f"the node has GPUs, and the plugin offers no healthy one: {evidence}", _LOG)


def _atoms_of(gpu: Gpu) -> list[Atom]:
    return [Atom(gpu.id), *(Atom(gpu.id, instance.gi, instance.ci) for instance in gpu.instances)]


def check_capacity(facts: NodeFacts) -> Iterator[Finding]:
    every = facts.status.gpus if facts.status else ()
    gpus = tuple(gpu for gpu in every if set(gpu.owners.values()) != {Owner.DRA})
    if every and not gpus:
        yield ok("DRA has every GPU; `gpuplug explain POD` tells why a claim waits")
        return
    if _one_pod_fills_a_gpu(facts, gpus):
        users = {_name_of(gpu, gpus): _taken_by(gpu) for gpu in gpus}
    elif isinstance(known := _users_by_checkpoint(facts), Unknown):
        yield unchecked(f"who has which GPU: {known.why}")
        return
    else:
        users = known
    if not users:
        yield unchecked("who has which GPU: the kubelet lists no healthy one")
    elif all(users.values()):
        who = "; ".join(f"{name}: {user}" for name, user in users.items())
        yield failure("all-gpus-taken", who, "end one of these; until then a new GPU pod stays Pending")
    else:
        yield ok(f"{sum(not user for user in users.values())} of {len(users)} are free")


def _one_pod_fills_a_gpu(facts: NodeFacts, gpus: tuple[GpuStatus, ...]) -> bool:
    """The agent knows pods by name, but not the replicas, MIG instances and exclusions that the plugin offers."""
    whole = sum(Owner.KUBERNETES in gpu.owners.values() and not gpu.fault for gpu in gpus)
    offered = sum(resource.healthy for resource in facts.plugin.resources)
    # The counts can agree by chance, such as two replicas beside an excluded GPU.
    checkpoint = evidence.checkpoint_view(facts.settings.plugin_dir)
    if not isinstance(checkpoint, Unknown) and not checkpoint.registered <= {gpu.id for gpu in gpus}:
        return False
    return bool(gpus) and offered == whole and all(gpu.pods is not None for gpu in gpus)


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
    """Not from pod-resources, whose List changes the kubelet's memory."""
    settings = facts.settings
    if is_closed(settings.kubelet_socket, os.W_OK):
        return Unknown(f"{settings.kubelet_socket} is closed to this user; {AS_ROOT}")
    checkpoint = evidence.checkpoint_view(settings.plugin_dir)
    if isinstance(checkpoint, Unknown):
        return checkpoint
    running = _running_pods(facts)
    if isinstance(running, Unknown):
        return running
    given = {grant.device_id: running[grant.pod] for grant in checkpoint.grants if grant.pod in running}
    return {device_id: given.get(device_id, "") for device_id in sorted(checkpoint.registered)}


def _running_pods(facts: NodeFacts) -> dict[str, str] | Unknown:
    """What to call each pod, by its UID. The checkpoint also lists pods that have ended."""
    if not isinstance(facts.running_pods, Unknown):
        return {pod.uid: f"pod {pod.name}" for pod in facts.running_pods}
    settings = facts.settings
    processes = evidence.hidden_processes(settings.kubelet_socket) or read_processes(settings.proc_root)
    if isinstance(processes, Unknown):
        return processes
    return {process.pod_uid: f"the pod with UID {process.pod_uid}" for process in processes if process.pod_uid}
