"""Writes an allocation's CDI spec, env file and grant file.

A spec names device nodes, and a node's number can pass to another GPU. So a spec that cannot be made true is
*withdrawn*: it keeps its annotations, from which a lost ledger is rebuilt, and loses its devices.

No agent runs early in a boot, and a container that was created long ago can start at any time. So the spec also mounts
an empty *grant file* from the run folder, whose name stands for the bind and its nodes. After a reboot, a release or a
change of the nodes that file is gone, and the runtime refuses to start the container. Inside the container, the mount
tells whose it is.

A spec belongs in the static CDI folder, because Docker looks for it there early in a boot. Where that is read-only, it
goes to the folder that a reboot empties. A hold has one spec, but both folders are searched and cleared.
"""

import hashlib
from collections.abc import Collection
from pathlib import Path

import msgspec
from msgspec.structs import replace

from deviceplugin.agent.ledger_file import public_allocation
from deviceplugin.cdi.folders import read_spec
from deviceplugin.cdi.render import Style, render
from deviceplugin.cdi.requirements import HostRequirements, Requirements, merged
from deviceplugin.cdi.sources import find_requirements
from deviceplugin.cdi.spec import MARK, Device, Edits, Mount, Spec, SpecError, encode, finished
from deviceplugin.gpu.scanner import Scan
from deviceplugin.host import files
from deviceplugin.model.assignments import BIND_VARIABLE, OWN_VARIABLES
from deviceplugin.model.atoms import Atom
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.ledger import Allocation
from deviceplugin.model.limits import SLICE_VARIABLE
from deviceplugin.model.sharing import MpsStatus
from deviceplugin.model.workload import GRANTS_FOLDER
from deviceplugin.sharing.mps_files import mps_status
from deviceplugin.state.paths import HOLD_KIND, Paths

HOLD_CDI_VERSION = "0.6.0"  # the first with annotations
_PREFIX = "gpuplug.dev/"
_GRANT_OPTIONS = ("ro", "nosuid", "nodev", "noexec", "bind")


def _mps_gpu(allocation: Allocation, mps: MpsStatus) -> str | None:
    """A process reaches one daemon, so only slots of one GPU can use MPS."""
    gpus = {held.gpu for held in allocation.parsed}
    only_slots = all(held.slot is not None for held in allocation.parsed)
    return gpus.pop() if only_slots and len(gpus) == 1 and gpus <= mps.pipes.keys() else None


def _hold_variables(allocation: Allocation) -> dict[str, str]:
    bind = {BIND_VARIABLE: allocation.binds[-1]} if allocation.binds else {}
    return bind | ({SLICE_VARIABLE: allocation.slice} if allocation.slice else {})


def grant_files(folder: Path, allocation_id: str) -> list[Path]:
    return files.list_folder(folder, f"{allocation_id}@*.grant")


def env_text(allocation: Allocation, mps: MpsStatus) -> bytes:
    visible = ",".join(allocation.visible)
    values = allocation.id, allocation.assignment.reservation, visible, visible
    variables = dict(zip(OWN_VARIABLES, values, strict=True)) | _hold_variables(allocation)
    if (gpu_id := _mps_gpu(allocation, mps)) and gpu_id in mps.running:
        variables["CUDA_MPS_PIPE_DIRECTORY"] = mps.pipes[gpu_id]
    return "".join(f"{key}={value}\n" for key, value in (variables | allocation.assignment.env).items()).encode()


def _exists(path: Path) -> bool:
    """Raises where that is unknown, since a spec that is overlooked would go on granting."""
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


class HoldFiles:
    """Writes, checks and removes the holds' files. It keeps each rendered spec until the next scan."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._requirements: tuple[Scan, HostRequirements] | None = None
        self._grants_on_host = paths.env_files  # The helper changes `paths.env_files` while it writes.
        self._specs: dict[str, tuple[Allocation, Spec, bytes]] = {}
        # The cache of `read_spec` is too small for a node with many holds.
        self._described: dict[tuple[Path, files.FileIdentity | None], Allocation | None] = {}

    def described(self) -> dict[str, Allocation]:
        """The allocations in the specs' annotations, from which a lost ledger is rebuilt."""
        known = self._described
        patterns = self._paths.spec_places("*")
        listed = [path for pattern in patterns for path in files.list_folder(pattern.parent, pattern.name)]
        versions = [(path, files.identity(path)) for path in listed]
        self._described = {version: known.get(version) or self._describe(version[0]) for version in versions}
        return {allocation.id: allocation for allocation in self._described.values() if allocation}

    def _describe(self, path: Path) -> Allocation | None:
        spec = read_spec(path).spec
        if spec is None or spec.kind != HOLD_KIND:
            return None
        try:
            allocation = msgspec.json.decode((spec.annotations or {})[f"{_PREFIX}allocation"], type=Allocation)
        except (KeyError, ValueError, msgspec.MsgspecError, RecursionError):
            return None
        return allocation if path in self._paths.spec_places(allocation.id) else None

    def present(self, known: set[str]) -> frozenset[str]:
        """The holds that have any file. Specs are looked for only under the `known` ids."""
        with_env = {path.stem for path in files.list_folder(self._paths.env_files, "*.env")}
        with_env |= {path.name.partition("@")[0] for path in grant_files(self._paths.env_files, "*")}
        return frozenset(with_env | {key for key in known if self._existing_specs(key)})

    def is_current(self, allocation: Allocation, scan: Scan) -> bool:
        try:
            spec, data = self._spec(allocation, scan)
        except SpecError:
            return False
        path = self._place(allocation.id)
        return (
            files.has_content(path, data)
            and all(other == path or self._is_foreign(other) for other in self._existing_specs(allocation.id))
            and files.has_content(self._paths.env_file(allocation.id), env_text(allocation, mps_status(scan.settings)))
            # A current spec means that the hold has no older grant file, because `write` removes those first.
            and all(map(files.identity, self._grants_of(spec)))
        )

    def write(self, allocation: Allocation, scan: Scan) -> None:
        path, env_file = self._place(allocation.id), self._paths.env_file(allocation.id)
        mps = mps_status(scan.settings)
        if allocation.state != "bound" and _mps_gpu(allocation, mps) not in (None, *mps.running):
            raise SpecError("its GPU's MPS daemon has not started yet")  # A workload reads its env file only once.
        try:
            if self._is_foreign(path):
                raise SpecError(f"{path} is another spec, and is left alone", "remove it, or choose another id")
            spec, data = self._spec(allocation, scan)
        except SpecError:
            self.withdraw(allocation.id)
            if allocation.state == "bound":  # Its env file names UUIDs, and so stays true.
                files.write_if_changed(env_file, env_text(allocation, mps))
            raise
        grants = self._grants_of(spec)
        self._remove_grants(allocation.id, but=grants)
        files.write_if_changed(path, data)
        self._remove_specs(allocation.id, but=path)
        for grant in grants:
            files.write_if_changed(grant, b"")
        files.write_if_changed(env_file, env_text(allocation, mps))

    def withdraw(self, allocation_id: str) -> None:
        """The grant file goes first, since removing needs no room on a disk."""
        self._remove_grants(allocation_id)
        for path in self._existing_specs(allocation_id):
            if described := self._describe(path):
                files.write_if_changed(path, encode(_withdrawn(described)))

    def remove(self, allocation_id: str) -> None:
        self._remove_grants(allocation_id)
        self._remove_specs(allocation_id)
        files.remove(self._paths.env_file(allocation_id))
        self._specs.pop(allocation_id, None)

    def _place(self, allocation_id: str) -> Path:
        """A spec in the static folder is never shadowed by another, because it would grant again after a reboot."""
        places = self._paths.spec_places(allocation_id)
        return places[0] if _exists(places[0]) or not files.is_read_only(places[0].parent) else places[-1]

    def _existing_specs(self, allocation_id: str) -> list[Path]:
        """Each file once, although one folder can have both names, as when /etc/cdi is a link to /run/cdi."""
        existing = [path for path in self._paths.spec_places(allocation_id) if _exists(path)]
        is_one_folder = len(existing) > 1 and existing[0].parent.samefile(existing[1].parent)
        return existing[:1] if is_one_folder else existing

    def _remove_specs(self, allocation_id: str, but: Path | None = None) -> None:
        for path in self._existing_specs(allocation_id):
            if path != but and not self._is_foreign(path):
                files.remove(path)

    def _grants_of(self, spec: Spec) -> list[Path]:
        mounts = (mount for mount in spec.container_edits.mounts if mount.container_path.startswith(GRANTS_FOLDER))
        return [self._paths.env_files / Path(mount.host_path).name for mount in mounts]

    def _remove_grants(self, allocation_id: str, but: Collection[Path] = ()) -> None:
        for path in grant_files(self._paths.env_files, allocation_id):
            if path not in but:
                files.remove(path)

    def _is_foreign(self, path: Path) -> bool:
        spec = read_spec(path).spec
        return spec is not None and spec.kind != HOLD_KIND

    def _spec(self, allocation: Allocation, scan: Scan) -> tuple[Spec, bytes]:
        if allocation.assignment.action:  # Maintenance grants nothing, and so needs no driver.
            spec = _withdrawn(replace(allocation, state="bound"))
            return spec, encode(spec)
        if scan.inventory is None:
            raise SpecError(str(scan.problem))
        if self._requirements is None or self._requirements[0] is not scan:
            self._requirements = scan, find_requirements(scan.view, scan.inventory, scan.settings)
            self._specs.clear()
        allocation = replace(allocation, state="bound")
        if allocation.id not in self._specs or self._specs[allocation.id][0] != allocation:
            host = self._requirements[1]
            if any(_is_gone(held.gpu, host, scan.inventory) for held in allocation.parsed):
                spec = _withdrawn(allocation)
            else:
                style = Style.choose(scan.settings, scan.inventory.toolkit, HOLD_CDI_VERSION)
                spec = _render(allocation, host, scan.inventory, style)
                spec = _with_grant(spec, allocation, self._grants_on_host)
            self._specs[allocation.id] = allocation, spec, encode(spec)
        return self._specs[allocation.id][1:]


def _is_gone(gpu_id: str, host: HostRequirements, inventory: Inventory) -> bool:
    """A broken GPU is still granted, for its repair, while it has a device node that no other GPU has taken."""
    gpu = inventory.gpu(gpu_id)
    if gpu is None or gpu.responds:
        return gpu is None
    return gpu_id not in host.devices or any(other.responds and other.node == gpu.node for other in inventory.gpus)


def _requirements_of(held: Atom, host: HostRequirements, inventory: Inventory) -> Requirements:
    gpu = inventory.gpu(held.gpu)
    parts = [i.uuid for i in gpu.instances if Atom(gpu.id, i.gi, i.ci).overlaps(held)] if gpu else []
    keys = [held.gpu, *parts] if held.gi is None else parts
    for key in keys or [str(held)]:
        if key not in host.devices:
            raise SpecError(host.unavailable.get(key, f"the driver does not show {held}"))
    return merged(host.devices[key] for key in keys)


def _render(allocation: Allocation, host: HostRequirements, inventory: Inventory, style: Style) -> Spec:
    atoms = {str(held).replace("/", "-"): held for held in allocation.parsed}
    devices = {name: _requirements_of(held, host, inventory) for name, held in atoms.items()}
    devices[allocation.id] = merged(devices.values())
    variables = {"GPUPLUG_ALLOCATION_ID": allocation.id, "NVIDIA_VISIBLE_DEVICES": ",".join(allocation.visible)}
    env = tuple(map("=".join, (variables | _hold_variables(allocation)).items()))
    spec = render(HOLD_KIND, host.common, devices, style, env).spec
    real_ids = {name: str(held) for name, held in atoms.items()} | {allocation.id: ",".join(allocation.atoms)}
    described = replace(
        spec,
        cdi_version=style.cap,
        annotations=_annotations(allocation),
        devices=tuple(replace(d, annotations={f"{_PREFIX}device-id": real_ids[d.name]}) for d in spec.devices),
    )
    return finished(described)


def _with_grant(spec: Spec, allocation: Allocation, folder: Path) -> Spec:
    # A binding to a kubelet plugin has no bind ID, and neither has a hold that an earlier release bound.
    bind = allocation.binds[-1] if allocation.binds else "unnamed"
    nodes = sorted({node.path for device in spec.devices for node in device.container_edits.device_nodes})
    digest = hashlib.sha256(repr((bind, allocation.atoms, nodes)).encode()).hexdigest()[:12]
    grant = Mount(str(folder / f"{allocation.id}@{digest}.grant"), f"{GRANTS_FOLDER}/{bind}", _GRANT_OPTIONS)
    return replace(spec, container_edits=replace(spec.container_edits, mounts=(*spec.container_edits.mounts, grant)))


def _withdrawn(allocation: Allocation) -> Spec:
    """CDI requires a device with an edit. No id has a colon, so no container asks for this device."""
    device = Device(f"{allocation.id}:withdrawn", Edits(env=("NVIDIA_VISIBLE_DEVICES=void",)))
    return Spec(HOLD_CDI_VERSION, HOLD_KIND, (device,), Edits(env=(MARK,)), _annotations(allocation))


def _annotations(allocation: Allocation) -> dict[str, str]:
    annotations = {
        "allocation-id": allocation.id,
        "reservation-id": allocation.assignment.reservation,
        "generation": allocation.assignment.generation,
        "allocation": msgspec.json.encode(public_allocation(allocation)).decode(),
    }
    if allocation.slice:
        annotations["cgroup-parent"] = allocation.slice
    return {_PREFIX + key: value for key, value in annotations.items()}
