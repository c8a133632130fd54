"""Follows the Node that a daemon runs on, and stores the config that its label chooses."""

import logging
from collections.abc import Callable
from pathlib import Path

from deviceplugin.errors import GpuplugError
from deviceplugin.host.files import write_if_changed
from deviceplugin.kube.api import Api, Node
from deviceplugin.kube.client import ApiError
from deviceplugin.kube.watch import Watch
from deviceplugin.model.evidence import Unknown, known_or
from deviceplugin.settings.choice import Choice, choice_file, chosen_file
from deviceplugin.settings.resolve import resolve
from deviceplugin.settings.table import Settings
from deviceplugin.state import stored

log = logging.getLogger(__name__)


class OwnNode:
    """A watch on this node's Node object."""

    def __init__(self, api: Api, on_change: Callable[[], None], *, optional: bool = False) -> None:
        self._watch = Watch(api.own_node.all, api.own_node.changes, on_change, optional=lambda: optional)

    def if_known(self) -> Node | None:
        return next(iter(known_or(self._watch.objects, {}).values()), None)

    def is_gone(self) -> bool:
        """False while that is unknown."""
        return self._watch.objects == {}

    def current(self) -> Node | None:
        """None until the API server has answered, and while it has no such Node."""
        if not self._watch.tried.is_set():
            return None
        if isinstance(found := self._watch.objects, Unknown):
            raise ApiError(f"cannot follow the Node: {found.why}", code=found.http_status)
        return next(iter(found.values()), None)


def store_choice(settings: Settings, node: Node) -> str:
    """Stores the node's config label where each daemon's reload finds it, and returns the path that it chooses."""
    label = node.labels.get(settings.config_label, "")
    try:  # Only a choice that both the plugin and the agent could start with is stored.
        path = chosen_file(settings, label)
        resolve(("driver", "cdi", "plugin", "agent"), {"config_file": [path]}, {})
    except GpuplugError as error:
        raise GpuplugError(f"keeping the last good config: {error.problem}", error.remedy) from error
    if write_if_changed(Path(choice_file(settings)), stored.encode(Choice(1, label))):
        log.info("the node's config is now %s", label or "the default")
    return path
