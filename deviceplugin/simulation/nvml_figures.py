"""The functions of the simulated NVML that tell what a GPU is doing. `nvml.py` says how they are named and called."""

import ctypes
import itertools
import time
from typing import Any

import pynvml
from msgspec import Struct

from deviceplugin.simulation import figures, mig
from deviceplugin.simulation.machine import Card, Instance, Process, Readings

_THROTTLE_BITS = {
    "power-cap": pynvml.nvmlClocksEventReasonSwPowerCap,
    "power-brake": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
    "thermal": pynvml.nvmlClocksEventReasonSwThermalSlowdown,
    "hardware-thermal": pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "hardware": pynvml.nvmlClocksEventReasonHwSlowdown,
}
_RECOVERY_ACTION_FIELD = 230
_NVLINK_FIELDS = pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX
_SAMPLE_ROWS, _SAMPLES_SECONDS = 72, 12  # the driver's buffer of utilization samples
_GPM_SECONDS = 0.1  # between two renewals of the counters


def supported(value: Any) -> Any:
    if value is None:
        raise pynvml.NVMLError_NotSupported
    return value


def put(reference: Any, value: int) -> None:
    reference._obj.value = value


class _GpmSample(Struct, frozen=True):
    source: tuple[str, int | None]  # the GPU and its GPU instance
    readings: Readings
    time: float


class FigureFunctions:
    """A part of `SimulatedLibrary`."""

    def __init__(self, proc_root: str, driver: str) -> None:
        self._proc_root = proc_root
        self._driver = driver  # a loaded library keeps its version
        self._gpm_samples: dict[int | None, _GpmSample | None] = {}  # by address
        self._gpm_addresses = itertools.count(1)

    def _running(self, card: Card) -> list[Process]:
        return list(filter(self._runs, card.processes))

    def _runs(self, process: Process) -> bool:
        return figures.runs(process, self._proc_root)

    def _shows(self, process: Process) -> bool:
        return figures.is_listed(process, self._driver)

    def _readings(self, card: Card) -> Any:
        """The card's `Readings`, of which none is None. The NVML of an Orin has none."""
        if "(nvgpu)" in card.name:
            raise pynvml.NVMLError_NotSupported
        return figures.readings(card.readings, self._at_work(card, "utilization"))

    def _at_work(self, card: Card, engine: str) -> list[Process]:
        return [process for process in card.processes if getattr(process, engine) and self._runs(process)]

    def _device_get_memory_info(self, card: Card, instance: Instance | None, memory: Any) -> None:
        memory._obj.total = supported((instance or card).memory_mib) << 20
        total, reserved, used = figures.memory_mib(card, instance, self._running(card))
        memory._obj.free = (total - reserved - used) << 20
        if hasattr(memory._obj, "reserved"):
            memory._obj.reserved, memory._obj.used = reserved << 20, used << 20
        else:  # the first version of the call
            memory._obj.used = (reserved + used) << 20

    def _device_get_utilization_rates(self, card: Card, rates: Any) -> None:
        readings = self._readings(_without_mig(card))
        rates._obj.gpu, rates._obj.memory = readings.utilization, readings.memory_utilization

    def _device_get_encoder_utilization(self, card: Card, percent: Any, _period: Any) -> None:
        put(percent, figures.load(self._at_work(_without_mig(card), "encoder"), "encoder"))

    def _device_get_decoder_utilization(self, card: Card, percent: Any, _period: Any) -> None:
        put(percent, figures.load(self._at_work(_without_mig(card), "decoder"), "decoder"))

    def _device_get_temperature(self, card: Card, _sensor: Any, celsius: Any) -> None:
        put(celsius, self._readings(card).temperature)

    def _device_get_temperature_threshold(self, card: Card, threshold: Any, celsius: Any) -> None:
        is_slowdown = threshold.value == pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN
        put(celsius, supported(card.readings.slowdown_temperature if is_slowdown else None))

    def _device_get_power_usage(self, card: Card, milliwatts: Any) -> None:
        put(milliwatts, 1000 * self._readings(card).power_watts)

    def _device_get_enforced_power_limit(self, card: Card, milliwatts: Any) -> None:
        put(milliwatts, 1000 * card.readings.power_limit_watts)

    def _device_get_total_energy_consumption(self, card: Card, millijoules: Any) -> None:
        put(millijoules, 1000 * card.readings.energy_joules)

    def _device_get_clock_info(self, card: Card, clock: Any, megahertz: Any) -> None:
        is_memory = clock.value == pynvml.NVML_CLOCK_MEM
        put(megahertz, card.readings.memory_clock_mhz if is_memory else self._readings(card).sm_clock_mhz)

    def _device_get_current_clocks_event_reasons(self, card: Card, bits: Any) -> None:
        idle = 0 if card.processes else pynvml.nvmlClocksEventReasonGpuIdle
        put(bits, idle + sum({_THROTTLE_BITS[reason] for reason in card.readings.throttled_by}))

    _device_get_current_clocks_throttle_reasons = _device_get_current_clocks_event_reasons

    def _device_get_pcie_replay_counter(self, card: Card, count: Any) -> None:
        put(count, card.readings.pcie_replays)

    def _device_get_pcie_throughput(self, card: Card, counter: Any, kibibytes: Any) -> None:
        is_sent = counter.value == pynvml.NVML_PCIE_UTIL_TX_BYTES
        put(kibibytes, card.readings.pcie_sent_kib if is_sent else card.readings.pcie_received_kib)

    def _device_get_remapped_rows(
        self, card: Card, correctable: Any, uncorrectable: Any, _pending: Any, failed: Any
    ) -> None:
        put(correctable, card.readings.correctable_remapped_rows)
        put(uncorrectable, card.readings.uncorrectable_remapped_rows)
        put(failed, card.remapping_failed)

    def _device_get_field_values(self, card: Card, _count: Any, fields: Any) -> None:
        for field in fields._obj:
            if field.fieldId == _RECOVERY_ACTION_FIELD:
                field.valueType, field.value.uiVal = pynvml.NVML_VALUE_TYPE_UNSIGNED_INT, card.recovery_action
            elif field.fieldId == pynvml.NVML_FI_DEV_MEMORY_TEMP:
                celsius = self._readings(card).memory_temperature
                field.valueType, field.value.uiVal = pynvml.NVML_VALUE_TYPE_UNSIGNED_INT, celsius
            elif field.fieldId in _NVLINK_FIELDS and (card.nvlinks or card.nvswitch_links):
                field.valueType, field.value.ullVal = (
                    pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG,
                    card.readings.nvlink_kib,
                )
            else:
                field.nvmlReturn = pynvml.NVML_ERROR_NOT_SUPPORTED

    def _device_get_grid_licensable_features(self, card: Card, features: Any) -> None:
        if card.readings.vgpu_licensed is not None:
            features._obj.isGridLicenseSupported = features._obj.licensableFeaturesCount = 1
            feature = features._obj.gridLicensableFeatures[0]
            feature.featureCode = pynvml.NVML_GRID_LICENSE_FEATURE_CODE_VGPU
            feature.featureState = card.readings.vgpu_licensed

    def _device_get_process_utilization(self, card: Card, rows: Any, count: Any, since: Any) -> None:
        """As the driver does, it asks for room for its whole buffer before it looks into it."""
        _without_mig(card)
        if rows is None or count._obj.value < _SAMPLE_ROWS:
            put(count, _SAMPLE_ROWS)
            raise pynvml.NVMLError_InsufficientSize
        now = time.time()
        work = list(self._work_after(card, max(since.value / 1_000_000, now - _SAMPLES_SECONDS)).items())
        if not work:
            raise pynvml.NVMLError_NotFound
        for row, (pid, engines) in zip(rows, work, strict=False):
            row.pid, row.timeStamp = pid, int(now * 1_000_000)
            row.smUtil, row.encUtil, row.decUtil = (min(percent, 100) for percent in engines)
        put(count, min(len(work), _SAMPLE_ROWS))

    def _work_after(self, card: Card, since: float) -> dict[int, tuple[int, int, int]]:
        """The use of the SMs, the encoder and the decoder, by PID.

        Work that has stopped stays in the buffer for a while, even if its process has ended.
        """
        server = next((process for process in card.processes if process.kind == "mps-server"), None)
        work: dict[int, tuple[int, int, int]] = {}
        for process in card.processes:
            if not (process.utilization or process.encoder or process.decoder) or not self._shows(process):
                continue
            has_worked = self._runs(process) if process.stopped_at is None else process.stopped_at > since
            charged = server if process.kind == "mps" else process
            if has_worked and charged:
                sm, encoder, decoder = work.get(charged.pid, (0, 0, 0))
                work[charged.pid] = sm + process.utilization, encoder + process.encoder, decoder + process.decoder
        return work

    def _gpm_query_device_support(self, card: Card, support: Any) -> None:
        support._obj.isSupportedDevice = _has_gpm(card)

    def _gpm_sample_alloc(self, sample: Any) -> None:
        address = ctypes.c_void_p.from_buffer(sample._obj).value = next(self._gpm_addresses)
        self._gpm_samples[address] = None

    def _gpm_sample_free(self, sample: Any) -> None:
        del self._gpm_samples[self._allocated(sample)]

    def _allocated(self, sample: Any) -> int | None:
        if (address := ctypes.c_void_p.from_buffer(sample).value) not in self._gpm_samples:
            raise pynvml.NVMLError_InvalidArgument
        return address

    def _gpm_sample_get(self, card: Card, sample: Any) -> None:
        self._take_gpm_sample(card, None, self._readings(card), sample)

    def _gpm_mig_sample_get(self, card: Card, gi: int, sample: Any) -> None:
        inside = [process for process in self._at_work(card, "utilization") if process.gi == gi]
        self._take_gpm_sample(card, gi, figures.readings(mig.gpu_instance(card, gi).readings, inside), sample)

    def _take_gpm_sample(self, card: Card, gi: int | None, readings: Readings, sample: Any) -> None:
        if not _has_gpm(card):
            raise pynvml.NVMLError_NotSupported
        self._gpm_samples[self._allocated(sample)] = _GpmSample((card.uuid, gi), readings, time.monotonic())

    def _gpm_metrics_get(self, reference: Any) -> None:
        """Gives the figures at the second sample, where the driver would give the average between the two."""
        request = reference._obj
        first, second = (self._gpm_samples[self._allocated(sample)] for sample in (request.sample1, request.sample2))
        if not (first and second) or first.source != second.source or second.time - first.time < _GPM_SECONDS:
            raise pynvml.NVMLError_InvalidArgument
        values = {
            pynvml.NVML_GPM_METRIC_GRAPHICS_UTIL: second.readings.utilization,
            pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL: second.readings.tensor_active,
            pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL: second.readings.memory_utilization,
            pynvml.NVML_GPM_METRIC_PCIE_TX_PER_SEC: second.readings.pcie_sent_kib / 1024,
            pynvml.NVML_GPM_METRIC_PCIE_RX_PER_SEC: second.readings.pcie_received_kib / 1024,
        }
        for metric in request.metrics[: request.numMetrics]:
            metric.nvmlReturn = 0 if metric.metricId in values else pynvml.NVML_ERROR_NOT_SUPPORTED
            metric.value = values.get(metric.metricId, 0)


def _without_mig(card: Card) -> Card:
    if card.mig is not None:
        raise pynvml.NVMLError_NotSupported
    return card


def _has_gpm(card: Card) -> bool:
    """Only the data-centre GPUs from Hopper on have it."""
    return card.compute_capability[0] in (9, 10)
