"""Keeps the agent's Node object up to date: labels, the choice of config, health Events, the fabric and MIG."""

import itertools
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from deviceplugin.daemon.folder_watch import FolderWatch
from deviceplugin.daemon.label_writer import LabelWriter
from deviceplugin.daemon.own_node import OwnNode, store_choice
from deviceplugin.daemon.wake import Waker
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.host.backoff import jittered
from deviceplugin.host.logs import ChangeLog
from deviceplugin.kube.api import Api
from deviceplugin.kube.client import ApiError
from deviceplugin.model import attach, mig
from deviceplugin.model.atoms import atom
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.ledger import Event
from deviceplugin.model.maintenance import OPERATOR_LABELS
from deviceplugin.model.report import PluginReport
from deviceplugin.model.status import MigStatus, Problem
from deviceplugin.settings.table import Settings
from deviceplugin.state import stored
from deviceplugin.state.reports import live_reports, reports_folder

log = logging.getLogger(__name__)

_RESYNC_SECONDS = 60
_RETRY_SECONDS = 10
_MIN_INTERVAL_SECONDS = 0.2
_NOT_FOLLOWED = Unknown("the Node is not followed")


def health_changes(announced: dict[str, str], report: PluginReport) -> dict[str, str | None]:
    """By atom, each fault that has not been announced, and None for each announced one that has ended."""
    news: dict[str, str | None] = {where: why for where, why in report.faults.items() if announced.get(where) != why}
    # A plugin that cannot serve lists no faults, and neither does it for a GPU that has vanished.
    for where in announced.keys() - report.faults.keys():
        if not report.not_ready and atom(where).gpu in report.gpus:
            news[where] = None
    return dict(sorted(news.items()))


class NodeReconciler:
    """Works on a thread of its own, so that a slow API server never delays the agent's reconcile."""

    def __init__(
        self, settings: Settings, api: Api, on_change: Callable[[], None], on_node_change: Callable[[], None]
    ) -> None:
        """`on_change` starts a reconcile, and `on_node_change` is for the other users of `own_node`."""
        self._settings = settings
        self._api = api
        self._on_change = on_change
        self._attach_statuses: dict[str, attach.AttachStatus] | None = None
        self._mig: MigStatus | Unknown | None = Unknown("no reconcile has ended")
        self._given_labels: dict[str, str] | Unknown = _NOT_FOLLOWED  # what the last reconcile got
        self._waker = Waker()
        self._started = False
        self._tell_others = on_node_change
        needs_node = settings.labels == "node" or settings.config_choices or settings.fabric or settings.mig_manager
        self.own_node = OwnNode(api, self._on_node_change, optional=not needs_node)
        self._started = True
        self._labels = LabelWriter(settings)
        self._requeue_after: float = _RESYNC_SECONDS
        self._announced: dict[str, str] = {}
        self._numbers = itertools.count(1)
        self.problems: tuple[Problem, ...] = ()
        threading.Thread(target=self._run, name="node", daemon=True).start()

    def attach_requests(self) -> dict[str, attach.AttachRequest] | Unknown:
        """What the fabric controller asks of this node, by GPU."""
        try:
            if not self._settings.fabric or (node := self.own_node.current()) is None:
                return _NOT_FOLLOWED
            text = node.annotations.get(attach.REQUESTS_ANNOTATION)
            return (
                stored.decode(text.encode(), attach.AttachRequests, Path(attach.REQUESTS_ANNOTATION)).gpus
                if text
                else {}
            )
        except GpuplugError as error:
            return Unknown(str(error))

    def set_attach_statuses(self, statuses: dict[str, attach.AttachStatus]) -> None:
        """Sets the answers to the fabric controller, which the thread then publishes."""
        if statuses != self._attach_statuses:
            self._attach_statuses = statuses
            self._waker.wake()

    def maintenance_labels(self) -> dict[str, str] | Unknown:
        """The labels that ask for a MIG layout, or for letting go of the driver."""
        self._given_labels = self._maintenance_labels()
        return self._given_labels

    def _maintenance_labels(self) -> dict[str, str] | Unknown:
        if (node := self.own_node.if_known()) is None:
            return _NOT_FOLLOWED
        return {key: node.labels[key] for key in (mig.CONFIG_LABEL, *OPERATOR_LABELS) if key in node.labels}

    def set_mig_status(self, status: MigStatus | None) -> None:
        if status != self._mig:
            self._mig = status
            self._waker.wake()

    def _on_node_change(self) -> None:
        self._waker.wake()
        self._tell_others()
        # The watch can call before the constructor has stored it.
        if self._settings.fabric or not self._started or self._maintenance_labels() != self._given_labels:
            self._on_change()

    def _run(self) -> None:
        folders = FolderWatch(self._waker.wake)
        problem_log = ChangeLog(log)
        tasks = (
            self._publish_attach_statuses,
            self._choose_config,
            self._publish_labels,
            self._publish_mig_state,
            self._announce_health,
        )
        while True:
            folders.follow(filter(None, [reports_folder(self._settings), self._settings.config_choices]))
            self._requeue_after = _RESYNC_SECONDS
            before, problems = self.problems, []
            for task in tasks:
                try:
                    task()
                except (GpuplugError, OSError) as error:
                    http_status = error.code if isinstance(error, ApiError) else None
                    problems.append(Problem.of_request(describe(error), http_status))
            self.problems = tuple(dict.fromkeys(problems))
            problem_log.log(problem.message for problem in problems)
            if self.problems != before:
                self._on_change()
            time.sleep(_MIN_INTERVAL_SECONDS)
            self._waker.wait(min(self._requeue_after, jittered(_RETRY_SECONDS)) if problems else self._requeue_after)

    def _report(self) -> PluginReport | None:
        """None while the plugin restarts, and the labels then stay as they are."""
        return next((report for report in live_reports(self._settings) if report.labels is not None), None)

    def _publish_attach_statuses(self) -> None:
        if not self._settings.fabric or self._attach_statuses is None or (node := self.own_node.current()) is None:
            return
        if isinstance(requests := self.attach_requests(), Unknown):
            raise GpuplugError(f"cannot follow the fabric controller: the annotation {requests.why}")
        encoded = msgspec.json.encode(attach.AttachStatuses(1, self._attach_statuses), order="deterministic")
        text = encoded.decode() if self._attach_statuses else None
        if node.annotations.get(attach.STATUS_ANNOTATION) != text:
            self._api.patch_node({"annotations": {attach.STATUS_ANNOTATION: text}})

    def _choose_config(self) -> None:
        if self._settings.config_choices and (node := self.own_node.current()):
            store_choice(self._settings, node)

    def _publish_labels(self) -> None:
        if (report := self._report()) is None:
            return
        if self._settings.labels == "file":
            self._labels.to_file(report.labels or {})
        elif self._settings.labels == "node" and (node := self.own_node.current()):
            put_off = self._labels.to_node(report.labels or {}, node, self._api.patch_node)
            self._requeue_after = min(self._requeue_after, put_off)  # A sleep would delay the Events too.

    def _publish_mig_state(self) -> None:
        """A state that NVIDIA's MIG manager has written is left alone, unless this agent has taken its place."""
        status, node = self._mig, self.own_node.if_known()
        if isinstance(status, Unknown) or node is None or not (status or mig.STATE_ANNOTATION in node.annotations):
            return
        if status and status.config != node.labels.get(mig.CONFIG_LABEL):
            return  # The next reconcile answers the new label.
        state, config = (status.state, status.config) if status else (None, None)
        if (node.labels.get(mig.STATE_LABEL), node.annotations.get(mig.STATE_ANNOTATION)) != (state, config):
            self._api.patch_node({"labels": {mig.STATE_LABEL: state}, "annotations": {mig.STATE_ANNOTATION: config}})

    def _announce_health(self) -> None:
        if (report := self._report()) is None:
            return
        for where, why in health_changes(self._announced, report).items():
            kind = "GpuUnhealthy" if why else "GpuHealthy"
            message = f"{where} is unhealthy: {why}" if why else f"{where} is healthy again"
            event = Event(version=1, sequence=next(self._numbers), time=time.time(), type=kind, message=message)
            self._api.post_event(event, warning=bool(why))
            if why:
                self._announced[where] = why
            else:
                del self._announced[where]
