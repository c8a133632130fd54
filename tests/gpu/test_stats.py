"""Reading what the GPUs are doing, through pynvml from the simulated driver."""

import os
import threading
import time
from collections import Counter

import pynvml
import pytest
from msgspec.structs import asdict

from deviceplugin.gpu import nvml, stats
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.scanner import Scan
from deviceplugin.gpu.stats import StatsReader
from deviceplugin.host.library import InterceptedLibrary
from deviceplugin.model.stats import Figures, GpuSample, ProcessSample
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.simulation.machine import Instance, Process, Readings

MIB = 1 << 20
ONE, OTHER, THIRD = os.getpid(), os.getppid(), 1
ENDED = 4_999_999  # above the kernel's highest PID
PATIENT = 60


class Bench:
    """A reader on a rig. `calls` counts the calls into NVML, and `answers` replaces functions."""

    def __init__(self, rig):
        self.rig, self.calls, self.answers = rig, Counter(), {}
        rig.discovery = Discovery(lambda path: InterceptedLibrary(rig.host.load_library(path), self._call))
        self.nvml = rig.discovery.nvml
        self.reader = StatsReader(self.nvml)
        self.rescan()

    def _call(self, symbol, function, *arguments):
        self.calls[symbol] += 1
        return self.answers[symbol](function, *arguments) if symbol in self.answers else function(*arguments)

    def rescan(self):
        self.scan = Scan(settings=self.rig.settings, view=self.rig.view(), inventory=self.rig.scan())
        self.ids = [gpu.id for gpu in self.scan.inventory.gpus]

    def set(self, position=0, **fields):
        with self.rig.host.changing() as machine:
            for name, value in fields.items():
                setattr(machine.gpus[position], name, value)

    def read(self):
        samples = self.reader.read(self.scan)
        return [samples[gpu_id] for gpu_id in self.ids]

    def activity(self, since):
        (sample,) = self.reader.read_activity(self.scan, self.ids[:1], since).values()
        return sample


@pytest.fixture
def make_bench(make_rig, monkeypatch):
    """A busy machine must not make a sound GPU miss the deadline, so only the tests of that have a short one."""
    monkeypatch.setattr(stats, "DEADLINE_SECONDS", PATIENT)
    return lambda host="t4", **settings: Bench(make_rig(host, **settings))


def known(figures):
    return {name for name, value in asdict(figures).items() if value not in (None, {})}


def work(sample):
    return {process.pid: (process.utilization, process.active) for process in sample.processes}


def split_hopper(bench):
    halves = [
        Instance(uuid=f"MIG-{gi:08}-0000-4000-8000-000000000000", gi=gi, slices=3, memory_mib=40192) for gi in (1, 2)
    ]
    bench.set(mig=halves, processes=[Process(ONE, gi=1, ci=0, memory_mib=1000, utilization=80)])
    bench.rescan()


def test_every_figure_of_a_gpu(make_bench):
    bench = make_bench("h100")
    readings = Readings(
        throttled_by=("thermal", "power-cap"),
        pcie_replays=3,
        pcie_sent_kib=2048,
        pcie_received_kib=512,
        correctable_remapped_rows=2,
        uncorrectable_remapped_rows=1,
    )
    bench.set(readings=readings, processes=[Process(ONE, memory_mib=2047, utilization=80, encoder=7, decoder=9)])
    busy, idle, *_ = bench.read()
    assert busy.figures == Figures(
        utilization=80,
        memory_utilization=40,
        encoder_utilization=7,
        decoder_utilization=9,
        engine_active=0.8,
        tensor_active=0.2,
        dram_active=0.4,
        memory_total_bytes=81559 * MIB,
        memory_used_bytes=2048 * MIB,
        memory_free_bytes=78999 * MIB,
        memory_reserved_bytes=512 * MIB,
        temperature_celsius=62,
        memory_temperature_celsius=67,
        slowdown_temperature_celsius=89,
        power_watts=290,
        power_limit_watts=400,
        energy_millijoules=5_000_000,
        sm_clock_mhz=1410,
        memory_clock_mhz=1215,
        throttled_by=("power-cap", "thermal"),
        pcie_replays=3,
        pcie_sent_bytes_per_second=2 * MIB,
        pcie_received_bytes_per_second=MIB // 2,
        correctable_remapped_rows=2,
        uncorrectable_remapped_rows=1,
        row_remap_failed=False,
    )
    assert busy.processes == (ProcessSample(pid=ONE, memory_bytes=2047 * MIB, utilization=80, active=True),)
    assert (idle.figures.utilization, idle.figures.throttled_by, idle.processes) == (0, (), ())

    # NVLink's figure takes two readings.
    bench.set(readings=Readings(nvlink_kib=1 << 20))
    busy, idle, *_ = bench.read()
    assert busy.figures.nvlink_bytes_per_second > 2048 * MIB / PATIENT
    assert idle.figures.nvlink_bytes_per_second == 0


def test_a_vgpu_from_before_hopper(make_bench):
    bench = make_bench()
    assert bench.read()[0].figures.vgpu_licensed is None
    bench.set(readings=Readings(vgpu_licensed=False, pcie_sent_kib=3))
    bench.rescan()
    figures = bench.read()[0].figures
    assert (figures.vgpu_licensed, figures.pcie_sent_bytes_per_second, figures.engine_active) == (False, 3072, None)
    bench.rig.inject("reading", "0", "vgpuLicensed", "true")
    assert bench.read()[0].figures.vgpu_licensed is True


def test_a_refused_query_costs_only_its_figures(make_bench):
    bench = make_bench()
    bench.set(processes=[Process(ONE, utilization=30)])
    everything = known(bench.read()[0].figures)
    costs = {
        "nvmlDeviceGetUtilizationRates": {"utilization", "memory_utilization"},
        "nvmlDeviceGetPowerUsage": {"power_watts"},
        "nvmlDeviceGetFieldValues": {"memory_temperature_celsius"},
        "nvmlDeviceGetMemoryInfo_v2": {"memory_reserved_bytes"},
        "nvmlDeviceGetCurrentClocksEventReasons": set(),
    }
    for symbol, cost in costs.items():
        bench.answers = {symbol: lambda *_: pynvml.NVML_ERROR_NO_PERMISSION}
        (sample,) = bench.read()
        assert (everything - known(sample.figures), work(sample)) == (cost, {ONE: (30, True)})
    bench.answers = {"nvmlDeviceGetProcessUtilization": lambda *_: pynvml.NVML_ERROR_NOT_SUPPORTED}
    assert bench.read()[0].processes == (ProcessSample(pid=ONE, memory_bytes=400 * MIB),)
    bench.answers = {"nvmlDeviceGetGraphicsRunningProcesses_v3": lambda *_: pynvml.NVML_ERROR_UNKNOWN}
    (sample,) = bench.read()
    assert (known(sample.figures), sample.processes) == (everything, None)
    bench.rig.inject("unload")
    assert bench.read() == [GpuSample(error="the driver gives no figures")]


def test_each_process_is_listed_once_with_its_own_figures(make_bench):
    bench = make_bench()
    both = [Process(ONE, kind, memory_mib=100) for kind in ("compute", "graphics")]
    bench.set(processes=[*both, Process(OTHER, "graphics", memory_mib=None, decoder=5)])
    assert bench.read()[0].processes == (
        ProcessSample(pid=ONE, memory_bytes=100 * MIB, utilization=0, active=False),
        ProcessSample(pid=OTHER, compute=False, utilization=0, active=True),
    )


def test_an_mps_clients_work_is_unknown_while_its_server_works(make_bench):
    bench = make_bench()
    bench.set(processes=[Process(THIRD, "mps-server"), Process(ONE, "mps", utilization=30), Process(OTHER, "mps")])
    (sample,) = bench.read()
    assert work(sample) == {THIRD: (30, True), ONE: (None, None), OTHER: (None, None)}
    assert [process.pid for process in sample.processes if process.mps_client] == [ONE, OTHER]
    bench.rig.inject("work", "0", str(ONE), "0", "400")
    assert set(work(bench.read()[0]).values()) == {(0, False)}


def test_no_process_is_idle_on_a_busy_gpu_without_samples(make_bench):
    bench = make_bench()
    bench.set(processes=[Process(ONE)], readings=Readings(utilization=90))
    assert work(bench.activity(0)) == {ONE: (None, None)}


def test_repeated_empty_and_absurd_samples(make_bench):
    def samples(function, handle, rows, count, since):
        if rows is None:
            return function(handle, rows, count, since)
        for row, (pid, percent) in zip(rows, [(ONE, 20), (OTHER, 4_000_000), (ONE, 50)], strict=False):
            row.pid, row.smUtil = pid, percent
        return 0  # with the count of the whole buffer

    bench = make_bench()
    bench.set(processes=[Process(ONE), Process(OTHER)])
    bench.answers["nvmlDeviceGetProcessUtilization"] = samples
    assert work(bench.activity(0)) == {ONE: (35, True), OTHER: (None, None)}


def test_activity_looks_back_and_lists_work_that_has_ended(make_bench):
    bench = make_bench("pcie")
    stop = time.time() + PATIENT  # so that it does not leave the driver's buffer during the test
    bench.set(processes=[Process(pid, utilization=10, stopped_at=stop) for pid in (ONE, ENDED)])
    assert work(bench.activity(stop - 1)) == {ONE: (10, True), ENDED: (10, True)}
    assert work(bench.activity(stop + 1)) == {ONE: (0, False)}
    assert bench.calls["nvmlDeviceGetUtilizationRates"] == 2
    assert bench.calls["nvmlDeviceGetPowerUsage"] == 0
    assert work(bench.read()[0]) == {ONE: (10, True)}


def test_instances_have_only_memory_before_hopper(make_bench):
    bench = make_bench("mig")
    bench.set(processes=[Process(ONE, gi=3, ci=0, memory_mib=999, utilization=50)])
    split, _ = bench.read()
    assert {gi: one.memory_used_bytes // MIB for gi, one in split.instances.items()} == {2: 1, 3: 1000, 9: 1}
    assert {one.compute for one in (split.figures, *split.instances.values())} == {None}
    assert split.processes == (ProcessSample(pid=ONE, gi=3, memory_bytes=999 * MIB),)


def test_gpm_samples_are_reused_until_they_are_stale_or_nvml_restarts(make_bench, monkeypatch):
    def samples_taken(read):
        bench.calls.clear()
        assert {gi: one.compute for gi, one in read().instances.items()} == {1: 80, 2: 0}
        return bench.calls["nvmlGpmMigSampleGet"] // 2

    def read():
        return bench.read()[0]

    bench = make_bench("h100")
    split_hopper(bench)
    assert [samples_taken(read), samples_taken(read)] == [2, 1]
    assert [samples_taken(lambda: bench.activity(time.time() - PATIENT)) for _ in range(2)] == [2, 1]
    bench.nvml.close()
    bench.rescan()
    assert samples_taken(read) == 2
    assert bench.calls["nvmlGpmSampleFree"] == bench.calls["nvmlGpmSampleAlloc"] > 0
    monkeypatch.setattr(stats, "_STALE_SECONDS", 0)
    assert samples_taken(read) == 2


def test_the_last_xid_outlasts_its_gpu(make_bench):
    bench = make_bench("mig")
    bench.reader.follow_xids()
    bench.rescan()
    assert bench.read()[0].figures.last_xid is None
    bench.rig.inject("instance-xid", "0", "31", "3")
    bench.rescan()
    wait_for(lambda: bench.read()[0].figures.last_xid == 31, "the Xid")
    bench.rig.inject("lose", "0")
    lost, sound = bench.read()
    assert (lost.figures, "NVML error 15" in lost.error) == (Figures(last_xid=31), True)
    assert (sound.error, sound.figures.last_xid) == (None, None)

    # One that no scan has collected is not lost when NVML closes.
    bench.rig.inject("xid", "1", "119")
    bench.nvml.close()
    wait_for(lambda: bench.read()[1].figures.last_xid == 119, "the Xid")


def test_a_hung_gpu_costs_its_own_rows_and_one_thread(make_bench, monkeypatch):
    bench = make_bench("mig")
    bench.rig.inject("hang", "0")
    bench.calls.clear()
    with monkeypatch.context() as patch:
        patch.setattr(stats, "DEADLINE_SECONDS", 0.05)
        assert bench.activity(0) == GpuSample(error="no answer from the driver in 0.05 s")
    wait_for(lambda: bench.calls, "the call that hangs")

    # From now on it is not asked, and not waited for.
    monkeypatch.setattr(stats, "DEADLINE_SECONDS", 3600)
    assert bench.activity(0).error
    assert bench.calls.total() == 1
    hung, sound = bench.read()
    assert (hung.processes, "no answer" in hung.error, sound.figures.utilization) == (None, True, 0)
    bench.rig.inject("mend", "0")
    wait_for(lambda: bench.read()[0].error is None, "its figures")


def test_a_shutdown_waits_for_the_call_that_a_reading_is_in(make_bench, monkeypatch):
    def slow(function, *arguments):
        wait_for(lambda: stats_call.abandoned, "the shutdown to begin")
        order.append("answer")
        return function(*arguments)

    monkeypatch.setattr(nvml, "_ASIDE_SECONDS", PATIENT)
    bench, order = make_bench(), []
    bench.answers = {"nvmlDeviceGetPowerUsage": slow, "nvmlShutdown": lambda call: order.append("shutdown") or call()}
    started = threading.Event()
    stats_call = bench.nvml.start_aside(
        bench.ids[0], PATIENT, lambda handle, _: started.wait() and pynvml.nvmlDeviceGetPowerUsage(handle)
    )
    started.set()
    wait_for(lambda: bench.calls["nvmlDeviceGetPowerUsage"], "the slow call")
    bench.nvml.close()
    assert order == ["answer", "shutdown"]


def test_a_reading_holds_up_nothing_and_uses_no_handle_after_a_shutdown(make_bench, monkeypatch):
    monkeypatch.setattr(nvml, "_ASIDE_SECONDS", 0)
    bench, samples, resumed = make_bench(), [], threading.Event()
    bench.answers["nvmlDeviceGetTemperature"] = lambda *_: 0 if resumed.wait(PATIENT) else pynvml.NVML_ERROR_TIMEOUT
    reading = threading.Thread(target=lambda: samples.extend(bench.read()))
    reading.start()
    wait_for(lambda: bench.calls["nvmlDeviceGetTemperature"], "the call that hangs")
    assert bench.nvml.processes_of_each(bench.ids) == {bench.ids[0]: ()}
    assert bench.rig.faulty() == []
    bench.nvml.close()
    assert bench.calls["nvmlShutdown"] == 1
    bench.rescan()
    assert reading.is_alive()

    bench.calls.clear()
    resumed.set()
    reading.join()
    assert (bench.calls, "NVML is closed" in samples[0].error) == ({}, True)
    assert bench.read()[0].error is None


def test_a_process_list_that_hangs_does_not_hold_up_a_reading(make_bench):
    bench, asked, done = make_bench(), threading.Event(), threading.Event()
    listing = threading.Thread(target=bench.nvml.ask, args=(bench.ids[0], lambda _: (asked.set(), done.wait()), 3600))
    listing.start()
    try:
        asked.wait()
        assert bench.read()[0].figures.utilization == 0
    finally:
        done.set()
        listing.join()


def test_thor_has_its_files_and_nvml(make_bench):
    bench = make_bench("thor-dgpu")
    bench.set(unsupported=[], processes=[Process(ONE, utilization=40)])
    thor, discrete = bench.read()
    assert (thor.figures.utilization, work(thor), discrete.figures.utilization) == (40, {ONE: (40, True)}, 0)
    assert thor.figures.rail_watts
    bench.nvml.close()
    thor, discrete = bench.read()
    assert (thor.error, bool(thor.figures.rail_watts), thor.processes) == (None, True, None)
    assert "NVML is closed" in discrete.error


def test_wsl_has_the_figures_of_a_single_gpu(make_bench, tmp_path):
    card = '{"uuid": "GPU-11111111-2222-4333-8444-555555555550", "name": "RTX", "readings": {"utilization": 25}}'
    (tmp_path / "pc.json").write_text(f'{{"description": "A PC", "platform": "wsl", "gpus": [{card}]}}')
    bench = make_bench(str(tmp_path / "pc.json"))
    assert "no usable libnvidia-ml.so.1" in bench.read()[0].error
    (bench.rig.root / "usr/lib/libnvidia-ml.so.1").touch()
    bench.rescan()
    (sample,) = bench.read()
    assert (sample.figures.utilization, sample.processes) == (25, None)
