"""MIG layouts by label, with the real processes."""

import pytest

from deviceplugin.model.mig import CONFIG_LABEL, STATE_LABEL
from deviceplugin.simulation.kubelet import wait_for

ON = {"GPUPLUG_MIG_MANAGER": "true"}
AS_IT_IS = {"3g.20gb": 1, "2g.10gb": 1, "1g.5gb": 1}
SMALLER = {"3g.20gb": 1, "1g.5gb": 3}


def test_a_config_that_cannot_fit_touches_no_gpu_until_the_file_is_mended(make_rig):
    node = make_rig("mig")
    node.start_node(**ON, **node.write_configs(mine={0: SMALLER, 1: {"3g.20gb": 3}}))
    before = node.instances(0)
    assert "GPU 1" in node.choose("mine", "failed").message
    assert "known here: all-disabled" in node.choose("typo", "failed").message
    assert (node.instances(0), node.card(1).mig) == (before, None)
    assert not [event for event in node.events() if event["type"] == "KubernetesReleased"]
    node.choose("mine", "failed")
    node.write_configs(mine={0: AS_IT_IS | {"1g.5gb": 2}})
    node.reaches("mine", "success")
    assert node.instances(0).items() > before.items()
    node.label(CONFIG_LABEL, None)
    wait_for(lambda: STATE_LABEL not in node.kubelet.api.node["labels"], "the state to go with the label")


def test_a_hold_keeps_its_instance_and_the_layout_follows_its_release(make_rig):
    node = make_rig("mig")
    node.start_node(**ON, GPUPLUG_MIG_IF_BUSY="evict", **node.write_configs(mine={0: SMALLER}))
    witness = node.run_on_instance("team/witness", 0, "3g.20gb")
    node.cli("hold", "job", "--gpu", "0/gi3")
    wait_for(lambda: "assigned to job" in node.choose("mine", "pending").message, "the reason")
    assert "change the node's label" in node.mig("apply", "mine", code=1).stderr
    node.cli("release", "job")
    node.reaches("mine", "success")
    assert node.profiles(0) == ["1g.5gb", "1g.5gb", "1g.5gb", "3g.20gb"] and witness.active
    wait_for(lambda: len(node.kubelet.plugin("nvidia.com/mig-1g.5gb").healthy) == 3, "the new instances")
    node.settle()


@pytest.mark.parametrize(
    ("call", "position"),
    [("nvmlComputeInstanceDestroy", 0), ("nvmlDeviceCreateGpuInstanceWithPlacement", 0), ("nvmlDeviceSetMigMode", 1)],
)
def test_a_kill_after_any_call_is_survived(make_rig, call, position):
    node = make_rig("mig")
    node.fault("persist")
    node.start_node(**ON, **node.write_configs(mine={position: SMALLER}))
    witness = node.run_on_instance("team/witness", 0, "3g.20gb")
    node.fault("stall-after", call)
    node.label(CONFIG_LABEL, "mine")
    wait_for(lambda: node.card(0).bare_mig or node.card(1).mig_pending, "the job to be half done")
    node.kill_agent()
    node.fault("resume", call)
    node.start("agent")
    node.reaches("mine", "success")
    assert node.profiles(position) == ["1g.5gb", "1g.5gb", "1g.5gb", "3g.20gb"] and not node.card(position).bare_mig
    assert witness.active and witness.ids[0] in node.instances(0)
    wait_for(lambda: all(node.persistent()), "persistence to return")


def test_a_virtual_machine_is_told_to_reboot_and_a_change_of_mind_withdraws_the_mode(make_rig):
    node = make_rig("mig")
    node.fault("pass-through")
    node.start_node(**ON, **node.write_configs(on={1: SMALLER}, off={1: None}))
    assert node.choose("on", "rebooting").message == "GPU 1 turns MIG on only at the next reboot"
    node.problem("needs a reboot")
    node.offers(1)
    node.choose("off", "success")
    assert not node.card(1).mig_pending


def test_under_the_strategy_single_a_busy_gpu_costs_only_itself_even_if_the_plugin_restarts(make_rig):
    node = make_rig("h100").start_node(**ON, MIG_STRATEGY="single", GPUPLUG_MIG_IF_BUSY="wait")
    node.offers(0, 1, 2, 3)
    pod = node.kubelet.run_pod("team/long", [node.gpus[0]])
    assert "mig-strategy is single" in node.choose("all-balanced", "failed").message
    node.choose("all-3g.40gb", "pending")
    wait_for(lambda: len(node.kubelet.plugin().healthy) == 6, "the instances of the other GPUs")
    node.plugin.kill()
    node.kubelet.connections.clear()
    node.start("serve")
    wait_for(lambda: len(node.kubelet.plugin().healthy) == 6, "the new plugin")
    assert pod.active and node.card(0).mig is None
    node.kubelet.delete_pod(pod)
    node.reaches("all-3g.40gb", "success")
    wait_for(lambda: len(node.kubelet.plugin().healthy) == 8, "every instance")


def test_a_waiting_change_gives_way_to_a_reset_and_to_a_repair(make_rig):
    node = make_rig("h100")
    node.start_node(**ON, GPUPLUG_AUTO_REPAIR="true", **node.write_configs(mine={0: {"7g.80gb": 1}, 1: {}}))
    node.offers(0, 1, 2, 3)
    pods = [node.kubelet.run_pod(f"team/long-{position}", [node.gpus[position]]) for position in (0, 1)]
    node.choose("mine", "pending")
    node.assignment("gpuplug.mig.0", "waiting")
    node.fault("xid", "1", "119")
    assert node.run("reset", "0", "--timeout=30").returncode == 0
    node.reaches("mine", "success")
    assert not any(pod.active for pod in pods) and "ResetSucceeded" in node.event_types("gpuplug.repair.1")


def test_after_a_reboot_the_whole_gpu_waits_for_its_layout(make_rig):
    node = make_rig("h100")
    with node.host.changing() as machine:
        machine.profiles_need_mig = True
    node.start_node(**ON, **node.write_configs(mine={0: {"1g.10gb": 2, "1c.3g.40gb": 3}}))
    node.choose("mine", "success")
    before = node.instances(0)
    for process in (node.agent, node.plugin):
        process.kill()
        process.wait()
    node.fault("reboot")
    assert node.card(0).mig is None
    node.kubelet.connections.clear()
    node.start("serve")
    assert node.kubelet.plugin().healthy == node.gpus[1:]
    node.start("agent")
    wait_for(lambda: node.instances(0) == before, "the same instances")
