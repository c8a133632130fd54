"""A job for each reader, on an input of a given size."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import get_args

import msgspec
import yaml

from csvdiscovery import parse
from deviceplugin.agent.assignments import read_desired_state
from deviceplugin.agent.events import journal
from deviceplugin.agent.privileged import protocol
from deviceplugin.cdi import folders
from deviceplugin.dra.policy.config import config_for
from deviceplugin.explain import cel
from deviceplugin.explain.resource import Device
from deviceplugin.fabric.config import read_config
from deviceplugin.kubelet import checkpoint
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.attach import REQUESTS_ANNOTATION, AttachRequest, AttachRequests
from deviceplugin.model.claims import Claim, OpaqueConfig
from deviceplugin.model.ledger import Allocation, Event, Ledger
from deviceplugin.settings.resolve import resolve
from deviceplugin.settings.table import Group, Settings
from deviceplugin.simulation.machine import describe_host
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths

Job = Callable[[], object]


def _uuid(number: int) -> str:
    return f"GPU-{number:08x}-0000-4000-8000-000000000000"


def _saved(path: Path, document: object) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(document))
    return str(path)


def _assignment(number: int) -> dict[str, object]:
    limits = {"cpus": "0-7", "memory": "1Gi"}
    return {"id": f"job{number}", "devices": [f"{_uuid(0)}/slot{number}"], "env": {"A": "b"}, "limits": limits}


def _allocation(number: int, slots: int = 1) -> Allocation:
    atoms = tuple(f"{_uuid(number)}/slot{slot}" for slot in range(slots))
    return Allocation(Assignment(id=f"job{number}", devices=atoms), atoms, (_uuid(number),))


def config_file(folder: Path, size: int) -> Job:
    rules = [{"name": f"nvidia.com/kind{n}", "replicas": 4} for n in range(size)]
    path = _saved(folder / "config.yaml", {"sharing": {"timeSlicing": {"resources": rules}}})
    return lambda: resolve(get_args(Group), {"config_file": [path]}, {})


def assignments_file(folder: Path, size: int) -> Job:
    paths = Paths(Settings(config_dir=str(folder), run_dir=str(folder / "run")))
    _saved(paths.assignments, {"assignments": [_assignment(n) for n in range(size)]})
    return lambda: read_desired_state(paths).assignments[size - 1]


def drop_ins(folder: Path, size: int) -> Job:
    paths = Paths(Settings(config_dir=str(folder), run_dir=str(folder / "run")))
    for n in range(size):
        _saved(paths.holds / f"job{n}.yaml", {"assignments": [_assignment(n)]})
    return lambda: read_desired_state(paths).assignments[size - 1]


def csv_list(_folder: Path, size: int) -> Job:
    data = "".join(f"lib, /usr/lib/aarch64-linux-gnu/nvidia/libnv{n}.so\n" for n in range(size)).encode()
    return lambda: parse(data)[0][size - 1]


def vendor_spec(folder: Path, size: int) -> Job:
    mounts = [{"hostPath": f"/lib/{n}", "containerPath": f"/lib/{n}", "options": ["ro", "bind"]} for n in range(size)]
    devices = [{"name": "0", "containerEdits": {"mounts": mounts}}]
    path = Path(_saved(folder / "nvidia.yaml", {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}))

    def job() -> object:
        path.touch()  # or it is answered from memory
        return folders.read_spec(path).spec.devices

    return job


def fabric_file(folder: Path, size: int) -> Job:
    pools = [{"name": f"rack{n}", "nodeSelector": {"example.com/rack": str(n)}} for n in range(size)]
    path = _saved(folder / "fabric.yaml", {"command": ["fabricctl"], "pools": pools})
    return lambda: read_config(path)


def host_file(folder: Path, size: int) -> Job:
    gpus = [{"uuid": _uuid(n), "name": "Tesla T4", "minor": n, "pci": f"0000:{n:02x}:00.0"} for n in range(size)]
    path = _saved(folder / "host.yaml", {"description": "Many", "gpus": gpus})
    return lambda: describe_host(path)


def kubelet_checkpoint(folder: Path, size: int) -> Job:
    ids = [f"{_uuid(0)}::{n}" for n in range(size)]
    entry = {
        "ContainerName": "main",
        "ResourceName": "nvidia.com/gpu",
        "AllocResp": "A" * 108,
    }
    entries = [entry | {"PodUID": _uuid(n)[4:], "DeviceIDs": {"0": [ids[n]]}} for n in range(size)]
    data = {"PodDeviceEntries": entries, "RegisteredDevices": {"nvidia.com/gpu": ids}}
    checksum = checkpoint.checksum(msgspec.convert(data, checkpoint.Checkpoint))
    (folder / checkpoint.FILE_NAME).write_text(json.dumps({"Data": data, "Checksum": checksum}))
    return lambda: checkpoint.read_checkpoint(str(folder))


def ledger(folder: Path, size: int) -> Job:
    allocations = {one.id: one for one in map(_allocation, range(size))}
    (folder / "owners.json").write_bytes(
        stored.encode(Ledger(version=1, epoch="epoch", sequence=1, units={}, allocations=allocations))
    )
    return lambda: stored.load(folder / "owners.json", Ledger)


def event_journal(folder: Path, size: int) -> Job:
    journal.append(
        folder / "events.jsonl",
        (Event(version=1, sequence=n, time=0, type="AllocationBound", message="is bound") for n in range(size)),
    )
    return lambda: list(journal.parse_lines((folder / "events.jsonl").read_bytes()))


def helper_request(_folder: Path, size: int) -> Job:
    data = msgspec.json.encode(protocol.WriteFiles(_allocation(0, size)))
    return lambda: protocol.decode_request(data)


def claim_config(_folder: Path, size: int) -> Job:
    mps = {"defaultPerDevicePinnedMemoryLimit": {_uuid(n): "1Gi" for n in range(size)}}
    parameters = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig"}
    entry = OpaqueConfig(True, (), parameters | {"sharing": {"strategy": "MPS", "mpsConfig": mps}})
    return lambda: config_for(Claim("uid", "ml/train", configs=(entry,)), "gpu", "gpu", ["MPSSupport"])


def selector(_folder: Path, size: int) -> Job:
    device = msgspec.convert({"name": "gpu-0", "attributes": {"uuid": {"string": "none"}}}, Device)
    expression = " || ".join(f"device.attributes['gpu.nvidia.com'].uuid == '{_uuid(n)}'" for n in range(size))

    def job() -> object:
        cel.parse.cache_clear()
        return cel.selects(expression, "gpu.nvidia.com", device)

    return job


def fabric_annotation(_folder: Path, size: int) -> Job:
    data = msgspec.json.encode(
        AttachRequests(1, {_uuid(n): AttachRequest("rack", f"gpu-{n}", "t", "expect") for n in range(size)})
    )
    return lambda: stored.decode(data, AttachRequests, Path(REQUESTS_ANNOTATION))
