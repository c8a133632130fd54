"""Reads the processes of our PID namespace and, in a kind node that has the host's /proc, the holds' outside it."""

import contextlib
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from deviceplugin.host import files
from deviceplugin.host.process_table import Member, Nodes, ProcessTable
from deviceplugin.host.processes import own_proc
from deviceplugin.model.assignments import Record
from deviceplugin.model.evidence import Processes, ProcessQuery, Unknown
from deviceplugin.state import stored


class Members(Record, frozen=True):
    """`members.json`: the holds' processes, so that a restart forgets none that has lost its marks.

    The file is in the run folder, because a reboot ends them all.
    """

    version: Literal[1]
    tables: dict[str, list[Member]] = {}


class AllProcesses:
    """Joins the process tables of our own PID namespace and of the one around it."""

    def __init__(self, proc_root: str) -> None:
        own = own_proc(proc_root)
        self._own = ProcessTable(own)
        self._pods_alone = ProcessTable(own, with_marks=False)
        self._outer = ProcessTable(proc_root) if own != proc_root else None

    def load(self, path: Path) -> None:
        with contextlib.suppress(stored.DamagedError, OSError):
            tables = (stored.load(path, Members) or Members(1)).tables
            self._own.recall(tables.get("own", ()))
            if self._outer:
                self._outer.recall(tables.get("outer", ()))

    def save(self, path: Path) -> None:
        tables = {"own": self._own.members(), "outer": self._outer.members() if self._outer else []}
        with contextlib.suppress(OSError):  # On a full disk they are still known for as long as this process lives.
            if any(tables.values()):
                files.write_if_changed(path, stored.encode(Members(1, tables)), 0o600)
            else:
                files.remove(path)

    def read(self, query: ProcessQuery, nodes: Nodes) -> Processes:
        """Reading marks needs privilege. An agent without it can still move GPUs that no hold has had."""
        found = self._with_marks(query, nodes)
        return self._pods_alone.read(query, nodes) if query.without_marks and isinstance(found, Unknown) else found

    def _with_marks(self, query: ProcessQuery, nodes: Nodes) -> Processes:
        own = self._own.read(query, nodes)
        if self._outer is None or isinstance(own, Unknown):
            return own
        # Only holds count outside: the pods there are another node's, and NVML does not use those PIDs.
        outer = self._outer.read(ProcessQuery(newest=query.newest, afresh=query.afresh), nodes)
        if isinstance(outer, Unknown):
            return outer
        inside = {(self._own.started(process.pid), process.command, process.marks) for process in own}
        outside = (p for p in outer if (self._outer.started(p.pid), p.command, p.marks) not in inside)
        return (*own, *(replace(process, pod_uid=None, outside=True) for process in outside))
