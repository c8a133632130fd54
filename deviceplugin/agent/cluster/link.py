"""Everything that the agent follows and writes in the cluster, but for its pods.

The reconcile only reads the latest copy of a watch and hands over values. Watches and writes run on their own threads.
"""

import importlib.metadata
import logging
import threading
import time
from collections.abc import Callable

from deviceplugin.agent.cluster.hold_source import HoldSource
from deviceplugin.agent.cluster.hold_writer import HoldWriter
from deviceplugin.agent.cluster.node_condition import NodeConditionWriter, health_condition
from deviceplugin.agent.cluster.node_writer import GpuNodeWriter
from deviceplugin.agent.cluster.trace import EventPoster
from deviceplugin.agent.cluster.worker import Worker
from deviceplugin.agent.events.writer import JournalWriter
from deviceplugin.agent.node import NodeReconciler
from deviceplugin.agent.planner.actions import Plan
from deviceplugin.agent.planner.fabric import attach_statuses
from deviceplugin.agent.planner.objects import hold_outcomes
from deviceplugin.agent.planner.observation import Observation
from deviceplugin.daemon.process import on_thread_failure
from deviceplugin.kube.api import Api, Node
from deviceplugin.kube.client import ApiError
from deviceplugin.model.evidence import known_or
from deviceplugin.model.gpu_node import AgentInfo
from deviceplugin.model.objects import is_from_object
from deviceplugin.model.status import Problem, Status
from deviceplugin.settings.table import Settings

log = logging.getLogger(__name__)

_LEAVING_SECONDS = 2  # The successor waits for this process to end.
_STOPPED = "AgentStopped", "the agent has stopped"
_RESTARTING = "AgentRestarting", "the agent ended to start again, after an error or a change; its log says which"


class ClusterLink:
    """`wake` starts a reconcile."""

    def __init__(self, settings: Settings, api: Api, journal: JournalWriter, wake: Callable[[], None]) -> None:
        client, name = api.client, api.node
        self._workers: tuple[Worker, ...] = ()
        self.node = NodeReconciler(settings, api, wake, self._wake_workers)
        own_node = self.node.own_node
        self._hold_writer = HoldWriter(client, lambda: self.holds.current(), own_node.is_gone, wake)  # noqa: PLW0108
        self.holds = HoldSource(client, name, wake, self._hold_writer.wake)
        self._gpu_node = GpuNodeWriter(client, name, _agent_info(settings), own_node.if_known, wake, self._wake_workers)
        self._condition = NodeConditionWriter(api, self._node_to_mark, wake)
        self.events = EventPoster(client, name, journal, self.holds.current, wake)
        self._workers = self._hold_writer, self._gpu_node, self._condition, self.events
        for worker in self._workers:
            worker.start()
        on_thread_failure(lambda: self.close(stopping=False))

    def problems(self) -> list[Problem]:
        of_workers = (problem for worker in self._workers for problem in worker.problems)
        return [*self.node.problems, *self.holds.problems(), *of_workers]

    def reconciled(self, observed: Observation, plan: Plan, status: Status) -> None:
        """Call only after a reconcile that has stored its ledger."""
        self.node.set_attach_statuses(attach_statuses(observed, plan))
        self.node.set_mig_status(status.mig)
        self.holds.in_use = any(is_from_object(assignment.source) for assignment in status.assignments)
        self._hold_writer.publish(known_or(observed.hold_objects, ()), hold_outcomes(observed, plan, status))
        self.events.journaled(observed.journaled)

    def publish(self, status: Status) -> None:
        """Call after every reconcile, also after one that has failed."""
        self._gpu_node.publish(status)
        self._condition.publish(health_condition(status))

    def close(self, *, stopping: bool) -> None:
        """Says in the cluster that this agent is gone, unless the API server takes too long."""
        why = _STOPPED if stopping else _RESTARTING
        threads = [threading.Thread(target=_close, args=(worker, *why), daemon=True) for worker in self._workers]
        for thread in threads:
            thread.start()
        end = time.monotonic() + _LEAVING_SECONDS
        for thread in threads:
            thread.join(max(end - time.monotonic(), 0))

    def _node_to_mark(self) -> Node | None:
        """The condition comes with the CRDs. Under an earlier release's manifest, no uninstall would remove it."""
        return self.node.own_node.if_known() if self._gpu_node.is_installed() else None

    def _wake_workers(self) -> None:
        for worker in self._workers:
            worker.wake()


def _close(worker: Worker, reason: str, message: str) -> None:
    try:
        worker.close(reason, message)
    except ApiError as error:
        log.debug("the cluster is not told that the agent is gone: %s", error)


def _agent_info(settings: Settings) -> AgentInfo:
    try:
        version = importlib.metadata.version("gpuplug")
    except importlib.metadata.PackageNotFoundError:  # It runs from a checkout.
        version = ""
    return AgentInfo(version=version, pod=settings.own_pod or "")
