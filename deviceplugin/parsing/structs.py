"""From a document to a Struct, as leniently as the config file is read."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from deviceplugin.parsing.documents import BOOLEANS, match_key

T = TypeVar("T")

_type_info: Callable[[Any], inspect.Type] = functools.cache(inspect.type_info)


def convert(document: Any, kind: type[T]) -> T:
    """Keys and words match in any letter case, and an empty key is not set. Raises msgspec.ValidationError."""
    if document is None:
        raise msgspec.ValidationError("it is empty")
    return msgspec.convert(_spelled(document, _type_info(kind)), kind, strict=False)


def _spelled(value: Any, info: inspect.Type) -> Any:
    """The value with its keys and words spelled as the type has them."""
    match info, value:
        case inspect.UnionType(), _:
            return functools.reduce(_spelled, info.types, value)
        case inspect.StructType(), dict():
            return _fields(value, {field.encode_name: field for field in info.fields})
        case inspect.CollectionType(), list():
            return [_spelled(item, info.item_type) for item in value]
        case inspect.DictType(), dict():
            return {key: _spelled(item, info.value_type) for key, item in value.items() if item is not None}
        case inspect.LiteralType(), str():
            words = {str(word): word for word in info.values}
            return words.get(match_key(value, words) or "", value)
        case inspect.BoolType(), str():
            return BOOLEANS.get(value.strip().lower(), value)
        case inspect.IntType(), str():
            return value.strip()
    return value


def _fields(given: dict[str, Any], known: dict[str, inspect.Field]) -> dict[str, Any]:
    fields = {}
    for key, value in given.items():
        name = key if key in known else match_key(key, known) or key
        if name in fields:
            raise msgspec.ValidationError(f"{name} is set twice; keep one")
        if name not in known:
            fields[name] = value
        elif value is not None or _takes_none(known[name].type):
            fields[name] = _spelled(value, known[name].type)
    return fields


def _takes_none(info: inspect.Type) -> bool:
    return isinstance(info, inspect.UnionType) and info.includes_none
