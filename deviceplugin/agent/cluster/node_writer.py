"""Keeps this node's GPUNode equal to the agent's status."""

import time
from collections.abc import Callable, Iterable
from http import HTTPStatus
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from deviceplugin.agent.cluster.conditions import with_transition_times
from deviceplugin.agent.cluster.worker import Worker
from deviceplugin.kube.api import Node
from deviceplugin.kube.client import ApiError, Client, timestamp
from deviceplugin.kube.gpu_nodes import PATH
from deviceplugin.kube.watch import Collection, Watch
from deviceplugin.model.assignments import Record
from deviceplugin.model.claims import Json
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.gpu_node import AgentInfo, NodeHold, NodeStatus, node_status, stopped
from deviceplugin.model.objects import API_VERSION
from deviceplugin.model.status import Problem, Status
from deviceplugin.parsing.text import MAX_LABEL, one_line, shortened

T = TypeVar("T")

MIN_INTERVAL_SECONDS = 5
_LIST_BYTES = 128 << 10  # for each of four lists, while etcd takes 1.5 MiB in one request
_LAST_TRIES = 3
_STATES = ("bound", "waiting", "refused")  # If not all holds fit, they are kept in this order.


class _Stored(Record, frozen=True):
    """All the metadata is kept, so that an update leaves others' labels and annotations as they are."""

    metadata: Json = {}
    status: Json = {}

    @property
    def uid(self) -> str:
        return str(self.metadata.get("uid", ""))

    def typed_status(self) -> NodeStatus:
        try:
            return msgspec.convert(self.status, NodeStatus)
        except msgspec.ValidationError:
            return NodeStatus()


def publishable(status: NodeStatus) -> NodeStatus:
    """Bounded in size. The GPUs are always whole."""
    holds = [_brief(hold) for hold in status.holds]
    fitting = set(map(id, _fitting(sorted(holds, key=lambda hold: _STATES.index(hold.state)))))
    brief = replace(
        status,
        holds=tuple(hold for hold in holds if id(hold) in fitting),
        releases=_fitting(status.releases),
        ended_holds=_fitting(replace(e, generation=shortened(e.generation, MAX_LABEL)) for e in status.ended_holds),
        problems=_fitting(replace(one, message=one_line(one.message)) for one in status.problems),
    )
    if left_out := _entries(status) - _entries(brief):
        note = f"{left_out} more holds, moves or problems do not fit here; `gpuplug status` on the node lists them all"
        return replace(brief, problems=(*brief.problems, Problem(note)))
    return brief


def _entries(status: NodeStatus) -> int:
    return len(status.holds) + len(status.releases) + len(status.ended_holds) + len(status.problems)


def _brief(hold: NodeHold) -> NodeHold:
    return replace(
        hold,
        generation=shortened(hold.generation, MAX_LABEL),
        devices=tuple(shortened(device, MAX_LABEL) for device in hold.devices),
    )


def _fitting(entries: Iterable[T]) -> tuple[T, ...]:
    kept, room = [], _LIST_BYTES
    for entry in entries:
        if (size := len(msgspec.json.encode(entry))) <= room:
            kept.append(entry)
            room -= size
    return tuple(kept)


class GpuNodeWriter(Worker):
    """It watches the object too, to make it again if somebody deletes or edits it."""

    def __init__(
        self,
        client: Client,
        name: str,
        agent: AgentInfo,
        node: Callable[[], Node | None],
        on_problems: Callable[[], None],
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` has to wake this worker."""
        super().__init__("gpunode", on_problems)
        self._client, self._node_name, self._agent, self._node = client, name, agent, node
        self._status: Status | None = None
        self._next_write = 0.0
        selector = {"fieldSelector": f"metadata.name={name}"}
        self._own: Collection[_Stored] = Collection(client, PATH, _Stored, lambda one: one, selector=selector)
        self._watch = Watch(self._own.all, self._own.changes, on_change, optional=lambda: True)

    def is_installed(self) -> bool:
        """Whether the cluster is known to have the CRD, and the agent the right to follow it."""
        return not isinstance(self._watch.objects, Unknown)

    def publish(self, status: Status) -> None:
        if status != self._status:
            self._status = status
            self.wake()

    def work(self) -> None:
        status, node, found = self._status, self._node(), self._watch.objects
        if status is None or node is None or isinstance(found, Unknown):
            return
        old = next(iter(found.values()), _Stored())
        wanted = _timed(publishable(node_status(status, self._agent)), old)
        owners = [{"apiVersion": "v1", "kind": "Node", "name": self._node_name, "uid": node.uid}]
        if wanted != old.typed_status() or owners != old.metadata.get("ownerReferences"):
            owned = replace(old, metadata=old.metadata | {"name": self._node_name, "ownerReferences": owners})
            self.attempt("write", "write the GPUNode", lambda: self._save(owned, wanted), not_before=self._next_write)

    def leave(self, reason: str, message: str) -> None:
        """The update is conditional, so one that arrives late cannot undo what a successor has written."""
        if not self.is_installed():
            return
        for _ in range(_LAST_TRIES):
            old = next(iter(self._own.all()[0].values()), None)
            if old is None or old.typed_status().agent != self._agent:
                return
            try:
                self._save(old, _timed(stopped(old.typed_status(), reason, message), old))
            except ApiError as error:
                if error.code != HTTPStatus.CONFLICT:
                    raise
            else:
                return

    def _save(self, old: _Stored, status: NodeStatus) -> None:
        body = {"apiVersion": API_VERSION, "kind": "GPUNode", "metadata": old.metadata}
        try:
            version = old.metadata.get("resourceVersion")
            self._client.save(PATH, msgspec.Raw, body | {"status": msgspec.to_builtins(status)}, version)
        finally:  # A write whose reply was lost may have landed too.
            self._next_write = time.monotonic() + MIN_INTERVAL_SECONDS


def _timed(status: NodeStatus, old: _Stored) -> NodeStatus:
    conditions = with_transition_times(status.conditions, old.typed_status().conditions, timestamp())
    return replace(status, conditions=conditions)
