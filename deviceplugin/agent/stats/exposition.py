"""`/metrics/gpus`: a node's figures in Prometheus's text format, under dcgm-exporter's names and under ours.

The `DCGM_` series are for dashboards and alerts that exist already. Ours need none of them, so that they can be
dropped beside a real dcgm-exporter. The text is written here because prometheus-client appends `_total` to the name
of every counter.
"""

from collections.abc import Iterator
from typing import Literal, get_args

from msgspec import Struct

from deviceplugin.model.stats import Figures, GpuStats, HolderStats, InstanceStats, NodeStats, ThrottleReason
from deviceplugin.parsing.text import escaped

_MIB = 1 << 20
_THROTTLE_REASONS = get_args(ThrottleReason)


class _Metric(Struct, frozen=True):
    name: str
    help: str
    type: Literal["gauge", "counter"] = "gauge"
    divisor: int | None = None  # from the figure's unit to the metric's, of which only whole ones are counted


# A metric, its labels as they are written, and its value if that is known.
_Sample = tuple[_Metric, str, float | None]

# The tables are keyed by the attribute of `Figures`. A GPU instance has figures of its own for the first.
_DCGM_OF_DEVICE = {
    "utilization": _Metric("DCGM_FI_DEV_GPU_UTIL", "Percent of the time in which a kernel ran"),
    "memory_utilization": _Metric("DCGM_FI_DEV_MEM_COPY_UTIL", "Percent of the time in which memory was accessed"),
    "encoder_utilization": _Metric("DCGM_FI_DEV_ENC_UTIL", "How busy the video encoder is, in percent"),
    "decoder_utilization": _Metric("DCGM_FI_DEV_DEC_UTIL", "How busy the video decoder is, in percent"),
    "engine_active": _Metric("DCGM_FI_PROF_GR_ENGINE_ACTIVE", "How busy the compute engine is, from 0 to 1"),
    "tensor_active": _Metric("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", "How busy the tensor cores are, from 0 to 1"),
    "dram_active": _Metric("DCGM_FI_PROF_DRAM_ACTIVE", "How much of the memory's bandwidth is used, from 0 to 1"),
    "memory_used_bytes": _Metric("DCGM_FI_DEV_FB_USED", "MiB of GPU memory in use", divisor=_MIB),
    "memory_free_bytes": _Metric("DCGM_FI_DEV_FB_FREE", "MiB of GPU memory that can be allocated", divisor=_MIB),
    "memory_reserved_bytes": _Metric(
        "DCGM_FI_DEV_FB_RESERVED", "MiB of GPU memory that the driver keeps", divisor=_MIB
    ),
}
# Only the whole card has these. dcgm-exporter repeats them for each of its GPU instances.
_DCGM_OF_CARD = {
    "temperature_celsius": _Metric("DCGM_FI_DEV_GPU_TEMP", "Degrees Celsius of the chip"),
    "memory_temperature_celsius": _Metric("DCGM_FI_DEV_MEMORY_TEMP", "Degrees Celsius of the memory"),
    "power_watts": _Metric("DCGM_FI_DEV_POWER_USAGE", "Watts that the card draws"),
    "energy_millijoules": _Metric(
        "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION", "Millijoules used since the driver was loaded", "counter"
    ),
    "sm_clock_mhz": _Metric("DCGM_FI_DEV_SM_CLOCK", "MHz at which the SMs run"),
    "memory_clock_mhz": _Metric("DCGM_FI_DEV_MEM_CLOCK", "MHz at which the memory runs"),
    "pcie_replays": _Metric("DCGM_FI_DEV_PCIE_REPLAY_COUNTER", "PCIe packets that were sent again", "counter"),
    "pcie_sent_bytes_per_second": _Metric("DCGM_FI_PROF_PCIE_TX_BYTES", "Bytes a second that the GPU sends by PCIe"),
    "pcie_received_bytes_per_second": _Metric("DCGM_FI_PROF_PCIE_RX_BYTES", "Bytes a second that it gets by PCIe"),
    # DCGM gives a rate here, although dcgm-exporter declares a counter.
    "nvlink_bytes_per_second": _Metric(
        "DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL", "Thousands of KiB a second over all NVLinks", "counter", divisor=1_024_000
    ),
    "vgpu_licensed": _Metric("DCGM_FI_DEV_VGPU_LICENSE_STATUS", "1 if the vGPU has its licence"),
    "correctable_remapped_rows": _Metric(
        "DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS", "Memory rows replaced after corrected errors", "counter"
    ),
    "uncorrectable_remapped_rows": _Metric(
        "DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS", "Memory rows replaced after uncorrected errors", "counter"
    ),
    "row_remap_failed": _Metric("DCGM_FI_DEV_ROW_REMAP_FAILURE", "1 if a memory row could not be replaced"),
}
_DCGM_XID = _Metric("DCGM_FI_DEV_XID_ERRORS", "The number of the latest Xid")

_READABLE = _Metric("gpuplug_gpu_readable", "1 if the GPU gave its figures, and else 0")
_UTILIZATION = _Metric("gpuplug_gpu_utilization_ratio", "Compute use of a GPU or GPU instance, from 0 to 1")
_MEMORY_USED = _Metric("gpuplug_gpu_memory_used_bytes", "Memory in use on a GPU or GPU instance")
_MEMORY_TOTAL = _Metric("gpuplug_gpu_memory_total_bytes", "All the memory of a GPU or GPU instance")
_TEMPERATURE = _Metric("gpuplug_gpu_temperature_celsius", "The temperature of the chip")
_SLOWDOWN = _Metric("gpuplug_gpu_slowdown_temperature_celsius", "The temperature at which the GPU throttles itself")
_POWER = _Metric("gpuplug_gpu_power_watts", "What the card draws")
_RAIL = _Metric("gpuplug_gpu_rail_power_watts", "What a Jetson's power rail draws; most also feed the CPU")
_THROTTLED = _Metric("gpuplug_gpu_throttled", "1 while the clocks are held down for this reason")
_OF_HOLDER = {
    kind: (
        _Metric(f"gpuplug_{kind}_gpu_memory_bytes", f"GPU memory of the {kind}'s processes"),
        _Metric(f"gpuplug_{kind}_gpu_utilization_ratio", f"Compute use by the {kind}'s processes, from 0 to 1"),
        _Metric(f"gpuplug_{kind}_gpu_idle_seconds", f"For at least how long the {kind} has not used the GPU"),
    )
    for kind in ("pod", "hold")
}


def render(stats: NodeStats) -> bytes:
    """Version 0.0.4 of the text format. A figure that is unknown has no series."""
    # Keyed by the labels as they are written, so that no series can appear twice.
    families: dict[_Metric, dict[str, float]] = {}
    for gpu in stats.gpus:
        for metric, labels, value in (*_dcgm_samples(stats, gpu), *_own_samples(stats.node, gpu)):
            if value is not None:
                converted = value // metric.divisor if metric.divisor else value
                families.setdefault(metric, {}).setdefault(labels, converted)
    lines = []
    for metric, series in families.items():
        lines.append(f"# HELP {metric.name} {metric.help}\n# TYPE {metric.name} {metric.type}\n")
        lines += [f"{metric.name}{{{labels}}} {value:.15g}\n" for labels, value in series.items()]
    return "".join(lines).encode()


def _dcgm_samples(stats: NodeStats, gpu: GpuStats) -> Iterator[_Sample]:
    """As in dcgm-exporter, a GPU that has GPU instances appears only as those."""
    for instance in gpu.instances or (None,):
        figures = instance.figures if instance else gpu.figures
        labels = _dcgm_labels(stats, gpu, instance)
        for field, metric in _DCGM_OF_DEVICE.items():
            yield metric, labels, getattr(figures, field)
        for field, metric in _DCGM_OF_CARD.items():
            yield metric, labels, getattr(gpu.figures, field)
        yield _DCGM_XID, _labels(labels, err_code=gpu.figures.last_xid), gpu.figures.last_xid


def _dcgm_labels(stats: NodeStats, gpu: GpuStats, instance: InstanceStats | None) -> str:
    pod = _sole_pod(gpu, instance.id if instance else None)
    claim = _only(pod.claims) if pod else None
    return _labels(
        gpu=gpu.index,
        UUID=gpu.uuid or gpu.id,
        pci_bus_id=gpu.pci.upper().zfill(len("00000000:00:00.0")) if gpu.pci else None,
        device=f"nvidia{gpu.index}",  # dcgm-exporter takes the index, even where the minor number differs
        modelName=gpu.name,
        GPU_I_PROFILE=instance.profile if instance else None,
        GPU_I_ID=instance.id if instance else None,
        Hostname=stats.node,  # its spelling up to 4.5.3-4.8.2
        hostname=stats.node,
        DCGM_FI_DRIVER_VERSION=stats.driver_version,
        container=_only(pod.containers) if pod else None,
        namespace=pod.namespace if pod else None,
        pod=pod.name if pod else None,
        dra_claim_name=claim,
        dra_claim_namespace=pod.namespace if pod and claim else None,
    )


def _sole_pod(gpu: GpuStats, instance: int | None) -> HolderStats | None:
    """The pod that has the device to itself. The figures of a shared device are not those of any one pod."""
    holders = [holder for holder in gpu.holders if holder.instance in (instance, None)]
    if gpu.pods_unknown or len(holders) != 1:
        return None
    return holders[0] if holders[0].kind == "pod" and holders[0].instance == instance else None


def _own_samples(node: str, gpu: GpuStats) -> Iterator[_Sample]:
    card, figures = _labels(node=node, gpu=gpu.id, index=gpu.index), gpu.figures
    yield _READABLE, card, gpu.error is None
    yield _TEMPERATURE, card, figures.temperature_celsius
    yield _SLOWDOWN, card, figures.slowdown_temperature_celsius
    yield _POWER, card, figures.power_watts
    for rail, watts in figures.rail_watts.items():
        yield _RAIL, _labels(card, rail=rail), watts
    if figures.throttled_by is not None:
        for reason in _THROTTLE_REASONS:
            yield _THROTTLED, _labels(card, reason=reason), reason in figures.throttled_by
    if not gpu.instances:
        yield from _use_samples(card, figures)
    for instance in gpu.instances:
        yield from _use_samples(_labels(card, gpu_instance=instance.id), instance.figures)
    for holder in gpu.holders:
        yield from _holder_samples(card, holder)


def _use_samples(labels: str, figures: Figures) -> Iterator[_Sample]:
    yield _UTILIZATION, labels, _ratio(figures.compute)
    yield _MEMORY_USED, labels, figures.memory_used_bytes
    yield _MEMORY_TOTAL, labels, figures.memory_total_bytes


def _holder_samples(card: str, holder: HolderStats) -> Iterator[_Sample]:
    if holder.kind == "pod":
        labels = _labels(card, gpu_instance=holder.instance, pod_namespace=holder.namespace, pod_name=holder.name)
    else:
        labels = _labels(card, gpu_instance=holder.instance, hold=holder.name)
    memory, utilization, idle = _OF_HOLDER[holder.kind]
    yield memory, labels, holder.memory_bytes
    yield utilization, labels, _ratio(holder.utilization)
    yield idle, labels, holder.idle_seconds


def _labels(*written: str, **labels: str | int | None) -> str:
    """Adds labels to those that are written already. Prometheus takes an empty one for absent, so it is left out."""
    added = (f'{name}="{_quoted(str(value))}"' for name, value in labels.items() if value not in (None, ""))
    return ",".join((*written, *added))


def _quoted(text: str) -> str:
    return escaped(text).replace("\\", "\\\\").replace('"', '\\"')


def _ratio(percent: float | None) -> float | None:
    return None if percent is None else percent / 100


def _only(names: tuple[str, ...]) -> str | None:
    return names[0] if len(names) == 1 else None
