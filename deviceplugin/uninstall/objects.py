"""gpuplug's part of the API: its CRDs with their objects, the people's roles, and a condition of each Node."""

import time
from collections.abc import Collection, Iterator
from http import HTTPStatus

from deviceplugin.kube import holds
from deviceplugin.kube.api import GPU_UNHEALTHY, patch_node_condition
from deviceplugin.kube.client import ApiError, Client
from deviceplugin.model.claims import Json
from deviceplugin.model.objects import FINALIZER, FINISHED, GROUP

_CRDS = "apis/apiextensions.k8s.io/v1/customresourcedefinitions"
_RBAC = "apis/rbac.authorization.k8s.io/v1"
_ATTEMPTS, _PAUSE_SECONDS = 10, 0.5


def hold_obstacles(client: Client, nodes: Collection[str]) -> Iterator[tuple[str, str]]:
    """A node cannot tell of a GPUHold that its agent has not seen yet, and a refused one may still be wanted.

    One whose action has ended is only a record.
    """
    for hold in _holds(client):
        if (node := hold.node_name) in nodes and hold.typed_status().phase not in FINISHED:
            state = "is still being released" if hold.metadata.deletion_timestamp else "exists; release it"
            yield str(node), f"the GPUHold {hold.metadata.name} {state}"


def remove_condition(client: Client, node: Json) -> None:
    if any(condition["type"] == GPU_UNHEALTHY for condition in node.get("status", {}).get("conditions", ())):
        patch_node_condition(client, node["metadata"]["name"], {"type": GPU_UNHEALTHY, "$patch": "delete"})


def remove_shared_objects(client: Client, namespaces: Collection[str]) -> None:
    """Those that Helm leaves behind. A GPUHold that is still there is over, or its node is gone or skipped."""
    for hold in _holds(client):
        path = holds.hold_path(hold.metadata.name)
        client.patch(path, {"metadata": {"finalizers": [one for one in hold.metadata.finalizers if one != FINALIZER]}})
        client.find(path, Json, "DELETE")
    for plural in ("gpuholds", "gpunodes", "gpureports"):
        _delete_crd(client, f"{plural}.{GROUP}")
    for role in ("gpuplug-viewer", "gpuplug-operator"):
        client.find(f"{_RBAC}/clusterroles/{role}", Json, "DELETE")
    for namespace in namespaces:
        client.find(f"{_RBAC}/namespaces/{namespace}/roles/gpuplug-top", Json, "DELETE")


def _holds(client: Client) -> list[holds.GpuHold]:
    try:
        return client.items(holds.PATH, holds.GpuHold)[0]
    except ApiError as error:
        if error.code != HTTPStatus.NOT_FOUND:
            raise
    return []


def _delete_crd(client: Client, name: str) -> None:
    """The admission policy that keeps the CRD of holds learns a moment late that the last one has gone."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            client.find(f"{_CRDS}/{name}", Json, "DELETE")
        except ApiError as error:
            if error.code != HTTPStatus.FORBIDDEN or not attempts_left:
                raise
            time.sleep(_PAUSE_SECONDS)
        else:
            return
