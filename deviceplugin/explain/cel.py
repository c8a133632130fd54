"""Evaluates a device selector as the scheduler would, or says that it cannot.

CEL libraries for Python lack Kubernetes' quantities and versions, which most GPU selectors use.
"""

import operator
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from msgspec import Struct

from deviceplugin.explain.cel_syntax import Tree, UnsupportedError, parse
from deviceplugin.explain.resource import Device, qualified
from deviceplugin.parsing import quantities

Scope = dict[str, Any]

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_COMPARISONS: dict[str, Callable[[Any, Any], object]] = {
    "compareTo": lambda left, right: (left > right) - (left < right),
    "isGreaterThan": operator.gt,
    "isLessThan": operator.lt,
}
_TEXT_TESTS: dict[str, Callable[[str, str], bool]] = {
    "startsWith": str.startswith,
    "endsWith": str.endswith,
    "contains": operator.contains,
}
# RE2 and Python read these patterns alike. No group repeats, so Python cannot backtrack for long.
_PLAIN_PATTERN = re.compile(r"(\(\?i\))?(([\w .,:/-]|\[\^?\w[\w-]*\])[*+?]?|[|^$()])*", re.ASCII)
_MOST_CHOICES = 4
_LONGEST_TEXT = 64  # An attribute is no longer. On a longer literal, even those few choices take too long.


class EvaluationError(Exception):
    """The scheduler fails on this expression too."""


class _Version(Struct, frozen=True, order=True):
    major: int
    minor: int
    patch: int


class _Unreadable(Struct, frozen=True):
    """A value that we cannot represent. Only a selector that uses it is unsupported."""

    what: str


class _Domains(dict[str, Any]):
    """A device's attributes or capacities by domain. A domain that the device lacks reads as empty."""


def selects(expression: str, driver: str, device: Device) -> bool:
    """Raises EvaluationError or UnsupportedError."""
    try:
        return _boolean(_evaluate(parse(expression), {"device": _variable(driver, device)}))
    except RecursionError:
        raise UnsupportedError("nesting this deep") from None


def required_driver(expression: str) -> str | None:
    """X, if the expression can only be true with `device.driver == X`."""
    try:
        tests = [tree.operands for tree in _conjuncts(parse(expression)) if tree.kind == "=="]
    except (UnsupportedError, RecursionError):
        return None
    driver = parse("device.driver")
    return next((str(right.value) for left, right in tests if left == driver and right.kind == "literal"), None)


def _conjuncts(tree: Tree) -> Iterator[Tree]:
    if tree.kind == "&&":
        for operand in tree.operands:
            yield from _conjuncts(operand)
    else:
        yield tree


def _variable(driver: str, device: Device) -> dict[str, Any]:
    def by_domain(values: dict[str, object]) -> _Domains:
        domains = _Domains()
        for name, value in values.items():
            domain, _, own = qualified(name, driver).partition("/")
            domains.setdefault(domain, {})[own] = value
        return domains

    return {
        "driver": driver,
        "allowMultipleAllocations": device.allow_multiple_allocations,
        "attributes": by_domain({name: _attribute(typed) for name, typed in device.attributes.items()}),
        "capacity": by_domain({name: quantities.amount(one.value) for name, one in device.capacity.items()}),
    }


def _attribute(typed: dict[str, Any]) -> object:
    if "version" in typed:
        return _version(str(typed["version"]))
    return next((typed[kind] for kind in ("string", "int", "bool") if kind in typed), _Unreadable("a list attribute"))


def _version(text: str) -> _Version | _Unreadable:
    match = re.fullmatch(r"\.".join([r"(0|[1-9][0-9]{0,17})"] * 3), text)
    return _Version(*map(int, match.groups())) if match else _Unreadable(f"the version {text!r}")


def _evaluate(tree: Tree, scope: Scope) -> Any:
    """Handles the forms that do not evaluate all their operands, and leaves the others to `_apply`."""
    match tree:
        case Tree("literal", value, _):
            return value
        case Tree("name", name, _) if name in scope:
            return scope[name]
        case Tree("&&" | "||" as kind, _, operands):
            return _logical(operands, scope, decisive=kind == "||")
        case Tree("?", _, (test, chosen, other)):
            return _evaluate(chosen if _boolean(_evaluate(test, scope)) else other, scope)
        case Tree("function", "has", (Tree("field", name, (owner,)),)):
            return _apply("in", None, [name, _evaluate(owner, scope)])
        case Tree("method", "bind", (Tree("name", "cel", _), Tree("name", name, _), bound, body)):
            try:
                value = _evaluate(bound, scope)
            except EvaluationError as error:  # The failure counts only if the body uses the name.
                raise UnsupportedError(f"cel.bind of a value that fails ({error})") from None
            return _evaluate(body, scope | {name: value})
    if tree.kind == "method" and tree.value in ("all", "exists", "exists_one", "map", "filter"):
        raise UnsupportedError(f"{tree.value}()")
    value = _apply(tree.kind, tree.value, [_evaluate(operand, scope) for operand in tree.operands])
    if isinstance(value, _Unreadable):
        raise UnsupportedError(value.what)
    return value


def _logical(operands: tuple[Tree, ...], scope: Scope, *, decisive: bool) -> bool:
    """A decisive operand wins on either side, even over an error."""
    problems: list[Exception] = []
    for operand in operands:
        try:
            if _boolean(_evaluate(operand, scope)) == decisive:
                return decisive
        except (EvaluationError, UnsupportedError) as problem:
            problems.append(problem)
    if problems:
        raise next((problem for problem in problems if isinstance(problem, UnsupportedError)), problems[0])
    return not decisive


def _boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise EvaluationError("the value is not a bool")
    return value


def _apply(kind: str, name: Any, values: list[Any]) -> object:
    match kind, name, values:
        case "list", _, _:
            return values
        case ("field", key, [dict() as owner]) | ("index", _, [dict() as owner, str() as key]):
            if key not in owner and not isinstance(owner, _Domains):
                raise EvaluationError(f"no such key: {key}")
            return owner.get(key, {})
        case "!", _, [bool() as value]:
            return not value
        case "-", _, [value] if type(value) is int:
            return -value
        case "==" | "!=", _, [left, right]:
            return _equal(left, right) == (kind == "==")
        case "in", _, [str() as key, dict() as owner] if key in owner or not isinstance(owner, _Domains):
            return key in owner
        case "in", _, [value, list() as items]:
            return any(_equal(value, item) for item in items)
        case _, _, [left, right] if kind in _ORDERINGS and type(left) is type(right) in (int, str):
            return _ORDERINGS[kind](left, right)
        case "function", "quantity", [str() as text]:
            if (number := quantities.parse(text)) is None:
                raise EvaluationError(f"{text!r} is not a quantity")
            return number
        case "function", "semver", [str() as text]:
            return _version(text)
        case "method", _, [left, right] if name in _COMPARISONS and type(left) is type(right) in (Fraction, _Version):
            return _COMPARISONS[name](left, right)
        case "method", "major" | "minor" | "patch", [_Version() as version]:
            return getattr(version, name)
        case "method", _, [str() as text, str() as part] if name in _TEXT_TESTS:
            return _TEXT_TESTS[name](text, part)
        case "method", "lowerAscii" | "upperAscii", [str() as text] if text.isascii():
            return text.lower() if name == "lowerAscii" else text.upper()
        case "method", "matches", [str() as text, str() as pattern]:
            return _matches(text, pattern)
    raise UnsupportedError(f"this use of {name or kind}")


def _equal(left: object, right: object) -> bool:
    kinds = {type(left), type(right)}
    if kinds <= {str, int, bool} or kinds in ({Fraction}, {_Version}):
        return len(kinds) == 1 and left == right
    raise UnsupportedError("== between these types")


def _matches(text: str, pattern: str) -> bool:
    choices = sum(map(pattern.count, "*+?("))
    if len(text) > _LONGEST_TEXT:
        raise UnsupportedError(f"matches() on more than {_LONGEST_TEXT} characters")
    if not (text.isascii() and text.isprintable()) or choices > _MOST_CHOICES or not _PLAIN_PATTERN.fullmatch(pattern):
        raise UnsupportedError(f"the pattern {pattern!r}")
    try:
        return bool(re.search(pattern, text))
    except re.error:
        raise UnsupportedError(f"the pattern {pattern!r}") from None
