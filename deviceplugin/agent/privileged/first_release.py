"""Lists processes for an agent of the first release, which can meet this helper in the middle of an upgrade.

That agent knows no marks. It takes a process for a hold's by the variable `GPUPLUG_ALLOCATION_ID` or by its systemd
slice, and it looks up every PID that NVML names. So it gets every process, read afresh, with that variable.
"""

import contextlib
import os
import re

from deviceplugin.agent.privileged.protocol import FirstReleaseProcess, FirstReleaseReply
from deviceplugin.errors import GpuplugError
from deviceplugin.host.process_table import Nodes, ProcessTable
from deviceplugin.host.processes import living_folder, read, stat_fields
from deviceplugin.model.evidence import ProcessQuery, Unknown

_VARIABLE = re.compile(rb"(?:^|\0)GPUPLUG_ALLOCATION_ID=([^\0]*)")
_MAX_LISTINGS = 5


def list_processes(
    proc_root: str, nodes: Nodes, environments: bool, active: frozenset[str] | None
) -> FirstReleaseReply:
    """Raises GpuplugError or OSError where it cannot see everything, and the agent takes that for unknown."""
    holds: dict[int, str | None] = {}
    # The folder is listed again, because a process may have forked a child and ended before it was read.
    for _ in range(_MAX_LISTINGS):
        if not (new := {int(name) for name in os.listdir(proc_root) if name.isdecimal()} - holds.keys()):
            break
        # The host's init is no hold's workload, and may be closed even to root.
        holds |= {pid: _hold_of(f"{proc_root}/{pid}") if environments and pid != 1 else None for pid in new}
    query = ProcessQuery(pids=frozenset(holds), pods=True, active=active)
    if isinstance(running := ProcessTable(proc_root, with_marks=False).read(query, nodes), Unknown):
        raise GpuplugError(running.why)
    # A hold's process that has ended since is still listed, because it may have left a child that was not read.
    listed = {pid: FirstReleaseProcess(pid, allocation=hold) for pid, hold in holds.items() if hold}
    for p in running:
        listed[p.pid] = FirstReleaseProcess(p.pid, p.command, p.pod_uid, holds.get(p.pid), p.sees, p.slice)
    return FirstReleaseReply(tuple(listed.values()))


def _hold_of(folder: str) -> str | None:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has ended, or is a kernel thread.
        living = living_folder(folder, stat_fields(folder))
        if living and (found := _VARIABLE.search(read(f"{living}/environ"))):
            return found[1].decode(errors="replace")
    return None
