"""A GPU's UUID, however a fabric spells it."""

import re

_UUID = re.compile(r"(?:gpu-)?([0-9a-f]{8})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{12})")


def nvml_uuid(text: str | None) -> str | None:
    """The UUID as NVML spells it, or None. Firmware reports all zeros or all ones when it does not know."""
    match = _UUID.fullmatch((text or "").strip().lower())
    if not match or set("".join(match.groups())) in ({"0"}, {"f"}):
        return None
    return "-".join(("GPU", *match.groups()))
