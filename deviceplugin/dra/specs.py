"""One CDI spec for each prepared claim. It defines only the devices whose nodes are known now.

The device metadata files that a spec mounts are written before it and removed after it, so that no kill leaves a spec
whose mount has no file.
"""

import functools
import posixpath
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from deviceplugin.cdi.folders import read_spec
from deviceplugin.cdi.hostmount import require_host_folder
from deviceplugin.cdi.lookup import node_at
from deviceplugin.cdi.nodes import has_known_nodes
from deviceplugin.cdi.render import NO_RUNTIME_INJECTION, Style, render
from deviceplugin.cdi.requirements import File, HostRequirements, Requirements, merged
from deviceplugin.cdi.sources import find_requirements
from deviceplugin.cdi.spec import SpecError, allows, encode
from deviceplugin.dra.metadata import MetadataFiles
from deviceplugin.dra.policy.preparation import mps_folder
from deviceplugin.errors import GpuplugError
from deviceplugin.gpu import vfio
from deviceplugin.gpu.scanner import Scan
from deviceplugin.host import files
from deviceplugin.host.view import HostView
from deviceplugin.model.claims import CLAIM_KIND, PreparedClaim, PreparedDevice, cdi_name, claim_spec_name
from deviceplugin.model.inventory import Inventory
from deviceplugin.settings.table import Settings


@functools.lru_cache(maxsize=1)
def host_requirements(scan: Scan) -> HostRequirements:
    """What containers need for the scan's GPUs. If that cannot be found, each GPU is unavailable with the reason."""
    if scan.inventory is None:
        return HostRequirements(Requirements(), {})
    try:
        return find_requirements(scan.view, scan.inventory, scan.settings)
    except SpecError as error:
        unavailable = {gpu.id: f"no CDI spec can be made: {error}" for gpu in scan.inventory.gpus}
        return HostRequirements(Requirements(), {}, unavailable)


@functools.lru_cache(maxsize=1)
def specs_error(scan: Scan) -> str | None:
    """Why no claim can have a spec on this node, whatever its devices."""
    try:
        _style(scan)
    except SpecError as error:
        return str(error)
    return None


@functools.lru_cache(maxsize=1)
def _style(scan: Scan) -> Style:
    return usable_style(scan.view, scan.settings, scan.inventory)


class ClaimSpecs:
    """The claims' files in the CDI folder. A spec is rendered again only when its devices or the scan have changed."""

    def __init__(self, folder: str, metadata: MetadataFiles) -> None:
        self._folder, self._metadata = Path(folder), metadata
        self._rendered: dict[str, tuple[object, bytes]] = {}

    def write(self, record: PreparedClaim, scan: Scan) -> None:
        inputs = record.devices, scan
        if record.uid not in self._rendered or self._rendered[record.uid][0] != inputs:
            self._rendered[record.uid] = inputs, _render(record, scan, self._metadata)
        self._metadata.write(record)
        path, data = self._path(record.uid), self._rendered[record.uid][1]
        files.write_if_changed(path, data, durable=False)  # a reboot ends the preparation anyway

    def repair(self, record: PreparedClaim, scan: Scan) -> None:
        """As `write`. If that fails, the old spec may name another GPU's nodes, so it is cut down or removed."""
        try:
            self.write(record, scan)
        except (GpuplugError, OSError):
            try:
                known = tuple(device for device in record.devices if _is_known(record, device, scan))
                self.write(replace(record, devices=known), scan)
            except (GpuplugError, OSError):  # also where no device is left
                self.remove(record.uid)
            raise

    def exists(self, uid: str) -> bool:
        return self._path(uid).exists()

    def remove(self, uid: str) -> None:
        self._rendered.pop(uid, None)
        self._path(uid).unlink(missing_ok=True)
        self._metadata.remove(uid)

    def remove_others(self, uids: Collection[str]) -> None:
        for path in self.ours(other_than=uids):
            path.unlink(missing_ok=True)
        self._metadata.remove_others(uids)

    def ours(self, other_than: Collection[str] = ()) -> list[Path]:
        """Raises if the folder cannot be read, because an empty list means that no claim is prepared."""
        paths = set(files.list_folder(self._folder, self._path("*").name)) - set(map(self._path, other_than))
        return [path for path in paths if (spec := read_spec(path).spec) and spec.is_ours]

    def _path(self, uid: str) -> Path:
        return self._folder / claim_spec_name(uid)


def _is_known(record: PreparedClaim, device: PreparedDevice, scan: Scan) -> bool:
    try:
        _requirements(record, device, scan)
    except GpuplugError:
        return False
    return True


def usable_style(view: HostView, settings: Settings, inventory: Inventory | None) -> Style:
    require_host_folder(view, settings)
    style = Style.choose(settings, inventory.toolkit if inventory else None)
    if not allows(style.cap, "0.5.0"):
        problem = f"a claim's UID can start with a digit, which CDI {style.cap} forbids"
        raise SpecError(problem, "raise --cdi-max-version")
    return style


def _render(record: PreparedClaim, scan: Scan, metadata: MetadataFiles) -> bytes:
    style = _style(scan)
    own = {device: _requirements(record, device, scan) for device in record.devices}
    if record.metadata:
        own = {
            device: replace(part, files=part.files | {metadata.mount(record, device)}) for device, part in own.items()
        }
    common = host_requirements(scan).common
    if any(device.type == "vfio" for device in own):  # a VM's container gets no driver files
        own |= {device: merged([common, part]) for device, part in own.items() if device.type != "vfio"}
        common = Requirements()
    named = {cdi_name(record.uid, device.name): part for device, part in own.items()}
    return encode(render(CLAIM_KIND, common, named, style, (NO_RUNTIME_INJECTION,)).spec)


def _requirements(record: PreparedClaim, device: PreparedDevice, scan: Scan) -> Requirements:
    if device.pci:
        paths = vfio.nodes(scan.view, device.pci, iommufd=device.config.iommufd, api_device=device.config.iommu_api)
        nodes = {path: node_at(scan.view.dev, path) or node_at(scan.view.host, path) for path in paths}
        if missing := [path for path, node in nodes.items() if node is None]:
            raise SpecError(f"the host has no device node {missing[0]}")
        return Requirements(nodes=frozenset(filter(None, nodes.values())))
    gpu = scan.inventory.gpu(device.gpu) if scan.inventory else None
    if gpu and not has_known_nodes(gpu):
        raise SpecError(f"{device.name} is in no CDI spec while the driver does not answer for {gpu.id}")
    known = host_requirements(scan)
    if device.uuid is None or device.uuid not in known.devices:
        why = known.unavailable.get(device.uuid or "") or known.unavailable.get(device.gpu) or scan.problem
        raise SpecError(f"{device.name}: {why or 'the driver does not show it'}")
    if not device.config.mps:
        return known.devices[device.uuid]
    root = scan.settings.mps_root
    pipe = f"{mps_folder(record, device, root)}/pipe"
    shm = posixpath.join(root, "shm")
    mounts = frozenset({File(pipe, pipe, folder=True, ipc=True), File("/dev/shm", shm, folder=True, ipc=True)})
    return merged([known.devices[device.uuid], Requirements(files=mounts, env=(f"CUDA_MPS_PIPE_DIRECTORY={pipe}",))])
