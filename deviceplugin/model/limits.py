"""The CPU and memory that go with a hold, and the name of the systemd slice that enforces them."""

import re
from typing import Any

from msgspec import Struct

from deviceplugin.parsing.documents import match_key
from deviceplugin.parsing.quantities import parse_size

SLICE_VARIABLE = "GPUPLUG_CGROUP_PARENT"
_KEYS = ("cpus", "cpuMillis", "memory", "mems", "hugepages")
_SLICE = r"gpuplug-alloc-((?:[A-Za-z0-9_.]|\\x2d)+)\.slice"
_MAX_INDEX = 8191
_MAX_LIST = 1024  # characters
_MIN_MEMORY = 1 << 20
_MAX_BYTES = 1 << 60


class Limits(Struct, frozen=True, rename="camel", omit_defaults=True, forbid_unknown_fields=True):
    """What a hold's workload may use. `cpus` and `mems` are kernel-style lists, and `memory` is in bytes."""

    cpus: str | None = None
    cpu_millis: int | None = None
    memory: int | None = None
    mems: str | None = None
    hugepages: tuple[tuple[int, int], ...] = ()  # page size in bytes, and count

    def __post_init__(self) -> None:
        """This also runs when decoding, so that nothing unchecked reaches systemd."""
        for name, text in (("cpus", self.cpus), ("mems", self.mems)):
            if text is not None:
                _ranges(text, name)
        if self.cpu_millis is not None and not 10 <= self.cpu_millis <= 1000 * (_MAX_INDEX + 1):
            raise ValueError(f"cpuMillis is {self.cpu_millis}; allowed: 10 or more, where 1000 is one CPU")
        if self.memory is not None and not _MIN_MEMORY <= self.memory <= _MAX_BYTES:
            raise ValueError(f"memory is {self.memory} bytes; allowed: 1Mi or more, with a unit as in 64Gi")
        for size, count in self.hugepages:
            if size < 1 << 16 or size & (size - 1) or not 0 < size * count <= _MAX_BYTES:
                raise ValueError(f"hugepages has {count} of {size} bytes; allowed: a size like 2Mi or 1Gi, and a count")
        if len(dict(self.hugepages)) < len(self.hugepages):
            raise ValueError("hugepages names a size twice; keep one")


class HostMemory(Struct, frozen=True):
    """What the host has for the holds' limits."""

    total: int
    hugepages: dict[int, int]  # by page size
    node_hugepages: dict[int, dict[int, int]]  # by NUMA node
    cpus: str | None = None  # those that are online, if known
    mems: str | None = None  # the NUMA nodes that have memory, if known


def indexes(text: str) -> frozenset[int]:
    """The numbers in a kernel-style list, such as `0-3,8`."""
    return frozenset().union(*(range(low, high + 1) for low, high in set(_ranges(text, "the list"))))


def _ranges(text: str, name: str) -> list[tuple[int, int]]:
    parts = [re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", part) for part in text[:_MAX_LIST].split(",")]
    ranges = [(int(part[1]), int(part[2] or part[1])) for part in parts if part]
    if len(text) > _MAX_LIST or len(ranges) < len(parts) or not all(low <= high <= _MAX_INDEX for low, high in ranges):
        raise ValueError(f"{name} is {text!r:.80}; allowed: numbers and ranges, as in 0-3,8")
    return ranges


def parse_limits(document: Any) -> Limits | None:
    """Parses the limits of an assignments file or of flags, whose values are text. Raises ValueError with the cause."""
    if not document:
        return None
    if not isinstance(document, dict):
        raise ValueError(f"limits must be a mapping with {', '.join(_KEYS)}")
    fields: dict[str, Any] = {}
    for key, value in document.items():
        name = match_key(key, _KEYS)
        if name is None:
            # In `{cpus: 0-3,8}` YAML ends the value at the comma.
            hint = "quote a list that has a comma" if key[:1].isdigit() else f"allowed: {', '.join(_KEYS)}"
            raise ValueError(f"limits has the unknown key {key!r:.80}; {hint}")
        if name in fields:
            raise ValueError(f"limits has {name} twice; keep one")
        if value is not None:
            fields[name] = value
    pages = fields.pop("hugepages", {})
    if not isinstance(pages, dict) or not all(isinstance(v, str) for v in (*fields.values(), *pages.values())):
        raise ValueError("each limit must be one value, and hugepages a mapping like {1Gi: 8}")

    def whole(text: str, name: str) -> int:
        if not re.fullmatch(r"[0-9]{1,12}", text.strip()):
            raise ValueError(f"{name} is {text!r:.80}; allowed: a whole number")
        return int(text)

    def index_list(name: str) -> str | None:
        """A space between two numbers stays and is refused: `1 2` is not CPU 12."""
        return re.sub(" ?([,-]) ?", r"\1", " ".join(fields[name].split())) if name in fields else None

    limits = Limits(
        cpus=index_list("cpus"),
        cpu_millis=whole(fields["cpuMillis"], "cpuMillis") if "cpuMillis" in fields else None,
        memory=parse_size(fields["memory"], "memory") if "memory" in fields else None,
        mems=index_list("mems"),
        hugepages=tuple(sorted((parse_size(s, "a page size"), whole(n, "a count of pages")) for s, n in pages.items())),
    )
    return None if limits == Limits() else limits


def slice_name(allocation_id: str) -> str:
    """A plain `-` would nest one hold's slice in another's."""
    return "gpuplug-alloc-{}.slice".format(allocation_id.replace("-", "\\x2d"))


def slice_owner(text: str) -> str | None:
    """The id of the hold whose systemd slice the text names. The text can be a cgroup path."""
    match = re.search(_SLICE, text)
    return match[1].replace("\\x2d", "-") if match else None
