"""Reads mig-parted's config file. One mistake refuses the whole file."""

from collections import Counter
from typing import Any

from deviceplugin.errors import BadInputError
from deviceplugin.maintenance.mig.layouts import NVIDIA_VENDOR
from deviceplugin.maintenance.mig.profiles import DeviceKind
from deviceplugin.model.mig import ConfigEntry, Layout, MigConfigs
from deviceplugin.parsing.documents import YAML_BOOLEANS, fields_of, parse_document, text_of, word_of
from deviceplugin.parsing.quantities import whole_number
from deviceplugin.parsing.text import one_line

_FILTER_FORM = 'write the PCI device and vendor as one number, such as "0x20B010DE" or "0x20B010DE:0x134F10DE"'


def parse_mig_configs(data: bytes, path: str) -> MigConfigs:
    """An empty file is refused: if a write has failed, a built-in name must not replace the file's own layout."""
    document = parse_document(data, path)
    if not document:
        raise BadInputError(f"{path} is empty", "write the configs, or `version: v1` alone for the built-in names")
    if isinstance(document, dict) and document.get("kind") == "ConfigMap":
        raise BadInputError(f"{path} is a ConfigMap", "give the file that it holds under `data`")
    top = fields_of(document, ("version", "mig-configs"), path)
    if not text_of(top, "version", path):
        raise BadInputError(f"{path} has no version", "add `version: v1`")
    word_of(top, "version", ("v1",), path)
    if "mig-configs" not in top:
        return {}
    named = top["mig-configs"]
    if not (isinstance(named, dict) and named):
        raise BadInputError(f"{path}: mig-configs must be a mapping of names", "indent at least one config below it")
    configs: MigConfigs = {}
    for name, entries in named.items():
        where = f"{path}: {one_line(name, 80)}"
        if name.strip() in configs:
            raise BadInputError(f"{where} is there twice", "rename one")
        if not (isinstance(entries, list) and entries):
            raise BadInputError(f"{where} must be a list of at least one entry", "start each with `- devices:`")
        configs[name.strip()] = tuple(_entry(entry, f"{where}[{number}]") for number, entry in enumerate(entries))
    return configs


def _entry(entry: Any, where: str) -> ConfigEntry:
    fields = fields_of(entry, ("device-filter", "devices", "mig-enabled", "mig-devices"), where)
    return ConfigEntry(
        indexes=_indexes(fields.get("devices"), where),
        filters=_filters(fields.get("device-filter"), where),
        layout=_layout(fields, where),
    )


def _indexes(value: Any, where: str) -> tuple[int, ...] | None:
    if isinstance(value, str) and value.strip().lower() == "all":
        return None
    allowed = "allowed: all, or a list of GPU indexes such as [0, 1]"
    if not isinstance(value, list):
        raise BadInputError(f"{where}: devices is {_shown(value)}", allowed)
    indexes = []
    for item in value:
        if (index := _count(item)) is None:
            raise BadInputError(f"{where}: devices has {item!r:.80}", allowed)
        indexes.append(index)
    return tuple(indexes)


def _filters(value: Any, where: str) -> tuple[tuple[int, int | None], ...]:
    if not value:
        return ()
    return tuple(_filter(item, where) for item in (value if isinstance(value, list) else [value]))


def _filter(item: Any, where: str) -> tuple[int, int | None]:
    """mig-parted lets a mistyped filter match no GPU, and reports success. Here it is an error."""
    parts = item.split(":") if isinstance(item, str) else []
    numbers = [number for number in map(_count, parts) if number is not None and number < 1 << 32]
    if len(parts) not in (1, 2) or len(numbers) != len(parts) or numbers[0] & 0xFFFF != NVIDIA_VENDOR:
        raise BadInputError(f"{where}: device-filter has {item!r:.80}", _FILTER_FORM)
    return numbers[0], numbers[1] if len(numbers) == 2 else None


def _layout(fields: dict[str, Any], where: str) -> Layout:
    word = text_of(fields, "mig-enabled", where).lower()
    if not word or word not in YAML_BOOLEANS:
        raise BadInputError(f"{where}: mig-enabled is {_shown(fields.get('mig-enabled'))}", "allowed: true or false")
    devices = fields.get("mig-devices")
    if not YAML_BOOLEANS[word]:
        if devices:
            raise BadInputError(f"{where} has mig-devices, but mig-enabled is false", "remove them, or set it to true")
        return Layout(enabled=False)
    if not isinstance(devices, dict):
        remedy = 'write a count for each profile, such as {"1g.5gb": 7}, or {} for no instance'
        raise BadInputError(f"{where}: mig-devices is {_shown(devices)}", remedy)
    return Layout(enabled=True, devices=_devices(devices, f"{where}: mig-devices"))


def _devices(counts: dict[str, Any], where: str) -> tuple[tuple[str, int], ...]:
    found = Counter[str]()
    for name, value in counts.items():
        if (kind := DeviceKind.parse(name.strip().lower())) is None:
            raise BadInputError(
                f"{where}: {name!r:.80} is not a profile", "write it as 1g.5gb, 1g.5gb+me or 1c.3g.20gb"
            )
        if (count := _count(value)) is None:
            raise BadInputError(f"{where}: the count of {kind} is {_shown(value)}", "allowed: a whole number from 0")
        if count:
            found[str(kind)] += count  # 3c.3g.20gb is another name for 3g.20gb
    if counts and not found:
        raise BadInputError(f"{where}: every count is 0", "write {} for no instance")
    return tuple(sorted(found.items()))


def _count(value: Any) -> int | None:
    number = whole_number(value) if isinstance(value, str) else None
    return number if number is not None and 0 <= number < 1 << 63 else None


def _shown(value: Any) -> str:
    return "missing" if value is None else f"{value!r:.80}"
