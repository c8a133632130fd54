"""YAML and JSON as people save them.

Every scalar stays text (or None), and the field that takes it decides what it means. So `"4"` and `4`
are alike, and YAML's guesses (`no` is false, `010` is 8, `0:1` is 1) never reach a value.
"""

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import Any

from msgspec import Struct

from deviceplugin.errors import BadInputError
from deviceplugin.parsing.text import file_text

MAX_BYTES = 8 << 20
MAX_DEPTH = 32
MAX_VALUES = 1_000_000
BOOLEANS = dict.fromkeys(("1", "t", "true", "yes", "on"), True)
BOOLEANS |= dict.fromkeys(("", "0", "f", "false", "no", "off"), False)
YAML_BOOLEANS = BOOLEANS | {"y": True, "n": False}  # YAML 1.1 has these too, and so have NVIDIA's config files
_WRONG_FILE = "check that it is the right file"
_NULLS = ("", "~", "null", "Null", "NULL")
_ESCAPES = r"(?i)\\\\|\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})"
# What pasting from a web page or another format leaves behind, and YAML's own message does not name.
_PASTED = {
    r"^ *\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}": "replace the no-break spaces with plain ones",
    r"^ *```": "remove the ``` lines",
    r"^ *(//|/\*)": "comments start with #",
}


def parse_document(data: bytes, origin: str, max_values: int = MAX_VALUES) -> Any:
    """Mappings, lists and text. An empty document is None. The limits count an alias as what it stands for."""
    text = yaml_text(data, origin)
    refuse_no_break_indent(text, origin)
    with yaml_events(text, origin) as events:
        documents = [document for document in Builder(events, origin, max_values).documents() if document is not None]
    if len(documents) > 1:
        raise BadInputError(f"{origin} holds {len(documents)} documents", "keep one, and remove the `---`")
    return documents[0] if documents else None


@contextlib.contextmanager
def yaml_events(text: str, origin: str) -> Iterator[Iterator[Any]]:
    """The parser's events. It parses as they are read, so its errors are translated for the whole block."""
    import yaml  # slow to import, and most starts read no document

    try:
        yield yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = "".join(f" ({fix})" for mark, fix in _PASTED.items() if re.search(mark, text, re.MULTILINE))
        raise BadInputError(f"{origin}:{line}: not valid YAML or JSON: {error.problem}{hint}") from None
    except yaml.YAMLError as error:  # a character that YAML forbids, such as the NUL bytes of UTF-16 without a mark
        problem = f"{origin}: not valid YAML or JSON: {' '.join(str(error).split())}"
        raise BadInputError(problem, "save the file as UTF-8, without control characters") from None


def yaml_text(data: bytes, origin: str) -> str:
    if len(data) > MAX_BYTES:
        raise BadInputError(f"{origin} is larger than {MAX_BYTES >> 20} MiB", _WRONG_FILE)
    try:
        text = file_text(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInputError(f"{origin}:{line}: not UTF-8 text", "save the file as UTF-8") from None
    if text.lstrip().startswith("{"):  # JSON spells an emoji as two escapes, which YAML refuses
        text = re.sub(_ESCAPES, lambda pair: f"\\U{_joined(pair[1], pair[2]):08x}" if pair[1] else pair[0], text)
    return text


def refuse_no_break_indent(text: str, origin: str) -> None:
    if indent := re.search("^ *\N{NO-BREAK SPACE}+ *[^\\s#]", text, re.MULTILINE):  # valid YAML, with another meaning
        line = text.count("\n", 0, indent.start()) + 1
        raise BadInputError(f"{origin}:{line}: indented with no-break spaces", "replace them with plain ones")


def refuse_cut_values(data: bytes, origin: str) -> None:
    """For a valid document with free text, such as variables, where nothing else shows that YAML has cut a value.

    Only the tokens tell `{A: x,y}`, where a comma has ended the value, from `{A: x, y: }`.
    """
    import yaml

    brackets: list[str] = []
    before_last = last = ""
    tokens: Iterator[Any] = yaml.scan(yaml_text(data, origin), Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    for token in tokens:
        kind, where = type(token).__name__, f"{origin}:{token.start_mark.line + 1}"
        if kind == "TagToken" and token.value[0] != "!!":
            raise BadInputError(f"{where}: YAML drops a word that starts with `!`", "put the whole value in quotes")
        if kind in ("FlowMappingStartToken", "FlowSequenceStartToken"):
            brackets.append(kind)
        elif kind in ("FlowMappingEndToken", "FlowSequenceEndToken"):
            brackets.pop()
        # A key that has its colon is announced by a token of its own.
        is_bare_key = (last, kind) == ("FlowEntryToken", "ScalarToken") and brackets[-1] == "FlowMappingStartToken"
        if is_bare_key and before_last in ("ScalarToken", "ValueToken"):
            problem = f"{where}: inside {{ }} a comma ends the value, so {token.value!r:.80} is cut off"
            raise BadInputError(problem, "put the whole value in quotes")
        before_last, last = last, kind


def _joined(high: str, low: str) -> int:
    return ord(bytes.fromhex(high + low).decode("utf-16-be"))


def match_key(key: str, known: Collection[str]) -> str | None:
    """The known spelling of a key or word, whatever its letter case."""
    folded = key.strip().lower()
    return next((name for name in known if name.lower() == folded), None)


def nearest(key: str, known: Collection[str]) -> str | None:
    import difflib  # only a mistake needs it

    folded = {name.lower(): name for name in known}
    close = difflib.get_close_matches(key.lower(), folded, n=1, cutoff=0.7)
    return folded[close[0]] if close else None


def fields_of(value: Any, known: Collection[str], where: str) -> dict[str, Any]:
    """A mapping with its keys in their known spelling. Refuses an unknown or repeated key."""
    if not isinstance(value, dict):
        empty = "is empty, and " if value is None else ""
        raise BadInputError(f"{where} {empty}must be a mapping with the keys {', '.join(sorted(known))}")
    fields: dict[str, Any] = {}
    for key, item in value.items():
        name = match_key(key, known)
        if name is None:
            close = nearest(key, known)
            hint = f"did you mean {close}?" if close else f"allowed: {', '.join(sorted(known))}"
            if item is None and fields and not close:
                hint += ". If a comma inside { } has cut it off a value, put that value in quotes"
            raise BadInputError(f"{where}: unknown key {key!r:.80}", hint)
        if name in fields:
            raise BadInputError(f"{where}: {name} is set twice", "keep one")
        fields[name] = item
    return fields


def text_of(fields: dict[str, Any], key: str, where: str) -> str:
    value = fields.get(key) or ""
    if not isinstance(value, str):
        raise BadInputError(f"{where}: {key} must be one value, not a list or mapping")
    return value.strip()


def word_of(fields: dict[str, Any], key: str, allowed: tuple[str, ...], where: str) -> str:
    """The first allowed word is the default."""
    word = match_key(text_of(fields, key, where) or allowed[0], allowed)
    if word is None:
        raise BadInputError(f"{where}: {key} is {fields[key]!r:.80}", f"allowed: {', '.join(allowed)}")
    return word


class _Anchored(Struct, frozen=True):
    """A value that an alias can repeat, with the size that each repetition counts for."""

    value: Any
    values: int
    characters: int
    height: int


class Builder:
    """Builds values from the YAML parser's events, and stops as soon as a limit is passed."""

    def __init__(self, events: Iterator[Any], origin: str, max_values: int) -> None:
        self._events = events
        self._origin = origin
        self._max_values = max_values
        self._anchors: dict[str, _Anchored] = {}
        self._values = self._characters = 0
        self._deepest = 0  # within the value that is being built

    def documents(self) -> Iterator[Any]:
        for event in self._events:
            if type(event).__name__ == "DocumentStartEvent":
                yield self._value(next(self._events), 0)

    def _refusal(self, event: Any, problem: str, remedy: str = "") -> BadInputError:
        return BadInputError(f"{self._origin}:{event.start_mark.line + 1}: {problem}", remedy)

    def _count(self, event: Any, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise self._refusal(event, f"nested deeper than {MAX_DEPTH}", _WRONG_FILE)
        if self._values > self._max_values:
            raise self._refusal(event, f"more than {self._max_values} keys and values", _WRONG_FILE)
        if self._characters > MAX_BYTES:
            raise self._refusal(event, f"its aliases make it larger than {MAX_BYTES >> 20} MiB", "repeat less")

    def _value(self, event: Any, depth: int) -> Any:
        kind = type(event).__name__
        if kind == "AliasEvent":
            if event.anchor not in self._anchors:
                raise self._refusal(event, f"*{event.anchor:.80} names no anchor", "quote text that starts with *")
            known = self._anchors[event.anchor]
            self._count(event, known.values, known.characters, depth + known.height)
            return known.value
        values, characters = self._values, self._characters
        deepest, self._deepest = self._deepest, depth
        self._count(event, 1, len(event.value) if kind == "ScalarEvent" else 0, depth)
        if kind == "ScalarEvent":
            value = None if not event.style and event.value in _NULLS else event.value
        elif kind == "SequenceStartEvent":
            value = [self._value(item, depth + 1) for item in self._until("SequenceEndEvent")]
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            height = self._deepest - depth
            self._anchors[event.anchor] = _Anchored(value, self._values - values, self._characters - characters, height)
        self._deepest = max(self._deepest, deepest)
        return value

    def _until(self, end: str) -> Iterator[Any]:
        while type(event := next(self._events)).__name__ != end:
            yield event

    def _mapping(self, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for event in self._until("MappingEndEvent"):
            key, value = self._key(event, depth), self._value(next(self._events), depth)
            if key in own:
                raise self._refusal(event, f"the key {key!r:.80} appears twice", "keep one")
            if key == "<<":
                merged |= {name: item for name, item in self._merged(event, value).items() if name not in merged}
            else:
                own[key] = value
        return merged | own

    def _key(self, event: Any, depth: int) -> str:
        if not isinstance(key := self._value(event, depth), str):
            raise self._refusal(event, "a key must be a plain word")
        return key

    def _merged(self, event: Any, value: Any) -> dict[str, Any]:
        """What one `<<` brings in. Of several mappings, the first wins."""
        merged: dict[str, Any] = {}
        for source in value if isinstance(value, list) else [value]:
            if not isinstance(source, dict):
                raise self._refusal(event, "`<<` merges mappings only")
            merged |= {name: item for name, item in source.items() if name not in merged}
        return merged
