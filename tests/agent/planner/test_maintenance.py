"""What the planner decides and says about MIG layouts, resets and repairs. The state machine covers their safety."""

import pytest
from msgspec.structs import replace

from deviceplugin.agent.planner.actions import StartJob
from deviceplugin.agent.planner.plan import plan
from deviceplugin.model.inventory import Gpu
from deviceplugin.model.report import PluginReport
from tests.agent.planner.dra_world import DraWorld, dra_binding
from tests.agent.planner.maintenance_world import DAY, MaintenanceWorld
from tests.agent.planner.mig_hardware import HALF, LAYOUTS, cell_of
from tests.agent.planner.test_moves import edit
from tests.agent.planner.world import M1, M2, A, B, M, binding, hold


def started(kind=MaintenanceWorld, config=None, **options):
    world = kind(**options)
    configure(world, config)
    world.done.clear()
    return world


@pytest.fixture
def world():
    return started()


def configure(world, config, seconds=10):
    world.config = config
    world.run(seconds)
    return world.status.mig and world.status.mig.state


def fail(world, *gpus):
    for gpu in gpus:
        world.cards[gpu].faulty = True
    world.run(20)


def reset(world, *gpus, **fields):
    found = world.ask_for_reset(hold("x", *gpus, **fields))
    world.run(10)
    return found


def alarms(world):
    return [(alarm.type, *alarm.atoms) for alarm in world.ledger.alarms.values()]


def has_layout(world):
    return all(world.cards[gpu].has(counts) for gpu, counts in LAYOUTS[world.config].items())


# MIG layouts


@pytest.mark.parametrize("policy", ["wait", "evict"])
def test_the_setting_decides_whether_a_layout_evicts_the_pod_in_its_way(policy):
    world = started(config="halves", mig_if_busy=policy)
    pod = world.admit(M1)
    assert (configure(world, "one", 60), world.evicted) == (
        ("success", [pod]) if policy == "evict" else ("pending", [])
    )


@pytest.mark.parametrize("is_outdated", [False, True])
def test_no_job_starts_from_a_scan_that_is_older_than_a_change_of_the_hardware(is_outdated):
    world = started(config="halves")
    assert configure(world, "sparse") == "success"
    world.config = "halves"  # One GPU only gets another instance, which needs no hold.
    planned = plan(replace(world.observe(), scan_outdated=is_outdated))
    assert any(isinstance(action, StartJob) for action in planned.best_effort) != is_outdated


def test_a_layout_keeps_the_busy_instance_and_replaces_the_idle_one():
    world = started(config="halves")
    world.admit(M1)
    world.admit(cell_of(A, 2))
    assert configure(world, "mixed") == "success" and not world.evicted
    assert [call for call in world.done if "destroy" in call] == [f"destroy {A}/gi1", f"destroy {M}/gi2"]


def test_the_state_is_pending_while_a_pod_is_waited_for_and_that_raises_no_alarm():
    world = started(mig_if_busy="wait")
    pod = world.admit(M1)
    assert configure(world, "one", seconds=400) == "pending" and not (world.evicted or world.done or alarms(world))
    assert world.vacant() == [A, B]
    world.finish(pod)
    assert configure(world, "one") == "success"
    assert world.events("MigLayoutChanged", "MigConfigApplied") == [
        ("MigLayoutChanged", None),
        ("MigConfigApplied", None),
    ]


@pytest.mark.parametrize(("config", "why"), [("too-big", "GPU 2"), ("misspelt", "no MIG config is named")])
def test_a_config_that_cannot_be_applied_has_failed_and_touches_no_gpu(world, config, why):
    assert configure(world, config) == "failed" and why in world.status.mig.message
    assert alarms(world) == [("MigConfigFailed",)] and not (world.done or world.events("KubernetesReleased"))


def test_a_failed_change_is_tried_again_after_five_minutes_and_then_evicts_nobody(world):
    world.mishap = "fail", 1
    assert configure(world, "one") == "failed" and "the driver refuses" in world.status.mig.message
    pod = world.admit(M1)
    world.run(280)
    assert M2 in world.vacant()
    assert configure(world, "one", seconds=40) == "failed" and M2 not in world.vacant() and not world.evicted
    world.finish(pod)
    assert configure(world, "one") == "success"


def test_a_virtual_machine_is_told_to_reboot_and_gets_its_layout_then():
    world = started(in_vm=True)
    assert configure(world, "halves") == "rebooting" and alarms(world) == [("RebootRequired",)]
    assert world.done == [f"turn MIG on on {A}"] and A in world.vacant()
    world.reboot()
    assert configure(world, "halves") == "success" and has_layout(world)


def test_after_a_reboot_the_instances_lie_where_they_did_although_the_node_is_unknown():
    world = started(config="halves")
    world.admit(cell_of(A, 1))
    configure(world, "sparse")
    before, world.node_known = world.present_cells(), False
    world.reboot()
    world.run(10)
    assert world.present_cells() == before and world.cards[A].has({HALF: 1})


def test_a_layout_waits_for_the_hold_of_an_instance_in_its_way(world):
    edit(world, hold("x", M1))
    world.admit(M2)
    assert configure(world, "one") == "pending" and "assigned to x" in world.status.mig.message
    assert not world.evicted


def test_no_pod_is_evicted_for_the_last_label_while_another_gpus_job_runs(world):
    pod = world.admit(M1, budget=True)
    world.mishap = "stall", 1
    configure(world, "small")
    assert world.job and not world.job.done
    pod.budget = False
    configure(world, "halves")
    world.job_stalls = False
    assert configure(world, "halves") == "success" and not world.evicted


def test_a_change_that_grows_into_a_mode_change_looks_for_blockers_first():
    world = started(config="halves")
    for gi in (1, 2):
        world.admit(cell_of(A, gi), budget=True)
    world.cards[A].blocked = True
    assert configure(world, "mixed") == "pending"
    assert configure(world, "off") == "pending" and "a program has it open" in world.status.mig.message
    assert world.cards[A].cells() <= world.offered()


def test_a_bound_hold_for_a_layout_gives_way_when_it_needs_more_and_another_hold_is_queued():
    world = started(config="halves")
    world.admit(cell_of(A, 1))
    world.mishap = "stall", 1
    configure(world, "sparse")
    found = reset(world, A, queue=True)
    world.job_stalls = False
    assert configure(world, "off", seconds=30) == "success" and found.status.phase == "Succeeded"


class ShiftedWorld(MaintenanceWorld):
    """The GPU that had index 2 is missing, so M, which had index 3, now shows as 2."""

    def inventory(self):
        found, missing = super().inventory(), Gpu(id="GPU-gone", index="2", fault="it is gone", missing=True)
        return replace(found, gpus=(*found.gpus, missing))


def test_a_config_by_index_leaves_alone_the_gpu_that_has_moved_into_a_missing_ones_place():
    world = started(ShiftedWorld)
    assert configure(world, "small") == "pending" and "may have shifted" in world.status.mig.message
    assert world.cards[A].has(LAYOUTS["small"][A]) and world.cards[M].has({HALF: 2})
    configure(world, "all-disabled")
    assert not world.cards[M].mig


class WorldWithDra(MaintenanceWorld, DraWorld):
    dynamic_mig = False

    def observe(self):
        observed, report = super().observe(), PluginReport(version=1, instance="driver", dynamic_mig=self.dynamic_mig)
        return replace(observed, reports=(*observed.reports, report))

    def offered(self, kubelet_plugin="kubernetes"):
        """The driver of `dra_world.py` has names only for the devices that the node starts with."""
        offered = super().offered(kubelet_plugin)
        return offered & {A, B, M1, M2} if kubelet_plugin == "dra" else offered


def test_a_layout_waits_for_a_claim_although_it_is_set_to_evict():
    world = started(WorldWithDra)
    edit(world, dra_binding("d", A))
    pod = world.schedule(A)
    assert configure(world, "halves", seconds=30) == "pending" and pod.running and not world.evicted
    world.finish(pod)
    assert configure(world, "halves") == "success"


def test_a_config_is_refused_for_a_gpu_whose_instances_dra_makes_on_demand():
    world = started(WorldWithDra)
    world.dynamic_mig = True
    edit(world, dra_binding("d", A))
    assert configure(world, "small") == "failed" and "DynamicMIG" in world.status.mig.message and not world.done
    assert configure(world, "one") == "success"


# Resets by a GPUHold


def test_a_reset_that_has_succeeded_is_not_repeated_when_the_ledger_is_lost(world):
    pod, _ = world.admit(A), world.admit(B)
    found = reset(world, A)
    assert (found.status.phase, world.evicted) == ("Succeeded", [pod]) and A in world.vacant()
    world.lose_ledger()
    assert not world.observe().desired.assignments  # also before the agent has deleted the object
    world.run(10)
    assert world.done == [f"reset {A}"]


def test_a_repair_behind_another_one_is_reported_once_that_is_stuck():
    world = started(stuck_after=30)
    world.admit(A, budget=True)
    fail(world, A, B)
    assert ("RepairBlocked", B) not in alarms(world)
    world.run(30)
    assert ("RepairBlocked", B) in alarms(world) and not world.done


def test_a_failed_reset_says_why_and_its_object_goes_after_an_hour(world):
    world.mishap = "fail", 1
    found = reset(world, A)
    assert found.status.phase == "Failed" and "the driver refuses" in found.status.conditions[-1].message
    for seconds, is_kept in ((3500, True), (100, False)):
        world.tick(seconds)
        world.run()
        assert ("x" in world.objects) == is_kept and A in world.vacant()


@pytest.mark.parametrize(
    ("options", "devices", "reason", "why"),
    [
        ({}, [B], "reset-blocked", "a program has it open"),
        ({"bridged": True}, [A], "reset-blocked", f"NVLink joins it to {B}"),
        ({}, [M1], "unsupported-device", "only a whole discrete GPU"),
        ({}, ["GPU-gone"], "device-missing", "this node has no"),
        ({"resets": False}, [A], "node-unprivileged", "sudo gpuplug reset"),
    ],
)
def test_a_reset_that_cannot_work_is_refused_before_it_costs_a_pod(options, devices, reason, why):
    world = started(**options)
    world.cards[B].blocked = True
    for cell in world.vacant():
        world.admit(cell)
    assert reset(world, *devices).status.phase == "Refused" and not world.evicted
    assert world.state("x") == [reason] and why in world.ledger.refusals["x"].message


def test_a_binding_stays_bound_while_its_gpu_is_reset_and_partitioned(world):
    edit(world, binding("k", A))
    assert reset(world, A).status.phase == "Succeeded" and configure(world, "halves") == "success"
    assert world.state("k") == ["bound"] and ("AllocationReleased", "k") not in world.events()
    assert world.cards[A].cells() <= set(world.vacant())


# Repairs


def test_a_repair_has_an_event_for_each_step(world):
    world.admit(B)
    fail(world, B)
    steps = "RepairStarted KubernetesReleased AllocationBound ResetStarted ResetSucceeded AllocationReleased"
    assert [kind for kind, _ in world.events()] == steps.split() and B in world.vacant()


def test_a_repair_that_cannot_be_admitted_yet_is_announced_only_when_it_is(world):
    world.journal_full = True
    fail(world, B)
    assert not world.events()
    world.journal_full = False
    world.run(10)
    assert len(world.events("RepairStarted")) == 1 and not world.faulty()


def test_a_repair_that_has_queued_gets_its_turn(world):
    edit(world, hold("a", A))
    world.create(hold("x", A, B, queue=True))
    fail(world, B)
    assert world.ledger.queue[-1].assignment.id == "gpuplug.repair.1"
    world.delete("x")
    world.run(10)
    assert world.done == [f"reset {B}"]


def test_a_gpu_that_keeps_failing_stays_out_after_its_limit_until_its_fault_ends(world):
    world.cards[B].keeps_failing = True
    fail(world, B)
    world.tick(2 * DAY)
    world.run(20)
    assert world.done == [f"reset {B}"] * 2 and alarms(world) == [("RepairStopped", B)]
    assert len(world.events("RepairStopped")) == 1 and B not in world.vacant()
    world.cards[B].faulty = world.cards[B].keeps_failing = False
    world.run()
    fail(world, B)
    assert len(world.done) == 3 and not alarms(world)


def test_the_limit_counts_only_the_last_day(world):
    for pause in (0, DAY / 2, DAY / 2, 0):
        world.tick(pause)
        fail(world, B)
    assert len(world.done) == 3 and alarms(world) == [("RepairStopped", B)]


def test_two_gpus_are_repaired_in_turn_and_three_stop_every_repair(world):
    fail(world, A, B)
    assert world.done == [f"reset {A}", f"reset {B}"]
    fail(world, A, B, M)
    assert alarms(world) == [("RepairStopped", gpu) for gpu in (A, B, M)]
    world.cards[A].faulty = False
    world.run()
    fail(world, A)
    assert len(world.done) == 2


@pytest.mark.parametrize("why", ["a program has it open", "hold x has it", "NVLink peers"])
def test_a_repair_names_what_blocks_it(why):
    world = started(bridged=why == "NVLink peers")
    world.cards[B].blocked = why == "a program has it open"
    edit(world, *[hold("x", B)] if why == "hold x has it" else [])
    fail(world, B)
    (alarm,) = world.ledger.alarms.values()
    assert alarm.type == "RepairBlocked" and why in alarm.message and not world.events("RepairStarted")


def test_nothing_is_repaired_or_partitioned_unless_it_is_turned_on():
    world = started(repairs=None, mig_if_busy="")
    fail(world, B)
    assert configure(world, "small") is None and not (world.done or world.events())


def test_the_operators_pause_closes_nvml_evicts_nobody_and_puts_other_work_off(world):
    world.admit(A)
    world.paused = True
    assert configure(world, "one") == "pending" and world.last.close_nvml
    assert not (world.vacant() or world.evicted or world.done)
    world.paused = False
    assert configure(world, "one") == "success" and not world.last.close_nvml
