"""Checks that Nodes are ready and that agents' pods run, for one node or for thousands.

A Node or a pod is 10 to 20 KB of JSON, and its row in the table that `kubectl get` prints is about 200 bytes. So the
table clears the many that are plainly well, and only the rest are read whole.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from http import HTTPStatus
from urllib.parse import quote

from msgspec import Struct

from deviceplugin.kube.client import ApiError, Client, Metadata
from deviceplugin.model.assignments import Record
from deviceplugin.parsing.text import one_line

LIST_SECONDS = 30
_MOST_SINGLE_READS = 10
_TABLE = {"Accept": "application/json;as=Table;g=meta.k8s.io;v=v1,application/json"}
_OUR_PODS = {"labelSelector": "app.kubernetes.io/name=gpuplug"}
_AGENT_CONTAINER = "agent"

_Row = dict[str, object]  # by the name of the column


class Finding(Struct, frozen=True, kw_only=True):
    """Both are empty for an object that is well."""

    gone: str = ""  # why the agent cannot be running
    unchecked: str = ""  # why that is not known


class _Column(Record, frozen=True):
    name: str


class _Cells(Record, frozen=True):
    cells: tuple[object, ...] = ()


class _Table(Record, frozen=True):
    metadata: Metadata
    column_definitions: tuple[_Column, ...] = ()
    rows: tuple[_Cells, ...] = ()


class _Condition(Record, frozen=True):
    type: str
    status: str


class _Container(Record, frozen=True):
    name: str
    state: dict[str, object] = {}


class _Status(Record, frozen=True):
    phase: str = ""
    conditions: tuple[_Condition, ...] = ()
    container_statuses: tuple[_Container, ...] = ()


class _Object(Record, frozen=True):
    """The fields that we read of a Pod or a Node."""

    metadata: Metadata
    status: _Status = _Status()


def check_nodes(client: Client, names: set[str]) -> dict[str, Finding]:
    try:
        doubtful = _doubtful(client, "api/v1/nodes", names, {}, _node_row_is_well)
    except ApiError as error:
        return dict.fromkeys(names, _unchecked("Nodes", error))
    return {name: Finding(gone=_node_fault(doubtful[name]) if name in doubtful else "") for name in names}


def check_pods(client: Client, pods: set[str]) -> dict[str, Finding]:
    """Each pod is named as NAMESPACE/NAME."""
    namespaces: dict[str, dict[str, str]] = defaultdict(dict)
    for pod in pods:
        namespace, _, name = pod.partition("/")
        namespaces[namespace][name] = pod
    findings = dict.fromkeys(pods, Finding())
    for namespace, members in namespaces.items():
        path = f"api/v1/namespaces/{quote(namespace, safe='')}/pods"
        try:
            doubtful = _doubtful(client, path, set(members), _OUR_PODS, _pod_row_is_well)
        except ApiError as error:
            findings |= dict.fromkeys(members.values(), _unchecked(f"the pods in {namespace}", error))
        else:
            findings |= {members[name]: Finding(gone=_pod_fault(members[name], pod)) for name, pod in doubtful.items()}
    return findings


def _doubtful(
    client: Client, path: str, names: set[str], selector: dict[str, str], is_well: Callable[[_Row], bool]
) -> dict[str, _Object | None]:
    """The objects that the table does not clear, with None for one that does not exist."""
    if len(names) > _MOST_SINGLE_READS:
        names = names - {row.get("Name") for row in _rows(client, path, selector) if is_well(row)}
    if len(names) <= _MOST_SINGLE_READS:
        return {name: client.find(f"{path}/{quote(name, safe='')}", _Object) for name in names}
    listed = {one.metadata.name: one for one in client.items(path, _Object, seconds=LIST_SECONDS)[0]}
    return {name: listed.get(name) for name in names}


def _rows(client: Client, path: str, selector: dict[str, str]) -> Iterator[_Row]:
    """Without a limit, the API server can answer from its cache."""
    query = selector | {"includeObject": "None"}
    table = client.request("GET", path, _Table, seconds=LIST_SECONDS, params=query, headers=_TABLE)
    columns = [column.name for column in table.column_definitions]
    return (dict(zip(columns, row.cells, strict=False)) for row in table.rows)


def _node_row_is_well(row: _Row) -> bool:
    return "Ready" in str(row.get("Status")).split(",")  # as in `Ready,SchedulingDisabled`


def _pod_row_is_well(row: _Row) -> bool:
    ready, _, containers = str(row.get("Ready")).partition("/")
    return row.get("Status") == "Running" and ready == containers


def _node_fault(node: _Object | None) -> str:
    if node is None:
        return "its Node is deleted"
    return "" if _Condition("Ready", "True") in node.status.conditions else "its Node is not ready"


def _pod_fault(name: str, pod: _Object | None) -> str:
    """Another container of the pod may well be down."""
    if pod is None:
        return f"its pod {one_line(name)} no longer exists"
    containers = pod.status.container_statuses
    agents = [container for container in containers if container.name == _AGENT_CONTAINER] or containers
    if pod.status.phase == "Running" and agents and all("running" in container.state for container in agents):
        return ""
    return f"it is not running in its pod {one_line(name)}"


def _unchecked(what: str, error: ApiError) -> Finding:
    if error.code == HTTPStatus.FORBIDDEN:
        return Finding(unchecked=f"you may not read {one_line(what)}, as the ClusterRole gpuplug-viewer would allow")
    return Finding(unchecked=f"{one_line(what)} cannot be read: {one_line(error.problem, 200)}")
