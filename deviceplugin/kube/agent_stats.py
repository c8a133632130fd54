"""Reads an agent's figures through the API server's proxy to its pod."""

import functools
import re
import shlex
from http import HTTPStatus

from msgspec.structs import replace

from deviceplugin.errors import GpuplugError
from deviceplugin.kube import gpu_nodes
from deviceplugin.kube.client import ApiError, Client, NoAnswerError
from deviceplugin.kube.people import own_name
from deviceplugin.model.assignments import Record
from deviceplugin.model.fleet import NodeView
from deviceplugin.model.stats import STATS_ROUTE, NodeStats
from deviceplugin.model.top import MAX_ANSWER_BYTES, decode_stats, for_display
from deviceplugin.parsing.text import one_line
from deviceplugin.settings.kinds import NAME, NAMESPACE

_ROLE = "gpuplug-top"
_PORT_NAME = "agent-metrics"
_ANSWER_SECONDS = 8
_ON_THE_NODE = "run `gpuplug top` on the node"
_OPEN_THE_WAY = f"let the control plane reach that port through firewalls and NetworkPolicies, or {_ON_THE_NODE}"
_DIAL_ERROR = "error trying to reach service"  # the API server's words
_NO_ROLE = f'role.rbac.authorization.k8s.io "{_ROLE}" not found'  # its words to a user who is bound to it


class _Port(Record, frozen=True):
    container_port: int
    name: str = ""


class _Container(Record, frozen=True):
    ports: tuple[_Port, ...] = ()


class _PodSpec(Record, frozen=True):
    node_name: str = ""
    containers: tuple[_Container, ...] = ()


class _Pod(Record, frozen=True):
    spec: _PodSpec = _PodSpec()


class AgentStats:
    """For any thread. Where it can, an error names neither node nor pod, so that a fleet's errors can be grouped."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._ports: dict[tuple[str, str], int] = {}  # by node and pod

    def read(self, view: NodeView) -> NodeStats:
        if view.garbled:
            raise GpuplugError(view.gone, "use the same release of gpuplug as its agent")
        if view.gone:
            raise GpuplugError(f"the agent is gone ({view.gone})", "start gpuplug's agent on that node")
        namespace, name = _pod_of(view)
        path, key = f"api/v1/namespaces/{namespace}/pods/{name}", (view.name, view.agent.pod)
        port = self._ports[key] = self._ports.get(key) or self._find_port(path, view.name)
        try:
            answer = self._client.download(f"{path}:{port}/proxy{STATS_ROUTE}", MAX_ANSWER_BYTES, _ANSWER_SECONDS)
        except ApiError as error:
            if error.code != HTTPStatus.FORBIDDEN:
                raise _explained(error, port) from error
            raise (_no_role(namespace) if _NO_ROLE in error.problem else _no_right(namespace, self._user)) from error
        return for_display(replace(decode_stats(answer), node=view.name), view.status)

    @functools.cached_property
    def _user(self) -> str:
        return one_line(own_name(self._client)) or "USER"

    def _find_port(self, path: str, node: str) -> int:
        """The proxy takes no port by its name. A node writes its own GPUNode, so the pod must be one of that node."""
        try:
            spec = self._client.request("GET", path, _Pod).spec
        except ApiError as error:
            raise (_pod_is_gone() if error.code == HTTPStatus.NOT_FOUND else gpu_nodes.explained(error)) from error
        ports = [port.container_port for one in spec.containers for port in one.ports if port.name == _PORT_NAME]
        if spec.node_name != node:
            raise GpuplugError("its GPUNode names a pod of another node", "check the NODE_NAME of that pod's agent")
        if not ports:
            problem = f"the agent's pod has no port named {_PORT_NAME}"
            raise GpuplugError(problem, f"give that name to the port of its --metrics-address, or {_ON_THE_NODE}")
        return ports[0]


def _pod_of(view: NodeView) -> tuple[str, str]:
    if not view.agent.pod:
        raise GpuplugError("the agent runs outside a pod, where the API server cannot reach it", _ON_THE_NODE)
    namespace, _, name = view.agent.pod.partition("/")
    try:
        if NAMESPACE.parse(namespace) and NAME.parse(name):
            return namespace, name
    except ValueError:
        pass
    raise GpuplugError("its GPUNode has no pod's name in status.agent.pod", "check that agent's POD_NAME")


def _pod_is_gone() -> GpuplugError:
    return GpuplugError("the agent's pod no longer exists", "try again when its successor runs")


def _no_right(namespace: str, user: str) -> GpuplugError:
    binding = f"{_ROLE}-{re.sub('[^a-z0-9]+', '-', user.lower())}"
    command = f"kubectl -n {namespace} create rolebinding {binding} --role {_ROLE} --user {shlex.quote(user)}"
    problem = f"you may not reach the pods in {namespace} (pods/proxy)"
    return GpuplugError(problem, f"an admin can open all of them to you with: {command}")


def _no_role(namespace: str) -> GpuplugError:
    """A release with installCRDs=false makes none, and kubectl binds a missing Role without a word."""
    command = f"kubectl -n {namespace} create role {_ROLE} --verb get --resource pods/proxy"
    problem = f"you are bound to the Role {_ROLE}, which {namespace} does not have"
    return GpuplugError(problem, f"an admin can make it with: {command}")


def _explained(error: ApiError, port: int) -> GpuplugError:
    if isinstance(error, NoAnswerError):
        problem = f"port {port} of the agent's pod gave no answer in {_ANSWER_SECONDS} s"
        return GpuplugError(problem, f"unless the node is stalled, {_OPEN_THE_WAY}")
    if error.code == HTTPStatus.NOT_FOUND:  # The API server's own answer names the pod, and an agent's does not.
        too_old = GpuplugError("the agent is of an earlier release, which serves no figures", "upgrade gpuplug there")
        return _pod_is_gone() if error.name else too_old
    if _DIAL_ERROR in error.problem:
        cause = one_line(error.problem.rpartition(": ")[2], 200)
        remedy = f"unless the agent is restarting, {_OPEN_THE_WAY}"
        return GpuplugError(f"the API server cannot reach port {port} of the agent's pod ({cause})", remedy)
    return gpu_nodes.explained(error)
