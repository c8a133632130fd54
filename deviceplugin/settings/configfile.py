"""NVIDIA's `version: v1` config file, with our settings under `gpuplug:`."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from deviceplugin.errors import BadInputError, describe
from deviceplugin.parsing.documents import MAX_BYTES, match_key, nearest, parse_document
from deviceplugin.parsing.files import read_file
from deviceplugin.settings.table import SETTINGS

_MAX_VALUES = 10_000
_MAX_HINTS = 20  # looking for the likely place of an unknown key is slow
_SHARING = [
    f"sharing.{mode}.{key}"
    for mode in ("timeSlicing", "mps")
    for key in ("renameByDefault", "failRequestsGreaterThanOne", "resources")
]
_RENAMES = ["resources.gpus", "resources.mig"]
# The same file configures NVIDIA's labeller.
_LABELLER = ["flags.useNodeFeatureAPI", "flags.gfd.oneshot", "flags.gfd.sleepInterval"]
_LEAVES = ["version", *(s.key for s in SETTINGS.values() if s.key), *_SHARING, *_RENAMES, *_LABELLER]
_SECTIONS = sorted({".".join(key.split(".")[:n]) for key in _LEAVES for n in range(1, key.count(".") + 1)})


class ConfigFile(Struct, frozen=True):
    """A config file whose keys have been checked, but not yet its values."""

    values: dict[str, Any] = {}  # by dotted key, still text
    mistakes: tuple[str, ...] = ()  # unknown or misplaced keys
    notes: tuple[str, ...] = ()
    error: str = ""  # why the chosen file was ignored


def read_config_file(path: str) -> ConfigFile:
    try:
        document = parse_document(read_file(path, MAX_BYTES), path, _MAX_VALUES)
    except OSError as error:
        raise BadInputError(f"cannot read the config file {describe(error)}") from None
    values: dict[str, Any] = {}
    mistakes: list[str] = []
    for key, value in _flatten(document, "", path):
        if key in values:
            raise BadInputError(f"{path}: {key} is set twice", "keep one")
        if key not in _LEAVES:
            hint = _likely_place(key) if len(mistakes) < _MAX_HINTS else ""
            mistakes.append(f"{path}: unknown key {key}{hint}")
        elif value is not None:
            values[key] = value
    if str(values.get("version", "v1")).strip().lower() not in ("v1", ""):
        raise BadInputError(f"version in {path} is {values['version']!r:.80}", "allowed: v1")
    return ConfigFile(values, tuple(mistakes))


def _flatten(section: Any, prefix: str, path: str) -> Iterator[tuple[str, Any]]:
    if section is None:
        return
    if not isinstance(section, dict):
        raise BadInputError(f"{path}: {prefix.rstrip('.') or 'the file'} must be a mapping of `key: value` lines")
    for name, value in section.items():
        key = prefix + name.strip()
        if inner := match_key(key, _SECTIONS):
            yield from _flatten(value, f"{inner}.", path)
        else:
            yield match_key(key, _LEAVES) or key, value


def _likely_place(key: str) -> str:
    def last(dotted: str) -> str:
        return dotted.rpartition(".")[2]

    known = _LEAVES + _SECTIONS
    name = nearest(last(key), {last(candidate) for candidate in known})
    places = [candidate for candidate in known if last(candidate) == name]
    hint = f"it probably belongs at {' or '.join(places)}" if places else "see docs/reference/settings.md for the keys"
    return f"; {hint}"
