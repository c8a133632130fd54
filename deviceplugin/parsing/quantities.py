"""Kubernetes quantities, such as `64Gi` and `500m`, as exact numbers."""

import contextlib
import re
from decimal import Decimal
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fractions import Fraction

_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTPE", 1)}
_EXPONENTS = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_QUANTITY = r"([+-]?(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30}))([KMGTPE]i|[numkMGTPE]?|[eE][+-]?[0-9]{1,3})"
_TYPED_SIZE = r"([0-9]{1,19}(?:\.[0-9]{1,9})?) ?([kKMGT]|[kKmMgGtT][iI]|)B?"


def parse(text: str) -> "Fraction | None":
    """None for a text that the API server would refuse."""
    from fractions import Fraction  # slow to import, and most starts of `serve` read no quantity

    if not (match := re.fullmatch(_QUANTITY, text)):
        return None
    return Fraction(match[1]) * Fraction(_factor(match[2]))


def _factor(suffix: str) -> Decimal:
    if suffix in _BINARY:
        return Decimal(_BINARY[suffix])
    return Decimal(10) ** (_EXPONENTS[suffix] if suffix in _EXPONENTS else int(suffix[1:]))


def amount(text: str) -> "Fraction":
    """The value of a field that the API server has validated."""
    from fractions import Fraction

    return parse(text) or Fraction(0)


def parse_size(text: str, name: str = "the size") -> int:
    """Bytes as a person types them, so `64 GiB` is `64Gi`. The suffix `m` means a thousandth, so it is refused."""
    if not (match := re.fullmatch(_TYPED_SIZE, text.strip())):
        raise ValueError(f"{name} is {text!r:.80}; allowed: bytes, or a number with Ki, Mi, Gi, Ti, k, M, G or T")
    suffix = "k" if match[2] in ("k", "K") else match[2].capitalize()
    return int(Decimal(match[1]) * _factor(suffix))


def spell(value: "Fraction | int") -> str:
    """Exactly, in the largest binary unit that divides it."""
    if value.denominator != 1:
        return f"{float(value):g}"
    unit = next((unit for unit in reversed(_BINARY) if value and value % _BINARY[unit] == 0), "")
    return f"{value // _BINARY.get(unit, 1)}{unit}"


def size_text(size: int) -> str:
    """Rounded, for people."""
    unit = next((unit for unit in ("Ti", "Gi", "Mi", "Ki") if size >= _BINARY[unit]), "")
    return f"{round(size / _BINARY.get(unit, 1), 2):g}{unit}"


def whole_number(text: str) -> int | None:
    """As Go's YAML reads it, where `4.0`, `+4`, `0x4` and `04` are all 4, and `010` is 8. None for anything else."""
    plain = text.strip().replace("_", "")
    if len(plain) > 64 or not plain.isascii() or text.startswith("_"):
        return None
    with contextlib.suppress(ValueError):
        return int(plain, 8 if re.fullmatch(r"[-+]?0[0-7]+", plain) else 0)
    with contextlib.suppress(ValueError):
        return int(number) if (number := float(plain)).is_integer() else None
    return None
