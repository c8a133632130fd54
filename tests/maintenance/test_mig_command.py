"""`gpuplug mig`."""

import contextlib
import os

import pytest

from deviceplugin.errors import BadInputError
from deviceplugin.maintenance.mig.serving import check_servable, strategy_warning
from deviceplugin.model.inventory import Gpu
from deviceplugin.model.mig import Layout
from deviceplugin.model.report import PluginReport
from deviceplugin.simulation.kubelet import wait_for

HALVES, WHOLE = Layout(True, (("3g.20gb", 2),)), Layout(True, (("7g.40gb", 1),))
SMALLER = {"3g.20gb": 1, "1g.5gb": 3}


def test_plan_names_the_pods_and_apply_waits_for_just_those(make_rig):
    node = make_rig("mig")
    node.start_node(**node.write_configs(mine={0: SMALLER, 1: None}))
    witness = node.run_on_instance("team/witness", 0, "3g.20gb")
    in_the_way = node.run_on_instance("team/in-the-way", 0, "2g.10gb")
    wait_for(lambda: len(node.status().gpus[0].pods) == 2, "the pods")
    printed = node.mig("plan", "mine").stdout
    assert "takes it from pod team/in-the-way" in printed and "witness" not in printed
    assert "before |" in printed and "after  |" in printed and "already has MIG off" in printed
    assert "team/in-the-way holds it" in node.mig("apply", "mine", "--timeout=2", code=1).stderr
    assert in_the_way.active
    node.kubelet.delete_pod(in_the_way)
    wait_for(lambda: not node.status().assignments, "the first request to end")
    assert "GPU 0 now has 3 x 1g.5gb, 1 x 3g.20gb" in node.mig("apply", "mine", "--timeout=30").stdout
    assert witness.active and witness.ids[0] in node.instances(0)
    wait_for(lambda: len(node.kubelet.plugin("nvidia.com/mig-1g.5gb").healthy) == 3, "the new instances")


def test_without_an_agent_every_gpu_gets_its_layout_and_a_second_run_changes_nothing(make_rig):
    """The two Ampere GPUs are joined by NVLink, so each one's reset takes the other's instances with it."""
    node = make_rig("a30")
    node.fault("persist")
    assert "together with its NVLink peers: GPU 1" in node.mig("plan", "all-balanced").stdout
    node.mig("apply", "all-balanced")
    assert node.profiles(0) == node.profiles(1) == ["1g.6gb", "1g.6gb", "2g.12gb"] and all(node.persistent())
    assert node.mig("apply", "all-balanced").stdout.count("already has") == 2


def test_a_peer_that_the_config_does_not_name_gets_its_instances_back(make_rig):
    node = make_rig("a30")
    node.env |= node.write_configs(first={0: {"4g.24gb": 1}}, second={1: {"1g.6gb": 2, "1c.2g.12gb": 2}})
    node.mig("apply", "second")
    before = node.instances(1)
    node.mig("apply", "first")
    assert (node.profiles(0), node.instances(1)) == (["4g.24gb"], before) and len(before) == 4
    node.start_alone()
    assert node.run("reset", "0").returncode == 0
    assert (node.profiles(0), node.instances(1)) == (["4g.24gb"], before)


@pytest.mark.parametrize(
    ("strategy", "mps", "layouts", "problem"),
    [
        ("single", False, [HALVES, None], "would differ"),
        ("single", False, [HALVES, WHOLE], "would differ"),
        ("single", False, [HALVES, HALVES], None),
        ("none", True, [HALVES, None], "sharing.mps cannot share GPU 0"),
        ("mixed", True, [HALVES, WHOLE], None),
    ],
)
def test_layouts_that_the_plugin_could_not_serve_are_refused(strategy, mps, layouts, problem):
    gpus = [Gpu(id=f"GPU-{index}", index=str(index)) for index in range(2)]
    wanted = {gpu.id: layout for gpu, layout in zip(gpus, layouts, strict=True) if layout}
    plugin = PluginReport(version=1, instance="", mig_strategy=strategy, uses_mps=mps)
    with pytest.raises(BadInputError, match=problem) if problem else contextlib.nullcontext():
        check_servable(wanted, gpus, plugin)
    assert bool(strategy_warning(wanted, plugin)) == (strategy == "none")


def test_without_an_agent_nothing_is_taken_from_anybody(make_rig):
    node = make_rig("mig")
    before = node.instances(0)
    pid = node.kubelet.proc.spawn("python")
    node.fault("work", "0", str(pid), "50", "100")
    assert f"would have to be taken from process {pid}" in node.mig("apply", "all-1g.5gb", code=1).stderr
    node.kubelet.proc.end(pid)
    node.start_alone().cli("hold", "job", "--gpu", "0/gi3")
    node.kill_agent()
    assert "hold job is in the way" in node.mig("apply", "all-1g.5gb", code=1).stderr
    os.makedirs(node.kubelet.folder, exist_ok=True)
    node.kubelet.on_list()
    assert "shows a kubelet" in node.mig("apply", "all-enabled", code=2).stderr
    assert (node.instances(0), node.card(1).mig) == (before, None)


def test_an_index_that_a_missing_gpu_has_shifted_is_refused(make_rig):
    node = make_rig("h100")
    node.env |= node.write_configs(mine={1: {"7g.80gb": 1}})
    node.start_alone().fault("remove", "0")
    wait_for(lambda: any(gpu.missing for gpu in node.status().gpus), "the loss")
    assert f"gpuplug health clear {node.gpus[0]}" in node.mig("apply", "mine", code=1).stderr
    assert all(node.card(position).mig is None for position in range(4))


def test_a_bad_file_or_name_is_an_error_with_its_remedy(make_rig):
    node = make_rig("mig")
    assert "check --mig-config-file" in node.mig("plan", "x", "--mig-config-file=/absent.yaml", code=2).stderr
    assert "known here: all-disabled" in node.mig("plan", "all-9g\x1b[0m", code=2).stderr
