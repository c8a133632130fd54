"""Keeps the plugin's CDI specs true: each name stands for its own GPU's nodes as they are now, or is not defined."""

import contextlib
import errno
import functools
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from google.protobuf.message import DecodeError
from msgspec.structs import replace

from csvdiscovery.errors import CannotLookError
from deviceplugin.cdi.folders import conflicts, installed_paths, read_spec
from deviceplugin.cdi.hostmount import require_host_folder
from deviceplugin.cdi.nodes import drm_paths, has_fixed_nodes, has_known_nodes, is_numbered
from deviceplugin.cdi.render import NO_RUNTIME_INJECTION, Rendered, Style, finished, render
from deviceplugin.cdi.spec import Device, Edits, SpecError, encode
from deviceplugin.errors import describe
from deviceplugin.host import files
from deviceplugin.host.logs import ChangeLog
from deviceplugin.host.view import HostView
from deviceplugin.kubelet.api.deviceplugin_pb2 import ContainerAllocateResponse
from deviceplugin.kubelet.checkpoint import FILE_NAME, CheckpointError, read_checkpoint
from deviceplugin.model.atoms import Atom
from deviceplugin.model.inventory import CLASS_NODES, Inventory
from deviceplugin.model.owners import Owners
from deviceplugin.model.sharing import Shapes
from deviceplugin.plugin.policy.answer import CDI_VENDOR, class_device
from deviceplugin.plugin.policy.replay import Replayed, misdirected, pinned_indexes
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.shapes import wanted_shapes
from deviceplugin.state.ledger_client import other_plugins
from deviceplugin.state.paths import Paths

log = logging.getLogger(__name__)

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_CLASSES = ("gpu", *CLASS_NODES)
_BOOT_VARIABLE = "GPUPLUG_CDI_BOOT"  # annotations would need CDI 0.6.0

_OwnNodes = dict[str, set[str] | None]  # by name, the numbered nodes of its device; None where any will do


class PluginSpecs:
    def __init__(self, instance: str = "") -> None:
        self._instance = instance
        self._wishes: object = None
        self._warnings = ChangeLog(log)
        self._inputs: object = None
        self._defined: frozenset[str] = frozenset()
        self._defined_for: object = None

    @property
    def warnings(self) -> tuple[str, ...]:
        return self._warnings.current

    def sync(
        self, view: HostView, inventory: Inventory, settings: Settings, owners: Owners, shapes: Shapes | None = None
    ) -> frozenset[str]:
        """Writes and removes what is due. Returns the `class=name` of each device that a new answer can name."""
        answers = _replayed_answers(settings)
        shapes = wanted_shapes(inventory, settings)[0] if shapes is None else shapes
        wishes = view, inventory, settings, owners, shapes, answers
        # A shortage of descriptors or memory leaves a spec as true as it was, unless the GPUs or their owners change.
        gpus = inventory, settings, owners, shapes
        still_true = self._defined if gpus == self._defined_for else frozenset()
        try:
            # Taken before writing: afterwards, a deletion that follows our write at once would pass for our own work.
            folders = [(path, files.identity(path)) for path in installed_paths(settings)]
        except CannotLookError as error:
            self._warnings.log([_failure(error, settings)])
            self._inputs = None
            return still_true
        inputs: object = wishes, folders
        if inputs == self._inputs:
            return self._defined
        # Two plugins that each undid the other's writes would never stop. So the later write stands while both live.
        yielding, self._wishes = wishes == self._wishes and self._has_peer(settings), wishes
        inputs = None if yielding else inputs
        replayed = frozenset(name for answer in answers for name in answer.names)
        indexes = {index: key for _, key, index in _devices(inventory)}
        pinned = pinned_indexes(answers, indexes)
        keys = _gpu_keys(inventory, settings, owners, shapes, replayed, pinned)
        warnings: list[str] = []
        defined: set[str] = set()
        for name in _CLASSES:
            path = _path(name, settings)
            own_nodes = functools.partial(_own_nodes, view, inventory, keys) if name == "gpu" else None
            if yielding and (theirs := read_spec(path).spec) and theirs.is_ours:
                defined |= {f"{name}={device.name}" for device in theirs.devices}
                continue
            try:
                try:
                    if name == "gpu":
                        rendered = _gpu_spec(view, inventory, settings, keys)
                    else:
                        rendered = _class_spec(name, view, inventory, settings, replayed)
                    if _publish(path, rendered, view, settings):
                        inputs = None
                except SpecError as error:
                    warnings.append(f"no CDI spec for {name}, so it is not advertised: {error}")
                    _trim(path, view, settings, own_nodes)
                    continue
            except OSError as error:
                warnings.append(_failure(error, settings))
                inputs = self._wishes = None
                if error.errno in _SHORTAGES and still_true:
                    defined |= {device for device in still_true if device.startswith(f"{name}=")}
                    continue
                with contextlib.suppress(OSError):
                    _trim(path, view, settings, own_nodes)
                continue
            if rendered:
                warnings += rendered.warnings
                defined |= {f"{name}={device.name}" for device in rendered.spec.devices}
        defined -= {f"gpu={index}" for index, key in pinned.items() if key != indexes.get(index)}
        self._warnings.log([*warnings, *misdirected(answers, inventory)])
        self._inputs, self._defined, self._defined_for = inputs, frozenset(defined), gpus
        return self._defined

    def _has_peer(self, settings: Settings) -> bool:
        return bool(other_plugins(Paths(settings), self._instance))

    def drop_broken(self, view: HostView, settings: Settings) -> None:
        """For passes that serve nothing: removes what no container could start with, and an earlier boot's nodes."""
        self._inputs = self._wishes = self._defined_for = None
        try:
            for name in _CLASSES:
                _trim(_path(name, settings), view, settings, None)
        except OSError as error:
            self._warnings.log([_failure(error, settings)])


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
    try:
        return _checkpoint_answers(settings.plugin_dir, files.identity(Path(settings.plugin_dir, FILE_NAME)))
    except (CheckpointError, DecodeError):  # unknown: keep all that is there
        specs = (read_spec(_path(name, settings)).spec for name in _CLASSES)
        names = frozenset(f"{s.kind.rpartition('/')[2]}={d.name}" for s in specs if s for d in s.devices)
        return (Replayed(names=names),)


@functools.lru_cache(maxsize=1)
def _checkpoint_answers(plugin_dir: str, _identity: files.FileIdentity | None) -> tuple[Replayed, ...]:
    checkpoint = read_checkpoint(plugin_dir)
    answers = []
    for entry in (checkpoint and checkpoint.entries) or ():
        response = ContainerAllocateResponse.FromString(entry.response or b"")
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


def _devices(inventory: Inventory) -> Iterator[tuple[Atom, str, str]]:
    """Each GPU and MIG instance that a spec can define, with its ID and its index."""
    for gpu in filter(has_known_nodes, inventory.gpus):
        yield Atom(gpu.id), gpu.id, gpu.index
        yield from ((Atom(gpu.id, i.gi, i.ci), i.uuid, i.index) for i in gpu.instances)


def _gpu_keys(
    inventory: Inventory,
    settings: Settings,
    owners: Owners,
    shapes: Shapes,
    replayed: frozenset[str],
    pinned: dict[str, str | None],
) -> dict[str, str]:
    """The names to define, each with its GPU's ID or its MIG instance's UUID."""
    keys: dict[str, str] = {}
    advertised = {share.device for shape in shapes.values() for share in shape if settings.uses_cdi}
    for atom, key, index in _devices(inventory):
        own = (key, index) if pinned.get(index, key) == key else (key,)
        names = [name for name in own if f"gpu={name}" in replayed]
        names += [name for name, its_key in pinned.items() if its_key == key]
        if key in advertised:
            names.insert(0, index if settings.device_id_strategy == "index" and index in own else key)
        if owners.may_inject(atom):
            keys |= dict.fromkeys(names, key)
    return keys


def _own_nodes(view: HostView, inventory: Inventory, keys: dict[str, str]) -> _OwnNodes:
    nodes: _OwnNodes = {}
    for gpu in inventory.gpus:
        whole = {*filter(None, [gpu.node]), *drm_paths(view, gpu)}
        nodes[gpu.id] = None if has_fixed_nodes(gpu) else whole
        nodes |= {instance.uuid: {*whole, *instance.capability_nodes} for instance in gpu.instances}
    return {name: nodes[key] for name, key in keys.items()}


def _gpu_spec(view: HostView, inventory: Inventory, settings: Settings, keys: dict[str, str]) -> Rendered | None:
    if settings.uses_cdi and not any(map(has_known_nodes, inventory.gpus)):
        raise SpecError("; ".join(inventory.warnings) or "the driver answers for no GPU")
    if not keys:
        return None
    from deviceplugin.cdi.sources import find_requirements  # only with CDI: it would delay every start

    catalogue = find_requirements(view, inventory, settings)
    devices = {name: catalogue.devices[key] for name, key in keys.items() if key in catalogue.devices}
    skipped = [f"{key} is not advertised: {why}" for key, why in catalogue.unavailable.items() if key in keys.values()]
    if not devices:
        raise SpecError("; ".join(skipped))
    style = Style.choose(settings, inventory.toolkit)
    env = NO_RUNTIME_INJECTION, f"{_BOOT_VARIABLE}={view.boot_id()}"
    rendered = render(f"{CDI_VENDOR}/gpu", catalogue.common, devices, style, env)
    return Rendered(rendered.spec, (*catalogue.warnings, *skipped, *rendered.warnings))


def _class_spec(
    name: str, view: HostView, inventory: Inventory, settings: Settings, replayed: frozenset[str]
) -> Rendered | None:
    enabled = settings.uses_cdi and name in settings.enabled_classes
    if name in inventory.classes and (enabled or f"{name}={class_device(name)}" in replayed):
        from deviceplugin.cdi.generate import class_spec  # only with CDI: it would delay every start

        return class_spec(view, f"{CDI_VENDOR}/{name}", class_device(name), Style.choose(settings, inventory.toolkit))
    return None


def _publish(path: Path, rendered: Rendered | None, view: HostView, settings: Settings) -> bool:
    """Whether the file changed. One that NVIDIA's plugin left is replaced when we need its name, and never removed."""
    if rendered is None:
        existing = read_spec(path).spec
        if removed := bool(existing and existing.is_ours and files.remove(path)):
            log.info("removed the obsolete CDI spec %s", path)
        return removed
    require_host_folder(view, settings)
    for conflict in conflicts(rendered.spec, path, installed_paths(settings)):
        raise SpecError(f"{conflict}", "remove that file")
    if written := files.write_if_changed(path, encode(rendered.spec)):
        log.info("wrote %s: CDI %s, %d devices", path, rendered.spec.cdi_version, len(rendered.spec.devices))
    return written


def _trim(path: Path, view: HostView, settings: Settings, find_own_nodes: Callable[[], _OwnNodes] | None) -> None:
    """Where no new spec can be made, keeps what is still true of the earlier one, for containers that restart."""
    spec = read_spec(path).spec
    if not (spec and spec.is_ours):
        return
    others, own_nodes = installed_paths(settings), find_own_nodes() if find_own_nodes else None
    variables = dict(pair.partition("=")[::2] for pair in spec.container_edits.env)
    of_this_boot = variables.get(_BOOT_VARIABLE, view.boot_id()) == view.boot_id()

    def exists(edits: Edits) -> bool:
        # Numbers in a spec may be from before a module reload.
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
            ours = device.name in own_nodes and ((own := own_nodes[device.name]) is None or numbered <= own)
        return ours and exists(device.container_edits) and not conflicts(replace(spec, devices=(device,)), path, others)

    devices = tuple(filter(still_true, spec.devices)) if exists(spec.container_edits) else ()
    if devices == spec.devices:
        return
    log.info("%s: withdrawing %d devices that no longer hold", path, len(spec.devices) - len(devices))
    if devices:
        with contextlib.suppress(OSError):  # a full disk still lets a file be removed
            files.write_if_changed(path, encode(finished(replace(spec, devices=devices))))
            return
    files.remove(path)
