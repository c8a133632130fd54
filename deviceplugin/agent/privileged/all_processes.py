"""The processes of our PID namespace and, in a kind node that was given the host's /proc, the holds' outside it."""

from msgspec.structs import replace

from deviceplugin.host.process_table import Member, Nodes, ProcessTable
from deviceplugin.host.processes import own_proc
from deviceplugin.model.evidence import Processes, ProcessQuery, Unknown


class AllProcesses:
    def __init__(self, proc_root: str) -> None:
        own = own_proc(proc_root)
        self._own = ProcessTable(own)
        self._pods_alone = ProcessTable(own, with_marks=False)
        self._outer = ProcessTable(proc_root) if own != proc_root else None

    def members(self) -> dict[str, list[Member]]:
        return {"own": self._own.members(), "outer": self._outer.members() if self._outer else []}

    def recall(self, members: dict[str, list[Member]]) -> None:
        self._own.recall(members.get("own", ()))
        if self._outer:
            self._outer.recall(members.get("outer", ()))

    def read(self, query: ProcessQuery, nodes: Nodes) -> Processes:
        """Marks need privilege. An agent without it can still move GPUs that no hold has had."""
        found = self._with_marks(query, nodes)
        return self._pods_alone.read(query, nodes) if query.without_marks and isinstance(found, Unknown) else found

    def _with_marks(self, query: ProcessQuery, nodes: Nodes) -> Processes:
        own = self._own.read(query, nodes)
        if self._outer is None or isinstance(own, Unknown):
            return own
        # Pods out there are another node's, and PIDs are not NVML's.
        outer = self._outer.read(ProcessQuery(newest=query.newest, afresh=query.afresh), nodes)
        if isinstance(outer, Unknown):
            return outer
        inside = {(self._own.started(process.pid), process.command, process.marks) for process in own}
        outside = (p for p in outer if (self._outer.started(p.pid), p.command, p.marks) not in inside)
        return (*own, *(replace(process, pod_uid=None, outside=True) for process in outside))
