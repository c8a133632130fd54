"""From the name of a config to the layout of each GPU, by mig-parted's rules."""

from collections.abc import Sequence

from deviceplugin.errors import BadInputError
from deviceplugin.maintenance.mig.profiles import most_that_fit, profiles_of, slices_of, unknown_profiles_error
from deviceplugin.model.inventory import Gpu
from deviceplugin.model.mig import ConfigEntry, Layout, MigConfigs
from deviceplugin.parsing.text import one_line

NVIDIA_VENDOR = 0x10DE

_MODES = {"all-disabled": Layout(enabled=False), "all-enabled": Layout(enabled=True)}
_BALANCED = "all-balanced"
_BALANCED_COUNTS = {7: {1: 2, 2: 1, 3: 1}, 4: {1: 2, 2: 1}}  # by the GPU's compute slices, and then the instance's
_MAX_LISTED = 700  # characters, so that the whole message fits into an Event


def wanted_layouts(name: str, configs: MigConfigs, gpus: Sequence[Gpu]) -> dict[str, Layout]:
    """By GPU id. A GPU that the config does not name is left out, so the result can be empty."""
    if name in configs:
        return _from_entries(configs[name], gpus)
    if name in _MODES:
        return {gpu.id: _MODES[name] for gpu in gpus if gpu.mig_capable}
    built_in = {gpu.id: _built_in_layouts(gpu) for gpu in gpus if gpu.mig_capable}
    found = {gpu_id: layouts[name] for gpu_id, layouts in built_in.items() if name in layouts}
    unlisted = [gpu for gpu in gpus if gpu.mig_capable and gpu.responds and not built_in[gpu.id]]
    if unlisted and name == _BALANCED:  # it is meant for every model, so leaving one out would be a false success
        raise unknown_profiles_error(unlisted[0])
    if found:
        return found
    # The built-in names come first, because they fit these GPUs, and a long list is cut.
    known = dict.fromkeys([*_MODES, *(one for layouts in built_in.values() for one in layouts), *configs])
    remedy = f"known here: {one_line(', '.join(known), _MAX_LISTED)}"
    if unlisted:
        remedy = f"{unknown_profiles_error(unlisted[0])}; {remedy}"
    raise BadInputError(f"no MIG config is named {name!r:.80}", remedy)


def _from_entries(entries: Sequence[ConfigEntry], gpus: Sequence[Gpu]) -> dict[str, Layout]:
    """A GPU without MIG is passed over, unless an entry turns MIG on for its very index. The planner refuses that."""
    layouts = {}
    for gpu in gpus:
        for entry in entries:
            is_demanded = entry.layout.enabled and entry.indexes is not None
            if _names(entry, gpu) and (gpu.mig_capable or is_demanded):
                layouts[gpu.id] = entry.layout
    return layouts


def _names(entry: ConfigEntry, gpu: Gpu) -> bool:
    if entry.indexes is not None and gpu.index not in map(str, entry.indexes):
        return False
    if not entry.filters:
        return True
    if gpu.attributes.pci_device_id is None:
        return False
    device = int(gpu.attributes.pci_device_id, 16) << 16 | NVIDIA_VENDOR
    return (device, None) in entry.filters or (device, gpu.attributes.pci_subsystem) in entry.filters


def _built_in_layouts(gpu: Gpu) -> dict[str, Layout]:
    """The names that depend on the GPU's profiles. A label cannot hold `+`, so they have `.` for it."""
    profiles = profiles_of(gpu)
    counts = {profile.name: most_that_fit(profile, profiles) for profile in profiles}
    layouts = {}
    # Of the plain profiles with the same compute slices, the last one wins: that which the GPU can have most of.
    by_count = sorted(profiles, key=lambda profile: counts[profile.name])
    plain = {slices_of(profile): profile.name for profile in by_count if profile.name.endswith("gb")}
    balanced = _BALANCED_COUNTS.get(max(plain, default=0))
    if balanced and balanced.keys() <= plain.keys():
        layouts[_BALANCED] = Layout(True, tuple((plain[slices], count) for slices, count in balanced.items()))
    for name, count in sorted(counts.items()):
        if count:
            layouts[f"all-{name.replace('+', '.')}"] = Layout(True, ((name, count),))
    return layouts
