"""YAML as NVIDIA's plugin reads it, through Go's `sigs.k8s.io/yaml`. This is for the config file alone.

Go drops in silence what `documents.py` refuses: all but the last value of a key, and all that follows the first
document. A file that NVIDIA's plugin serves has to give the same result here, so it is dropped too, and reported.
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from deviceplugin.parsing.documents import Builder, refuse_no_break_indent, yaml_events, yaml_text


def parse_like_go(data: bytes, origin: str, max_values: int, strict_key: str) -> tuple[Any, list[str]]:
    """The first document, and warnings. Nothing is dropped of the top-level `strict_key`: that is refused."""
    text = yaml_text(data, origin)
    if _has_key(text, strict_key):
        refuse_no_break_indent(text, origin)
    with yaml_events(text, origin) as events:
        builder = _GoBuilder(events, origin, max_values, strict_key)
        return builder.first_document(text), builder.warnings


def _has_key(text: str, key: str) -> bool:
    """By its looks alone, since the text may not be valid YAML."""
    return re.search(rf"""(?i)(^|[\s{{,"']){key}(\.\w+)?["' ]*:""", text) is not None


class _GoBuilder(Builder):
    """Builds mappings in the order of their lines, so that the last value of a key wins, merged or not."""

    def __init__(self, events: Iterator[Any], origin: str, max_values: int, strict_key: str) -> None:
        super().__init__(events, origin, max_values)
        self._strict_key = strict_key
        self._in_strict_key = False
        self.warnings: list[str] = []

    def first_document(self, text: str) -> Any:
        for document in self.documents():
            end = next(self._events)
            if self._has_more():
                problem = "a second document starts here, or a line is indented less than the first"
                if _has_key(text[end.start_mark.index :], self._strict_key):
                    raise self._refusal(end, problem, f"make it one document, or `{self._strict_key}` would be lost")
                self._warn(end, problem, "only the first document counts")
            return document
        return None

    def _has_more(self) -> bool:
        """Whether anything but empty documents follows. It need not be valid, since Go never reads that far."""
        try:
            return any(getattr(event, "value", "") or hasattr(event, "flow_style") for event in self._events)
        except yaml.YAMLError:
            return True

    def _warn(self, event: Any, problem: str, outcome: str) -> None:
        self.warnings.append(str(self._refusal(event, problem, f"as in NVIDIA's plugin, {outcome}")))

    def _mapping(self, depth: int) -> dict[str, Any]:
        found: dict[str, Any] = {}
        own: set[str] = set()
        for event in self._until("MappingEndEvent"):
            key = self._key(event, depth)
            if depth == 1:
                self._in_strict_key = key.lower().partition(".")[0] == self._strict_key
            value = self._value(next(self._events), depth)
            if key == "<<" and not getattr(event, "style", None):
                merged = self._merged(event, value)
                if self._in_strict_key:  # Here a mapping's own keys win, as YAML defines it.
                    merged = {name: item for name, item in merged.items() if name not in own}
                for name in sorted(own & merged.keys()):
                    self._warn(event, f"`<<` follows the key {name!r:.80}", "the merged value counts")
                found |= merged
                continue
            if key in own:
                problem = f"the key {key!r:.80} appears twice"
                if self._in_strict_key:
                    raise self._refusal(event, problem, "keep one")
                self._warn(event, problem, "only the last counts")
            own.add(key)
            found[key] = value
        return found
