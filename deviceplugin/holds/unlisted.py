"""Adds to the nodes' views the GPUHolds that their GPUNodes do not list.

A GPUNode is up to five seconds behind, and no GPUNode ever lists a hold whose agent is gone or whose node is misspelt.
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


def with_unlisted_holds(client: Client, views: Sequence[NodeView]) -> tuple[list[NodeView], list[str]]:
    """The same views, and then an `absent` one for each other node that a hold names. Also returns what failed."""
    try:
        found, _ = client.items(holds.PATH, holds.GpuHold, seconds=LIST_SECONDS)
    except ApiError as error:
        return list(views), [f"GPUHolds that no agent has answered are not shown: {explained(error)}"]
    by_node: dict[str, list[holds.GpuHold]] = defaultdict(list)
    for hold in found:
        by_node[str(hold.spec.get("nodeName"))].append(hold)
    absent = [
        NodeView(name=name, status=Status(version=1, node=name, stale=True), gone=_ABSENT, absent=True)
        for name in by_node.keys() - {view.name for view in views}
    ]
    return [_with(view, by_node.get(view.name, ())) for view in (*views, *absent)], []


def _with(view: NodeView, objects: Sequence[holds.GpuHold]) -> NodeView:
    status = view.status
    listed = {hold.source for hold in status.assignments} | {hold.source for hold in status.ended}
    leaving = {release.allocation for release in status.releases}
    unlisted = [
        _assignment(hold, absent=view.absent)
        for hold in objects
        if source_of(hold.metadata.name) not in listed
        and not (hold.metadata.deletion_timestamp and hold.metadata.name in leaving)
    ]
    return replace(view, status=replace(status, assignments=(*status.assignments, *unlisted))) if unlisted else view


def _assignment(hold: holds.GpuHold, *, absent: bool) -> AssignmentStatus:
    """What an agent once said does not count for a node that is no longer there."""
    if not absent and hold.typed_status().phase:
        with contextlib.suppress(GpuplugError):  # A garbled status spoils no other hold.
            return specs.answer_of(hold)
    return replace(specs.answer_of(replace(hold, status={})), waiting_for=(_NO_ANSWER,))
