"""The kubelet's list, `status` and the metrics say the same of each GPU, also after a restart."""

import contextlib

import pytest

from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.state.reports import live_reports
from tests.daemon.test_telemetry import Endpoint
from tests.support.agent import settings_in
from tests.support.dra import DraRig

NO_ANSWER = "the driver no longer answers for it"


@pytest.fixture
def make_rig():
    with contextlib.ExitStack() as stack:

        def make(host, kubelet=True):
            rig = stack.enter_context(DraRig.temporary(host))
            if kubelet:
                rig.kubelet.start()
            return rig

        yield make


def stop(*processes):
    for process in processes:
        process.kill()
        process.wait()


def listed(rig):
    connection = rig.kubelet.connections.get("nvidia.com/gpu")
    return {device.ID: device.health for device in (connection and connection.devices) or ()}


def causes(endpoint):
    return {s.labels["gpu"]: s.labels["cause"] for s in endpoint.samples() if s.name == "gpuplug_gpu_unhealthy"}


def rows(rig):
    """By GPU, the health and the owner in the table of `gpuplug status`."""
    lines = (line.split() for line in rig.cli("status").stdout.split("\n\n")[1].splitlines()[1:])
    return {words[1]: (words[2], words[3]) for words in lines}


def test_lost_held_and_excluded_gpus_are_shown_as_they_are_after_a_restart(make_rig):
    """GPU 0 is excluded, GPU 1 is lost and then held, GPU 2 vanishes and is cleared, and GPU 3 is sound."""
    rig, plugin, agent = make_rig("pcie"), Endpoint(), Endpoint()
    excluded, lost, gone, sound = rig.gpus

    def start():
        return rig.start("serve", GPUPLUG_EXCLUDE_DEVICES="0", **plugin.env), rig.start("agent", **agent.env)

    processes = start()
    wait_for(lambda: rig.status().gpus, "the agent")
    rig.offers(1, 2, 3)
    stop(*processes)
    wait_for(lambda: not listed(rig), "the plugin's end")
    rig.fault("lose", "1")
    rig.fault("remove", "2")
    start()
    wait_for(lambda: listed(rig) == {lost: "Unhealthy", gone: "Unhealthy", sound: "Healthy"}, "the missing GPUs")
    wait_for(lambda: any(gpu.excluded for gpu in rig.status().gpus), "the exclusion")
    assert rows(rig) == {
        excluded: ("healthy", "excluded"),
        lost: ("unhealthy", "kubernetes"),
        gone: ("unhealthy", "kubernetes"),
        sound: ("healthy", "kubernetes"),
    }
    assert "it is excluded" in rig.cli("status", "--check-free", excluded, code=1).stderr
    assert agent.value("gpu", gpu=excluded, owner="excluded") == plugin.value("gpu_excluded", gpu=excluded) == 1
    assert plugin.value("devices", health="unhealthy") == 2

    rig.cli("hold", "repair", "--gpu", gone, "--dry-run")
    rig.cli("hold", "repair", "--gpu", lost)
    rig.fault("xid", "0", "79")
    expected = {excluded: "Xid 79", lost: NO_ANSWER, gone: NO_ANSWER}
    wait_for(lambda: causes(plugin) == causes(agent) == expected, "the causes")
    assert (rows(rig)[lost], rows(rig)[excluded]) == (("unhealthy", "hold"), ("unhealthy", "excluded"))

    assert "is forgotten" in rig.cli("health", "clear", gone).stdout
    wait_for(lambda: listed(rig) == {sound: "Healthy"}, "the shorter list")
    assert gone not in {*rows(rig), *causes(plugin), *causes(agent)}


def test_a_late_driver_costs_no_quiet_period_and_still_ends_a_plugin_that_is_to_fail(make_rig):
    rig = make_rig("t4")
    plugin = rig.start("serve")
    rig.offers(0)
    stop(plugin)
    rig.fault("unload")
    assert rig.run("serve").returncode == 1
    rig.start("serve", FAIL_ON_INIT_ERROR="false", GPUPLUG_HEALTH_QUIET="3600")
    wait_for(lambda: listed(rig) == {rig.gpus[0]: "Unhealthy"}, "the missing GPU")
    rig.fault("load")
    rig.offers(0)


def test_dra_keeps_an_exclusion_and_a_missing_gpu_and_shares_its_faults(make_rig):
    """The plugin, which starts after the Xid and after the indexes have shifted, agrees on all three."""
    rig = make_rig("pcie")
    rig.own()
    env = {"GPUPLUG_EXCLUDE_DEVICES": "1"}
    rig.start_driver("NVMLDeviceHealthCheck", **env)

    def tainted():
        return {d["attributes"]["uuid"]["string"]: bool(d.get("taints")) for d in rig.devices().values()}

    wait_for(lambda: len(tainted()) == 3, "the devices")
    rig.fault("xid", "3", "79")
    rig.fault("remove", "0")
    expected = {rig.gpus[0]: True, rig.gpus[2]: False, rig.gpus[3]: True}
    wait_for(lambda: tainted() == expected, "the faults")

    rig.kill_driver()
    rig.edit("resourceslices", lambda objects: objects.items.clear())
    rig.start_driver("NVMLDeviceHealthCheck", **env)
    rig.start("serve", **env)
    wait_for(lambda: tainted() == expected, "the same devices")
    settings = settings_in(rig.folder)
    (ours,), (theirs,) = wait_for(lambda: live_reports(settings), "the plugin"), live_reports(settings, "dra")
    assert ours.excluded == theirs.excluded == (rig.gpus[1],)
    assert ours.faults == theirs.faults
    assert "Xid 79" in ours.faults[rig.gpus[3]]
    rig.cli("health", "clear", rig.gpus[3])
    wait_for(lambda: tainted() == expected | {rig.gpus[3]: False}, "the clear")


def test_a_gpu_that_an_abandoned_ledger_withholds_is_named_with_a_way_back_that_works(make_rig):
    rig = make_rig("pcie")
    rig.own("kubernetes")
    rig.fault("replace", "1")
    new = rig.card(1).uuid
    rig.start("serve")
    rig.offers(0, 2, 3)
    wait_for(lambda: f"{new} is not offered: {rig.paths.ledger} does not list it" in rig.log("serve"), "the warning")
    wait_for(lambda: "remove that file" in rig.cli("status", code=1).stdout, "the way back")
    rig.paths.ledger.unlink()
    wait_for(lambda: listed(rig).get(new) == "Healthy", "the new GPU")


def test_a_whole_gpu_is_unhealthy_everywhere_when_an_instance_takes_it_out(make_rig):
    """Without a MIG strategy the kubelet has the GPU as one device."""
    rig = make_rig("mig")
    rig.start("serve")
    rig.offers(0, 1)
    rig.fault("instance-xid", "0", "95", "3")
    rig.offers(1)
    wait_for(lambda: f"{rig.gpus[0]} is unhealthy: Xid 95" in rig.cli("status", code=1).stdout, "the GPU's fault")


def test_a_gpu_that_is_gone_after_a_reboot_can_be_held_and_released(make_rig):
    """Its hold grants no node, since its old minor is another GPU's."""
    rig = make_rig("pcie", kubelet=False).start_alone()
    rig.kill_agent()
    rig.fault("remove", "1")
    rig.fault("renumber")
    rig.start_alone()
    rig.cli("hold", "repair", "--gpu", rig.gpus[1], "--timeout", "10")
    assert "/dev/nvidia" not in rig.paths.spec("repair").read_text()
    rig.cli("release", "repair", "--timeout", "10")


def test_a_hold_of_a_new_gpu_waits_for_a_late_driver(make_rig):
    """The remembered GPUs are no reason to refuse it."""
    rig = make_rig("t4", kubelet=False).start_alone()
    rig.kill_agent()
    rig.fault("unload")
    rig.fault("replace", "0")
    rig.assign({"id": "train", "binding": "hold", "devices": [rig.card(0).uuid]})
    rig.start_alone()
    rig.fault("load")
    rig.assignment("train", "bound")
