"""Finds out which of the checkpoint's pods have ended, on a node that has no agent to do so."""

import os

from deviceplugin.errors import describe
from deviceplugin.host.process_table import read_processes
from deviceplugin.host.view import HostView
from deviceplugin.kubelet import evidence
from deviceplugin.kubelet.pod_cgroups import pods_with_cgroups
from deviceplugin.model.evidence import Process, Unknown
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.reshape import AllocatedId

_ENDED_SECONDS = 2
_EMPTY_LIST_SECONDS = 30  # a kubelet lists no pod for a while after it starts

AbsentSince = dict[tuple[str, str], float]  # by pod and kubelet, since when there is no trace of the pod


def ended_pods(
    entries: list[AllocatedId], earlier: AbsentSince, now: float, settings: Settings, view: HostView
) -> tuple[set[str] | Unknown, AbsentSince]:
    """The pods that have been absent for long enough to count as ended, and all that are absent now."""
    socket = settings.pod_resources_socket
    if not os.path.exists(socket):
        socket = view.host.local(view.host.resolve(socket) or socket)
    if isinstance(listing := evidence.pod_resources_view(socket), Unknown):
        return listing, {}
    listed = {grant.device_id for grant in listing.grants}
    unlisted = {entry.pod for entry in entries} - {entry.pod for entry in entries if entry.id in listed}
    if not unlisted:
        return set(), {}
    # Pod-resources shows neither an init container nor a force-deleted pod.
    if isinstance(processes := _processes(socket, settings, view), Unknown):
        return processes, {}
    try:
        with_cgroups = pods_with_cgroups(view.host.local("/sys/fs/cgroup"))
    except OSError as error:
        return Unknown(f"cannot list the pods' cgroups: {describe(error)}"), {}
    gone = unlisted - {process.pod_uid for process in processes} - with_cgroups
    absent = {(pod, listing.kubelet): earlier.get((pod, listing.kubelet), now) for pod in gone}
    timeout = _ENDED_SECONDS if listing.pods else _EMPTY_LIST_SECONDS
    return {pod for (pod, _), since in absent.items() if now - since >= timeout}, absent


def _processes(socket: str, settings: Settings, view: HostView) -> tuple[Process, ...] | Unknown:
    proc = settings.proc_root
    if evidence.hidden_processes(socket):
        proc = view.host.local("/proc")
        if view.host.folder == "/" or not os.path.exists(f"{proc}/1"):
            return Unknown("the host's processes cannot be seen; mount its / (--host-root), or run the agent")
    return read_processes(proc)
