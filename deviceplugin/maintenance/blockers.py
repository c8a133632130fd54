"""What would make a reset fail even on an empty GPU. It is looked for first, so that no pod is evicted in vain."""

import contextlib
from collections.abc import Collection, Iterator

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.gpu.daemons import FABRIC_MANAGER, PERSISTENCED
from deviceplugin.gpu.gate import LOCK_NAME
from deviceplugin.gpu.programs import find_program
from deviceplugin.gpu.scanner import Scan
from deviceplugin.host import processes
from deviceplugin.kubelet.evidence import checkpoint_view
from deviceplugin.model.atoms import atom_of
from deviceplugin.model.claims import MpsDaemon, PreparedClaim
from deviceplugin.model.evidence import Unknown, known_or
from deviceplugin.model.inventory import Gpu
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.mps_files import mps_gpus
from deviceplugin.state.claims import read_prepared
from deviceplugin.state.paths import Paths

_MPS = "nvidia-cuda-mps"  # both the control daemon and the server, as /proc names them
_MOST_NAMED = 8


def reset_blockers(settings: Settings, scan: Scan, gpu: Gpu) -> tuple[str, ...]:
    """Each has its remedy. Needs root."""
    if gpu.virtual:
        return (f"GPU {gpu.index} is a vGPU, which only its hypervisor can reset",)
    try:
        find_program(scan.view, "nvidia-smi")
        users = list(_lasting_users(settings, scan, gpu))
    except (GpuplugError, OSError) as error:
        return (describe(error),)
    return (f"{gpu.node} is kept open by {named(users)}; stop that first",) if users else ()


def foreign_users(proc_root: str, nodes: Collection[str]) -> dict[int, str]:
    """The name of each process that has one of the nodes open, but for gpuplug's own, which close it on request."""
    pids = processes.openers(proc_root, nodes)
    return {pid: processes.command_of(proc_root, pid) for pid in pids if not _has_open(proc_root, pid, LOCK_NAME)}


def named(users: Collection[tuple[int, str]]) -> str:
    listed = ", ".join(f"{pid} ({name})" for pid, name in sorted(users)[:_MOST_NAMED])
    return f"{listed} and {len(users) - _MOST_NAMED} more" if len(users) > _MOST_NAMED else listed


def _lasting_users(settings: Settings, scan: Scan, gpu: Gpu) -> Iterator[tuple[int, str]]:
    """The processes that would still have the GPU open once its pods have left and its persistence is off."""
    users = foreign_users(settings.proc_root, [gpu.node]) if gpu.node else {}
    if not users:
        return
    prepared = read_prepared(Paths(settings).claims, scan.view.boot_id()).values()
    claims = [claim for claim in prepared if any(device.gpu == gpu.id for device in claim.owned)]
    holders = _holders(settings, scan, gpu, claims)
    excused = {PERSISTENCED, FABRIC_MANAGER}
    has_mps_claim = any(isinstance(change, MpsDaemon) for claim in claims for change in claim.changes)
    if has_mps_claim or gpu.id in known_or(mps_gpus(settings), ()):
        excused.add(_MPS)
    for pid, name in users.items():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            pods = processes.pod_uids(processes.read(f"{settings.proc_root}/{pid}/cgroup"))
            # A claim's record lacks the pods that joined it later, so any pod that computes may be one of them.
            may_share_claim = claims and pods and _has_open(settings.proc_root, pid, processes.CUDA_NODE)
            if not (name in excused or may_share_claim or holders.intersection(pods)):
                yield pid, name


def _holders(settings: Settings, scan: Scan, gpu: Gpu, claims: list[PreparedClaim]) -> set[str]:
    """The UIDs of the pods that were given the GPU."""
    checkpoint = checkpoint_view(settings.plugin_dir)
    holders = {uid for claim in claims for uid in claim.pods}
    for grant in () if isinstance(checkpoint, Unknown) else checkpoint.grants:
        placed = atom_of(grant.device_id, scan.inventory)
        if placed and placed.gpu == gpu.id:
            holders.add(grant.pod)
    return holders


def _has_open(proc_root: str, pid: int, ending: str) -> bool:
    return any(file.endswith(ending) for file in processes.open_files(f"{proc_root}/{pid}"))
