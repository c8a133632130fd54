"""Each holder gets its own figures, or none."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deviceplugin.agent.stats.attribution import divide
from deviceplugin.agent.stats.holdings import holdings_of
from deviceplugin.model.claims import PreparedClaim, PreparedDevice
from deviceplugin.model.evidence import HIDDEN, CheckpointView, Grant, Pod, Unknown
from deviceplugin.model.inventory import GpuProcess
from deviceplugin.model.stats import Figures, GpuSample, ProcessSample
from tests.agent.stats.parts import GPU, hold, in_hold, in_pod, observation, on_host
from tests.support import effort

BUSY, QUIET = Figures(utilization=90, memory_used_bytes=999), Figures(utilization=0, memory_used_bytes=999)
ONE, TWO = {"a": GPU}, {"a": f"{GPU}::0", "b": f"{GPU}::1"}
MPS_SERVER = on_host(9, "nvidia-cuda-mps")


def works(pid, memory, percent, **more):
    active = None if percent is None else percent > 0
    return ProcessSample(pid=pid, memory_bytes=memory, utilization=percent, active=active, **more)


def shares(observed, processes, figures=BUSY, **more):
    """Memory, utilization and activity, by holder."""
    found = divide(GPU, GpuSample(figures=figures, processes=processes, **more), holdings_of(observed))
    return {one.holding.id.split()[0]: (one.memory_bytes, one.utilization, one.active) for one in found.holders}


def test_pods_that_share_a_gpu_get_the_sums_of_their_own_processes():
    observed = observation(TWO | {"c": f"{GPU}::2"}, processes=[in_pod(1, "a"), in_pod(2, "a"), in_pod(3, "b")])
    found = shares(observed, (works(1, 10, 60), works(2, 20, 30), works(3, 40, 0)))
    assert found == {"a": (30, 90, True), "b": (40, 0, False), "c": (0, 0, False)}


def test_holds_that_share_a_gpu_by_slots_are_told_apart_by_their_marks():
    holds = [hold("x", f"{GPU}/slot0"), hold("y", f"{GPU}/slot1")]
    observed = observation(holds=holds, processes=[in_hold(1, "x"), in_hold(2, "y"), in_pod(3, "other")])
    found = shares(observed, (works(1, 10, 60), works(2, 20, 0), works(3, 5, 30)))
    assert found == {"x": (10, 60, True), "y": (20, 0, False)}


def test_no_hold_is_idle_beside_an_unmarked_job_that_may_be_its_own():
    shared = observation(holds=[hold("x", f"{GPU}/slot0"), hold("y", f"{GPU}/slot1")], processes=[on_host(1)])
    assert shares(shared, (works(1, 10, 60),)) == dict.fromkeys("xy", (None, None, None))
    unsure = observation(holds=[hold("x")], processes=[on_host(1)], checkpoint=Unknown("damaged"))
    assert shares(unsure, (works(1, 10, 60),)) == {"x": (None, None, None)}


def test_a_pod_is_not_idle_while_a_process_of_nobody_known_draws():
    assert shares(observation(ONE), (works(4711, 10, 80, compute=False),)) == {"a": (999, 90, True)}
    assert shares(observation(ONE), (works(4711, 10, 0, compute=False),), QUIET) == {"a": (0, 0, False)}


def test_a_busy_device_that_lists_no_process_has_no_idle_holder():
    assert shares(observation(ONE), ()) == {"a": (999, 90, True)}
    assert shares(observation(TWO), ()) == dict.fromkeys("ab", (None, None, None))
    assert shares(observation(TWO), (), QUIET) == dict.fromkeys("ab", (0, 0, False))
    instances = {1: Figures(engine_active=0.5)}
    assert shares(observation({"a": "MIG-1"}), (works(2, 5, None, gi=2),), instances=instances)["a"] == (None, 50, True)


def test_an_unmarked_job_is_its_gpus_holds_but_a_desktop_is_not():
    observed = observation(holds=[hold("x")], processes=[on_host(1), on_host(2, "Xorg")])
    assert shares(observed, (works(1, 10, 60), works(2, 5, 30, compute=False))) == {"x": (10, 60, True)}


@pytest.mark.parametrize("intruder", [on_host(1), in_pod(1, "other")])
def test_an_intruders_work_is_not_the_pods(intruder):
    observed = observation(ONE, processes=[intruder, in_pod(2, "a")])
    assert shares(observed, (works(1, 10, 90), works(2, 20, 0))) == {"a": (20, 0, False)}
    assert shares(observed, (works(1, 10, None), works(2, None, None))) == {"a": (None, None, None)}


def test_a_process_of_nobody_known_may_be_any_holders():
    observed = observation(TWO, processes=[in_pod(1, "a")])
    assert shares(observed, (works(1, 10, 5), works(2, 20, 80))) == {"a": (None, None, True), "b": (None, None, None)}
    assert shares(observed, (works(1, 10, 5), works(2, 20, 0))) == {"a": (None, 5, True), "b": (None, 0, False)}
    assert shares(observation(ONE), (works(2, 20, 80),)) == {"a": (20, 80, True)}


def test_a_process_that_the_driver_hides_makes_its_hold_neither_empty_nor_idle():
    observed = observation(holds=[hold("x")], gpu_processes={GPU: (GpuProcess(HIDDEN),)})
    assert shares(observed, ()) == {"x": (999, 90, True)}
    assert shares(observed, (works(4711, 10, 20),)) == {"x": (10, 20, True)}


def test_without_a_list_of_processes_only_a_single_holder_or_a_quiet_gpu_is_known():
    assert shares(observation(ONE), None) == {"a": (999, 90, True)}
    assert shares(observation(TWO), None) == dict.fromkeys("ab", (None, None, None))
    assert shares(observation(TWO), None, QUIET) == dict.fromkeys("ab", (None, 0, False))


def test_a_gpu_that_does_not_answer_leaves_everything_unknown():
    assert shares(observation(ONE), None, Figures(), error="hung") == {"a": (None, None, None)}


def test_video_work_is_not_idle():
    assert shares(observation(ONE), None, Figures(utilization=0, decoder_utilization=40)) == {"a": (None, 0, True)}


def test_the_work_of_an_mps_server_goes_to_a_single_client_and_to_none_of_several():
    server, first, second = works(9, 1, 90), works(1, 10, 0, mps_client=True), works(2, 20, 0, mps_client=True)
    observed = observation(TWO | {"c": f"{GPU}::2"}, processes=[MPS_SERVER, in_pod(1, "a"), in_pod(2, "b")])
    found = shares(observed, (server, first, second))
    assert found == {"a": (10, None, None), "b": (20, None, None), "c": (0, 0, False)}
    assert shares(observed, (works(9, 1, 0), first, second), QUIET)["a"] == (10, 0, False)
    assert shares(observation(ONE, processes=[MPS_SERVER, in_pod(1, "a")]), (server, first)) == {"a": (10, 90, True)}


def test_mps_clients_that_the_driver_does_not_list_are_not_idle():
    found = shares(observation(TWO, processes=[MPS_SERVER]), (works(9, 30, 90),))
    assert found == dict.fromkeys("ab", (None, None, None))


def test_an_mps_client_of_nobody_known_may_work_for_any_holder():
    found = shares(observation(TWO, processes=[MPS_SERVER]), (works(9, 0, 90), works(1, 10, 0, mps_client=True)))
    assert found == dict.fromkeys("ab", (None, None, None))


def test_under_mig_a_holder_gets_its_own_instances_figure_if_there_is_one():
    observed = observation({"a": "MIG-1"}, [hold("x", f"{GPU}/gi2")], [in_pod(1, "a"), in_hold(2, "x")])
    processes = (works(1, 10, None, gi=1), works(2, 20, None, gi=2))
    hopper = {1: Figures(engine_active=0.5), 2: Figures(engine_active=0)}
    assert shares(observed, processes, Figures(), instances=hopper) == {"a": (10, 50, True), "x": (20, 0, False)}
    assert shares(observed, processes[:1], Figures()) == {"a": (10, None, None), "x": (0, 0, False)}


def test_a_pod_is_not_taken_for_the_only_one_while_the_claims_are_unknown():
    observed = observation(ONE, prepared=Unknown("damaged"))
    assert shares(observed, None) == {"a": (None, None, None)}
    assert holdings_of(observed).pods_unknown


def test_cordons_and_ended_pods_hold_nothing():
    observed = observation(ONE, [hold("x", cordon=True)], pods={"a": Pod("a", "team-a/a", "Succeeded")})
    assert holdings_of(observed).by_gpu == {}


def test_a_pod_is_shown_with_its_claim_and_the_container_that_asks_for_it():
    device = PreparedDevice(name="gpu-0", pool="n", request="r", type="gpu", atom=GPU, uuid=GPU)
    claim = PreparedClaim(uid="c", name="team-a/gpu", pods=("a",), devices=(device,))
    asks = (("team-a/gpu", "model"), ("team-a/nic", "proxy"))
    observed = observation(pods={"a": Pod("a", "team-a/a", "Running", claim_containers=asks)}, prepared=(claim,))
    (holding,) = holdings_of(observed).by_gpu[GPU]
    assert (holding.shown.name, holding.shown.claims, holding.shown.containers) == ("a", ("gpu",), ("model",))


@pytest.mark.parametrize(("given_to", "shown"), [(["setup", "main"], ("main",)), (["setup"], ("setup",))])
def test_an_init_container_is_named_only_if_no_other_has_the_gpu(given_to, shown):
    checkpoint = CheckpointView(tuple(Grant("a", GPU, container) for container in given_to), frozenset())
    pods = {"a": Pod("a", "team-a/a", "Running", init_containers=("setup",))}
    (holding,) = holdings_of(observation(pods=pods, checkpoint=checkpoint)).by_gpu[GPU]
    assert holding.shown.containers == shown


@settings(max_examples=effort.examples(50))
@given(
    pods=st.sampled_from([ONE, TWO]),
    jobs=st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from([0, 20]), st.booleans()), max_size=4),
    driver=st.sampled_from(["samples", "no samples", "no list", "mps"]),
)
def test_a_figure_is_true_or_unknown_whatever_the_driver_withholds(pods, jobs, driver):
    jobs = {pid: job for pid, job in enumerate(jobs, 10) if job[0] in pods}
    total = sum(percent for _, percent, _ in jobs.values())
    seen = [in_pod(pid, pod) for pid, (pod, _, is_seen) in jobs.items() if is_seen]
    processes = {
        "samples": [works(pid, 7, job[1]) for pid, job in jobs.items()],
        "no samples": [works(pid, 7, None) for pid in jobs],
        "no list": None,
        "mps": [works(9, 0, total), *(works(pid, 7, 0, mps_client=True) for pid in jobs)],
    }[driver]
    figures = Figures(utilization=total, memory_used_bytes=7 * len(jobs))
    found = shares(observation(pods, processes=[*seen, MPS_SERVER]), processes, figures)
    for pod, (memory, utilization, active) in found.items():
        own = [percent for owner, percent, _ in jobs.values() if owner == pod]
        assert memory in (None, 7 * len(own))
        assert utilization in (None, sum(own))
        assert active in (None, sum(own) > 0)
