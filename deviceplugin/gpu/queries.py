"""NVML's answers about one GPU, as our own values. Each function may hang, so callers set a deadline."""

import ctypes
import math
import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import pynvml
from msgspec.structs import replace

from deviceplugin.gpu.errors import ABSENT, BROKEN
from deviceplugin.host.view import HostView
from deviceplugin.model.evidence import HIDDEN
from deviceplugin.model.inventory import Gpu, GpuProcess, HealthReadings, MigInstance, pci_address

# The last two end a list of MIG slots or of links.
_NOTHING_THERE = (*ABSENT, pynvml.NVML_ERROR_INVALID_ARGUMENT, pynvml.NVML_ERROR_NOT_FOUND)
_NO_INSTANCE = 0xFFFFFFFF
_RECOVERY_ACTION_FIELD = 230
_FABRIC_COMPLETED = 3
_VGPU_GUEST = 2
_MAX_LINKS = 36
_TO_A_SWITCH = 2
_ANCESTOR_SCORES = {0: 60, 10: 50, 20: 40, 30: 30, 40: 20, 50: 10}
_LINK_SCORE = 100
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

# While a GPU is probed: what `optional` has passed over, and a person should know of.
_refusals: ContextVar[list[str] | None] = ContextVar("refusals", default=None)


def optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """None where the query fails, unless the failure says that the GPU is broken."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in BROKEN:
            raise
        if error.value not in _NOTHING_THERE:
            _note(f"the driver refuses {query.__name__} ({error})")
        return None
    except UnicodeDecodeError:  # driver 555 on WSL2 gives garbage for a name
        return None


def _note(refusal: str) -> None:
    if (refusals := _refusals.get()) is not None:
        refusals.append(refusal)


def instance_number(value: int) -> int | None:
    return None if value == _NO_INSTANCE else value


def system() -> tuple[int, str | None, str | None]:
    cuda = optional(pynvml.nvmlSystemGetCudaDriverVersion)
    driver = optional(pynvml.nvmlSystemGetDriverVersion)
    return pynvml.nvmlDeviceGetCount(), driver, f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None


def identify(index: int) -> tuple[Any, str]:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    return handle, pynvml.nvmlDeviceGetUUID(handle)


def gpu(handle: Any, gpu_uuid: str, index: int, view: HostView, known: Gpu | None) -> Gpu:
    """`known` is a recent answer for this GPU. What that says of the hardware is not asked again."""
    refusals: list[str] = []
    token = _refusals.set(refusals)
    try:
        found = _read_gpu(handle, gpu_uuid, index, view, known)
    finally:
        _refusals.reset(token)
    return replace(found, warnings=tuple(dict.fromkeys(refusals)))


def _read_gpu(handle: Any, gpu_uuid: str, index: int, view: HostView, known: Gpu | None) -> Gpu:
    mig_mode = optional(pynvml.nvmlDeviceGetMigMode, handle)
    mig_enabled = bool(mig_mode and mig_mode[0])
    if known is None or known.mig_enabled != mig_enabled or not _is_complete(known):  # MIG can change the minor
        known = _hardware(handle, gpu_uuid, view)
    fabric_problem, clique = _fabric(handle)
    return replace(
        known,
        index=str(index),
        mig_enabled=mig_enabled,
        instances=_instances(handle, index, known.minor, known.memory_bytes, view) if mig_enabled else (),
        health=_vitals(handle, fabric_problem),
        mig_capable=mig_mode is not None,
        clique=clique,
    )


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


def _vitals(handle: Any, fabric_problem: str | None) -> HealthReadings:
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
        _note("the driver does not tell whether it has joined an NVLink fabric")
        return None, None
    if info.status:
        return f"joining its NVLink fabric failed with NVML error {info.status}", None
    cluster = uuid.UUID(bytes=bytes(info.clusterUuid))
    return None, f"{cluster}.{info.cliqueId}" if cluster.int else None


def mig_devices(parent: Any) -> Iterator[tuple[int, Any, str, int, int]]:
    """The slot, handle, UUID, GPU instance and compute instance of each."""
    queries = (pynvml.nvmlDeviceGetUUID, pynvml.nvmlDeviceGetGpuInstanceId, pynvml.nvmlDeviceGetComputeInstanceId)
    for slot in range(optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, parent) or 0):
        handle = optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, slot)
        mig_uuid, gi, ci = (None if handle is None else optional(query, handle) for query in queries)
        if mig_uuid is not None and gi is not None and ci is not None:
            yield slot, handle, mig_uuid, gi, ci
        elif handle is not None:
            _note(f"the driver does not identify its MIG device {slot}, which is left out")


def _instances(
    parent: Any, index: int, minor: int | None, memory_bytes: int | None, view: HostView
) -> tuple[MigInstance, ...]:
    minors = view.kernel_text("/proc/driver/nvidia-caps/mig-minors")
    instances = []
    for slot, handle, mig_uuid, gi, ci in mig_devices(parent):
        # The capability table goes by the parent's minor, not its index.
        capabilities = re.findall(rf"gpu{minor}/gi{gi}/(?:ci{ci}/)?access (\d+)", minors)
        nodes = tuple(f"/dev/nvidia-caps/nvidia-cap{number}" for number in capabilities)
        found = optional(pynvml.nvmlDeviceGetAttributes, handle)
        attributes = tuple((name, getattr(found, field)) for name, field in _MIG_ATTRIBUTES.items() if found)
        name = optional(pynvml.nvmlDeviceGetName, handle) or ""
        if found and memory_bytes:
            slices = found.gpuInstanceSliceCount, found.computeInstanceSliceCount
            profile = profile_name(*slices, found.memorySizeMB, memory_bytes) + profile_suffix(name)
        else:  # only a privileged process may ask for the parent's memory
            profile = name.partition("MIG ")[2]
        instances.append(
            MigInstance(
                uuid=mig_uuid,
                index=f"{index}:{slot}",
                gi=gi,
                ci=ci,
                profile=profile,
                capability_nodes=nodes,
                attributes=attributes,
            )
        )
    return tuple(instances)


def profile_suffix(name: str) -> str:
    suffix = re.search(r"gb([+-][\w.]+)$", name)
    return suffix[1] if suffix else ""


def profile_name(slices: int, compute: int, memory_mib: int, gpu_bytes: int | None) -> str:
    if not gpu_bytes:
        return ""
    eighths = math.ceil(8 * (memory_mib << 20) / gpu_bytes)
    gigabytes = int(eighths / 8 * math.ceil(gpu_bytes / (1 << 30)) + 0.5)
    return f"{'' if compute == slices else f'{compute}c.'}{slices}g.{gigabytes}gb"


def links(found: list[tuple[Any, Gpu]]) -> tuple[tuple[str, str, int], ...]:
    """NVIDIA's score for each pair, with links through an NVSwitch counted like direct ones."""
    ends = {one.id: _link_ends(handle) for handle, one in found} if len(found) > 1 else {}
    scores = []
    for position, (first_handle, first) in enumerate(found):
        for second_handle, second in found[position + 1 :]:
            level = optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, first_handle, second_handle)
            count = ends[first.id][second.pci or ""] + min(ends[first.id]["switch"], ends[second.id]["switch"])
            scores.append((first.id, second.id, _ANCESTOR_SCORES.get(level, 0) + _LINK_SCORE * min(count, 18)))
    return tuple(scores)


def _link_ends(handle: Any) -> Counter[str]:
    ends = Counter[str]()
    for link in (link for link in range(_MAX_LINKS) if optional(pynvml.nvmlDeviceGetNvLinkState, handle, link)):
        if optional(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link) == _TO_A_SWITCH:
            ends["switch"] += 1
        elif (remote := optional(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)) and remote.busId:
            ends[pci_address(remote.busId)] += 1
    return ends


def contexts(handle: Any) -> tuple[GpuProcess, ...]:
    """Raises unless the list of compute processes is known. A GPU may rightly have no graphics and no MPS."""
    found = _processes(
        handle, pynvml.nvmlDeviceGetComputeRunningProcesses_v3, pynvml.nvmlDeviceGetComputeRunningProcesses_v2, True
    )
    for query, older, compute in (
        (pynvml.nvmlDeviceGetMPSComputeRunningProcesses_v3, pynvml.nvmlDeviceGetMPSComputeRunningProcesses_v2, True),
        (pynvml.nvmlDeviceGetGraphicsRunningProcesses_v3, pynvml.nvmlDeviceGetGraphicsRunningProcesses_v2, False),
    ):
        try:
            found += _processes(handle, query, older, compute)
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
                raise
    return tuple(dict.fromkeys(found))


def processes_and_hidden(handle: Any) -> tuple[GpuProcess, ...]:
    """Adds a hidden context wherever memory is in use and no process is listed."""
    listed = contexts(handle)
    mig_mode = optional(pynvml.nvmlDeviceGetMigMode, handle)
    parts: dict[int | None, Any] = {None: handle}
    if mig_mode and mig_mode[0]:
        parts = {gi: part for _, part, _, gi, _ in mig_devices(handle)}
    explained = {context.gi for context in listed}
    hidden = (gi for gi, part in parts.items() if gi not in explained and _may_be_in_use(part, is_mig=gi is not None))
    return (*listed, *(GpuProcess(HIDDEN, gi=gi) for gi in hidden))


def _may_be_in_use(handle: Any, *, is_mig: bool) -> bool:
    # Only the second version of the call leaves out what the driver reserves for itself.
    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    attributes = optional(pynvml.nvmlDeviceGetAttributes, handle) if is_mig else None
    idle = _IDLE_BYTES + _IDLE_BYTES_PER_SLICE * (attributes.gpuInstanceSliceCount if attributes else 0)
    return memory is None or bool(memory.used > idle)


def _processes(
    handle: Any, query: Callable[[Any], Any], older: Callable[[Any], Any], compute: bool
) -> list[GpuProcess]:
    try:
        rows = query(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            raise
        rows = older(handle)  # all that driver 470 has
    return [
        GpuProcess(row.pid, compute, instance_number(row.gpuInstanceId), instance_number(row.computeInstanceId))
        for row in rows
    ]
