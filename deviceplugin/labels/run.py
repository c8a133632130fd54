"""The reconciler of `gpuplug labels`: the plugin's decision on the labels and the agent's writer, in one process."""

from collections.abc import Iterator

from msgspec.structs import replace

from deviceplugin.daemon.label_writer import LabelWriter
from deviceplugin.daemon.own_node import OwnNode, store_choice
from deviceplugin.daemon.reconciler import STARTING, Reconciler, Registry, Result
from deviceplugin.daemon.wake import Waker
from deviceplugin.errors import BadInputError, GpuplugError, describe
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.scanner import Scan, Scanner
from deviceplugin.host.backoff import jittered
from deviceplugin.kube.api import Api, Node
from deviceplugin.plugin.policy.effective_config import EffectiveConfig, effective_config
from deviceplugin.plugin.policy.labels import labels, unserved_labels
from deviceplugin.settings.table import Settings

_RESYNC_SECONDS: float = 60
_RETRY_SECONDS = 10


class Labeller(Reconciler):
    """Keeps the node's GPU labels true. It offers no GPU, so it needs no lock, and two may run at once."""

    min_interval = 0.2

    def __init__(self, settings: Settings, waker: Waker, discovery: Discovery) -> None:
        if settings.labels == "none":
            raise BadInputError("labels is none, so `gpuplug labels` has nothing to do", "set it to node or file")
        self._settings = settings
        self._cluster: tuple[Api, OwnNode] | None = None
        if settings.labels == "node" or settings.config_choices:
            api = Api(settings.kubeconfig, settings.own_node)
            self._cluster = api, OwnNode(api, waker.wake)
        self._scanner = Scanner(discovery, _read_only(settings), waker.wake)
        self._writer = LabelWriter(settings)
        self._effective: EffectiveConfig | None = None
        self._has_its_config = not settings.config_choices
        self._started = False

    def metrics(self) -> Registry:
        from prometheus_client import CollectorRegistry

        return CollectorRegistry()

    def reload(self, settings: Settings) -> bool:
        if _destination(settings) != _destination(self._settings):
            return False
        self._scanner.rescan(_read_only(settings))
        return True

    def close(self, *, stopping: bool) -> None:
        """The labels stay, so that a restart moves no pod."""

    def reconcile(self) -> Result:
        if (scan := self._scanner.current()) is None:
            return STARTING
        warnings: list[str] = []
        try:
            node = self._node()
            if node and scan.settings.config_choices:
                warnings += self._follow_choice(node, scan.settings)
        except (GpuplugError, OSError) as error:
            return _failed(describe(error))
        if self._cluster and node is None:
            reason = f"waiting for the Node {self._settings.own_node}; if that lasts, check NODE_NAME"
            return Result(requeue_after=_RETRY_SECONDS, notes=(reason,), not_ready=reason)
        if not self._has_its_config:  # The default config's labels would replace the right ones for a moment.
            reason = "; ".join(warnings) or "waiting for the node's config"
            return Result(requeue_after=_RETRY_SECONDS, warnings=tuple(warnings), not_ready=reason)
        if scan.problem and scan.settings.fail_on_init_error and not self._started:
            raise GpuplugError(scan.problem)
        self._started = True
        wanted, findings = self._decide(scan)
        try:
            requeue_after = self._write(wanted, node)
        except (GpuplugError, OSError) as error:
            return _failed(describe(error))
        return Result(
            requeue_after=min(requeue_after, _RESYNC_SECONDS),
            notes=(f"the node has {len(wanted)} GPU labels",),
            warnings=(*warnings, *findings),
            not_ready=None if scan.no_driver else scan.problem,  # One DaemonSet also covers nodes without GPUs.
        )

    def _node(self) -> Node | None:
        return self._cluster[1].current() if self._cluster else None

    def _follow_choice(self, node: Node, in_force: Settings) -> Iterator[str]:
        """Yields why the node's choice cannot be used. The runner reloads a good one."""
        try:
            chosen = store_choice(in_force, node)
        except GpuplugError as error:
            yield str(error)
            return
        if chosen == in_force.config_file:
            self._has_its_config = True

    def _decide(self, scan: Scan) -> tuple[dict[str, str], tuple[str, ...]]:
        """The labels, and warnings."""
        if scan.inventory is None:
            return {}, (str(scan.problem),)
        try:
            self._effective = config = effective_config(scan.inventory, scan.settings, self._effective)
        except GpuplugError as error:
            return unserved_labels(scan.inventory, scan.settings), (str(error),)
        return labels(scan.inventory, config.wanted, config.settings), (*config.warnings, *scan.inventory.warnings)

    def _write(self, wanted: dict[str, str], node: Node | None) -> float:
        """Returns the seconds until the next write is due."""
        if self._settings.labels == "node" and self._cluster and node:
            return self._writer.to_node(wanted, node, self._cluster[0].patch_node)
        self._writer.to_file(wanted)
        return _RESYNC_SECONDS


def _failed(problem: str) -> Result:
    return Result(requeue_after=jittered(_RETRY_SECONDS), warnings=(problem,), not_ready=problem)


def _read_only(settings: Settings) -> Settings:
    """The host's device nodes are the business of the plugin that serves the GPUs."""
    return replace(settings, create_device_nodes=False)


def _destination(settings: Settings) -> tuple[object, ...]:
    """The settings that are read only at the start."""
    return settings.labels, settings.labels_file, settings.no_timestamp, settings.kubeconfig, settings.node_name
