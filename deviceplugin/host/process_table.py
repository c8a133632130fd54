"""The processes that may be using a GPU, read from /proc and kept from one reading to the next.

A GPU is free only when no process of its last owner is left, so a reading must miss none. But reading 20,000
processes takes a second, while listing them takes a few hundredths. So every reading lists them all, and reads a
process only in these cases:

- It is new. The inode of its folder and its start time show when a PID has been reused.
- It is *young*, and so may still be between `fork` and `exec`, or on its way into a container's cgroup.
- It is of interest: it has a mark, is in a hold's systemd slice, is in a pod that has ended, or is named by the query.
- The query asks for all of them afresh, as the reading that ends a release does.

A process can fork and end between the listing and our reading of it. So whenever one has ended, /proc is listed again.

Marks are remembered for as long as their process lives, and are handed down to its children. So a process stays a
hold's after it has overwritten its environment or lost its parent.
"""

import heapq
import os
import time
from collections.abc import Collection, Iterable, Mapping

from msgspec import Struct

from deviceplugin.errors import describe
from deviceplugin.host import marks
from deviceplugin.host.processes import (
    PARENT,
    STARTED,
    command_in,
    living_folder,
    pod_uid,
    pod_uids,
    read,
    require_list,
    stat_fields,
)
from deviceplugin.model.evidence import Process, ProcessQuery, Unknown
from deviceplugin.model.limits import slice_owner

Nodes = Mapping[str, Collection[str]]  # each GPU's device nodes

_MAX_LISTINGS = 5
_YOUNG_SECONDS = 3
_TICKS = os.sysconf("SC_CLK_TCK")


class Member(Struct, frozen=True):
    """A marked process, as it is remembered through a restart."""

    pid: int
    started: int
    marks: tuple[str, ...]


class _Reading(Struct, frozen=True):
    """What stays the same throughout one `ProcessTable.read`."""

    query: ProcessQuery
    nodes: Nodes
    outer_pods: list[str]  # the pods that this whole node runs in, as a kind node in CI does


class _Entry(Struct):
    """What is known of one PID."""

    inode: int  # of its folder, which differs when the PID is used again
    started: int = 0
    parent: int = 0
    young: bool = False
    process: Process | None = None  # None: a zombie, or of no interest

    @property
    def marks(self) -> frozenset[str]:
        return self.process.marks if self.process else frozenset()


class ProcessTable:
    """Reads the processes of one /proc again and again, each time only those that may have changed."""

    def __init__(self, proc_root: str, *, with_marks: bool = True) -> None:
        """Only root can read marks, so others pass `with_marks=False`."""
        self._root, self._with_marks = proc_root, with_marks
        self._entries: dict[int, _Entry] = {}

    def read(self, query: ProcessQuery, nodes: Nodes) -> tuple[Process, ...] | Unknown:
        try:
            require_list(self._root)
            self._refresh(_Reading(query, nodes, self._outer_pods()))
        except OSError as error:
            remedy = "; the agent needs root, and in a pod hostPID and privilege"
            return Unknown(f"cannot read {describe(error)}{remedy if isinstance(error, PermissionError) else ''}")
        found = (entry.process for entry in self._entries.values() if entry.process)
        return tuple(one for one in found if query.pods or one.marks or one.slice or one.pid in query.pids)

    def started(self, pid: int) -> int:
        """In clock ticks since the boot, which is the same in every PID namespace."""
        return self._entries[pid].started

    def members(self) -> list[Member]:
        marked = ((pid, entry) for pid, entry in self._entries.items() if entry.process and entry.marks)
        return [Member(pid, entry.started, tuple(sorted(entry.marks))) for pid, entry in marked]

    def recall(self, members: Iterable[Member]) -> None:
        """Takes over the members from before a restart. One counts only if its PID and start time are found again."""
        for member in members:
            process = Process(pid=member.pid, marks=frozenset(member.marks))
            self._entries[member.pid] = _Entry(0, member.started, young=True, process=process)

    def _outer_pods(self) -> list[str]:
        try:
            return pod_uids(read(f"{self._root}/1/cgroup"))
        except FileNotFoundError:
            return []

    def _refresh(self, reading: _Reading) -> None:
        query, listed = reading.query, self._list()
        for pid in self._entries.keys() - listed.keys():
            del self._entries[pid]
        if query.newest:
            for pid in heapq.nlargest(query.newest, self._entries, key=self.started):
                self._entries[pid].young = True
        due = [pid for pid, inode in listed.items() if _is_due(self._entries.get(pid), pid, inode, query)]
        for _ in range(_MAX_LISTINGS):
            missed = False
            for pid in due:
                entry = self._read_entry(pid, listed[pid], reading)
                self._entries[pid] = entry or _Entry(listed[pid])
                missed |= entry is None
            if not missed:
                break
            known, listed = listed, self._list()
            due = [pid for pid in listed if pid not in known]
        self._hand_marks_down(reading)

    def _list(self) -> dict[int, int]:
        with os.scandir(self._root) as entries:
            return {int(entry.name): entry.inode() for entry in entries if entry.name.isdecimal()}

    def _hand_marks_down(self, reading: _Reading) -> None:
        """Gives each unmarked process its parent's marks, one generation at a time."""
        entries = self._entries
        marked = {pid: entry.marks for pid, entry in entries.items() if entry.process and entry.marks}
        while marked:
            children = [(pid, entry) for pid, entry in entries.items() if entry.parent in marked and not entry.marks]
            parents, marked = marked, {}
            for pid, entry in children:
                child = self._read_entry(pid, entry.inode, reading, parents[entry.parent])
                if child and child.parent != entry.parent:  # its real parent has ended, and another has that PID
                    entry.parent = child.parent
                elif child:
                    entries[pid], marked[pid] = child, parents[entry.parent]

    def _read_entry(
        self, pid: int, inode: int, reading: _Reading, inherited: frozenset[str] = frozenset()
    ) -> _Entry | None:
        """None if the process has ended."""
        query, nodes = reading.query, reading.nodes
        try:
            stat = stat_fields(f"{self._root}/{pid}")
            if (folder := living_folder(f"{self._root}/{pid}", stat)) is None:
                return None
            started = int(stat[STARTED])
            young = time.clock_gettime(time.CLOCK_BOOTTIME) - started / _TICKS < _YOUNG_SECONDS
            entry = _Entry(inode, started, int(stat[PARENT]), young)
            cgroup = read(f"{folder}/cgroup")
            pod = pod_uid(cgroup, reading.outer_pods)
            in_slice = slice_owner(cgroup.decode(errors="replace")) if b"gpuplug" in cgroup else None
            earlier = self._entries.get(pid)
            if earlier is None or earlier.started != started:
                earlier = _Entry(inode, young=True)
            # Reading the environment of a process that hangs in the driver can hang too, so it is not repeated
            # without need. The host's init is no hold's workload, and may be closed even to root.
            reads_marks = self._with_marks and pid != 1 and (earlier.young or query.afresh)
            own = _marks(folder, pod, nodes) if reads_marks else frozenset()
            carried = own or inherited or earlier.marks
            if pod or in_slice or carried or pid in query.pids:
                command = command_in(folder)
                sees = _visible_gpus(folder, nodes) if pod and query.has_ended(pod) else frozenset()
                bystander = bool(carried or in_slice) and marks.is_bystander(folder, command)
                entry.process = Process(
                    pid=pid, command=command, pod_uid=pod, marks=carried, sees=sees, slice=in_slice, bystander=bystander
                )
        except (FileNotFoundError, ProcessLookupError):
            return None
        return entry


def read_processes(proc_root: str) -> tuple[Process, ...] | Unknown:
    """The processes that are in a pod or in a hold's systemd slice, read once."""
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
    if variables and pod and not _visible_gpus(folder, nodes):
        variables = []
    return frozenset([*variables, *marks.from_limit(folder), *marks.from_grants(folder)])


def _visible_gpus(folder: str, nodes: Nodes) -> frozenset[str]:
    return frozenset(gpu for gpu in nodes if any(_may_exist(f"{folder}/root{node}") for node in nodes[gpu]))


def _may_exist(path: str) -> bool:
    try:
        os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError:  # unknown never means free
        pass
    return True
