"""CEL's operators and functions, where the scheduler's differ from cel-python's or it has none.

A `Failure` is an error that the scheduler is sure to have too. Any other CELEvalError means that we cannot tell.
"""

import functools
import re
from fractions import Fraction
from typing import Any

from celpy.adapter import json_to_cel
from celpy.celtypes import BoolType, IntType
from celpy.evaluation import CELEvalError, base_functions
from msgspec import Struct

from deviceplugin.parsing import quantities

_ORDERINGS = "_<_", "_<=_", "_>_", "_>=_"
_ARITHMETIC = "_+_", "_-_", "_*_", "_/_", "_%_"
_COMPARISONS = "compareTo", "isGreaterThan", "isLessThan"
_TEXT_TESTS = "startsWith", "endsWith", "contains", "matches"
# With operands of other types than `_apply` has for them, these fail in the scheduler.
_COMPLETE = *_ORDERINGS, *_ARITHMETIC, *_COMPARISONS, *_TEXT_TESTS, "!_", "_==_", "major", "minor", "patch"


class Failure(CELEvalError):
    pass


class Domains(dict[str, Any]):
    """A device's attributes or capacities by domain. A domain that the device lacks reads as empty."""


class _Version(Struct, frozen=True, order=True):
    major: int
    minor: int
    patch: int


class _Optional(Struct, frozen=True):
    value: Any = None


_TYPES = {BoolType: "bool", IntType: "int", float: "double", str: "string", Fraction: "quantity", _Version: "version"}


def attribute_value(typed: dict[str, Any]) -> object:
    if "version" in typed:
        return _version(typed["version"])
    plain = (json_to_cel(typed[kind]) for kind in ("string", "int", "bool") if typed.get(kind) is not None)
    return next(plain, CELEvalError("a list attribute"))


def _version(text: str) -> object:
    if not (found := re.fullmatch(r"\.".join(["(0|[1-9][0-9]*)"] * 3) + r"([-+].*)?", text)):
        return Failure(f"'{text}' is no version, which has three numbers, as in 8.0.0")
    return CELEvalError(f"the version {text}") if found[4] else _Version(*map(int, found.groups()[:3]))


def call(name: str, *values: Any) -> Any:
    errors = [value for value in values if isinstance(value, CELEvalError)]
    if name in ("_&&_", "_||_"):
        if any(isinstance(value, BoolType) and bool(value) == (name == "_||_") for value in values):
            return BoolType(name == "_||_")
        errors.sort(key=lambda error: isinstance(error, Failure))  # What we cannot tell might have been decisive.
    if name == "orValue" and isinstance(values[0], _Optional):  # Its argument can fail without being needed.
        return values[1] if values[0].value is None else values[0].value
    if errors:
        return errors[0]
    types = [next((word for kind, word in _TYPES.items() if isinstance(value, kind)), "") for value in values]
    if "double" in types and {*types} <= {"int", "double"}:
        return CELEvalError("a double")
    result = _apply(name, values, types)
    if result is not NotImplemented:
        return json_to_cel(result) if type(result) in (bool, int, str, list) else result
    if name in _COMPLETE and all(types):
        return Failure(f"there is no `{name.strip('_')}` for {' and '.join(types)}")
    return CELEvalError(f"this use of `{name.strip('_')}`")


def _apply(name: str, values: tuple[Any, ...], types: list[str]) -> Any:
    match name, *values:
        case "_[_]", _Optional(dict() as owner), str() as key:
            return _Optional(owner.get(key, {}) if isinstance(owner, Domains) else dict.get(owner, key))
        case "_[_]", _Optional(None), _:
            return _Optional()
        case "_[_]", dict() as owner, str() as key:
            return owner[key] if key in owner else {} if isinstance(owner, Domains) else Failure(f"no such key: {key}")
        case "optional", value:
            return value if isinstance(value, _Optional) else _Optional(value)
        case "hasValue", _Optional(value):
            return value is not None
        case "_==_", Fraction() | _Version(), _ if types[0] != types[1]:
            return NotImplemented  # Only in this order, and not for `!=`, is it an error to compare unlike types.
        case "_==_" | "_!=_", left, right if all(types):
            return (types[0] == types[1] and bool(left == right)) == (name == "_==_")
        case "_in_", str() as key, dict() as owner:
            return key in owner
        case "_in_", item, list() as items if types[0] != "version":
            return functools.reduce(OPERATORS["_||_"], (call("_==_", item, one) for one in items), BoolType(False))
        case _, left, right if name in _COMPARISONS and {*types} in ({"quantity"}, {"version"}):
            order = (left > right) - (left < right)
            return {"compareTo": order, "isGreaterThan": order > 0, "isLessThan": order < 0}[name]
        case "quantity", str() as text:
            return Failure(f"'{text}' is no quantity") if (size := quantities.parse(text)) is None else size
        case "semver", str() as text:
            return _version(text)
        case "major" | "minor" | "patch", _Version() as version:
            return getattr(version, name)
        case "lowerAscii" | "upperAscii", str() as text if text.isascii():
            return text.lower() if name == "lowerAscii" else text.upper()
        case "split", str() as text, str() as separator if separator:
            return text.split(separator)
    return base_functions[name](*values) if _library_agrees(name, values, {*types}) else NotImplemented


def _library_agrees(name: str, values: tuple[Any, ...], types: set[str]) -> bool:
    """The library takes more types than the scheduler does, such as a bool for a number."""
    if name in ("size", "_[_]"):
        return isinstance(values[0], list) or (name == "size" and isinstance(values[0], str | dict))
    allowed = {"bool": ("!_", "_&&_", "_||_"), "int": (*_ARITHMETIC, "-_"), "string": (*_TEXT_TESTS, "_+_")}
    return any(types == {kind} and name in (*_ORDERINGS, *names) for kind, names in allowed.items())


OPERATORS: dict[str, Any] = {name: functools.partial(call, name) for name in base_functions if "_" in name}
OPERATORS["_?_:_"] = lambda test, *sides: sides[not test] if isinstance(test, BoolType) else call("_?_:_", test)
