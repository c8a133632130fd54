"""Durations such as `1h30m`, and points in time as Kubernetes writes them."""

import datetime
import re

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION = "".join(f"(?:([0-9]{{1,9}}) ?{unit} ?)?" for unit in _SECONDS)
_LONGEST_DAYS = 3650


def parse_duration(text: str, name: str) -> int:
    """Seconds. A bare number is refused, because people would disagree on its unit. Raises ValueError."""
    match = re.fullmatch(_DURATION, text.lower().strip())
    parts = zip(match.groups("0"), _SECONDS.values(), strict=True) if match else ()
    seconds = sum(int(count) * size for count, size in parts)
    if not 0 < seconds <= _LONGEST_DAYS * _SECONDS["d"]:
        allowed = f"whole numbers with d, h, m or s, as in 2h or 1h30m, from 1s to {_LONGEST_DAYS}d"
        raise ValueError(f"{name} is {text!r:.80}; allowed: {allowed}")
    return seconds


def duration_text(seconds: float, *, units: int = len(_SECONDS)) -> str:
    """In the form that `parse_duration` reads. With fewer `units`, the smaller ones are cut off."""
    rest = max(round(seconds), 0)
    parts: list[str] = []
    for unit, size in _SECONDS.items():
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:units]) or "0s"


def parse_time(text: str, name: str) -> float:
    """Unix time. Raises ValueError."""
    try:
        when = datetime.datetime.fromisoformat(text.upper().replace("Z", "+00:00"))
    except ValueError:
        when = None
    if when is None or when.tzinfo is None or not 1970 <= when.year < 9000:
        raise ValueError(f"{name} is {text!r:.80}; allowed: a time with its zone, as in 2027-01-31T09:30:00Z")
    return when.timestamp()


def time_text(seconds: float, *, exact: bool = False) -> str:
    when = datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)
    return when.strftime("%Y-%m-%dT%H:%M:%S.%fZ" if exact else "%Y-%m-%dT%H:%M:%SZ")
