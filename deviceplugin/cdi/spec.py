"""The CDI format, and the rules by which a runtime would reject a whole file."""

import functools
import re
from collections import Counter
from collections.abc import Iterator

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.errors import GpuplugError
from deviceplugin.settings.table import CDI_VERSIONS

# Annotations would need CDI 0.6.0, so this variable marks the specs that are ours to replace.
MARK = "GPUPLUG_CDI=1"
_WORD = r"[A-Za-z](?:[A-Za-z0-9_.-]{0,%d}[A-Za-z0-9])?"
_KIND = f"{_WORD % 251}/{_WORD % 61}"
_DEVICE_NAME = r"[A-Za-z0-9](?:[A-Za-z0-9_.:-]*[A-Za-z0-9])?"
_HOOK_NAMES = ("prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop")


class SpecError(GpuplugError):
    """No good spec can be made."""


class _Object(Struct, frozen=True, rename="camel", omit_defaults=True):
    """An object of the CDI format. The classes below have the names and fields of its specification."""


class DeviceNode(_Object, frozen=True, kw_only=True):
    path: str
    host_path: str | None = None
    type: str | None = None
    major: int | None = None
    minor: int | None = None
    file_mode: int | None = None
    gid: int | None = None


class Mount(_Object, frozen=True):
    host_path: str
    container_path: str
    options: tuple[str, ...] = ()


class Hook(_Object, frozen=True):
    hook_name: str
    path: str
    args: tuple[str, ...] = ()
    env: tuple[str, ...] = ()


class Edits(_Object, frozen=True):
    env: tuple[str, ...] = ()
    device_nodes: tuple[DeviceNode, ...] = ()
    mounts: tuple[Mount, ...] = ()
    hooks: tuple[Hook, ...] = ()
    additional_gids: tuple[int, ...] = ()

    def host_paths(self) -> Iterator[str]:
        yield from (node.host_path or node.path for node in self.device_nodes)
        yield from (mount.host_path for mount in self.mounts)
        yield from (hook.path for hook in self.hooks)


class Device(_Object, frozen=True):
    name: str
    container_edits: Edits
    annotations: dict[str, str] | None = None


class Spec(_Object, frozen=True):
    cdi_version: str
    kind: str
    devices: tuple[Device, ...]
    container_edits: Edits = Edits()
    annotations: dict[str, str] | None = None

    @property
    def all_edits(self) -> list[Edits]:
        return [self.container_edits, *(device.container_edits for device in self.devices)]

    @property
    def is_ours(self) -> bool:
        return MARK in self.container_edits.env


def is_kind(text: str) -> bool:
    return re.fullmatch(_KIND, text) is not None


def class_device(name: str) -> str:
    """The name of the one device of an optional class, such as GDS."""
    return "0" if name == "imex-channel" else "all"


def allows(cap: str, version: str) -> bool:
    return CDI_VERSIONS.index(version) <= CDI_VERSIONS.index(cap)


def lowest_version(spec: Spec) -> str:
    if any(edits.additional_gids for edits in spec.all_edits):
        return "0.7.0"
    if spec.annotations or any(device.annotations for device in spec.devices) or "." in spec.kind.split("/")[-1]:
        return "0.6.0"
    host_paths = any(node.host_path for edits in spec.all_edits for node in edits.device_nodes)
    return "0.5.0" if host_paths or any(device.name[:1].isdigit() for device in spec.devices) else "0.3.0"


def validate(spec: Spec) -> None:
    rejected = f"a runtime would reject the spec of {spec.kind}"
    if not is_kind(spec.kind):
        raise SpecError(f"{rejected}: the kind is not vendor/class")
    lowest = lowest_version(spec)
    if spec.cdi_version not in CDI_VERSIONS or not allows(spec.cdi_version, lowest):
        raise SpecError(
            f"{rejected}: its content needs CDI {lowest}, not {spec.cdi_version}", "raise --cdi-max-version"
        )
    if problem := next(_problems(spec), None):
        raise SpecError(f"{rejected}: {problem}")


def finished(spec: Spec) -> Spec:
    """Checks a spec against the version it may have at most, and declares the lowest that serves."""
    validate(spec)
    return replace(spec, cdi_version=lowest_version(spec))


def _problems(spec: Spec) -> Iterator[str]:
    if not spec.devices:
        yield "it has no device"
    yield from (f"{name} is defined twice" for name, n in Counter(d.name for d in spec.devices).items() if n > 1)
    for device in spec.devices:
        if not re.fullmatch(_DEVICE_NAME, device.name):
            yield f"{device.name!r} is no device name"
        if device.container_edits == Edits():
            yield f"{device.name} has no edits"
    for edits in spec.all_edits:
        yield from _problems_of_edits(edits)


@functools.lru_cache(maxsize=64)
def _problems_of_edits(edits: Edits) -> tuple[str, ...]:
    inside = [node.path for node in edits.device_nodes] + [mount.container_path for mount in edits.mounts]
    return (
        *(f"{pair!r} is not KEY=VALUE" for pair in edits.env if pair.find("=") < 1),
        *(f"{hook.hook_name!r} is no hook" for hook in edits.hooks if hook.hook_name not in _HOOK_NAMES),
        *(f"{path!r} is not absolute" for path in (*inside, *edits.host_paths()) if not path.startswith("/")),
    )


def encode(spec: Spec, form: str = "json") -> bytes:
    validate(spec)
    try:
        if form == "yaml":
            return b"---\n" + msgspec.yaml.encode(spec)
        return msgspec.json.format(msgspec.json.encode(spec), indent=1) + b"\n"
    except UnicodeEncodeError as error:
        raise SpecError(f"{error.object!r} is not UTF-8, so no spec can name it", "rename the file") from None
