"""The `sharing` and `resources` blocks of the config file."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from deviceplugin.errors import BadInputError
from deviceplugin.model.sharing import Mode, Replication, Sharing
from deviceplugin.parsing.documents import match_key, nearest
from deviceplugin.parsing.quantities import whole_number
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
        gpu_names = self._opted_in("resources.gpus", self._values.get("resources.gpus"), self._names) or ()
        mig_names = self._opted_in("resources.mig", self._values.get("resources.mig"), self._names) or ()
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

    def _opted_in(self, key: str, value: Any, parse: Callable[[str, Any], T]) -> T | None:
        """The value of a key that NVIDIA's plugin ignores, if the user has asked us not to."""
        if value is None:
            return None
        if self._per_device:
            return parse(key, value)
        try:
            if parse(key, value):
                self.notes.append(f"{self._path}: {key} {_OPT_IN}")
        except BadInputError as error:  # A value that is ignored anyway must not stop the plugin.
            self.mistakes.append(str(error))
        return None

    def _boolean(self, key: str, *, default: bool) -> bool:
        value = self._values.get(key, str(default))
        try:
            return bool(BOOLEAN.parse(str(value).strip()))
        except ValueError:
            raise self._wrong(key, value, BOOLEAN.allowed) from None

    def _entries(self, key: str, listed: Any, known: tuple[str, ...]) -> Iterator[tuple[str, dict[str, Any]]]:
        if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
            raise self._wrong(key, listed, f"a list of entries with {', '.join(known)}")
        for number, entry in enumerate(listed):
            for name in (name for name in entry if not match_key(name, known)):
                close = nearest(name, known)
                block = nearest(name, ("renameByDefault", "failRequestsGreaterThanOne"))
                place = f"{key.rpartition('.')[0]}.{block}" if block else close
                hint = f"it probably belongs at {place}" if place else f"allowed: {', '.join(known)}"
                self.mistakes.append(f"{self._path}: unknown key {key}[{number}].{name}; {hint}")
            # NVIDIA's plugin takes only the exact spelling, so that one wins.
            yield f"{key}[{number}]", {match_key(name, known) or name: value for name, value in entry.items()} | entry

    def _text(self, key: str, value: Any, allowed: str, is_valid: Callable[[str], object]) -> str:
        if not isinstance(value, str) or not is_valid(value.strip()):
            raise self._wrong(key, value, allowed)
        return value.strip()

    def _resource(self, key: str, value: Any) -> str:
        def full(name: str) -> str:
            return DOMAIN + name.removeprefix(DOMAIN)

        allowed = f"a lower-case DNS name, at most 63 characters with {DOMAIN}"
        return full(self._text(key, value, allowed, lambda name: is_resource_name(full(name))))

    def _names(self, key: str, listed: Any) -> tuple[tuple[str, str], ...]:
        names = []
        for at, entry in self._entries(key, listed, ("pattern", "name")):
            pattern = self._text(f"{at}.pattern", entry.get("pattern"), "a name with `*` wildcards", bool)
            names.append((pattern, self._resource(f"{at}.name", entry.get("name"))))
        return tuple(names)

    def _replications(self, key: str) -> tuple[Replication, ...]:
        found = []
        for at, entry in self._entries(key, self._values.get(key, []), ("name", "replicas", "rename", "devices")):
            replicas = self._replicas(f"{at}.replicas", entry.get("replicas"))
            rename = self._opted_in(f"{at}.rename", entry.get("rename") or None, self._resource)
            devices = self._opted_in(f"{at}.devices", entry.get("devices"), self._devices)
            found.append(Replication(self._resource(f"{at}.name", entry.get("name")), replicas, rename, devices))
        if not found:
            raise self._wrong(key, None, "a list with at least one entry of name and replicas")
        return tuple(found) if self._per_device else self._largest(key, found)

    def _replicas(self, key: str, value: Any) -> int:
        replicas = whole_number(value) if isinstance(value, str) else None
        if replicas is None or not 2 <= replicas <= MAX_REPLICAS:
            allowed = f"a whole number from 2 to {MAX_REPLICAS}, since the kubelet receives at most 4 MiB"
            raise self._wrong(key, value, allowed)
        if value.isdecimal() and int(value) != replicas:
            self.notes.append(f"{self._path}: {key} is {replicas}, because a number that starts with 0 is octal")
        return replicas

    def _largest(self, key: str, rules: list[Replication]) -> tuple[Replication, ...]:
        """NVIDIA's plugin applies every entry to all of its resource's devices, and their replicas' IDs coincide."""
        counts: dict[str, list[int]] = {}
        for rule in rules:
            counts.setdefault(rule.resource, []).append(rule.replicas)
        for resource, replicas in counts.items():
            if len(replicas) > 1:
                self.notes.append(
                    f"{self._path}: {key} has {len(replicas)} entries for {resource}; "
                    f"as in NVIDIA's plugin, each device gets the largest number of replicas, {max(replicas)}"
                )
        return tuple(Replication(resource, max(replicas)) for resource, replicas in counts.items())

    def _devices(self, key: str, value: Any) -> int | tuple[str, ...] | None:
        allowed = 'all, a count above 0, or a list of indexes (0, "0:1") and UUIDs'
        if isinstance(value, list) and value:
            return tuple(self._text(key, item, allowed, re.compile(_DEVICE).fullmatch).lower() for item in value)
        is_count = re.compile(r"(?i)all|[1-9][0-9]{0,3}").fullmatch
        text = self._text(key, "all" if value is None else value, allowed, is_count)
        return int(text) if text.isdecimal() else None
