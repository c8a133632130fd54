"""The pods that the kubelet keeps a cgroup for.

A pod without a process need not have ended: CRI-O runs no pause process, so one that waits to restart a container has
none. The kubelet removes the pod's cgroup only once the pod has ended, under every runtime.
"""

import os
from pathlib import Path

from deviceplugin.host.files import list_folder
from deviceplugin.host.processes import pod_uids

# The one hierarchy of cgroup v2, and one of v1's. kind puts the pods below a cgroup of the kubelet's.
_PARENTS = ("", "pids", "kubelet.slice", "pids/kubelet.slice", "kubelet", "pids/kubelet")


def pods_with_cgroups(cgroup_root: str) -> set[str]:
    """Their UIDs. It is empty where the host's cgroups are not mounted, so it can never prove that a pod has ended."""
    tops = [top for parent in _PARENTS for top in list_folder(Path(cgroup_root, parent), "*kubepods*")]
    # A guaranteed pod is right below the top, and any other below its QoS class.
    classes = [one for top in tops for name in ("besteffort", "burstable") for one in list_folder(top, f"*{name}*")]
    cgroups = (cgroup for folder in (*tops, *classes) for cgroup in list_folder(folder, "*pod*"))
    return {uid for cgroup in cgroups for uid in pod_uids(os.fsencode(f"/{cgroup.name}"))}
