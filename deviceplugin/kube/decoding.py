"""Decodes the API server's JSON as Go does: a field that is null counts as absent, and so takes its default.

Go writes null for an empty list, map or time that has no `omitempty`, and which fields those are differs between
releases. So no type here lists them. Most replies decode in one pass, and only an object with a null in a typed
field is read again.
"""

import functools
from collections.abc import Iterable
from typing import TypeVar

import msgspec
from msgspec import inspect

T = TypeVar("T")

# Under these keys the API server stores a user's or another driver's own JSON, in which a null can have a meaning.
_VERBATIM = ("parameters", "data")


def decode(data: bytes, kind: type[T]) -> T:
    """Raises msgspec.MsgspecError, ValueError or RecursionError."""
    try:
        decoded = msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError:
        document = msgspec.json.decode(data)
        _drop_nulls(document)
        return msgspec.json.decode(msgspec.json.encode(document), type=kind)
    if may_keep_nulls(data, kind):
        _drop_nulls(decoded)
    return decoded


def may_keep_nulls(data: bytes, kind: object) -> bool:
    """Whether a null could get past msgspec, inside a field that has no type."""
    return _has_untyped_part(kind) and b"null" in data


def _drop_nulls(value: object) -> None:
    """A null in a list stays, because the cells of a table's row are known by their position."""
    inner: Iterable[object] = ()
    if isinstance(value, dict):
        for key in [key for key, one in value.items() if one is None]:
            del value[key]
        inner = (one for key, one in value.items() if key not in _VERBATIM)
    elif isinstance(value, msgspec.Struct):
        inner = (getattr(value, name) for name in value.__struct_fields__ if name not in _VERBATIM)
    elif isinstance(value, list | tuple):
        inner = value
    for one in inner:
        if one and not isinstance(one, str):
            _drop_nulls(one)


def parts(kind: object) -> list[inspect.Type]:
    """The type itself, and every type within it."""
    found = [inspect.type_info(kind)]
    for part in found:  # The list grows meanwhile. A type can contain itself, so each is added only once.
        inner = [field.type for field in getattr(part, "fields", ())]
        inner += [*getattr(part, "types", ()), *getattr(part, "item_types", ())]
        inner += [getattr(part, name) for name in ("item_type", "value_type", "type") if hasattr(part, name)]
        found += [one for one in inner if not any(one is known for known in found)]
    return found


@functools.cache
def _has_untyped_part(kind: object) -> bool:
    return any(_is_untyped(part) for part in parts(kind))


def _is_untyped(part: inspect.Type) -> bool:
    return isinstance(part, inspect.AnyType) or (isinstance(part, inspect.CustomType) and part.cls is object)
