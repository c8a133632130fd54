"""The `sharing` and `resources` blocks of the config file."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from deviceplugin.errors import BadInputError
from deviceplugin.model.sharing import Mode, Replication, Sharing
from deviceplugin.parsing.documents import match_key, nearest
from deviceplugin.settings.kinds import BOOLEAN

T = TypeVar("T")

DOMAIN = "nvidia.com/"
MAX_REPLICAS = 60_000  # that many of one GPU already fill the 4 MiB that the kubelet receives
_MODES: dict[str, Mode] = {"mps": "mps", "timeSlicing": "time-slicing"}  # with both, the first wins
_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"
_DEVICE = r"(?ai)\d+(:\d+)?|(GPU|MIG)-[0-9a-f-]+|MIG-GPU-[0-9a-f-]+/\d+/\d+|tegra"
_OPT_IN = "is ignored, as by NVIDIA's plugin; set gpuplug.perDeviceConfig to true to use it"


def is_resource_name(name: str) -> bool:
    return len(name) <= 63 and re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", name.removeprefix(DOMAIN)) is not None


class SharingReader:
    """Reads those blocks once. A wrong value raises; unknown keys go to `mistakes`, and ignored ones to `notes`."""

    def __init__(self, values: dict[str, Any], path: str, *, per_device: bool) -> None:
        self._values, self._path, self._per_device = values, path, per_device
        self.mistakes: list[str] = []
        self.notes: list[str] = []

    def read(self) -> Sharing:
        gpu_names, mig_names = self._names("resources.gpus"), self._names("resources.mig")
        blocks = [name for name in _MODES if any(key.startswith(f"sharing.{name}.") for key in self._values)]
        replications = [self._replications(f"sharing.{name}.resources") for name in blocks]
        if not blocks:
            return Sharing(gpu_names=gpu_names, mig_names=mig_names)
        if len(blocks) > 1:
            self.notes.append(f"{self._path}: sharing.timeSlicing is ignored, because sharing.mps is set")
        name = blocks[0]
        rename = self._boolean(f"sharing.{name}.renameByDefault", default=False)
        one_at_a_time = self._boolean(f"sharing.{name}.failRequestsGreaterThanOne", default=name == "mps")
        return Sharing(_MODES[name], rename, one_at_a_time, replications[0], gpu_names, mig_names)

    def _wrong(self, key: str, value: Any, allowed: str) -> BadInputError:
        found = "is missing" if value is None else f"is {value!r:.200}"
        return BadInputError(f"{key} in {self._path} {found}", f"allowed: {allowed}")

    def _opted_in(self, key: str, value: T) -> T | None:
        """The value of a key that NVIDIA's plugin ignores, if the user has asked us not to."""
        if value and not self._per_device:
            self.notes.append(f"{self._path}: {key} {_OPT_IN}")
        return value if self._per_device else None

    def _boolean(self, key: str, *, default: bool) -> bool:
        value = self._values.get(key, str(default))
        try:
            return bool(BOOLEAN.parse(str(value).strip()))
        except ValueError:
            raise self._wrong(key, value, BOOLEAN.allowed) from None

    def _entries(self, key: str, known: tuple[str, ...]) -> Iterator[tuple[str, dict[str, Any]]]:
        listed = self._values.get(key, [])
        if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
            raise self._wrong(key, listed, f"a list of entries with {', '.join(known)}")
        for number, entry in enumerate(listed):
            for name in (name for name in entry if not match_key(name, known)):
                close = nearest(name, known)
                block = nearest(name, ("renameByDefault", "failRequestsGreaterThanOne"))
                place = f"{key.rpartition('.')[0]}.{block}" if block else close
                hint = f"it probably belongs at {place}" if place else f"allowed: {', '.join(known)}"
                self.mistakes.append(f"{self._path}: unknown key {key}[{number}].{name}; {hint}")
            yield f"{key}[{number}]", {match_key(name, known) or name: value for name, value in entry.items()}

    def _text(self, key: str, value: Any, allowed: str, is_valid: Callable[[str], object]) -> str:
        if not isinstance(value, str) or not is_valid(value.strip()):
            raise self._wrong(key, value, allowed)
        return value.strip()

    def _resource(self, key: str, value: Any) -> str:
        def full(name: str) -> str:
            return DOMAIN + name.removeprefix(DOMAIN)

        allowed = f"a lower-case DNS name, at most 63 characters with {DOMAIN}"
        return full(self._text(key, value, allowed, lambda name: is_resource_name(full(name))))

    def _names(self, key: str) -> tuple[tuple[str, str], ...]:
        names = []
        for at, entry in self._entries(key, ("pattern", "name")):
            pattern = self._text(f"{at}.pattern", entry.get("pattern"), "a name with `*` wildcards", bool)
            names.append((pattern, self._resource(f"{at}.name", entry.get("name"))))
        return self._opted_in(key, tuple(names)) or ()

    def _replications(self, key: str) -> tuple[Replication, ...]:
        def in_range(text: str) -> bool:
            return re.fullmatch(r"[0-9]{1,6}", text) is not None and 2 <= int(text) <= MAX_REPLICAS

        found = []
        for at, entry in self._entries(key, ("name", "replicas", "rename", "devices")):
            allowed = f"a whole number from 2 to {MAX_REPLICAS}, since the kubelet receives at most 4 MiB"
            replicas = int(self._text(f"{at}.replicas", entry.get("replicas"), allowed, in_range))
            rename = self._resource(f"{at}.rename", entry["rename"]) if entry.get("rename") else None
            devices = self._devices(f"{at}.devices", entry.get("devices"))
            resource = self._resource(f"{at}.name", entry.get("name"))
            rename, devices = self._opted_in(f"{at}.rename", rename), self._opted_in(f"{at}.devices", devices)
            found.append(Replication(resource, replicas, rename, devices))
        if not found:
            raise self._wrong(key, None, "a list with at least one entry of name and replicas")
        return tuple(found)

    def _devices(self, key: str, value: Any) -> int | tuple[str, ...] | None:
        allowed = 'all, a count above 0, or a list of indexes (0, "0:1") and UUIDs'
        if isinstance(value, list) and value:
            return tuple(self._text(key, item, allowed, re.compile(_DEVICE).fullmatch).lower() for item in value)
        is_count = re.compile(r"(?i)all|[1-9][0-9]{0,3}").fullmatch
        text = self._text(key, "all" if value is None else value, allowed, is_count)
        return int(text) if text.isdecimal() else None
