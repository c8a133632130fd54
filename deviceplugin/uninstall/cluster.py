"""Removes gpuplug from a cluster, in an order in which nothing is lost while something depends on it.

1. Every node is checked while gpuplug still runs, so a refusal disturbs nothing.
2. gpuplug's pods are stopped, or they would write everything again. The DaemonSet stays, with a node selector that no
   node matches, so this can be undone, and an attempt that was cut short can be repeated.
3. Every node is checked again, since a hold or a pod may have come meanwhile. A refusal starts the pods again.
4. The nodes' files are removed, then their labels, annotations and condition, then the CRDs, and last the DaemonSet.
"""

import contextlib
import os
import time
from collections.abc import Callable, Collection

from deviceplugin.daemon.label_writer import OUR_LABELS
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.kube.client import ApiError, Client
from deviceplugin.model.attach import REQUESTS_ANNOTATION, STATUS_ANNOTATION
from deviceplugin.model.claims import Json
from deviceplugin.model.mig import STATE_ANNOTATION, STATE_LABEL
from deviceplugin.parsing.text import printable
from deviceplugin.settings.sharing import DOMAIN
from deviceplugin.uninstall.objects import hold_obstacles, remove_condition, remove_shared_objects
from deviceplugin.uninstall.pods import RUN_LABEL, STILL_RUNNING, Outcome, node_pod, outcome_of

_STOPPED = "gpuplug.dev/uninstalling"  # No node has this label.
_COMMANDS = (["gpuplug", "serve"], ["gpuplug", "labels"])
_POLL_SECONDS = 0.5
_SKIP = "mend the node, or leave it out with --skip-node"


def unlabelling(node: Json) -> Json | None:
    """A merge patch that removes gpuplug's labels and annotations from a Node, or None if it has none.

    The node's own agent wrote the list of labels, so it is believed only for the domain that an agent may write.
    """
    annotations = node["metadata"].get("annotations", {})
    labels = [key for key in annotations.get(OUR_LABELS, "").split(",") if key.startswith(DOMAIN)]
    if STATE_ANNOTATION in annotations:
        labels.append(STATE_LABEL)
    ours = [key for key in (OUR_LABELS, STATUS_ANNOTATION, STATE_ANNOTATION) if key in annotations]
    return {"metadata": {"labels": dict.fromkeys(labels), "annotations": dict.fromkeys(ours)}} if ours else None


class Uninstaller:
    """One attempt. `timeout` bounds each wait for the nodes, and `say` is told of the progress."""

    def __init__(self, client: Client, skipped: Collection[str], timeout: float, say: Callable[[str], None]) -> None:
        self._client, self._skipped, self._timeout, self._say = client, set(skipped), timeout, say
        self._daemon_sets = [found for found in self._list("apis/apps/v1/daemonsets") if _is_ours(found)]
        if not self._daemon_sets:
            problem = "the cluster has no DaemonSet of gpuplug, whose image and folders this needs"
            raise GpuplugError(problem, "install gpuplug again, or run this on each node with --this-node")
        if unknown := self._skipped - {node["metadata"]["name"] for node in self._list("api/v1/nodes")}:
            raise BadInputError(f"--skip-node: the cluster has no node {min(unknown)!r}")
        for metadata in (daemon_set["metadata"] for daemon_set in self._daemon_sets):
            say(printable(f"found the DaemonSet {metadata['namespace']}/{metadata['name']} in {client.context}"))

    def check(self) -> None:
        """Raises unless gpuplug could be removed now."""
        self._check(accepted=(0, STILL_RUNNING))

    def uninstall(self) -> None:
        try:
            self.check()
            self._set_stopped(True)
            self._wait_until_stopped()
            self._check(accepted=(0,))
        except BaseException:
            self._set_stopped(False)
            raise
        self._say("removing the nodes' files")
        if failures := self._on_every_node(accepted=(0,), dry_run=False):
            raise GpuplugError(_listed("gpuplug is stopped, but not removed from every node; run this again", failures))
        for node in self._list("api/v1/nodes"):
            if patch := unlabelling(node):
                self._client.patch(f"api/v1/nodes/{node['metadata']['name']}", patch)
            remove_condition(self._client, node)
        remove_shared_objects(self._client, {one["metadata"]["namespace"] for one in self._daemon_sets})
        for daemon_set in self._daemon_sets:
            self._client.find(_path_of(daemon_set), Json, "DELETE")

    def _list(self, path: str, labels: str = "") -> list[Json]:
        return self._client.items(path, Json, {"labelSelector": labels} if labels else None)[0]

    def _check(self, accepted: Collection[int]) -> None:
        self._say("checking every node")
        failures = self._on_every_node(accepted, dry_run=True)
        nodes = [node["metadata"] for node in self._list("api/v1/nodes")]
        failures += hold_obstacles(self._client, {metadata["name"] for metadata in nodes} - self._skipped)
        # The controller asks for a GPU before the node's ledger has it.
        for metadata in nodes:
            if REQUESTS_ANNOTATION in metadata.get("annotations", {}):
                failures.append((metadata["name"], "the fabric has a GPU for it; wait until that is detached"))
        if failures:
            raise GpuplugError(_listed("nothing is removed", failures))

    def _set_stopped(self, stopped: bool) -> None:
        selector = {_STOPPED: "true" if stopped else None}
        for daemon_set in self._daemon_sets:
            if stopped or _STOPPED in _node_selector(self._client.request("GET", _path_of(daemon_set), Json)):
                self._say(f"{'stopping' if stopped else 'starting'} the pods of {daemon_set['metadata']['name']}")
                self._client.patch(_path_of(daemon_set), {"spec": {"template": {"spec": {"nodeSelector": selector}}}})

    def _wait_until_stopped(self) -> None:
        end = time.monotonic() + self._timeout
        while nodes := {node for daemon_set in self._daemon_sets for node in self._nodes_with_pods(daemon_set)}:
            if time.monotonic() > end:
                failures = [(node, f"gpuplug's pod does not end; {_SKIP}") for node in nodes]
                raise GpuplugError(_listed("nothing is removed", failures))
            time.sleep(_POLL_SECONDS)

    def _nodes_with_pods(self, daemon_set: Json) -> set[str]:
        labels = ",".join(map("=".join, daemon_set["spec"]["selector"].get("matchLabels", {}).items()))
        pods = self._list(_pods_path(daemon_set), labels)
        owned = (pod for pod in pods if daemon_set["metadata"]["uid"] in _owners(pod))
        return {pod["spec"].get("nodeName", "a pod without a node") for pod in owned} - self._skipped

    def _on_every_node(self, accepted: Collection[int], *, dry_run: bool) -> list[tuple[str, str]]:
        """Returns each node that fails, with its message. A node that has lost its gpuplug pod can still have files."""
        linux = self._list("api/v1/nodes", "kubernetes.io/os!=windows")
        nodes = sorted({node["metadata"]["name"] for node in linux} - self._skipped)
        failures = []
        for daemon_set in self._daemon_sets:
            outcomes = self._run_pods(daemon_set, nodes, dry_run=dry_run)
            for node in nodes:
                outcome = outcomes.get(node, Outcome(None, f"no answer within {self._timeout:g} s"))
                if outcome.exit_code is None:
                    failures.append((node, f"{outcome.message}; {_SKIP}"))
                elif outcome.exit_code not in accepted:
                    failures.append((node, outcome.message))
        return failures

    def _run_pods(self, daemon_set: Json, nodes: list[str], *, dry_run: bool) -> dict[str, Outcome]:
        run, path = os.urandom(8).hex(), _pods_path(daemon_set)
        outcomes: dict[str, Outcome] = {}
        created = []
        try:
            for node in nodes:
                pod = self._client.request("POST", path, Json, json=node_pod(daemon_set, node, run, dry_run=dry_run))
                created.append(pod["metadata"]["name"])
            end = time.monotonic() + self._timeout
            while len(outcomes) < len(nodes) and time.monotonic() < end:
                time.sleep(_POLL_SECONDS)
                pods = self._list(path, f"{RUN_LABEL}={run}")
                outcomes |= {pod["spec"]["nodeName"]: outcome for pod in pods if (outcome := outcome_of(pod))}
        finally:
            for name in created:
                with contextlib.suppress(ApiError):  # The failure that brought us here matters more.
                    self._client.find(f"{path}/{name}", Json, "DELETE")
        return outcomes


def _is_ours(daemon_set: Json) -> bool:
    containers = daemon_set["spec"]["template"]["spec"]["containers"]
    return any([*container.get("command", ()), *container.get("args", ())][:2] in _COMMANDS for container in containers)


def _node_selector(daemon_set: Json) -> Json:
    return dict(daemon_set["spec"]["template"]["spec"].get("nodeSelector", {}))


def _owners(pod: Json) -> list[str]:
    return [owner["uid"] for owner in pod["metadata"].get("ownerReferences", ())]


def _path_of(daemon_set: Json) -> str:
    return "apis/apps/v1/namespaces/{namespace}/daemonsets/{name}".format_map(daemon_set["metadata"])


def _pods_path(daemon_set: Json) -> str:
    return f"api/v1/namespaces/{daemon_set['metadata']['namespace']}/pods"


def _listed(heading: str, failures: list[tuple[str, str]]) -> str:
    lines = (f"  {node}: {printable(line)}" for node, message in sorted(failures) for line in message.splitlines())
    return "\n".join([f"{heading}:", *dict.fromkeys(lines)])
