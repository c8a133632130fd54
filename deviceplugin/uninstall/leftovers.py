"""The files that gpuplug has made on a node. They are listed by name, so a folder's other files are never touched."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from csvdiscovery import Root
from deviceplugin.cdi.folders import read_spec
from deviceplugin.host.files import list_folder
from deviceplugin.kubelet.channel import listener_pid
from deviceplugin.model.claims import CLAIM_KIND, DRIVER
from deviceplugin.plugin.policy.answer import CDI_VENDOR
from deviceplugin.settings.table import Settings
from deviceplugin.state.paths import HOLD_KIND, Paths

# The ledger is last: without it, the others would pass for the traces of a lost one, and forbid another attempt.
_STATE = (
    *("claims.json", "claims.reserve", "releasing.json", "hold-env.json", "shapes.json", "mps.json"),
    *("events.jsonl", "journal.json", "node.key", "node.pub", "config-choice.json", "cleared.json"),
    *(f"{stem}{host}.json" for stem in ("gpus", "exclusions", "faults", "dra-faults") for host in ("", ".*")),
    "persistence",
    *("agent.lock", "dra.lock", "cleared.lock", "simulated", "owners.json"),
)
_RUN = (
    *("status.json", "stand-by", "members.json", "dry-runs.json", "nvml.lock", "nvml.close"),
    *("offers", "plugins", "dra", "mps", "allocations", "assignments.d", "forced", "dry-runs", "libraries"),
    *("releases", "stats.sock"),
)
_FOLDER_SETTINGS = (
    *("state_dir", "run_dir", "config_dir", "cdi_dir", "cdi_static_dir"),
    *("kubelet_socket", "pod_resources_socket", "kubelet_plugins_dir", "registrar_dir"),
)


def through_host_root(settings: Settings) -> Settings:
    """The same settings for a pod that mounts only the host's `/`, so that it makes no folder and can remove each."""
    if settings.host_root in ("", "/"):
        return settings
    root = Root(settings.host_root)

    def local(path: Path) -> Path:
        real = root.resolve(str(path))
        return Path(root.local(real)) if real else local(path.parent) / path.name

    given = {name: Path("/", getattr(settings, name)) for name in _FOLDER_SETTINGS if getattr(settings, name)}
    # `Paths` finds these two in /etc by itself, and follows the links of the files in them.
    in_etc = {name for name in ("config_dir", "cdi_static_dir") if given[name].is_relative_to("/etc")}
    moved = {name: str(local(path)) for name, path in given.items() if name not in in_etc}
    return replace(settings, host_etc=root.local("/etc"), **moved)


def plugin_specs(settings: Settings) -> list[Path]:
    return _specs(Path(settings.cdi_dir), f"{CDI_VENDOR}/")


def claim_specs(settings: Settings) -> list[Path]:
    return _specs(Path(settings.cdi_dir), CLAIM_KIND)


def leftovers(settings: Settings) -> list[Path]:
    """In the order of their removal. Assignments files and the specs of `cdi generate` are the admin's."""
    paths = Paths(settings)
    specs = [
        *plugin_specs(settings),
        *claim_specs(settings),
        *(spec for folder in (paths.specs, paths.fallback_specs) for spec in _specs(folder, HOLD_KIND)),
    ]
    own = [*_named(Path(settings.run_dir), _RUN), *_named(Path(settings.state_dir), _STATE)]
    metadata = list_folder(paths.device_metadata.parent, paths.device_metadata.name)
    return list(dict.fromkeys([*specs, *metadata, *_dead_sockets(settings), *own]))


def remove_leftovers(settings: Settings) -> None:
    for path in leftovers(settings):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    paths = Paths(settings)
    folders = *paths.hold_folders, paths.assignments.parent, Path(settings.state_dir), Path(settings.run_dir)
    for folder in (*map(paths.etc().entry, folders), Path(settings.kubelet_plugins_dir, DRIVER)):
        with contextlib.suppress(OSError):  # It is missing, read-only or a mount, or has somebody else's files.
            folder.rmdir()


def _specs(folder: Path, kind_prefix: str) -> list[Path]:
    """NVIDIA's plugin and DRA driver use the same names and kinds, so only our mark tells whose a spec is."""
    files = map(read_spec, list_folder(folder, "*.json"))
    return [file.path for file in files if file.spec and file.spec.is_ours and file.spec.kind.startswith(kind_prefix)]


def _named(folder: Path, names: tuple[str, ...]) -> Iterator[Path]:
    """Also the half-written and the damaged versions of each."""
    for name in names:
        for pattern in (f".{name}.*.tmp", f"{name}.unreadable-*", name):
            yield from list_folder(folder, pattern)


def _dead_sockets(settings: Settings) -> list[Path]:
    sockets = list_folder(Path(settings.plugin_dir), "gpuplug-*")
    if Paths(settings).dra_lock.exists():  # Otherwise, sockets with these names are of NVIDIA's driver.
        sockets += list_folder(Path(settings.kubelet_plugins_dir, DRIVER), "dra*.sock")
        sockets += list_folder(Path(settings.registrar_dir), f"{DRIVER}-*reg.sock")
    return [path for path in sockets if path.is_socket() and listener_pid(str(path)) is None]
