"""Holds everything that was read from the API server about one pod."""

from datetime import datetime
from typing import TypeVar

from msgspec import Struct

from deviceplugin.explain.core import Event, Node, Pod, condition
from deviceplugin.explain.resource import Claim, DeviceClass, Slice
from deviceplugin.kube.client import PartialObject
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.fleet import NodeView

T = TypeVar("T")


def known(listed: tuple[T, ...] | Unknown) -> tuple[T, ...]:
    """The items, or none if the list is unreadable. Use it only for detail: an empty result proves nothing."""
    return () if isinstance(listed, Unknown) else listed


class Snapshot(Struct, frozen=True, kw_only=True):
    """A pod and the objects around it. None means "does not exist", and Unknown "could not be read"."""

    namespace: str
    name: str
    now: datetime
    pod: Pod | None
    events: tuple[Event, ...] | Unknown = ()  # oldest first
    claims: dict[str, Claim | Unknown | None] = {}
    templates: dict[str, PartialObject | Unknown | None] = {}
    classes: tuple[DeviceClass, ...] | Unknown = ()
    slices: tuple[Slice, ...] | Unknown = ()
    nodes: tuple[Node, ...] | Unknown = ()  # the pod's node, or all while it has none
    other_claims: tuple[Claim, ...] | Unknown = ()  # only while the pod has no node, or is gone
    other_pods: tuple[Pod, ...] | Unknown = ()  # only while it waits for an extended resource
    gpu_nodes: tuple[NodeView, ...] = ()  # only while it has no node, and if they can be read

    @property
    def unread(self) -> tuple[str, ...]:
        lists = self.events, self.classes, self.slices, self.nodes, self.other_claims, self.other_pods
        parts = *self.claims.values(), *self.templates.values(), *lists
        return tuple(part.why for part in parts if isinstance(part, Unknown))

    def last_event(self, *reasons: str) -> Event | None:
        return next((event for event in reversed(known(self.events)) if event.reason in reasons), None)

    def node_problem(self, name: str) -> str:
        if isinstance(self.nodes, Unknown):
            return ""
        if not (node := next((node for node in self.nodes if node.metadata.name == name), None)):
            return f"node {name} does not exist"
        ready = condition(node.status.conditions, "Ready")
        return "" if ready.status == "True" else f"node {name} is not Ready: {ready.message or ready.reason}"
