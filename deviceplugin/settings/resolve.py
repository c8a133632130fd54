"""Resolving the settings once: a flag wins over a variable, which wins over the config file, then the default."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.errors import BadInputError
from deviceplugin.settings.choice import chosen_file, stored_choice
from deviceplugin.settings.configfile import UNCHECKED_KEYS, ConfigFile, read_config_file
from deviceplugin.settings.sharing import SharingReader
from deviceplugin.settings.table import SETTINGS, Group, Setting, Settings

Flags = Mapping[str, Sequence[str]]  # what was typed for each setting, by its name in Settings


class Resolved(Struct, frozen=True):
    """The settings, and where each came from."""

    settings: Settings
    origins: dict[str, str]  # of the settings that are not defaults
    file: ConfigFile

    def lines(self) -> list[str]:
        return [
            f"{SETTINGS[name].name} = {as_text(getattr(self.settings, name))} (from {origin})"
            for name, origin in self.origins.items()
        ]


def as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def resolve(groups: Collection[Group], flags: Flags, environ: Mapping[str, str]) -> Resolved:
    """The settings of `groups`. All others keep their defaults."""
    # Which file counts cannot depend on the file.
    early_groups = [group for group in groups if group == "files"]
    without_file = Settings(**_values(early_groups, flags, environ, ConfigFile(), "")[0])
    path, file = _file_in_force(without_file, groups)
    try:
        resolved = _with_file(groups, flags, environ, file, path)
    except BadInputError as error:
        if not (without_file.config_choices and "labels" in groups):
            raise
        # The labeller's store starts empty, so this may be a default that its node does not use.
        return _with_file(groups, flags, environ, ConfigFile(error=str(error)), "")
    if without_file.config_choices and path:
        return replace(
            resolved, origins=resolved.origins | {"config_file": f"the choice in {without_file.config_choices}"}
        )
    return resolved


def _with_file(
    groups: Collection[Group], flags: Flags, environ: Mapping[str, str], file: ConfigFile, path: str
) -> Resolved:
    file = _without_unusable(file, path)
    values, origins = _values(groups, flags, environ, file, path)
    settings = replace(Settings(**values), config_file=path)
    if "plugin" not in groups:
        return Resolved(settings, origins, file)
    reader = SharingReader(file.values, path, per_device=settings.per_device_config)
    settings = replace(settings, sharing=reader.read())
    if settings.sharing.mode == "mps" and settings.mig_strategy == "mixed":
        raise BadInputError(f"sharing.mps in {path} cannot go with mig-strategy mixed", "use timeSlicing")
    file = replace(file, mistakes=(*file.mistakes, *reader.mistakes), notes=(*file.notes, *reader.notes))
    return Resolved(settings, origins, file)


def _file_in_force(without_file: Settings, groups: Collection[Group]) -> tuple[str, ConfigFile]:
    if not without_file.config_choices:
        return without_file.config_file, read_config_file(
            without_file.config_file
        ) if without_file.config_file else ConfigFile()
    try:
        path = chosen_file(without_file, stored_choice(without_file))
        return path, read_config_file(path) if path else ConfigFile()
    except BadInputError as error:
        if "plugin" in groups and "labels" not in groups:
            raise
        # The agent and the labeller have to run to store a better choice, and holds do not depend on the file.
        return "", ConfigFile(error=str(error))


def _without_unusable(file: ConfigFile, path: str) -> ConfigFile:
    """Where NVIDIA's plugin starts with any text, such as a relative path, one that we cannot use is left out."""
    values, notes = dict(file.values), list(file.notes)
    for setting in SETTINGS.values():
        raw = values.get(setting.key or "")
        if setting.key in UNCHECKED_KEYS and raw and isinstance(raw, str) and raw.isprintable():
            try:
                _parse(setting, raw, f"{setting.key} in {path}")
            except BadInputError as error:
                del values[setting.key]
                notes.append(f"{error.problem}, and is ignored; {error.remedy}")
    return replace(file, values=values, notes=tuple(notes))


def _values(
    groups: Collection[Group], flags: Flags, environ: Mapping[str, str], file: ConfigFile, path: str
) -> tuple[dict[str, Any], dict[str, str]]:
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for name, setting in SETTINGS.items():
        if not setting.is_for(groups):
            continue
        variable = next((variable for variable in setting.variables if variable in environ), None)
        if typed := flags.get(name):
            origins[name], raw = setting.flags[0], ",".join(typed) if setting.kind.many else typed[-1]
        elif variable:
            origins[name], raw = f"${variable}", environ[variable]
        elif setting.key in file.values:
            origins[name], raw = f"{setting.key} in {path}", file.values[setting.key]
        else:
            continue
        try:
            values[name] = _parse(setting, raw, origins[name])
        except BadInputError:
            if raw != "" or setting.key not in UNCHECKED_KEYS:
                raise
            del origins[name]  # For NVIDIA's plugin, an empty `mpsRoot` is the same as none.
    return values, origins


def _parse(setting: Setting, raw: Any, origin: str) -> Any:
    kind = setting.kind

    def refusal(verb: str, wrong: Any) -> BadInputError:
        return BadInputError(f"{setting.name} (from {origin}) {verb} {wrong!r:.200}", f"allowed: {kind.allowed}")

    def parsed(text: str) -> Any:
        try:
            return kind.parse(text.strip())
        except ValueError:
            raise refusal("is" if text == raw else "has", text) from None

    texts = raw if kind.many and isinstance(raw, list) else [raw]
    if not all(isinstance(text, str) for text in texts):
        raise refusal("is", raw)
    items = (item for text in texts for item in text.split(",") if item.strip())
    value = tuple(dict.fromkeys(map(parsed, items))) if kind.many else parsed(raw)
    if not (value or kind.may_be_empty):
        raise refusal("is", raw)
    return value
