"""The specs that are in the CDI folders, whoever wrote them."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from csvdiscovery.errors import raise_unless_absent
from deviceplugin.cdi.spec import Spec
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.host.etc import HostEtc
from deviceplugin.host.files import FileIdentity, identity
from deviceplugin.parsing.documents import MAX_BYTES, parse_document
from deviceplugin.parsing.files import read_file
from deviceplugin.settings.table import Settings

SUFFIXES = (".json", ".yaml")  # runtimes read no others


class SpecFile(Struct, frozen=True):
    """A spec, or why its file cannot be read as one."""

    path: Path
    spec: Spec | None
    problem: str | None = None


def spec_paths(*folders: str | Path) -> list[Path]:
    paths = []
    for folder in dict.fromkeys(map(os.path.realpath, folders)):
        try:
            paths += [Path(folder, name) for name in sorted(os.listdir(folder)) if name.endswith(SUFFIXES)]
        except PermissionError:  # A user's `cdi generate` must still work. The doctor reports such a folder.
            continue
        except OSError as error:
            raise_unless_absent(error, folder)
    return paths


def static_folder(settings: Settings) -> Path:
    """Where this process finds the CDI folder that survives a reboot."""
    return HostEtc(settings).target(Path(settings.cdi_static_dir))


def installed_paths(settings: Settings) -> list[Path]:
    """In a runtime's order: for a device that two folders define, the later file wins."""
    return spec_paths(static_folder(settings), settings.cdi_dir)


def read_spec(path: Path) -> SpecFile:
    try:
        return _read(path, identity(path))
    except OSError as error:  # This can end while the file stays the same, so it is not cached.
        return SpecFile(path, None, describe(error))


@functools.lru_cache(maxsize=64)
def _read(path: Path, _identity: FileIdentity | None) -> SpecFile:
    try:
        return SpecFile(path, _decode(read_file(path, MAX_BYTES), str(path)))
    except msgspec.ValidationError as error:
        return SpecFile(path, None, f"{path} is not a CDI spec: {error}")
    except GpuplugError as error:
        return SpecFile(path, None, describe(error))


def _decode(data: bytes, origin: str) -> Spec:
    with contextlib.suppress(ValueError, msgspec.MsgspecError, RecursionError):
        if (spec := msgspec.json.decode(data, type=Spec)).is_ours:  # Our own specs need no lenient parsing.
            return spec
    from deviceplugin.parsing.structs import convert  # slow to import

    with contextlib.suppress(ValueError, msgspec.MsgspecError, RecursionError):
        return convert(msgspec.json.decode(data), Spec)  # JSON spares us the slow YAML parser.
    return convert(_without_file_modes(parse_document(data, origin)), Spec)


def _without_file_modes(value: Any) -> Any:
    """YAML has several spellings of an octal number, and the mode is read from the node itself anyway."""
    if isinstance(value, dict):
        return {key: _without_file_modes(item) for key, item in value.items() if key.lower() != "filemode"}
    return [_without_file_modes(item) for item in value] if isinstance(value, list) else value


def conflicts(spec: Spec, target: Path, others: list[Path]) -> list[str]:
    """The other files that define a name of `spec`. Runtimes would drop or shadow those devices."""
    names = {device.name for device in spec.devices}
    found = []
    for path in others:
        other = None if os.path.realpath(path) == os.path.realpath(target) else read_spec(path).spec
        if other and other.kind == spec.kind and (both := sorted(names & {d.name for d in other.devices})):
            found.append(f"{path} already defines {spec.kind}={both[0]}")
    return found
