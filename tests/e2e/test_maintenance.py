"""Maintaining one GPU of a real node while pods work on all the others.

One plugin and agent serve all scenes. Each begins under the MIG config `usual`, with a pod on every GPU and instance.
Each pod that a scene does not see off itself is a witness, and has to be undisturbed at the end.
"""

import shlex
import time

import pytest

from deviceplugin.model.mig import CONFIG_LABEL
from tests.e2e.cluster import GPUPLUG, PLAIN, RESOURCE, wait_for
from tests.e2e.maintenance import AMPERE, HOPPER, HOST, L40S, LARGE, MEDIUM, SPLIT, USUAL, MaintainedHost

SMALL = "nvidia.com/mig-1g.10gb"
ONE_GPU_LESS = USUAL | {RESOURCE: 3}
SMALLER_INSTANCES = {RESOURCE: 4, LARGE: 1, SMALL: 3}
OPERATOR_LABEL = "nvidia.com/gpu.deploy.client"
DRIVER_LABEL = "nvidia.com/cuda.driver-version.full"


@pytest.fixture(scope="module")
def shared(clusters, tmp_path_factory):
    with clusters.installed(PLAIN, MaintainedHost, tmp_path_factory.mktemp("maintenance")) as host:
        yield host


@pytest.fixture
def host(shared):
    shared.finish(*(tenant for tenant in shared.tenants if tenant.resource not in USUAL))
    shared.stop_persistenced()
    shared.label(CONFIG_LABEL, "usual")
    shared.wait_mig("usual", "success")
    shared.wait_offered(USUAL)
    shared.fill(USUAL)
    shared.began = time.time()
    yield shared
    shared.assert_undisturbed()
    assert shared.complaints() == []


def in_order(events, *wanted):
    return [event for event in events if event in wanted] == list(wanted)


# MIG layouts


def test_a_label_splits_one_gpu_once_its_pod_has_finished(host):
    tenant, quarter = host.tenant(HOPPER), "nvidia.com/mig-1g.20gb"
    host.label(CONFIG_LABEL, "second-hopper")
    host.wait_offered(ONE_GPU_LESS)
    host.wait_blocked_by(tenant)
    host.wait_mig("second-hopper", "pending")
    host.assert_undisturbed()

    host.finish(tenant)
    host.wait_mig("second-hopper", "success")
    host.wait_offered(ONE_GPU_LESS | {quarter: 4})
    assert host.run_pod(quarter).gpu == HOPPER


def test_one_instance_is_replaced_beside_a_busy_one(host):
    """A layout that cannot fit takes nothing. One that can waits for the pod in its way, and for no other."""
    host.label(CONFIG_LABEL, "too-much")
    assert "GPU 2" in host.wait_mig("too-much", "failed")
    assert (host.offered(), host.status()["releases"]) == (USUAL, [])

    tenant = host.tenant(SPLIT, MEDIUM)
    host.label(CONFIG_LABEL, "smaller-instances")
    host.wait_blocked_by(tenant)
    host.wait_mig("smaller-instances", "pending")
    host.wait_offered({RESOURCE: 4, LARGE: 1})
    host.assert_undisturbed()

    host.finish(tenant)
    host.wait_mig("smaller-instances", "success")
    host.wait_offered(SMALLER_INSTANCES)
    assert host.run_pod(SMALL).gpu == SPLIT


def test_a_setting_evicts_only_the_pod_of_the_replaced_instance(host):
    host.restart_agent("--mig-if-busy=evict")
    host.label(CONFIG_LABEL, "smaller-instances")
    host.wait_evicted(host.tenant(SPLIT, MEDIUM))
    host.wait_mig("smaller-instances", "success")
    host.wait_offered(SMALLER_INSTANCES)
    host.restart_agent()


def test_an_ampere_gpu_is_reset_for_its_mode_change(host):
    """The simulated driver changes that mode only in a reset, which it refuses while the GPU has persistence on."""
    half = "nvidia.com/mig-3g.20gb"
    host.fault("persist")
    host.label(CONFIG_LABEL, "ampere")
    host.wait_offered(ONE_GPU_LESS)
    host.finish(host.tenant(AMPERE))
    host.wait_mig("ampere", "success")
    host.wait_offered(ONE_GPU_LESS | {half: 2})
    assert host.run_pod(half).gpu == AMPERE
    assert host.without_persistence() == []


# Resets


def test_a_faulty_gpu_is_repaired_under_the_persistence_daemon(host):
    host.fault("persist")
    host.fault("stall", "nvidia-smi/reset")
    host.fault("xid", L40S, 119)
    host.wait_evicted(host.tenant(L40S))
    wait_for("persistence to be off on that GPU alone", lambda: host.without_persistence() == [L40S])
    host.fault("resume", "nvidia-smi/reset")
    assert host.run_pod(RESOURCE).gpu == L40S
    steps = "RepairStarted", "ResetStarted", "ResetSucceeded"
    assert in_order(host.journal(L40S), *steps)
    for step in steps:
        assert host.wait_event(step)
    assert host.without_persistence() == []


def test_a_gpu_that_keeps_failing_stays_out_until_a_laptop_resets_it(host):
    """Its repairs end at the limit. Once it is mended, `reset --node` needs only the operator's role."""
    host.fault("keep-failing", HOPPER)
    host.fault("recovery", HOPPER, 1)
    host.wait_evicted(host.tenant(HOPPER))
    (reason,) = host.wait_event("RepairStopped")
    assert "GPU 3 stays out" in reason and "the limit" in reason
    assert (host.journal(HOPPER).count("ResetFailed"), host.journal(HOPPER).count("ResetStarted")) == (2, 2)
    waiting = host.ask_for(RESOURCE)
    host.node.wait_unschedulable(waiting)
    assert (host.offered(), host.journal(HOPPER).count("ResetStarted")) == (ONE_GPU_LESS, 2)

    host.fault("mend", HOPPER)
    host.reset_from_laptop(HOPPER)
    assert host.move_in(waiting).gpu == HOPPER


def test_a_laptop_resets_a_busy_gpu(host):
    host.fault("persist")
    with host.changing() as machine:
        machine.gpus[0].time_slice = machine.gpus[L40S].time_slice = 1  # A reset takes this back to 0.
    assert f"{host.card(L40S).uuid} is reset" in host.reset_from_laptop(L40S).stdout
    host.wait_evicted(host.tenant(L40S))
    assert (host.card(0).time_slice, host.card(L40S).time_slice, host.without_persistence()) == (1, 0, [])
    wait_for("the GPUHold to go", lambda: not host.node.items("gpuhold", ""))
    host.wait_offered(USUAL)


def test_no_pod_gets_a_gpu_whose_interrupted_reset_is_still_running(host):
    host.fault("persist")
    host.fault("stall", "nvidia-smi/reset")
    command = host.start("reset", L40S)
    host.wait_evicted(host.tenant(L40S))
    wait_for("the reset to begin", lambda: host.without_persistence() == [L40S])
    command.signal("TERM")
    wait_for("the signal to be postponed", lambda: "the change that the driver has begun" in command.log)
    waiting = host.ask_for(RESOURCE)
    host.node.wait_unschedulable(waiting)
    assert command.running and host.offered() == ONE_GPU_LESS

    host.fault("resume", "nvidia-smi/reset")
    assert command.wait() == 1 and "interrupted by SIGTERM" in command.log
    assert (host.move_in(waiting).gpu, host.without_persistence()) == (L40S, [])


# The whole node


def ask_for_every_gpu(host):
    """One pod more than the layout leaves whole GPUs for, so that one is always waiting to take the split GPU."""
    return [host.ask_for(RESOURCE) for _ in range(USUAL[RESOURCE] + 1)]


def assert_split_again(host, waiting):
    """The Hopper GPU has lost its MIG mode with the driver. Its layout is back, and no pod has had it whole."""

    def scheduled():
        return [name for name in waiting if "nodeName" in host.node.get("pod", name)["spec"]]

    host.wait_offered(USUAL)
    host.wait_mig("usual", "success")
    wait_for("a pod for each whole GPU", lambda: len(scheduled()) >= USUAL[RESOURCE])
    assert SPLIT not in [host.move_in(name).gpu for name in scheduled()]
    host.fill(USUAL)
    (left,) = set(waiting) - set(scheduled())
    host.node.delete_pod(left)


def test_after_a_reboot_the_layout_is_back_before_a_pod_can_get_the_whole_gpu(host):
    """The plugin starts first, finds the Hopper GPU with MIG off, and has a pod waiting for just such a GPU."""
    host.reboot()
    assert host.card(SPLIT).mig is None
    host.start_plugin()
    host.wait_offered({RESOURCE: 4})
    waiting = ask_for_every_gpu(host)
    host.node.wait_unschedulable(waiting[-1])
    host.start_agent()
    assert_split_again(host, waiting)


def swap(version):
    """The command that replaces the simulated driver. It fails unless nobody has the old one open."""
    command = GPUPLUG, "simulate", "fault", f"--simulate={HOST}"
    faults = ["rmmod"], ["upgrade", version], ["load"]
    return " && ".join(shlex.join([*command, *fault]) for fault in faults)


def assert_back_on(host, version, waiting):
    wait_for("the new driver's label", lambda: host.labels().get(DRIVER_LABEL) == version)
    assert_split_again(host, waiting)
    for tenant in (host.tenant(L40S), host.tenant(SPLIT, LARGE)):
        libraries = host.node.exec(tenant.name, "find", "/usr", "-type", "f", "-name", "libcuda.so.*").split()
        assert {path.rpartition(".so.")[2] for path in libraries} - {"1"} == {version}


def test_maintain_swaps_the_driver_that_cannot_be_unloaded_without_it(host):
    refused = host.node.run("sh", "-c", swap("580.65.06"), check=False)
    assert (refused.returncode, "is in use" in refused.stderr, "NVML open" in refused.stderr) == (1, True, True)
    bystander = host.node.run_pod("bystander")

    go_on = "until [ -e /run/gpuplug/go-on ]; do sleep 0.1; done"
    maintain = host.start("maintain", "--", "sh", "-c", f"{go_on}; {swap('580.65.06')}")
    host.wait_evicted(*host.tenants)
    host.wait_offered({})
    waiting = ask_for_every_gpu(host)
    host.node.path("/run/gpuplug/go-on").touch()
    assert maintain.wait() == 0, maintain.log
    assert_back_on(host, "580.65.06", waiting)
    assert host.node.get("pod", "bystander")["status"] == bystander["status"]
    host.node.delete_pod("bystander")


def test_the_gpu_operators_label_frees_the_driver_for_as_long_as_it_is_paused(host):
    host.label(OPERATOR_LABEL, "paused-for-driver-upgrade")
    host.wait_offered({})
    host.finish(*host.tenants)  # The operator's driver manager does this.
    wait_for("the driver to be free", lambda: host.gpuplug("simulate", "fault", "rmmod", check=False).returncode == 0)
    host.fault("upgrade", "590.44.01")
    host.fault("load")
    waiting = ask_for_every_gpu(host)
    host.node.wait_unschedulable(waiting[0])

    host.label(OPERATOR_LABEL, "true")
    assert_back_on(host, "590.44.01", waiting)
