"""Reads GPUNodes, and finds out whether their agents are still there."""

from collections.abc import Sequence
from http import HTTPStatus
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from deviceplugin.errors import GpuplugError
from deviceplugin.kube import presence
from deviceplugin.kube.client import ApiError, Client, Metadata, PartialObject
from deviceplugin.kube.decoding import decode
from deviceplugin.model.assignments import Record
from deviceplugin.model.fleet import NodeView
from deviceplugin.model.gpu_node import NodeStatus, agent_status
from deviceplugin.model.objects import API_VERSION
from deviceplugin.model.status import Status
from deviceplugin.parsing.text import one_line

PATH = f"apis/{API_VERSION}/gpunodes"


class GpuNode(Record, frozen=True):
    """The status is decoded on demand, so that one bad object cannot spoil a list."""

    metadata: Metadata
    status: msgspec.Raw = msgspec.Raw(b"{}")

    def typed_status(self) -> NodeStatus:
        """Raises msgspec.ValidationError."""
        return decode(bytes(self.status), NodeStatus)


def node_path(name: str) -> str:
    return f"{PATH}/{quote(name, safe='')}"


def read_node(client: Client, name: str, *, check: bool = True) -> NodeView:
    """Without `check`, this is one request, and only the GPUNode's own condition says whether the agent is gone."""
    try:
        view = _view(client.request("GET", node_path(name), GpuNode))
    except ApiError as error:
        if error.code == HTTPStatus.NOT_FOUND and error.name:  # Without the CRD, the answer names no object.
            raise _no_gpu_node(client, name) from error
        raise explained(error) from error
    return check_agents(client, [view])[0] if check else view


def read_nodes(client: Client) -> list[NodeView]:
    try:
        found, _ = client.items(PATH, GpuNode, seconds=presence.LIST_SECONDS)
    except ApiError as error:
        raise explained(error) from error
    return check_agents(client, [_view(node) for node in found])


def require_agent(client: Client, name: str) -> Status:
    """The status of a node whose agent is not known to be gone."""
    view = read_node(client, name)
    if view.gone:
        raise gone_error(view)
    return view.status


def gone_error(view: NodeView) -> GpuplugError:
    if view.garbled:
        return GpuplugError(f"{view.name}: {view.gone}", "use the same release of gpuplug as its agent")
    return GpuplugError(f"the agent of {view.name} is gone: {view.gone}", "start gpuplug's agent on that node")


def check_agents(client: Client, views: Sequence[NodeView]) -> list[NodeView]:
    """Marks the nodes whose agent is gone.

    A GPUNode has no heartbeat. An agent that stops says so in `Ready`, but one that is killed or cut off cannot, so the
    Node and the agent's pod are looked at too.
    """
    nodes = presence.check_nodes(client, {view.name for view in views if not view.garbled})
    pods = presence.check_pods(client, {view.agent.pod for view in views if view.agent.pod and not view.gone})
    outside = presence.Finding(unchecked="the agent runs outside a pod, so nothing shows whether it was killed")

    def checked(view: NodeView) -> NodeView:
        if view.garbled:
            return view
        node = nodes[view.name]
        if node.gone or view.gone:
            return _gone(view, node.gone or view.gone)
        pod = pods[view.agent.pod] if view.agent.pod else outside
        if pod.gone:
            return _gone(view, pod.gone)
        return replace(view, unchecked=tuple(finding.unchecked for finding in (node, pod) if finding.unchecked))

    return [checked(view) for view in views]


def explained(error: ApiError) -> ApiError:
    """Adds the remedy to a failed read of one of gpuplug's collections."""
    if error.code == HTTPStatus.NOT_FOUND:
        remedy = "install its manifest or chart, or choose another cluster with --context"
        return ApiError("this cluster does not have gpuplug's CustomResourceDefinitions", remedy, code=error.code)
    remedies: dict[int | None, str] = {
        HTTPStatus.FORBIDDEN: "ask an admin to bind the ClusterRole gpuplug-viewer to you",
        HTTPStatus.UNAUTHORIZED: "log in again, until `kubectl get nodes` works",
    }
    return ApiError(one_line(error.problem), remedies.get(error.code, error.remedy), code=error.code)


def _view(node: GpuNode) -> NodeView:
    name = node.metadata.name
    try:
        published = node.typed_status()
        view = NodeView(name=name, status=agent_status(name, published), agent=published.agent)
    except (ValueError, msgspec.MsgspecError) as error:
        empty = NodeView(name=name, status=Status(version=1, node=name), garbled=True)
        return _gone(empty, f"its GPUNode cannot be read: {one_line(str(error), 200)}")
    if published.ready is None:
        return _gone(view, "no agent has written a status")
    if published.ready.status != "True":
        return _gone(view, one_line(published.ready.message or published.ready.reason, 200) or "it is not Ready")
    return view


def _gone(view: NodeView, why: str) -> NodeView:
    return replace(view, gone=why, status=replace(view.status, stale=True))


def _no_gpu_node(client: Client, name: str) -> ApiError:
    problem, remedy = f"there is no GPUNode {name}", "`gpuplug status --all-nodes` lists the nodes"
    try:
        client.request("GET", f"api/v1/nodes/{quote(name, safe='')}", PartialObject)
    except ApiError as error:
        if error.code == HTTPStatus.NOT_FOUND:
            problem = f"there is no node {name}"
    else:
        problem = f"no agent has reported from the node {name}"
        remedy = "check that gpuplug's pod runs there and is of this release, and run `gpuplug doctor` in it"
    return ApiError(problem, remedy, code=HTTPStatus.NOT_FOUND)
