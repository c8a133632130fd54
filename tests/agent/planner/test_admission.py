import pytest
from msgspec.structs import replace

from deviceplugin.model.assignments import Assignment
from tests.agent.planner.world import FOLDER, M1, M2, MAIN, A, B, M, World, binding, hold

GONE = "GPU-gone"


def settled(*assignments, **capabilities):
    world = World(**capabilities)
    world.write(*assignments)
    world.run(3)
    return world


@pytest.mark.parametrize(
    ("assignment", "capabilities", "reason"),
    [
        (
            Assignment(id="../x", devices=("nonsense",), binding="vm"),
            {"missing_privileges": "no"},
            "invalid-assignment",
        ),
        (hold("x", A, env={"K": "a\nb"}), {}, "invalid-assignment"),
        (Assignment(id="x", devices=("nonsense",), binding="vm"), {"missing_privileges": "no"}, "unsupported-binding"),
        (hold("x", A), {"specs_error": "CDI is capped", "missing_privileges": "no"}, "unsupported-binding"),
        (binding("x", A), {"kubernetes": False}, "unsupported-binding"),
        (hold("x", "nonsense"), {"missing_privileges": "no"}, "node-unprivileged"),
        (hold("x", GONE, "nonsense"), {}, "unsupported-device"),
        (hold("x"), {}, "unsupported-device"),
        (binding("x", f"{A}/slot0"), {}, "unsupported-device"),
        (hold("x", A, f"{A}/slot0", GONE), {}, "device-missing"),
        (hold("x", f"{M}/gi9/ci0"), {}, "device-missing"),
        (hold("x", A, f"{A}/slot0"), {}, "overlap"),
    ],
)
def test_first_refusal_applies(assignment, capabilities, reason):
    """Of several faults the first in the documented order is reported, and nothing else happens."""
    world = settled(assignment, **capabilities)
    assert [(event.type, event.reason) for event in world.journal] == [("AllocationFailed", reason)]
    assert not world.specs and world.at_rest()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (hold("first", A), A),
        (hold("first", A), f"{A}/slot0"),
        (hold("first", f"{A}/slot0"), f"{A}/slot0"),
        (hold("first", M1), M),
        (hold("first", M1), f"{M}/slot0"),
        (hold("first", f"{M}/gi1"), M1),
        (binding("first", A), A),
    ],
)
def test_overlap_names_the_other_holder(first, second):
    """The later of two overlapping assignments is refused by name, and does not stop the earlier or the next."""
    world = settled(first, hold("second", second), hold("third", B))
    assert [world.state(name) for name in ("first", "second", "third")] == [["bound"], ["overlap"], ["bound"]]
    assert "first" in world.ledger.refusals["second"].message


def test_vfio_is_an_overlap():
    """A GPU that is bound to VFIO cannot be held."""
    world = settled()
    world.vfio = frozenset({"0000:0a:00.0"})
    world.write(hold("x", A))
    world.run(3)
    assert world.state("x") == ["overlap"]


def test_refusal_is_final_for_its_generation():
    """`ifBusy: refuse` disturbs no pod, is reported once, and is tried again only when its own file changes."""
    world = settled()
    pod = world.admit(A)
    world.write(hold("x", A, if_busy="refuse"))
    world.run(3)
    assert pod.name in world.ledger.refusals["x"].message and A in world.believed and not world.evicted
    world.finish(pod)
    world.write(path=f"{FOLDER}/other.yaml")
    world.run(3)
    assert world.events() == [("AllocationFailed", "x")]
    world.write(hold("x", A, if_busy="refuse"))
    world.run(3)
    assert world.state("x") == ["bound"]


def test_refuse_sees_a_pending_release():
    """`ifBusy: refuse` does not queue behind a released hold whose workload is still there."""
    world = settled(hold("old", A))
    world.start_workload("old")
    world.write()
    world.run(1)
    world.write(hold("x", A, if_busy="refuse"))
    world.run(1)
    assert world.state("x") == ["overlap"]


def test_refused_edit_keeps_a_bound_hold():
    """A bound hold survives a refused edit, and still counts against a hold listed before it."""
    world = settled(hold("x", A))
    world.write(hold("y", A), hold("x", GONE))
    world.run(3)
    assert (world.state("x"), world.state("y")) == (["bound", "device-missing"], ["overlap"])


def test_refused_edit_ends_a_waiting_hold():
    """No pod is evicted for a request that was edited away before it was bound."""
    world = settled()
    pod = world.admit(A, budget=True)
    world.write(hold("x", A))
    world.run(3)
    world.write(hold("x", GONE))
    world.run()
    pod.budget = False
    world.run(10)
    assert not world.evicted and A in world.believed


@pytest.mark.parametrize("missing", [True, False])
def test_unreadable_file_changes_nothing(missing):
    """An unreadable or vanished file is reported once and releases nothing."""
    world = settled(hold("x", A))
    world.main_missing, world.unreadable = missing, set() if missing else {MAIN}
    world.run(60)
    assert world.state("x") == ["bound"] and len(world.events("AssignmentsUnreadable")) == 1


def test_no_refusal_without_an_inventory():
    """A driver that does not answer delays a hold instead of refusing it for good."""
    world = settled()
    world.down = {"inventory"}
    world.write(hold("x", M2))
    world.run(3)
    world.down = set()
    world.run(3)
    assert world.state("x") == ["bound"] and not world.events("AllocationFailed")


def test_new_env_is_a_repair():
    """An edit that keeps the atoms rewrites the files without releasing the hold."""
    world = settled(hold("x", A))
    world.write(replace(hold("x", A), env={"K": "v"}))
    world.run()
    assert world.env_files["x"].assignment.env == {"K": "v"} and not world.events("AllocationReleased")
