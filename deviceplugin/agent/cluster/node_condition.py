"""Keeps the Node's condition `GpuUnhealthy`, which names each unhealthy GPU or MIG instance."""

import time
from collections.abc import Callable, Iterator

from deviceplugin.agent.cluster.conditions import with_transition_times
from deviceplugin.agent.cluster.worker import Worker
from deviceplugin.kube.api import GPU_UNHEALTHY, Api, Node
from deviceplugin.kube.client import timestamp
from deviceplugin.model.objects import Condition
from deviceplugin.model.status import Status
from deviceplugin.parsing.text import one_line

_MIN_INTERVAL_SECONDS = 2
_MAX_FAULT, _MAX_MESSAGE = 200, 16_000


def health_condition(status: Status) -> Condition:
    if status.stale:
        return _unknown("AgentFailing", "the agent cannot reconcile; see its problems in `gpuplug status`")
    if faults := list(_faults(status)):
        message = one_line("; ".join(faults), _MAX_MESSAGE)
        return Condition(type=GPU_UNHEALTHY, status="True", reason="GpuUnhealthy", message=message)
    if not status.gpus:
        return _unknown("NoGpus", "the agent sees no GPU")
    if unchecked := [gpu.index for gpu in status.gpus if gpu.health_unknown]:
        return _unknown("NotChecked", f"no ready device plugin or DRA driver checks GPU {', '.join(unchecked)}")
    return Condition(type=GPU_UNHEALTHY, status="False", reason="NoFaultFound", message="no GPU has a fault")


def _unknown(reason: str, message: str) -> Condition:
    return Condition(type=GPU_UNHEALTHY, status="Unknown", reason=reason, message=message)


def _faults(status: Status) -> Iterator[str]:
    for gpu in status.gpus:
        if fault := gpu.fault or ("it is missing" if gpu.missing else None):
            yield f"GPU {gpu.index} ({gpu.id}): {one_line(fault, _MAX_FAULT)}"
        else:
            for one in gpu.instances:
                if one.fault:
                    yield f"MIG instance {one.index} ({one.atom}): {one_line(one.fault, _MAX_FAULT)}"


def next_condition(wanted: Condition, old: Condition | None, now: str) -> Condition | None:
    """What to write, if anything."""
    if old is None and wanted.status == "Unknown":
        return None  # No condition says as much, and a node without GPUs should get none.
    if old and old.status == "True" and wanted.status == "Unknown" and wanted.reason != "NoGpus":
        return None  # A restart mends no GPU, and whoever acts on the condition counts from its transition.
    (new,) = with_transition_times([wanted], [old] if old else [], now)
    return None if new == old else new


class NodeConditionWriter(Worker):
    def __init__(self, api: Api, node: Callable[[], Node | None], on_problems: Callable[[], None]) -> None:
        super().__init__("condition", on_problems)
        self._api, self._node = api, node
        self._wanted: Condition | None = None
        self._written: Condition | None = None
        self._next_write = 0.0

    def publish(self, condition: Condition) -> None:
        if condition != self._wanted:
            self._wanted = condition
            self.wake()

    def work(self) -> None:
        node, wanted = self._node(), self._wanted
        if node is None or wanted is None:
            return
        if new := next_condition(wanted, node.gpu_condition, timestamp()):
            what = f"set the Node's condition {GPU_UNHEALTHY}"
            self.attempt("write", what, lambda: self._write(new), not_before=self._next_write, optional=True)

    def leave(self, reason: str, message: str) -> None:
        if node := self._node():
            old = self._written or node.gpu_condition  # The watch may not have brought our last write yet.
            if new := next_condition(_unknown(reason, message), old, timestamp()):
                self._write(new)

    def _write(self, condition: Condition) -> None:
        self._api.set_node_condition(condition)
        self._written = condition
        self._next_write = time.monotonic() + _MIN_INTERVAL_SECONDS
