"""Writes the plugin's CDI specs, and keeps them true. `policy/cdi_names.py` decides which names they define.

A runtime gives a container whatever the spec lists under a name, and asks nobody. The driver numbers its device nodes
again at each boot or reload, so an old spec can hand out another pod's GPU. Hence the rule: **a name stands for the
device nodes that its own GPU has now, or it is not defined.** An undefined name only keeps a container from starting.

Replayed answers. The kubelet reuses a container's answer to Allocate at every restart, so a name stays defined for as
long as the checkpoint has it, even if the settings no longer use CDI. While the checkpoint cannot be trusted, any name
may be in use, so all that the specs define are kept. A GPU that has gone to another owner always loses its names.

Peers. During a rolling update two plugins write the same files, perhaps with different settings. If each undid the
other's writes they would never stop. So while a peer lives, a plugin writes only when its own inputs have changed, and
otherwise accepts the spec that it finds. What it writes names each GPU by both its UUID and its index.

Failures. When a new spec cannot be made or written, none of its devices is advertised, and the old spec is trimmed to
what is still true, so that running pods can restart. If even that cannot be written, the file is removed. The exception
is a shortage of descriptors or memory: it makes no spec less true, so nothing is withdrawn unless the GPUs, the
settings or the owners change meanwhile.
"""

import contextlib
import errno
import functools
import logging
import re
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from csvdiscovery.errors import CannotLookError
from deviceplugin.cdi.folders import conflicts, installed_paths, read_spec
from deviceplugin.cdi.hostmount import require_host_folder
from deviceplugin.cdi.nodes import drm_paths, has_fixed_nodes, has_known_nodes, is_numbered
from deviceplugin.cdi.render import NO_RUNTIME_INJECTION, Rendered, Style, render
from deviceplugin.cdi.spec import Device, Edits, SpecError, class_device, encode, finished
from deviceplugin.errors import describe
from deviceplugin.host import files
from deviceplugin.host.logs import ChangeLog
from deviceplugin.host.view import HostView
from deviceplugin.kubelet.checkpoint import CheckpointSnapshot, checkpoint_snapshot
from deviceplugin.model.inventory import CLASS_NODES, Inventory
from deviceplugin.model.owners import Owners
from deviceplugin.model.sharing import Shapes
from deviceplugin.plugin.policy.answer import CDI_VENDOR
from deviceplugin.plugin.policy.cdi_names import CdiNames, Replayed, cdi_names, misdirected
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.shapes import wanted_shapes
from deviceplugin.state.ledger_client import other_plugins
from deviceplugin.state.paths import Paths

log = logging.getLogger(__name__)

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_CLASSES = ("gpu", *CLASS_NODES)
_BOOT_VARIABLE = "GPUPLUG_CDI_BOOT"  # It is a variable, because annotations would need CDI 0.6.0.

_OwnNodes = dict[str, set[str] | None]  # by name, the numbered nodes of its device; None where any will do


class PluginSpecs:
    """The plugin's spec files: one for its GPUs, and one for each optional class such as GDS."""

    def __init__(self, instance: str = "") -> None:
        self._instance = instance
        self._warnings = ChangeLog(log)
        self._written_for: object = None  # the inputs of the last sync in which no write failed
        self._settled: object = None  # the inputs and files for which there is nothing left to do
        self._defined: frozenset[str] = frozenset()
        self._defined_for: object = None  # the state of the GPUs for which `_defined` is true

    @property
    def warnings(self) -> tuple[str, ...]:
        return self._warnings.current

    def sync(
        self, view: HostView, inventory: Inventory, settings: Settings, owners: Owners, shapes: Shapes | None = None
    ) -> frozenset[str]:
        """Writes and removes what is due. Returns the `class=name` of each device that a new answer can name."""
        answers = _replayed_answers(settings)
        shapes = wanted_shapes(inventory, settings)[0] if shapes is None else shapes
        gpu_state = inventory, settings, owners, shapes
        inputs = view, gpu_state, answers
        still_true = self._defined if gpu_state == self._defined_for else frozenset()
        try:
            # This comes before the writes. After them, a deletion that followed at once would look like our own work.
            on_disk = [(path, files.identity(path)) for path in installed_paths(settings)]
        except CannotLookError as error:
            self._warnings.log([_failure(error, settings)])
            self._settled = None
            return still_true
        if (inputs, on_disk) == self._settled:
            return self._defined
        has_peer = bool(other_plugins(Paths(settings), self._instance))
        defers_to_peer = has_peer and inputs == self._written_for
        self._written_for = inputs
        settled = not has_peer
        gpus = list(filter(has_known_nodes, inventory.gpus))
        names = cdi_names(gpus, settings, owners, shapes, answers, has_peer=has_peer)
        warnings: list[str] = []
        defined: set[str] = set()
        for name in _CLASSES:
            path = _path(name, settings)
            if defers_to_peer and (theirs := read_spec(path).spec) and theirs.is_ours:
                defined |= {f"{name}={device.name}" for device in theirs.devices}
                continue
            try:
                devices, changed = _sync_class(name, view, inventory, settings, names, warnings)
                defined |= {f"{name}={device.name}" for device in devices}
                settled = settled and not changed
            except OSError as error:
                warnings.append(_failure(error, settings))
                settled = False
                self._written_for = None
                if error.errno in _SHORTAGES and still_true:
                    defined |= {device for device in still_true if device.startswith(f"{name}=")}
                else:
                    with contextlib.suppress(OSError):
                        _trim(path, view, settings, _node_finder(name, view, inventory, names))
        self._warnings.log([*warnings, *misdirected(answers, inventory)])
        self._settled = (inputs, on_disk) if settled else None
        self._defined, self._defined_for = frozenset(defined - names.reserved), gpu_state
        return self._defined

    def drop_broken(self, view: HostView, settings: Settings) -> None:
        """Without an inventory, removes what no container could start with, and an earlier boot's device nodes."""
        self._settled = self._written_for = self._defined_for = None
        try:
            for name in _CLASSES:
                _trim(_path(name, settings), view, settings, None)
        except OSError as error:
            self._warnings.log([_failure(error, settings)])


def _sync_class(
    name: str, view: HostView, inventory: Inventory, settings: Settings, names: CdiNames, warnings: list[str]
) -> tuple[tuple[Device, ...], bool]:
    """Writes one class's spec, and adds to `warnings`. Returns its devices, and whether the file has changed."""
    path = _path(name, settings)
    try:
        if name == "gpu":
            rendered = _gpu_spec(view, inventory, settings, names.gpus)
        else:
            rendered = _class_spec(name, view, inventory, settings, names.replayed)
        changed = _publish(path, rendered, view, settings)
    except SpecError as error:
        warnings.append(f"no CDI spec for {name}, so it is not advertised: {error}")
        _trim(path, view, settings, _node_finder(name, view, inventory, names))
        return (), False
    warnings += rendered.warnings if rendered else ()
    return rendered.spec.devices if rendered else (), changed


def _node_finder(name: str, view: HostView, inventory: Inventory, names: CdiNames) -> Callable[[], _OwnNodes] | None:
    """Only GPUs have device nodes of their own. Finding those is costly, so `_trim` does it only if it has to."""
    return functools.partial(_own_nodes, view, inventory, names.gpus) if name == "gpu" else None


def _failure(error: OSError, settings: Settings) -> str:
    if isinstance(error, CannotLookError) or error.errno in _SHORTAGES:
        return f"cannot check the CDI specs: {describe(error)}"
    if error.errno == errno.ENOSPC:
        return f"cannot write {describe(error)}; make room on the file system of {settings.cdi_dir}"
    return f"cannot write {describe(error)}; mount the host's {settings.cdi_dir} writable"


def _path(name: str, settings: Settings) -> Path:
    return Path(settings.cdi_dir, f"{CDI_VENDOR}-{name}.json")


def _replayed_answers(settings: Settings) -> tuple[Replayed, ...]:
    """What the kubelet may ask a runtime for again, whatever the settings are now."""
    answers = _checkpoint_answers(checkpoint_snapshot(settings.plugin_dir, cached=True))
    if answers is not None:
        return answers
    specs = (read_spec(_path(name, settings)).spec for name in _CLASSES)
    names = (f"{spec.kind.rpartition('/')[2]}={device.name}" for spec in specs if spec for device in spec.devices)
    return (Replayed(names=frozenset(names)),)


@functools.lru_cache(maxsize=1)
def _checkpoint_answers(checkpoint: CheckpointSnapshot) -> tuple[Replayed, ...] | None:
    """None if they are unknown. A missing checkpoint has no answers, because the kubelet then has none to replay."""
    if checkpoint.error:
        return None
    answers = []
    for entry in checkpoint.entries:
        if (response := entry.allocate_response) is None:
            return None
        text = ",".join([*(device.name for device in response.cdi_devices), *response.annotations.values()])
        visible = response.envs.get("NVIDIA_VISIBLE_DEVICES", "").split(",")
        visible += [mount.container_path.removeprefix(f"{visible[0]}/") for mount in response.mounts]  # volume-mounts
        answer = Replayed(
            entry.pod_uid,
            frozenset(device_id.partition("::")[0] for device_id in entry.ids),
            frozenset(re.findall(rf"{re.escape(CDI_VENDOR)}/([^,]+)", text)),
            frozenset(visible),
            frozenset(device.container_path for device in response.devices),
        )
        answers.append(answer)
    return tuple(answers)


def _own_nodes(view: HostView, inventory: Inventory, names: dict[str, str]) -> _OwnNodes:
    nodes: _OwnNodes = {}
    for gpu in inventory.gpus:
        whole = drm_paths(view, gpu) | ({gpu.node} if gpu.node else set())
        nodes[gpu.id] = None if has_fixed_nodes(gpu) else whole
        nodes |= {instance.uuid: {*whole, *instance.capability_nodes} for instance in gpu.instances}
    return {name: nodes[key] for name, key in names.items()}


def _gpu_spec(view: HostView, inventory: Inventory, settings: Settings, names: dict[str, str]) -> Rendered | None:
    if settings.uses_cdi and not any(map(has_known_nodes, inventory.gpus)):
        raise SpecError("; ".join(inventory.warnings) or "the driver answers for no GPU")
    if not names:
        return None
    from deviceplugin.cdi.sources import find_requirements  # only with CDI: it would delay every start

    host = find_requirements(view, inventory, settings)
    devices = {name: host.devices[key] for name, key in names.items() if key in host.devices}
    skipped = [f"{key} is not advertised: {why}" for key, why in host.unavailable.items() if key in names.values()]
    if not devices:
        raise SpecError("; ".join(skipped))
    style = Style.choose(settings, inventory.toolkit)
    env = NO_RUNTIME_INJECTION, f"{_BOOT_VARIABLE}={view.boot_id()}"
    rendered = render(f"{CDI_VENDOR}/gpu", host.common, devices, style, env)
    return Rendered(rendered.spec, (*host.warnings, *skipped, *rendered.warnings))


def _class_spec(
    name: str, view: HostView, inventory: Inventory, settings: Settings, replayed: frozenset[str]
) -> Rendered | None:
    enabled = settings.uses_cdi and name in settings.enabled_classes
    if name in inventory.classes and (enabled or f"{name}={class_device(name)}" in replayed):
        from deviceplugin.cdi.generate import class_spec  # only with CDI: it would delay every start

        return class_spec(view, f"{CDI_VENDOR}/{name}", Style.choose(settings, inventory.toolkit))
    return None


def _publish(path: Path, rendered: Rendered | None, view: HostView, settings: Settings) -> bool:
    """Whether the file changed. One that NVIDIA's plugin left is replaced when we need its name, and never removed."""
    if rendered is None:
        existing = read_spec(path).spec
        if removed := bool(existing and existing.is_ours and files.remove(path)):
            log.info("removed the obsolete CDI spec %s", path)
        return removed
    require_host_folder(view, settings)
    if found := conflicts(rendered.spec, path, installed_paths(settings)):
        raise SpecError(found[0], "remove that file")
    if written := files.write_if_changed(path, encode(rendered.spec)):
        log.info("wrote %s: CDI %s, %d devices", path, rendered.spec.cdi_version, len(rendered.spec.devices))
    return written


def _trim(path: Path, view: HostView, settings: Settings, find_own_nodes: Callable[[], _OwnNodes] | None) -> None:
    """Where no new spec can be made, keeps what is still true of the earlier one, for containers that restart."""
    spec = read_spec(path).spec
    if not (spec and spec.is_ours):
        return
    others = installed_paths(settings)
    own_nodes = find_own_nodes() if find_own_nodes else None
    boots = [pair for pair in spec.container_edits.env if pair.startswith(f"{_BOOT_VARIABLE}=")]
    of_this_boot = not boots or f"{_BOOT_VARIABLE}={view.boot_id()}" in boots

    def exists(edits: Edits) -> bool:
        # A device node with a major number counts as gone, because a module reload may have changed that number.
        return not view.driver_visible or (
            all(n.major is None and view.has_real_path(n.host_path or n.path, node=True) for n in edits.device_nodes)
            and all(view.has_real_path(mount.host_path) for mount in edits.mounts)
            and all(view.has_host_path(hook.path) for hook in edits.hooks)
        )

    def still_true(device: Device) -> bool:
        numbered = {node.path for node in device.container_edits.device_nodes if is_numbered(node.path)}
        if own_nodes is None:
            ours = of_this_boot or not numbered
        else:
            own = own_nodes.get(device.name)
            ours = device.name in own_nodes and (own is None or numbered <= own)
        return ours and exists(device.container_edits) and not conflicts(replace(spec, devices=(device,)), path, others)

    devices = tuple(filter(still_true, spec.devices)) if exists(spec.container_edits) else ()
    if devices == spec.devices:
        return
    log.info("%s: withdrawing %d devices that are no longer true", path, len(spec.devices) - len(devices))
    if devices:
        with contextlib.suppress(OSError):  # A full disk still lets the file be removed.
            files.write_if_changed(path, encode(finished(replace(spec, devices=devices))))
            return
    files.remove(path)
