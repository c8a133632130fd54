"""Writes the GPU labels onto the Node, or into Node Feature Discovery's file."""

import math
import time
from collections.abc import Callable
from pathlib import Path

from deviceplugin.host.files import remove, write_if_changed
from deviceplugin.kube.api import Node
from deviceplugin.settings.table import Settings

OUR_LABELS = "gpuplug.dev/labels"  # the annotation that lists them, so that no other label is ever removed
_TIMESTAMP = "nvidia.com/gfd.timestamp"
_REWRITE_SECONDS = 5  # between two equal patches, in case another labeller keeps undoing ours


def label_patch(node: Node, wanted: dict[str, str]) -> dict[str, object] | None:
    """A merge patch of the Node's metadata; None if the Node is right."""
    ours = set(filter(None, node.annotations.get(OUR_LABELS, "").split(",")))
    changes: dict[str, str | None] = {key: None for key in ours - wanted.keys() if key in node.labels}
    changes |= {key: value for key, value in wanted.items() if node.labels.get(key) != value}
    if not changes and ours == wanted.keys():
        return None
    return {"labels": changes, "annotations": {OUR_LABELS: ",".join(sorted(wanted)) or None}}


class LabelWriter:
    """Adds the timestamp to the labels, and writes only what differs."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._started = int(time.time())
        self._last_patch: object = None
        self._patched_at = 0.0

    def to_file(self, labels: dict[str, str]) -> None:
        path = Path(self._settings.labels_file)
        if text := "".join(f"{key}={value}\n" for key, value in sorted(self._stamped(labels).items())):
            write_if_changed(path, text.encode())
        else:
            remove(path)

    def to_node(self, labels: dict[str, str], node: Node, patch_node: Callable[[dict[str, object]], None]) -> float:
        """Returns the seconds after which to call again, which are finite only if a patch had to be put off."""
        # Two processes overlap during an upgrade. Both take the later start, or each would undo the other's timestamp.
        theirs = node.labels.get(_TIMESTAMP, "")
        if theirs.isdecimal() and self._started < int(theirs) <= time.time():
            self._started = int(theirs)
        if patch := label_patch(node, self._stamped(labels)):
            if self._last_patch == patch and time.monotonic() - self._patched_at < _REWRITE_SECONDS:
                return _REWRITE_SECONDS
            patch_node(patch)
            self._last_patch, self._patched_at = patch, time.monotonic()
        return math.inf

    def _stamped(self, labels: dict[str, str]) -> dict[str, str]:
        return labels | {_TIMESTAMP: str(self._started)} if labels and not self._settings.no_timestamp else labels
