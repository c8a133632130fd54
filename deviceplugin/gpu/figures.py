"""NVML's queries for what one GPU is doing. Each function may hang, so callers set a deadline.

A query that the driver refuses costs only its own figure. One that says that the GPU is broken raises.
"""

from collections import defaultdict
from typing import Any

import pynvml
from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.gpu import queries
from deviceplugin.gpu.queries import optional
from deviceplugin.model.stats import Figures, ProcessSample, ThrottleReason

THROTTLE_BITS: dict[ThrottleReason, int] = {
    "power-cap": 0x4,
    "hardware": 0x8,
    "thermal": 0x20,
    "hardware-thermal": 0x40,
    "power-brake": 0x80,
}
# A field's value is a union, and its `valueType` is the position here of the member that counts.
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_ALL_LINKS = 0xFFFFFFFF


class _Work(Struct, frozen=True):
    """What the driver's samples say of one process."""

    utilization: float | None
    active: bool | None


_NO_WORK, _UNKNOWN_WORK = _Work(0, False), _Work(None, None)


def utilization(handle: Any) -> Figures:
    """How busy the engines are now. A GPU with MIG does not tell."""
    rates = optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    encoder = optional(pynvml.nvmlDeviceGetEncoderUtilization, handle)
    decoder = optional(pynvml.nvmlDeviceGetDecoderUtilization, handle)
    return Figures(
        utilization=rates and _percent(rates.gpu),
        memory_utilization=rates and _percent(rates.memory),
        encoder_utilization=encoder and _percent(encoder[0]),
        decoder_utilization=decoder and _percent(decoder[0]),
    )


def _percent(value: int) -> int | None:
    return value if value <= 100 else None


def memory(handle: Any) -> Figures:
    """Of a GPU or a MIG device. Before driver 510, what the driver reserves is counted as used."""
    info = optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    info = info or optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    if info is None or not info.total:
        return Figures()
    return Figures(
        memory_total_bytes=info.total,
        memory_used_bytes=info.used,
        memory_free_bytes=info.free,
        memory_reserved_bytes=getattr(info, "reserved", None),
    )


def sensors(handle: Any) -> Figures:
    """What only the whole card has: its temperatures, power, clocks and counts of errors."""
    rows = optional(pynvml.nvmlDeviceGetRemappedRows, handle)
    (memory_temperature,) = _fields(handle, [pynvml.NVML_FI_DEV_MEMORY_TEMP])
    slowdown = optional(pynvml.nvmlDeviceGetTemperatureThreshold, handle, pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN)
    return Figures(
        temperature_celsius=optional(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
        memory_temperature_celsius=memory_temperature or None,  # A card without that sensor can answer 0.
        slowdown_temperature_celsius=slowdown or None,
        power_watts=_watts(optional(pynvml.nvmlDeviceGetPowerUsage, handle)),
        power_limit_watts=_watts(optional(pynvml.nvmlDeviceGetEnforcedPowerLimit, handle)),
        energy_millijoules=optional(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle),
        sm_clock_mhz=optional(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
        memory_clock_mhz=optional(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
        throttled_by=_throttled_by(handle),
        pcie_replays=optional(pynvml.nvmlDeviceGetPcieReplayCounter, handle),
        correctable_remapped_rows=rows and rows[0],
        uncorrectable_remapped_rows=rows and rows[1],
        row_remap_failed=rows and bool(rows[3]),
    )


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else milliwatts / 1000


def _throttled_by(handle: Any) -> tuple[str, ...] | None:
    bits = optional(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    if bits is None:  # It had another name before driver 535.
        bits = optional(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    return None if bits is None else tuple(reason for reason, bit in THROTTLE_BITS.items() if bits & bit)


def _fields(handle: Any, fields: list[Any]) -> list[Any]:
    """Each of `fields` is an ID, or an ID and its scope. A value is None if the driver does not have it."""
    values = optional(pynvml.nvmlDeviceGetFieldValues, handle, fields)
    return [None] * len(fields) if values is None else list(map(_field_value, values))


def _field_value(field: Any) -> Any:
    if field.nvmlReturn or field.valueType >= len(_VALUE_MEMBERS):
        return None
    return getattr(field.value, _VALUE_MEMBERS[field.valueType])


def pcie_traffic(handle: Any) -> Figures:
    """For a GPU without GPM. The driver counts for 20 ms in each direction."""
    sent = optional(pynvml.nvmlDeviceGetPcieThroughput, handle, pynvml.NVML_PCIE_UTIL_TX_BYTES)
    received = optional(pynvml.nvmlDeviceGetPcieThroughput, handle, pynvml.NVML_PCIE_UTIL_RX_BYTES)
    return Figures(
        pcie_sent_bytes_per_second=sent and sent << 10, pcie_received_bytes_per_second=received and received << 10
    )


def nvlink_bytes(handle: Any) -> int | None:
    """How much data all links have carried, in both directions."""
    directions = pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX
    kibibytes = _fields(handle, [(direction, _ALL_LINKS) for direction in directions])
    return None if None in kibibytes else int(sum(kibibytes)) << 10


def vgpu_licence(handle: Any) -> Figures:
    licences = optional(pynvml.nvmlDeviceGetGridLicensableFeatures, handle)
    if licences is None or not licences.isGridLicenseSupported:
        return Figures()
    features = licences.gridLicensableFeatures[: licences.licensableFeaturesCount]
    return Figures(vgpu_licensed=any(feature.featureState for feature in features))


def processes(handle: Any) -> tuple[ProcessSample, ...] | None:
    """With their memory. None unless the list is complete, since a holder that is not in it would seem idle."""
    rows = optional(queries.process_rows, handle)
    if rows is None:
        return None
    found: dict[tuple[int, int | None], ProcessSample] = {}
    for kind, row in rows:
        gi = queries.instance_number(row.gpuInstanceId)
        # A process with two kinds of context is in two lists, each time with all its memory.
        earlier = found.get((row.pid, gi)) or ProcessSample(pid=row.pid, compute=False)
        found[row.pid, gi] = ProcessSample(
            pid=row.pid,
            gi=gi,
            compute=earlier.compute or kind != "Graphics",
            mps_client=earlier.mps_client or kind == "MPS",
            memory_bytes=earlier.memory_bytes or row.usedGpuMemory,
        )
    return tuple(found.values())


def with_work(
    handle: Any, listed: tuple[ProcessSample, ...] | None, now: Figures, *, since: float, with_ended: bool = False
) -> tuple[ProcessSample, ...] | None:
    """Adds what each process has done after the Unix time `since`, and `with_ended` those that worked and are gone."""
    if listed is None or not (listed or with_ended):
        return listed
    work = optional(_work_by_pid, handle, since)
    # If the GPU is busy and no sample says with what, then having no sample does not show that a process is idle.
    if work is None or (now.utilization and all(one == _NO_WORK for one in work.values())):
        return listed
    # The work of MPS clients is counted for their server, which is in the list like any other process.
    server_may_work = any(work.get(one.pid, _NO_WORK) != _NO_WORK for one in listed if not one.mps_client)
    found = []
    for process in listed:
        own = work.get(process.pid, _NO_WORK)
        if process.mps_client and own == _NO_WORK and server_may_work:
            own = _UNKNOWN_WORK
        found.append(replace(process, utilization=own.utilization, active=own.active))
    if with_ended:
        ended = sorted(work.keys() - {process.pid for process in listed})
        found += [
            ProcessSample(pid=pid, utilization=work[pid].utilization, active=True) for pid in ended if work[pid].active
        ]
    return tuple(found)


def _work_by_pid(handle: Any, since: float) -> dict[int, _Work]:
    """The driver averages over its samples after the Unix time `since`. It keeps 72, which last for 12 s or more."""
    try:
        rows = pynvml.nvmlDeviceGetProcessUtilization(handle, max(int(since * 1_000_000), 0))
    except pynvml.NVMLError_NotFound:
        return {}
    by_pid = defaultdict(list)
    for row in rows:
        if row.pid:  # Some drivers count the rows that they have left empty.
            by_pid[row.pid].append((row.smUtil, row.encUtil, row.decUtil, row.memUtil))
    return {pid: _work(samples) for pid, samples in by_pid.items()}


def _work(samples: list[tuple[int, int, int, int]]) -> _Work:
    """Each sample has the percentages of the SMs and of the other engines. Some drivers give nonsense above 100."""
    highest = max(map(max, samples))
    if highest > 100:
        return _UNKNOWN_WORK
    return _Work(round(sum(sample[0] for sample in samples) / len(samples), 1), highest > 0)
