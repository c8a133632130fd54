"""NVML's queries about one GPU, turned into our own values. Each function may hang, so callers set a deadline."""

import contextlib
import ctypes
import itertools
import math
import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import pynvml
from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.gpu.errors import ABSENT, BROKEN
from deviceplugin.host.view import HostView
from deviceplugin.model.evidence import HIDDEN
from deviceplugin.model.inventory import NVLINK_SCORE, Gpu, GpuProcess, HealthReadings, Links, MigInstance, pci_address

# The last two end a list of MIG slots or of links.
_NOTHING_THERE = (*ABSENT, pynvml.NVML_ERROR_INVALID_ARGUMENT, pynvml.NVML_ERROR_NOT_FOUND)
_NO_INSTANCE = 0xFFFFFFFF
_RECOVERY_ACTION_FIELD = 230
_FABRIC_COMPLETED = 3
_VGPU_GUEST = 2
_MAX_LINKS = 36
_TO_A_SWITCH = 2
_ANCESTOR_SCORES = {0: 60, 10: 50, 20: 40, 30: 30, 40: 20, 50: 10}
# More than an idle GPU or MIG instance has in use, and less than a CUDA context takes.
_IDLE_BYTES, _IDLE_BYTES_PER_SLICE = 32 << 20, 16 << 20
_MIG_ATTRIBUTES = {
    "memory": "memorySizeMB",
    "multiprocessors": "multiprocessorCount",
    "slices.gi": "gpuInstanceSliceCount",
    "slices.ci": "computeInstanceSliceCount",
    "engines.copy": "sharedCopyEngineCount",
    "engines.decoder": "sharedDecoderCount",
    "engines.encoder": "sharedEncoderCount",
    "engines.jpeg": "sharedJpegCount",
    "engines.ofa": "sharedOfaCount",
}

# While a GPU is probed: the refused queries that a person should know of.
_warnings: ContextVar[list[str] | None] = ContextVar("warnings", default=None)
# The names are spelled out, because a test checks each against the symbols of real drivers.
_PROCESS_QUERIES = {
    "Compute": (pynvml.nvmlDeviceGetComputeRunningProcesses_v3, pynvml.nvmlDeviceGetComputeRunningProcesses_v2),
    "MPS": (pynvml.nvmlDeviceGetMPSComputeRunningProcesses_v3, pynvml.nvmlDeviceGetMPSComputeRunningProcesses_v2),
    "Graphics": (pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3, pynvml.nvmlDeviceGetGraphicsRunningProcesses_v2),
}


class MigDevice(Struct, frozen=True):
    """A compute instance, as NVML lists it under its GPU."""

    position: int
    handle: Any
    uuid: str
    gi: int
    ci: int


def optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """None where the query fails, unless the failure says that the GPU is broken."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in BROKEN:
            raise
        if error.value not in _NOTHING_THERE:
            _warn(f"the driver refuses {query.__name__} ({error})")
        return None
    except UnicodeDecodeError:  # driver 555 on WSL2 gives garbage for a name
        return None


def _warn(warning: str) -> None:
    if (warnings := _warnings.get()) is not None:
        warnings.append(warning)


def instance_number(value: int) -> int | None:
    return None if value == _NO_INSTANCE else value


def system() -> tuple[int, str | None, str | None]:
    """The number of GPUs, the driver's version and CUDA's."""
    cuda = optional(pynvml.nvmlSystemGetCudaDriverVersion)
    driver = optional(pynvml.nvmlSystemGetDriverVersion)
    return pynvml.nvmlDeviceGetCount(), driver, f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None


def identify(index: int) -> tuple[Any, str]:
    """The handle and the UUID of a GPU."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    return handle, pynvml.nvmlDeviceGetUUID(handle)


def gpu(handle: Any, gpu_uuid: str, index: int, view: HostView, known: Gpu | None) -> Gpu:
    """Probes a GPU. `known` is a recent result for it, whose hardware facts are not queried again."""
    warnings: list[str] = []
    token = _warnings.set(warnings)
    try:
        found = _read_gpu(handle, gpu_uuid, index, view, known)
    finally:
        _warnings.reset(token)
    return replace(found, warnings=tuple(dict.fromkeys(warnings)))


def _read_gpu(handle: Any, gpu_uuid: str, index: int, view: HostView, known: Gpu | None) -> Gpu:
    mode = mig_mode(handle)
    mig_enabled = bool(mode)
    if known is None or known.mig_enabled != mig_enabled or not _is_complete(known):  # MIG can change the minor
        known = _hardware(handle, gpu_uuid, view)
    fabric_problem, clique = _fabric(handle)
    return replace(
        known,
        index=str(index),
        mig_enabled=mig_enabled,
        instances=_instances(handle, index, known, view) if mig_enabled else (),
        health=_health_readings(handle, fabric_problem),
        mig_capable=mode is not None,
        clique=clique,
    )


def mig_mode(handle: Any) -> bool | None:
    """Whether MIG is on, or None for a GPU without MIG."""
    modes = optional(pynvml.nvmlDeviceGetMigMode, handle)
    return None if modes is None else bool(modes[0])


def _is_complete(known: Gpu) -> bool:
    return None not in (known.name, known.minor, known.pci, known.memory_bytes, known.compute_capability)


def _hardware(handle: Any, gpu_uuid: str, view: HostView) -> Gpu:
    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    bus = optional(pynvml.nvmlDeviceGetPciInfo, handle)
    pci = pci_address(bus.busId) if bus and bus.busId else None
    numa = view.kernel_text(f"/sys/bus/pci/devices/{pci}/numa_node")
    return Gpu(
        id=gpu_uuid,
        index="",
        name=optional(pynvml.nvmlDeviceGetName, handle),
        uuid=gpu_uuid,
        minor=optional(pynvml.nvmlDeviceGetMinorNumber, handle),
        pci=pci,
        numa=int(numa) if numa.isdecimal() else None,
        memory_bytes=memory.total if memory and memory.total else None,
        compute_capability=optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        virtual=optional(pynvml.nvmlDeviceGetVirtualizationMode, handle) == _VGPU_GUEST,
        pci_class=view.kernel_text(f"/sys/bus/pci/devices/{pci}/class") or None,
    )


def _health_readings(handle: Any, fabric_problem: str | None) -> HealthReadings:
    rows = optional(pynvml.nvmlDeviceGetRemappedRows, handle)
    field = optional(pynvml.nvmlDeviceGetFieldValues, handle, [_RECOVERY_ACTION_FIELD])
    return HealthReadings(
        uncorrected_ecc=optional(pynvml.nvmlDeviceGetTotalEccErrors, handle, 1, 0),
        remapping_failed=bool(rows and rows[3]),
        recovery_action=field[0].value.uiVal if field and field[0].nvmlReturn == 0 else None,
        fabric_problem=fabric_problem,
    )


def _fabric(handle: Any) -> tuple[str | None, str | None]:
    """What is wrong, and the clique. A GPU without a fabric has neither."""
    info = pynvml.c_nvmlGpuFabricInfoV_t()
    if optional(pynvml.nvmlDeviceGetGpuFabricInfoV, handle, ctypes.byref(info)) is None:
        info = pynvml.c_nvmlGpuFabricInfo_t()  # all that drivers before 550 have
        optional(pynvml.nvmlDeviceGetGpuFabricInfo, handle, ctypes.byref(info))
    if not info.state:
        return None, None
    if info.state != _FABRIC_COMPLETED:
        return "it has not joined its NVLink fabric yet", None
    if info.status == pynvml.NVML_ERROR_NOT_SUPPORTED:  # a driver that runs no fabric probe says this of a sound GPU
        _warn("the driver does not tell whether it has joined an NVLink fabric")
        return None, None
    if info.status:
        return f"joining its NVLink fabric failed with NVML error {info.status}", None
    cluster = uuid.UUID(bytes=bytes(info.clusterUuid))
    return None, f"{cluster}.{info.cliqueId}" if cluster.int else None


def mig_devices(parent: Any) -> Iterator[MigDevice]:
    queries = (pynvml.nvmlDeviceGetUUID, pynvml.nvmlDeviceGetGpuInstanceId, pynvml.nvmlDeviceGetComputeInstanceId)
    for position in range(optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, parent) or 0):
        if (handle := optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, position)) is None:
            continue
        mig_uuid, gi, ci = (optional(query, handle) for query in queries)
        if None in (mig_uuid, gi, ci):
            _warn(f"the driver does not identify its MIG device {position}, which is left out")
        else:
            yield MigDevice(position, handle, mig_uuid, gi, ci)


def _instances(handle: Any, index: int, parent: Gpu, view: HostView) -> tuple[MigInstance, ...]:
    minors = view.kernel_text("/proc/driver/nvidia-caps/mig-minors")
    return tuple(_instance(device, index, parent, minors) for device in mig_devices(handle))


def _instance(device: MigDevice, index: int, parent: Gpu, minors: str) -> MigInstance:
    # The capability table goes by the parent's minor, not its index.
    capabilities = re.findall(rf"gpu{parent.minor}/gi{device.gi}/(?:ci{device.ci}/)?access (\d+)", minors)
    found = optional(pynvml.nvmlDeviceGetAttributes, device.handle)
    name = optional(pynvml.nvmlDeviceGetName, device.handle) or ""
    if found and parent.memory_bytes:
        slices, compute = found.gpuInstanceSliceCount, found.computeInstanceSliceCount
        profile = profile_name(slices, compute, found.memorySizeMB, parent.memory_bytes, name)
    else:  # only a privileged process may ask for the parent's memory
        profile = name.partition("MIG ")[2]
    return MigInstance(
        uuid=device.uuid,
        index=f"{index}:{device.position}",
        gi=device.gi,
        ci=device.ci,
        profile=profile,
        capability_nodes=tuple(f"/dev/nvidia-caps/nvidia-cap{number}" for number in capabilities),
        attributes=tuple((key, getattr(found, field)) for key, field in _MIG_ATTRIBUTES.items() if found),
    )


def profile_name(slices: int, compute_slices: int, memory_mib: int, gpu_bytes: int, nvml_name: str) -> str:
    """A name like `1c.3g.20gb+me`, computed as NVIDIA's plugin does. Only the suffix comes from NVML's name."""
    eighths = math.ceil(8 * (memory_mib << 20) / gpu_bytes)
    gigabytes = int(eighths / 8 * math.ceil(gpu_bytes / (1 << 30)) + 0.5)
    prefix = "" if compute_slices == slices else f"{compute_slices}c."
    suffix = re.search(r"gb([+-][\w.]+)$", nvml_name)
    return f"{prefix}{slices}g.{gigabytes}gb{suffix[1] if suffix else ''}"


def links(found: list[tuple[Any, Gpu]]) -> Links:
    """NVIDIA's score for each pair, with links through an NVSwitch counted like direct ones."""
    ends = {one.id: _link_ends(handle) for handle, one in found} if len(found) > 1 else {}
    scores = []
    for (first_handle, first), (second_handle, second) in itertools.combinations(found, 2):
        level = optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, first_handle, second_handle)
        count = ends[first.id][second.pci or ""] + min(ends[first.id]["switch"], ends[second.id]["switch"])
        scores.append((first.id, second.id, _ANCESTOR_SCORES.get(level, 0) + NVLINK_SCORE * min(count, 18)))
    return tuple(scores)


def _link_ends(handle: Any) -> Counter[str]:
    ends = Counter[str]()
    for link in range(_MAX_LINKS):
        if not optional(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        if optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link) == _TO_A_SWITCH:
            ends["switch"] += 1
        elif (remote := optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)) and remote.busId:
            ends[pci_address(remote.busId)] += 1
    return ends


def processes(handle: Any) -> tuple[GpuProcess, ...]:
    found = (
        GpuProcess(
            row.pid, kind != "Graphics", instance_number(row.gpuInstanceId), instance_number(row.computeInstanceId)
        )
        for kind, row in process_rows(handle)
    )
    return tuple(dict.fromkeys(found))


def process_rows(handle: Any) -> list[tuple[str, Any]]:
    """The rows of NVML's three lists, each with its list's name.

    Raises unless the compute processes are known; a GPU may rightly have no MPS and no graphics.
    """
    found = _process_rows(handle, "Compute")
    for kind in ("MPS", "Graphics"):
        with contextlib.suppress(pynvml.NVMLError_NotSupported):
            found += _process_rows(handle, kind)
    return found


def processes_and_hidden(handle: Any) -> tuple[GpuProcess, ...]:
    """Adds a hidden process for the GPU, or each GPU instance, whose memory is in use while no process is listed."""
    listed = processes(handle)
    parts: dict[int | None, Any] = {None: handle}
    if mig_mode(handle):
        parts = {device.gi: device.handle for device in mig_devices(handle)}
    explained = {process.gi for process in listed}
    hidden = (gi for gi, part in parts.items() if gi not in explained and _may_be_in_use(part, is_mig=gi is not None))
    return (*listed, *(GpuProcess(HIDDEN, gi=gi) for gi in hidden))


def _may_be_in_use(handle: Any, *, is_mig: bool) -> bool:
    # Only the second version of the call leaves out what the driver reserves for itself.
    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    attributes = optional(pynvml.nvmlDeviceGetAttributes, handle) if is_mig else None
    idle = _IDLE_BYTES + _IDLE_BYTES_PER_SLICE * (attributes.gpuInstanceSliceCount if attributes else 0)
    return memory is None or bool(memory.used > idle)


def _process_rows(handle: Any, kind: str) -> list[tuple[str, Any]]:
    query, older_query = _PROCESS_QUERIES[kind]
    try:
        rows = query(handle)
    except pynvml.NVMLError_FunctionNotFound:  # driver 470 has only the second version
        rows = older_query(handle)
    return [(kind, row) for row in rows]
