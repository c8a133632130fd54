"""NVIDIA's `version: v1` config file, with our settings under `gpuplug:`.

A file that NVIDIA's plugin serves must give the same resources here. So where that plugin passes over something
doubtful, we do the same and warn. What is under `gpuplug:` means nothing to it, and stays strict.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from deviceplugin.errors import BadInputError, describe
from deviceplugin.parsing.documents import MAX_BYTES, match_key, nearest
from deviceplugin.parsing.files import read_file
from deviceplugin.parsing.quantities import whole_number
from deviceplugin.settings.table import SETTINGS

_MAX_VALUES = 10_000
_MAX_HINTS = 20  # looking for the likely place of an unknown key is slow
_OURS = "gpuplug"
_BLOCKS = ("sharing.timeSlicing", "sharing.mps")
_SHARING = [
    f"{block}.{key}" for block in _BLOCKS for key in ("renameByDefault", "failRequestsGreaterThanOne", "resources")
]
_RENAMES = ["resources.gpus", "resources.mig"]
# The same file configures NVIDIA's labeller.
_LABELLER = ["flags.useNodeFeatureAPI", "flags.gfd.oneshot", "flags.gfd.sleepInterval"]
_LEAVES = ["version", *(s.key for s in SETTINGS.values() if s.key), *_SHARING, *_RENAMES, *_LABELLER]
_SECTIONS = sorted({".".join(key.split(".")[:n]) for key in _LEAVES for n in range(1, key.count(".") + 1)})
# NVIDIA's plugin starts with any text in these.
UNCHECKED_KEYS = (
    "flags.mpsRoot",
    "flags.nvidiaDriverRoot",
    "flags.nvidiaDevRoot",
    "flags.plugin.cdiAnnotationPrefix",
    "flags.plugin.nvidiaCTKPath",
    "flags.gfd.outputFile",
    "flags.gfd.machineTypeFile",
)


class ConfigFile(Struct, frozen=True):
    """A config file whose keys have been checked, but not yet its values."""

    values: dict[str, Any] = {}  # by dotted key, still text
    mistakes: tuple[str, ...] = ()  # unknown or misplaced keys
    notes: tuple[str, ...] = ()  # what is ignored, or may not mean what its author thinks
    error: str = ""  # why the chosen file was ignored


def read_config_file(path: str) -> ConfigFile:
    from deviceplugin.parsing.go_yaml import parse_like_go  # slow to import, and most starts read no file

    try:
        document, notes = parse_like_go(read_file(path, MAX_BYTES), path, _MAX_VALUES, strict_key=_OURS)
    except OSError as error:
        raise BadInputError(f"cannot read the config file {describe(error)}") from None
    found: dict[str, Any] = {}
    mistakes: list[str] = []
    for key, spelling, value in _flatten(document, "", path):
        if key is None:
            hint = _likely_place(spelling) if len(mistakes) < _MAX_HINTS else ""
            mistakes.append(f"{path}: unknown key {spelling}{hint}")
            continue
        if key in found and key.startswith(f"{_OURS}."):
            raise BadInputError(f"{path}: {key} is set twice", "keep one")
        if key in found:
            notes.append(f"{path}: {key} is set twice; as in NVIDIA's plugin, {spelling} counts")
        elif key in _SHARING and key != spelling:
            notes.append(f"{path}: {spelling} is read as {key}, though NVIDIA's plugin would ignore that spelling")
        found[key] = value
    values = {key: value for key, value in found.items() if value is not None}
    if str(values.get("version", "v1")).strip().lower() not in ("v1", ""):
        raise BadInputError(f"version in {path} is {values['version']!r:.80}", "allowed: v1")
    if values.get("flags.plugin.deviceListStrategy") == []:
        del values["flags.plugin.deviceListStrategy"]
        notes.append(f"{path}: flags.plugin.deviceListStrategy is ignored, because with none no pod would get a GPU")
    if isinstance(channels := values.get("imex.channelIDs"), list):
        values["imex.channelIDs"] = [_channel(item) for item in channels]
    return ConfigFile(values, tuple(mistakes), tuple(notes))


def _channel(item: Any) -> Any:
    """Go reads a null in a list of numbers as 0."""
    is_zero = item is None or (isinstance(item, str) and whole_number(item) == 0)
    return "0" if is_zero else item


def _flatten(section: Any, prefix: str, path: str) -> Iterator[tuple[str | None, str, Any]]:
    """Each leaf's known key or None, its own spelling, and its value. Of two for one key, the later one counts."""
    if section is None:
        return
    if not isinstance(section, dict):
        raise BadInputError(f"{path}: {prefix.rstrip('.') or 'the file'} must be a mapping of `key: value` lines")
    # Go sorts the keys and takes any letter case, except in a sharing block, where it takes only the exact one.
    for name in sorted(section, key=lambda name: (prefix + name in _SHARING, name)):
        spelling = prefix + name
        # To NVIDIA's plugin, a key with a dot or a space in it is just unknown.
        if not (name.isalnum() or spelling.strip(" ").lower().startswith(_OURS)):
            yield None, spelling, None
        elif inner := match_key(spelling, _SECTIONS):
            yield from _flatten(section[name], f"{inner}.", path)
        else:
            yield match_key(spelling, _LEAVES), spelling, section[name]


def _likely_place(key: str) -> str:
    def last(dotted: str) -> str:
        return dotted.rpartition(".")[2]

    known = _LEAVES + _SECTIONS
    if "\N{NO-BREAK SPACE}" in key:
        return "; replace the no-break spaces with plain ones"
    if match_key(key, known):
        return "; write each part of it on a level of its own, with no dot or space"
    name = nearest(last(key), {last(candidate) for candidate in known})
    places = [candidate for candidate in known if last(candidate) == name]
    hint = f"it probably belongs at {' or '.join(places)}" if places else "see docs/reference/settings.md for the keys"
    return f"; {hint}"
