"""Finds the names, types and values that exist where a selector has others, and writes a selector with them."""

import re
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher

from deviceplugin.explain.report import listed
from deviceplugin.explain.resource import PublishedDevice, qualified
from deviceplugin.parsing.quantities import amount

_FIELD = re.compile(r"""(?:\]\s*[.\[]\??['"]?|no such key: )(\w+)""")


def nearest(word: str, names: Iterable[str]) -> str | None:
    """The name that was probably meant. Its domain does not count."""
    likeness = {name: _likeness(word, name.rpartition("/")[2]) for name in sorted(names)}
    return max((name for name in likeness if likeness[name] > 0.7), key=likeness.__getitem__, default=None)


def _likeness(word: str, other: str) -> float:
    word, other = word.lower(), other.lower()
    return SequenceMatcher(None, word, other).ratio() + (0.7 if word in other or other in word else 0)


def suggest(selector: str, errors: Iterable[str], devices: Sequence[PublishedDevice]) -> tuple[list[str], str]:
    """What the devices have under the names that the selector seems to mean, and a selector that matches one."""
    tables = [_table(found) for found in devices]
    names = {name for table in tables for name in table}
    words = _FIELD.findall(" ".join((selector, *errors)))
    words += [word for word in re.findall(r"\.(\w+)", selector) if any(name.endswith(f"/{word}") for name in names)]
    if not (meant := list(dict.fromkeys(filter(None, (nearest(word, names) for word in words))))):
        return [f"the devices have {', '.join(sorted(names))}"], ""
    lines = []
    for name in meant:
        typed = [table[name] for table in tables if name in table]
        kind = "a capacity" if typed[0][0] == "quantity" else f"an attribute of type {typed[0][0]}"
        lines.append(f"{name} is {kind} on {len(typed)} of {len(tables)}: {listed(value for _, value in typed)}")
    literals = re.findall(r"""['"]([^'"]+)['"]""", selector) or [""]
    size = max(amount(one.removesuffix("B")) for one in literals)

    def closeness(table: dict[str, tuple[str, str]]) -> tuple[int, float, float]:
        typed = [table[name] for name in meant if name in table]
        texts = sum(max(_likeness(one, value) for one in literals) for kind, value in typed if kind != "quantity")
        return len(typed), texts, -float(sum(abs(amount(value) - size) for kind, value in typed if kind == "quantity"))

    best = max(tables, key=closeness)
    tests = (_test(name, *best[name], everywhere=all(name in one for one in tables)) for name in meant if name in best)
    return lines, " && ".join(tests)


def _table(found: PublishedDevice) -> dict[str, tuple[str, str]]:
    """The type and value of each attribute and capacity."""
    table = {name: (kind, str(value)) for name, one in found.device.attributes.items() for kind, value in one.items()}
    table |= {name: ("quantity", one.value) for name, one in found.device.capacity.items()}
    return {qualified(name, found.slice.driver): typed for name, typed in table.items()}


def _test(name: str, kind: str, value: str, *, everywhere: bool) -> str:
    domain, _, own = name.partition("/")
    field = f"device.{'capacity' if kind == 'quantity' else 'attributes'}['{domain}'].{own}"
    test = f"{field} == {value!r}" if kind == "string" else f"{field} == {value.lower()}"
    if function := {"version": "semver", "quantity": "quantity"}.get(kind):
        test = f"{field}.compareTo({function}({value!r})) >= 0"
    return test if everywhere else f"has({field}) && {test}"
