"""The processes that may bear on a GPU, kept from one reading to the next.

Reading 20,000 processes takes a second, and listing them a few hundredths. So a process is read when it is new, and
again only while it is young or of interest. A young one may still be between `fork` and `exec`, or on its way into a
container's cgroup. An old one rarely changes, and the reading that ends a release asks for all of them afresh.

Marks are remembered for as long as their process lives, and pass to its children. So a process stays a hold's after it
has overwritten its environment or lost its parent.
"""

import heapq
import os
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from msgspec import Struct

from deviceplugin.errors import describe
from deviceplugin.host import marks
from deviceplugin.host.processes import command_in, living_folder, pod_uid, pod_uids, read, require_list, stat_fields
from deviceplugin.model.evidence import Process, ProcessQuery, Unknown
from deviceplugin.model.limits import slice_owner

Nodes = Mapping[str, Collection[str]]  # each GPU's device nodes

_MAX_LISTINGS = 5
_YOUNG_SECONDS = 3
_TICKS = os.sysconf("SC_CLK_TCK")
_PARENT, _STARTED = 1, 19  # in `stat_fields`


class Member(Struct, frozen=True):
    """A marked process, as it is remembered through a restart."""

    pid: int
    started: int
    marks: tuple[str, ...]


@dataclass(slots=True)
class _Entry:
    inode: int  # of its folder, which differs when the PID is used again
    started: int = 0
    parent: int = 0
    young: bool = False
    process: Process | None = None  # None: a zombie, or of no interest


class ProcessTable:
    def __init__(self, proc_root: str, *, with_marks: bool = True) -> None:
        """Marks can be read only by root."""
        self._root, self._with_marks = proc_root, with_marks
        self._entries: dict[int, _Entry] = {}

    def read(self, query: ProcessQuery, nodes: Nodes) -> tuple[Process, ...] | Unknown:
        try:
            require_list(self._root)
            self._refresh(query, nodes, self._pods_around())
        except OSError as error:
            advice = "; the agent needs root, and in a pod hostPID and privilege"
            return Unknown(f"cannot read {describe(error)}{advice if isinstance(error, PermissionError) else ''}")
        found = (entry.process for entry in self._entries.values() if entry.process)
        return tuple(one for one in found if query.pods or one.marks or one.slice or one.pid in query.pids)

    def started(self, pid: int) -> int:
        """In clock ticks since the boot, which is the same in every PID namespace."""
        return self._entries[pid].started

    def members(self) -> list[Member]:
        marked = ((pid, entry, entry.process.marks) for pid, entry in self._entries.items() if entry.process)
        return [Member(pid, entry.started, tuple(sorted(marks))) for pid, entry, marks in marked if marks]

    def recall(self, members: Iterable[Member]) -> None:
        """One counts only if a process with its PID and start time is found."""
        for member in members:
            process = Process(pid=member.pid, marks=frozenset(member.marks))
            self._entries[member.pid] = _Entry(0, member.started, young=True, process=process)

    def _pods_around(self) -> list[str]:
        try:
            return pod_uids(read(f"{self._root}/1/cgroup"))
        except FileNotFoundError:
            return []

    def _refresh(self, query: ProcessQuery, nodes: Nodes, around: list[str]) -> None:
        listed = self._list()
        for pid in self._entries.keys() - listed.keys():
            del self._entries[pid]
        if query.newest:
            for pid in heapq.nlargest(query.newest, self._entries, key=self.started):
                self._entries[pid].young = True
        due = [pid for pid, inode in listed.items() if _is_due(self._entries.get(pid), pid, inode, query)]
        # Listed again, since a child may have been forked by a process that ended before we read it.
        for _ in range(_MAX_LISTINGS):
            missed = False
            for pid in due:
                if entry := self._entry(pid, listed[pid], query, nodes, around):
                    self._entries[pid] = entry
                else:
                    self._entries[pid], missed = _Entry(listed[pid]), True
            if not missed:
                break
            known, listed = listed, self._list()
            due = [pid for pid in listed if pid not in known]
        self._pass_marks_down(query, nodes, around)

    def _list(self) -> dict[int, int]:
        with os.scandir(self._root) as entries:
            return {int(entry.name): entry.inode() for entry in entries if entry.name.isdecimal()}

    def _pass_marks_down(self, query: ProcessQuery, nodes: Nodes, around: list[str]) -> None:
        entries = self._entries
        givers = {pid: entry.process.marks for pid, entry in entries.items() if entry.process and entry.process.marks}
        while givers:
            children = [(pid, entry) for pid, entry in entries.items() if entry.parent in givers]
            parents, givers = givers, {}
            for pid, entry in (pair for pair in children if not (pair[1].process and pair[1].process.marks)):
                inherited = parents[entry.parent]
                child = self._entry(pid, entry.inode, query, nodes, around, inherited)
                if child and child.parent != entry.parent:  # its real parent has ended, and another has that PID
                    entry.parent = child.parent
                elif child:
                    entries[pid], givers[pid] = child, inherited

    def _entry(
        self,
        pid: int,
        inode: int,
        query: ProcessQuery,
        nodes: Nodes,
        around: list[str],
        inherited: frozenset[str] = frozenset(),
    ) -> _Entry | None:
        """None if the process has ended."""
        try:
            stat = stat_fields(f"{self._root}/{pid}")
            if (folder := living_folder(f"{self._root}/{pid}", stat)) is None:
                return None
            started = int(stat[_STARTED])
            young = time.clock_gettime(time.CLOCK_BOOTTIME) - started / _TICKS < _YOUNG_SECONDS
            entry = _Entry(inode, started, int(stat[_PARENT]), young)
            cgroup = read(f"{folder}/cgroup")
            pod = pod_uid(cgroup, around)
            in_slice = slice_owner(cgroup.decode(errors="replace")) if b"gpuplug" in cgroup else None
            earlier = self._entries.get(pid)
            if earlier is None or earlier.started != started:
                earlier = _Entry(inode, young=True)
            # Reading the environment of a process that hangs in the driver can hang too, so it is not repeated
            # without need. The host's init is no hold's workload, and may be closed even to root.
            reads_marks = self._with_marks and pid != 1 and (earlier.young or query.afresh)
            own = _marks(folder, pod, nodes) if reads_marks else frozenset()
            carried = own or inherited or (earlier.process.marks if earlier.process else frozenset())
            if pod or in_slice or carried or pid in query.pids:
                command = command_in(folder)
                sees = _seen_gpus(folder, nodes) if pod and query.has_ended(pod) else frozenset()
                bystander = bool(carried or in_slice) and marks.is_bystander(folder, command)
                entry.process = Process(
                    pid=pid, command=command, pod_uid=pod, marks=carried, sees=sees, slice=in_slice, bystander=bystander
                )
        except (FileNotFoundError, ProcessLookupError):
            return None
        return entry


def read_processes(proc_root: str) -> tuple[Process, ...] | Unknown:
    """Those that are in a pod or in a hold's slice."""
    return ProcessTable(proc_root, with_marks=False).read(ProcessQuery(pods=True), {})


def _is_due(entry: _Entry | None, pid: int, inode: int, query: ProcessQuery) -> bool:
    if entry is None or entry.inode != inode or entry.young or query.afresh or pid in query.pids:
        return True
    known = entry.process
    return known is not None and (known.pod_uid is None or bool(known.marks) or query.has_ended(known.pod_uid))


def _marks(folder: str, pod: str | None, nodes: Nodes) -> frozenset[str]:
    try:
        variables = list(marks.from_variables(folder, by_name_too=pod is None))
    except ProcessLookupError:  # a kernel thread has no environment
        return frozenset()
    # Whoever may create a pod chooses its variables, but not its devices.
    if variables and pod and not _seen_gpus(folder, nodes):
        variables = []
    return frozenset([*variables, *marks.from_limit(folder), *marks.from_grants(folder)])


def _seen_gpus(folder: str, nodes: Nodes) -> frozenset[str]:
    return frozenset(gpu for gpu in nodes if any(_may_exist(f"{folder}/root{node}") for node in nodes[gpu]))


def _may_exist(path: str) -> bool:
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:
        return True
    return True
