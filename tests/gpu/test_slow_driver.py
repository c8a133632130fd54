"""A slow answer costs no GPU, and a hang costs only its own. The clock is the test's, so load changes nothing."""

import threading
import time
import types

import pynvml
import pytest

from deviceplugin.gpu import deadline, polling, queries
from deviceplugin.gpu.errors import NvmlError
from deviceplugin.simulation.kubelet import wait_for


@pytest.fixture
def clock(monkeypatch):
    """Calls are never waited for long, and grow old only when the test moves the time."""
    clock = types.SimpleNamespace(now=1000.0)
    monkeypatch.setattr(deadline, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(polling, "_WAIT_SECONDS", 0.02)
    return clock


@pytest.fixture
def rig(make_rig, clock):
    rig = make_rig()
    view = rig.view()
    rig.view = lambda: view
    rig.scan = lambda: rig.discovery.scan(view, rig.settings)
    rig.scan()
    return rig


class Turnstile:
    """Holds up one GPU's probe before each of two queries, until the test lets it pass."""

    def __init__(self, monkeypatch, rig, position):
        self._arrived, self._passes = threading.Semaphore(0), threading.Semaphore(0)
        self.is_open = False
        uuid, health = rig.card(position).uuid, queries._health_readings

        def slowly(handle, fabric_problem):
            for _ in range(2):
                if pynvml.nvmlDeviceGetUUID(handle) == uuid and not self.is_open:
                    self._arrived.release()
                    self._passes.acquire()
            return health(handle, fabric_problem)

        monkeypatch.setattr(queries, "_health_readings", slowly)

    def await_arrival(self):
        assert self._arrived.acquire(timeout=20)

    def let_pass(self):
        self._passes.release()

    def open(self):
        self.is_open = True
        self.let_pass()


def settle(rig, slow):
    """Scans until that many probes are under way, so that the test's clock ages no other."""
    wait_for(lambda: rig.scan() and len(rig.discovery.nvml._poller._slow) == slow)


def test_slow_calls_add_up_to_no_hang(rig, clock, monkeypatch):
    """A probe may take longer than a hang, as long as each of its calls returns."""
    turnstile = Turnstile(monkeypatch, rig, 1)
    settle(rig, 1)
    for _ in range(2):
        turnstile.await_arrival()
        settle(rig, 1)
        clock.now += 15
        assert rig.faulty() == []
        turnstile.let_pass()
    turnstile.open()
    settle(rig, 0)
    assert rig.faulty() == []


def test_hang(rig, clock, monkeypatch):
    """After 20 s of silence that GPU alone is out, the scanner learns when to scan, and an answer ends it."""
    turnstile = Turnstile(monkeypatch, rig, 1)
    settle(rig, 1)
    turnstile.await_arrival()
    settle(rig, 1)
    clock.now += 19
    assert (rig.faulty(), rig.discovery.nvml.seconds_until_hung()) == ([], 1)
    settle(rig, 1)
    clock.now += 1
    assert [gpu.timed_out for gpu in rig.scan().gpus] == [False, True, False, False]
    assert rig.faulty() == [1]
    turnstile.open()
    wait_for(lambda: rig.faulty() == [])


def test_lost_gpu_beside_a_slow_one(rig, monkeypatch):
    """A slow GPU does not hold up the news of another's loss, which is no time-out."""
    turnstile = Turnstile(monkeypatch, rig, 0)
    settle(rig, 1)
    rig.inject("lose", "2")
    wait_for(lambda: rig.faulty() == [2])
    assert not rig.scan().gpus[2].timed_out
    turnstile.open()


def test_whole_driver_stalls(rig, clock):
    """A stall of the first call costs no GPU for 20 s, and then all of them, as a time-out."""
    settle(rig, 0)
    rig.inject("stall", "nvmlSystemGetCudaDriverVersion")
    settle(rig, 1)
    clock.now += 19
    assert rig.faulty() == []
    clock.now += 1
    assert all(gpu.fault and gpu.timed_out for gpu in rig.scan().gpus)
    rig.inject("resume", "nvmlSystemGetCudaDriverVersion")
    wait_for(lambda: rig.faulty() == [])


def test_hung_gpu_and_shifted_indexes(make_rig, monkeypatch):
    """A GPU whose calls never return costs only itself, also after another GPU has moved up to its index."""
    monkeypatch.setattr(polling, "HUNG_SECONDS", 0.5)
    monkeypatch.setattr(polling, "_WAIT_SECONDS", 0.1)
    rig = make_rig()
    wait_for(lambda: len(rig.scan().gpus) == 4)
    rig.inject("hang", "1")
    wait_for(lambda: rig.faulty() == [1])
    rig.inject("remove", "0")
    wait_for(lambda: rig.faulty() == [0, 1])


def test_fresh_scan_is_no_earlier_answer(make_rig, monkeypatch, tmp_path, start_scanner):
    """Whoever has changed the hardware gets a probe that began afterwards, however slow the driver is."""
    monkeypatch.setattr(polling, "_WAIT_SECONDS", 0.01)
    rig = make_rig(run_dir=str(tmp_path / "run"), scan_interval=86400)
    scanner = start_scanner(rig.discovery, rig.settings, lambda: None)
    wait_for(lambda: scanner.latest)
    rig.inject("slow", "nvmlDeviceGetFieldValues", "0.3")
    rig.inject("fail-remap", "0")
    assert scanner.fresh(20).inventory.gpus[0].health.remapping_failed
    rig.inject("fail-remap", "3")  # by now the probes of the four GPUs are out of step
    assert scanner.fresh(20).inventory.gpus[3].health.remapping_failed


def test_slow_gpu_after_nvml_is_opened_again(rig, monkeypatch):
    """It stays as it was and holds no other up, but its old handle is not used."""
    nvml, uuid = rig.discovery.nvml, rig.card(0).uuid
    settle(rig, 0)
    nvml.close()
    turnstile = Turnstile(monkeypatch, rig, 0)
    rig.inject("lose", "2")
    wait_for(lambda: rig.faulty() == [2])
    with pytest.raises(NvmlError):
        nvml.processes(uuid)
    turnstile.open()
    settle(rig, 0)
    assert nvml.processes(uuid) == ()


def test_slow_process_lists_add_up_to_no_time_out(rig, clock, monkeypatch):
    processes = queries._process_rows

    def slowly(*arguments):
        clock.now += 10
        found = processes(*arguments)
        time.sleep(0.15)  # longer than the first, short wait
        return found

    monkeypatch.setattr(queries, "_process_rows", slowly)
    uuid = rig.card(0).uuid
    assert rig.discovery.nvml.processes_of_each([uuid]) == {uuid: ()}
