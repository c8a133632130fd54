"""Brings the nodes' views up to date with the GPUHolds themselves.

A GPUNode is up to five seconds behind, and never lists a hold that no agent has seen or understood.
"""

import contextlib
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from deviceplugin.errors import GpuplugError
from deviceplugin.holds import specs
from deviceplugin.kube import holds
from deviceplugin.kube.client import ApiError, Client
from deviceplugin.kube.gpu_nodes import explained
from deviceplugin.kube.presence import LIST_SECONDS
from deviceplugin.model.fleet import NodeView
from deviceplugin.model.objects import source_of
from deviceplugin.model.status import AssignmentStatus, Blocker, Status
from deviceplugin.model.usage import UNANSWERED

_NO_ANSWER = Blocker(UNANSWERED, "no agent has answered this GPUHold")
_ABSENT = "no agent has reported from a node of this name, so nothing answers its GPUHolds"


def with_hold_objects(client: Client, views: Sequence[NodeView]) -> tuple[list[NodeView], list[str]]:
    """The same views, and then an `absent` one for each other node that a hold names. Also returns what failed."""
    try:
        found, _ = client.items(holds.PATH, holds.GpuHold, seconds=LIST_SECONDS)
    except ApiError as error:
        return list(views), [f"GPUHolds that no agent has answered are not shown: {explained(error)}"]
    by_node: dict[str, list[holds.GpuHold]] = defaultdict(list)
    for hold in found:
        by_node[str(hold.node_name)].append(hold)
    absent = [
        NodeView(name=name, status=Status(version=1, node=name, stale=True), gone=_ABSENT, absent=True)
        for name in by_node.keys() - {view.name for view in views}
    ]
    return [_with(view, by_node.get(view.name, ())) for view in (*views, *absent)], []


def _with(view: NodeView, objects: Sequence[holds.GpuHold]) -> NodeView:
    status = view.status
    listed = {shown.source for shown in status.assignments}
    objects = [hold for hold in objects if hold.typed_status().phase or source_of(hold.metadata.name) not in listed]
    sources = {source_of(hold.metadata.name) for hold in objects}
    # A hold whose object was removed by force stays in force until its agent has seen that.
    others = [shown for shown in status.assignments if shown.source not in sources]
    leaving = {release.allocation for release in status.releases} | {ended.id for ended in status.ended}
    objects = [hold for hold in objects if not specs.is_finished(hold)]
    current = [hold for hold in objects if not (specs.is_leaving(hold) and hold.metadata.name in leaving)]
    shown = [assignment for hold in current for assignment in _assignments(hold, absent=view.absent)]
    return replace(view, status=replace(status, assignments=(*others, *shown)))


def _assignments(hold: holds.GpuHold, *, absent: bool) -> list[AssignmentStatus]:
    """What an agent once said does not count for a node that is no longer there."""
    phase = hold.typed_status().phase
    if phase and not absent:
        with contextlib.suppress(GpuplugError):  # A garbled status spoils no other hold.
            answer = specs.answer_of(hold)
            is_refused_edit = answer.state == "refused" and phase != "Refused"
            return [specs.in_force(hold), answer] if is_refused_edit else [answer]
    return [replace(specs.answer_of(replace(hold, status={})), waiting_for=(_NO_ANSWER,))]
