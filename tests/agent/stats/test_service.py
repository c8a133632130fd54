"""When the agent reads the GPUs, and how it counts idle time."""

from types import SimpleNamespace

import pytest

from deviceplugin.agent.stats import service
from deviceplugin.gpu.scanner import Scan
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.stats import GpuSample, ProcessSample
from tests.agent.stats.parts import GPU, INVENTORY, hold, in_hold, in_pod, observation

SCAN = Scan(settings=None, view=None, inventory=INVENTORY)
POD = observation({"a": GPU}, processes=[in_pod(1, "a")])


class Bench:
    """The service, between a clock and a GPU that the test sets."""

    def __init__(self, *, tracks_idle=True):
        self.now, self.calls, self.wakes = 100, [], 0
        self.percent = 0
        self.next_observation = POD
        self.service = service.StatsService(self, "node", self.reconcile, tracks_idle=tracks_idle)

    def reconcile(self):
        self.wakes += 1
        self.observe(self.next_observation)

    def observe(self, observed):
        self.service.observed(SCAN, observed)

    def read(self, _scan):
        self.calls.append("read")
        return self._samples()

    def read_activity(self, _scan, _gpu_ids, _since):
        self.calls.append("activity")
        return self._samples()

    def _samples(self):
        if self.percent is None:
            return {GPU: GpuSample(error="it hangs")}
        return {GPU: GpuSample(processes=(ProcessSample(pid=1, utilization=self.percent, active=self.percent > 0),))}

    def gpu(self):
        self.now += 1
        return self.service.stats().gpus[0]

    def idle_after(self, *percents):
        """Takes a sample of each load, 15 s apart."""
        for self.percent in percents:
            self.now += 14
            self.service.sample_idle(0)
            holders = self.gpu().holders
        return [holder.idle_seconds for holder in holders]


@pytest.fixture
def bench(monkeypatch):
    made = Bench()
    monkeypatch.setattr(service, "time", SimpleNamespace(monotonic=lambda: made.now))
    made.observe(POD)
    return made


def test_nothing_is_read_before_the_first_reconcile():
    early = Bench()
    early.service.sample_idle(0)
    assert (early.service.stats(), early.calls) == (None, [])


def test_all_who_ask_within_a_second_share_a_reading(bench):
    first = bench.service.stats()
    bench.now += 0.9
    assert bench.service.stats() is first
    bench.now += 0.2
    assert bench.service.stats() is not first
    assert bench.calls == ["read", "read"]


def test_a_gpu_without_a_holder_is_not_sampled(bench):
    bench.observe(observation())
    bench.service.sample_idle(0)
    assert bench.calls == []


@pytest.mark.parametrize(
    ("loads", "seconds"),
    [([0], 0), ([0, 0, 0], 30), ([0, 0, 50], 0), ([0, 0, 50, 0, 0], 15), ([0, 0, None], None), ([0, None, 0, 0], 15)],
)
def test_idle_time_covers_only_samples_that_saw_no_work(bench, loads, seconds):
    assert bench.idle_after(*loads) == [seconds]


def test_work_that_a_scrape_sees_between_samples_ends_the_idle_time(bench):
    bench.idle_after(0, 0)
    bench.percent = 50
    assert bench.gpu().holders[0].idle_seconds == 0
    assert bench.idle_after(0) == [0]


def test_a_new_hold_of_the_same_name_starts_its_own_clock(bench):
    bench.observe(observation(holds=[hold("x")], processes=[in_hold(1, "x")]))
    assert bench.idle_after(0, 0) == [15]
    bench.observe(observation(holds=[hold("x", bind="b" * 14)], processes=[in_hold(1, "x")]))
    assert bench.gpu().holders[0].idle_seconds is None


def test_an_outage_of_the_api_server_hides_a_pod_and_keeps_its_clock(bench):
    bench.idle_after(0)
    bench.observe(observation({"a": GPU}, processes=[in_pod(1, "a")], pods=Unknown("refused")))
    assert bench.idle_after(0) == []
    assert (bench.gpu().pods_unknown, [process.pid for process in bench.gpu().other_processes]) == (True, [1])
    bench.observe(POD)
    assert bench.idle_after(0) == [32]


def test_holders_that_cannot_be_observed_are_unknown_and_not_idle(bench):
    bench.idle_after(0, 0)
    bench.next_observation = None
    bench.observe(None)
    assert (bench.idle_after(0), bench.gpu().pods_unknown) == ([], True)
    bench.observe(POD)
    assert bench.idle_after(0) == [0]


def test_a_sample_looks_back_over_its_whole_interval_after_the_clock_is_set_back(bench):
    clock, asked = iter([5000, 5011, 1021]), []
    service.time.time, service.time.sleep = clock.__next__, lambda _: None
    bench.service.sample_idle = asked.append
    with pytest.raises(StopIteration):
        bench.service._sample_for_ever(10)
    assert asked == [5000, 1011]


def test_without_samples_there_is_no_idle_time():
    off = Bench(tracks_idle=False)
    off.percent = 50
    off.observe(POD)
    stats = off.service.stats()
    assert (stats.tracks_idle, stats.gpus[0].holders[0].idle_seconds) == (False, None)


def test_a_new_process_starts_a_reconcile_and_is_named_in_the_same_answer(bench):
    bench.observe(observation({"a": GPU}))
    assert [process.command for process in bench.gpu().holders[0].processes] == ["python"]


def test_a_process_that_no_reconcile_finds_starts_only_one(bench):
    bench.next_observation = observation({"a": GPU})
    bench.observe(bench.next_observation)
    bench.idle_after(0, 0)
    assert bench.wakes == 1


def test_a_process_of_a_pod_that_was_not_given_the_gpu_is_named_with_it(bench):
    bench.observe(observation({"a": "GPU-other"}, processes=[in_pod(1, "a")]))
    gpu = bench.gpu()
    assert (gpu.holders, gpu.other_processes[0].pod) == ((), "team-a/a")
    assert [(instance.id, instance.profile) for instance in gpu.instances] == [(1, "3g.20gb"), (2, "3g.20gb")]
