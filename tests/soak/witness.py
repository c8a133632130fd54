"""Who really has which GPU, from the node's /proc alone. It imports nothing of gpuplug's, and reads none of its files.

A container has the GPUs whose device nodes are in its /dev. A host process has those in its CUDA_VISIBLE_DEVICES.
The simulated hardware tells which slot a node or a UUID stands for now, and whether its MIG layout or its
driver has changed. A reset shows as a process of nvidia-smi, so one that the driver refuses counts too.
"""

import os
import threading
import time
from dataclasses import dataclass, field
from itertools import combinations

from tests.soak.hardware import SLOTS, behind_nodes, behind_uuids, disruptions

LABEL = "SOAK_WORKLOAD"  # in the environment of each of a workload's processes
_GLANCE_SECONDS = 0.05


@dataclass
class Workload:
    name: str
    kind: str  # "pod", "replica", "instance", "claim", "borrow", "hold", or "late" if it starts after its release
    created: float = field(default_factory=time.time)
    dismissed: bool = False  # from now on it may end
    gpus: frozenset = frozenset()
    pid: int | None = None
    container: str = ""  # the last part of its cgroup, which for a pod is the container's ID
    first_seen: float | None = None
    ended: bool = False
    computes_since: float = float("inf")


@dataclass
class Warrant:
    """Somebody has asked for a GPU in a way that evicts, other than workloads of the `spared` kinds."""

    gpu: int
    spared: tuple = ()
    until: float = float("inf")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.withdraw()

    def withdraw(self):
        self.until = time.time()

    def covers(self, workload):
        evictable = workload.kind not in ("borrow", "hold", "late", *self.spared)
        return evictable and self.gpu in workload.gpus and workload.created <= self.until


def _may_overlap(one, other):
    if "late" in (one.kind, other.kind):
        # It can join whoever has the GPU by then, and pods keep coming. But nobody who asks later may get a hold.
        late, rival = (one, other) if one.kind == "late" else (other, one)
        return rival.kind != "borrow" or rival.created < late.computes_since
    return one.kind == other.kind == "replica"


class Witness:
    def __init__(self, proc, hardware, accuse, start_was_cut_short):
        """`accuse` is called with each broken promise, and `start_was_cut_short` with a container's ID."""
        self.workloads, self.evicted, self.hand_overs, self.longest_blink = {}, 0, 0, 0.0
        self._proc, self._hardware, self.accuse = proc, hardware, accuse
        self._start_was_cut_short, self.cut_short = start_was_cut_short, 0
        self._warrants, self._clashes, self._last_kinds = [], set(), {}
        self.resets, self._cards, self._driver = set(), hardware.cards(), hardware.driver()  # `resets` has their PIDs
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def expect(self, name, kind):
        self.workloads[name] = Workload(name, kind)
        return self.workloads[name]

    def warrant(self, gpu, spared=()):
        self._warrants.append(warrant := Warrant(gpu, spared))
        return warrant

    def alive(self):
        return [workload for workload in list(self.workloads.values()) if workload.pid and not workload.ended]

    def close(self):
        self._closing.set()
        self._thread.join()

    def _watch(self):
        last = time.monotonic()
        try:
            while not self._closing.wait(_GLANCE_SECONDS):
                self._glance()
                self.longest_blink, last = max(self.longest_blink, time.monotonic() - last), time.monotonic()
        except Exception as error:
            self.accuse(f"the witness went blind: {error!r}")

    def _glance(self):
        present, earlier, disrupted = {}, self.alive(), {}
        for pid in (int(entry) for entry in os.listdir(self._proc) if entry.isdecimal()):
            if found := self._look_at(pid):
                present[found[0]] = pid, *found[1:]
            else:
                disrupted |= dict.fromkeys(self._reset_by(pid), "is reset")
        self._note_disruptions(earlier, disrupted | self._hardware_changes())
        for workload in self.alive():
            if workload.name not in present:
                self._note_end(workload)
        for name, (pid, gpus, container) in present.items():
            self._note_presence(self.workloads[name], pid, gpus, container)
        for one, other in combinations(self.alive(), 2):
            if one.gpus & other.gpus and not _may_overlap(one, other):
                self._note_clash(one, other)

    def _look_at(self, pid):
        try:
            with open(f"{self._proc}/{pid}/environ", "rb") as file:
                variables = dict(pair.partition("=")[::2] for pair in file.read().decode(errors="replace").split("\0"))
            if LABEL not in variables:
                return None
            nodes = [f"/dev/{name}" for name in os.listdir(f"{self._proc}/{pid}/root/dev")]
            with open(f"{self._proc}/{pid}/cgroup") as file:
                container = file.readline().strip().rpartition("/")[2]
        except (FileNotFoundError, ProcessLookupError, PermissionError):  # it is ending, or the runtime's own
            return None
        cards = self._hardware.cards()
        gpus = behind_nodes(cards, nodes) | behind_uuids(cards, variables.get("CUDA_VISIBLE_DEVICES", "").split(","))
        return (variables[LABEL], gpus, container) if gpus else None

    def _reset_by(self, pid):
        try:
            with open(f"{self._proc}/{pid}/cmdline", "rb") as file:
                words = file.read().decode(errors="replace").split("\0")
        except (FileNotFoundError, ProcessLookupError):
            return frozenset()
        if "--gpu-reset" not in words:
            return frozenset()
        self.resets.add(pid)
        return behind_uuids(self._hardware.cards(), words[words.index("-i") + 1].split(","))

    def _hardware_changes(self):
        cards, self._cards = self._cards, self._hardware.cards()
        driver, self._driver = self._driver, self._hardware.driver()
        return disruptions(cards, self._cards) | dict.fromkeys(
            SLOTS if driver != self._driver else (), "changes driver"
        )

    def _note_disruptions(self, earlier, disrupted):
        """A workload that was there at the last glance, and still is, was there when it happened."""
        for workload in (one for one in earlier if one.kind != "late"):
            for gpu in workload.gpus & disrupted.keys():
                text = f"disrupted: GPU {gpu} {disrupted[gpu]} under {workload.name}"
                if text not in self._clashes and self._look_at(workload.pid):
                    self._clashes.add(text)
                    self.accuse(text)

    def _note_presence(self, workload, pid, gpus, container):
        if workload.first_seen is None:
            for gpu in gpus:
                self.hand_overs += self._last_kinds.get(gpu, workload.kind) != workload.kind
                self._last_kinds[gpu] = workload.kind
        earlier = frozenset() if workload.ended else workload.gpus  # after a reboot, a claim can get another GPU
        workload.gpus, workload.pid, workload.ended = earlier | gpus, pid, False
        workload.container = container or workload.container  # a process that is exiting shows the root cgroup
        workload.first_seen = workload.first_seen or time.time()

    def _note_end(self, workload):
        if not workload.dismissed:
            if any(warrant.covers(workload) for warrant in self._warrants):
                self.evicted += 1
            elif self._start_was_cut_short(workload.container):
                self.cut_short += 1
            else:
                self.accuse(f"harmed: {workload.name} ended, though nobody asked for GPU {sorted(workload.gpus)}")
        workload.ended = True

    def _note_clash(self, one, other):
        # A glance takes time. Two that are both there once more were there together.
        if (one.name, other.name) not in self._clashes and self._look_at(one.pid) and self._look_at(other.pid):
            self._clashes.add((one.name, other.name))
            self.accuse(f"two owners: {one.name} and {other.name} have GPU {sorted(one.gpus & other.gpus)}")
