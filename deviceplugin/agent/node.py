"""The agent's work on its Node object: labels, the choice of config, health Events, and the fabric's annotations.

It runs on a thread of its own, so that a slow API server never delays a pass.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from deviceplugin.daemon.wake import FolderWatch, Waker
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.host.backoff import jittered
from deviceplugin.host.files import remove, write_if_changed
from deviceplugin.host.logs import ChangeLog
from deviceplugin.kube.api import Api, Node
from deviceplugin.kube.watch import Watch
from deviceplugin.model.atoms import atom
from deviceplugin.model.attach import (
    REQUESTS_ANNOTATION,
    STATUS_ANNOTATION,
    AttachRequest,
    AttachRequests,
    AttachStatus,
    AttachStatuses,
)
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.ledger import Event
from deviceplugin.model.report import PluginReport
from deviceplugin.settings.choice import Choice, choice_file, chosen_file
from deviceplugin.settings.resolve import resolve
from deviceplugin.settings.table import Settings
from deviceplugin.state import stored
from deviceplugin.state.reports import live_reports, reports_folder

log = logging.getLogger(__name__)

OUR_LABELS = "gpuplug.dev/labels"  # the annotation that lists them, so that no other label is ever removed
_BACKSTOP_SECONDS = 60
_RETRY_SECONDS = 10
_BREATH_SECONDS = 0.2
_REWRITE_SECONDS = 5  # against another labeller that undoes our work


def label_patch(node: Node, wanted: dict[str, str]) -> dict[str, object] | None:
    """A merge patch of the Node's metadata; None if the Node is right."""
    ours = set(filter(None, node.annotations.get(OUR_LABELS, "").split(",")))
    changes: dict[str, str | None] = {key: None for key in ours - wanted.keys() if key in node.labels}
    changes |= {key: value for key, value in wanted.items() if node.labels.get(key) != value}
    if not changes and ours == wanted.keys():
        return None
    return {"labels": changes, "annotations": {OUR_LABELS: ",".join(sorted(wanted)) or None}}


def health_news(announced: dict[str, str], report: PluginReport) -> dict[str, str | None]:
    """By atom, each new fault, and None for each that has ended."""
    news: dict[str, str | None] = {where: why for where, why in report.faults.items() if announced.get(where) != why}
    # A plugin that cannot serve lists no faults, and neither does it for a GPU that has vanished.
    for where in announced.keys() - report.faults.keys():
        if not report.not_ready and atom(where).gpu in report.gpus:
            news[where] = None
    return dict(sorted(news.items()))


class NodeReconciler:
    def __init__(self, settings: Settings, api: Api, on_news: Callable[[], None]) -> None:
        self._settings, self._api, self._on_news = settings, api, on_news
        self._echoes: dict[str, AttachStatus] | None = None
        self._waker = Waker()
        self._node: Watch[Node] | None = None
        if settings.labels == "node" or settings.config_choices or settings.fabric:
            self._node = Watch(api.own_node, api.node_changes, self._on_node_change)
        self._started = str(int(time.time()))
        self._patched: tuple[object, float] = None, 0
        self._due: float = _BACKSTOP_SECONDS
        self._faults: dict[str, str] = {}
        self._numbers = itertools.count(1)
        self._problems = ChangeLog(log)
        threading.Thread(target=self._run, name="node", daemon=True).start()

    @property
    def problems(self) -> tuple[str, ...]:
        return self._problems.current

    def wishes(self) -> dict[str, AttachRequest] | Unknown:
        try:
            if not self._settings.fabric or (node := self._own_node()) is None:
                return Unknown("the Node is not followed")
            text = node.annotations.get(REQUESTS_ANNOTATION)
            return stored.decode(text.encode(), AttachRequests, Path(REQUESTS_ANNOTATION)).gpus if text else {}
        except GpuplugError as error:
            return Unknown(str(error))

    def echo(self, echoes: dict[str, AttachStatus]) -> None:
        if echoes != self._echoes:
            self._echoes = echoes
            self._waker.wake()

    def _on_node_change(self) -> None:
        self._waker.wake()
        if self._settings.fabric:
            self._on_news()

    def _run(self) -> None:
        folders = FolderWatch(self._waker.wake)
        while True:
            folders.follow(filter(None, [reports_folder(self._settings), self._settings.config_choices]))
            before, problems, self._due = self.problems, [], _BACKSTOP_SECONDS
            for duty in (self._publish_echoes, self._choose_config, self._publish_labels, self._announce_health):
                try:
                    duty()
                except (GpuplugError, OSError) as error:
                    problems.append(describe(error))
            self._problems.log(problems)
            if self.problems != before:
                self._on_news()
            time.sleep(_BREATH_SECONDS)
            self._waker.wait(min(self._due, jittered(_RETRY_SECONDS)) if problems else self._due)

    def _own_node(self) -> Node | None:
        if self._node is None or not self._node.tried.is_set():
            return None
        if isinstance(found := self._node.objects, Unknown):
            raise GpuplugError(f"cannot follow the Node: {found.why}")
        return next(iter(found.values()), None)

    def _report(self) -> PluginReport | None:
        """While the plugin restarts, what it last said stands."""
        return next((report for report in live_reports(self._settings) if report.labels is not None), None)

    def _publish_echoes(self) -> None:
        if not self._settings.fabric or self._echoes is None or (node := self._own_node()) is None:
            return
        if isinstance(wishes := self.wishes(), Unknown):
            raise GpuplugError(f"cannot follow the fabric controller: the annotation {wishes.why}")
        text = (
            msgspec.json.encode(AttachStatuses(1, self._echoes), order="deterministic").decode()
            if self._echoes
            else None
        )
        if node.annotations.get(STATUS_ANNOTATION) != text:
            self._api.patch_node({"annotations": {STATUS_ANNOTATION: text}})

    def _choose_config(self) -> None:
        settings = self._settings
        if not settings.config_choices or (node := self._own_node()) is None:
            return
        label = node.labels.get(settings.config_label, "")
        try:  # only a choice that the plugin could start with is stored
            resolve(("driver", "cdi", "plugin"), {"config_file": [chosen_file(settings, label)]}, {})
        except GpuplugError as error:
            raise GpuplugError(f"keeping the last good config: {error}") from error
        if write_if_changed(Path(choice_file(settings)), stored.encode(Choice(1, label))):
            log.info("the node's config is now %s", label or "the default")

    def _publish_labels(self) -> None:
        settings, report = self._settings, self._report()
        if report is None or settings.labels == "none":
            return
        wanted = dict(report.labels or {})
        if wanted and not settings.no_timestamp:
            wanted["nvidia.com/gfd.timestamp"] = self._started
        if settings.labels == "file":
            text = "".join(f"{key}={value}\n" for key, value in sorted(wanted.items()))
            if text:
                write_if_changed(Path(settings.labels_file), text.encode())
            else:
                remove(Path(settings.labels_file))
        elif (node := self._own_node()) and (patch := label_patch(node, wanted)):
            if self._patched[0] == patch and time.monotonic() - self._patched[1] < _REWRITE_SECONDS:
                self._due = _REWRITE_SECONDS  # not a sleep, which would hold Events and the config up
                return
            self._api.patch_node(patch)
            self._patched = patch, time.monotonic()

    def _announce_health(self) -> None:
        if (report := self._report()) is None:
            return
        for where, why in health_news(self._faults, report).items():
            kind, text = ("GpuUnhealthy", f"is unhealthy: {why}") if why else ("GpuHealthy", "is healthy again")
            self._api.post_event(
                Event(version=1, sequence=next(self._numbers), time=time.time(), type=kind, message=f"{where} {text}"),
                warning=bool(why),
            )
            if why:
                self._faults[where] = why
            else:
                del self._faults[where]
