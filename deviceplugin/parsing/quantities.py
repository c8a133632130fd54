"""Kubernetes quantities as exact numbers."""

import re
from fractions import Fraction

_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", 1)}
_EXPONENTS = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_QUANTITY = re.compile(
    r"([+-]?(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30}))([KMGTPE]i|[numkMGTPE]?|[eE][+-]?[0-9]{1,3})"
)


def parse(text: str) -> Fraction | None:
    if not (match := _QUANTITY.fullmatch(text)):
        return None
    number, suffix = Fraction(match[1]), match[2]
    if suffix in _BINARY:
        return number * Fraction(_BINARY[suffix])
    return number * Fraction(10) ** (_EXPONENTS[suffix] if suffix in _EXPONENTS else int(suffix[1:]))


def amount(text: str) -> Fraction:
    """Of a field that the API server has validated."""
    return parse(text) or Fraction(0)


def spell(value: Fraction) -> str:
    unit = next((unit for unit in reversed(_BINARY) if value and value % _BINARY[unit] == 0), "")
    return f"{value / _BINARY.get(unit, 1)}{unit}" if value.denominator == 1 else f"{float(value):g}"
