"""The health decision, on a clock of the test's own."""

import json
import re
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from deviceplugin.errors import GpuplugError
from deviceplugin.health import policy as health
from deviceplugin.health import xids
from deviceplugin.health.files import faults_file, read_cleared, request_clear
from deviceplugin.health.monitor import Health
from deviceplugin.model.atoms import Atom
from deviceplugin.model.health import Cleared, ClearRequest, Fault, GpuEvent, HealthMemory, History
from deviceplugin.model.inventory import Gpu, HealthReadings, Inventory
from deviceplugin.settings.resolve import resolve
from deviceplugin.settings.table import Settings
from deviceplugin.state import stored

FORMATS = Path(__file__).with_name("formats")
# The immediate actions of NVIDIA's Xid catalogue, but for 109, which NVIDIA's own plugin ignores.
KEEP = """8 11 13 25 31 32 39 40 41 60 68 69 70 71 72 75 76 77 80 82 83 84 85 86 88 89 94 96 97 98 99 100 101 102 103
104 105 126 127 128 129 130 131 132 133 134 135 139  14 37 38 43 44 63 66 67 92 93 106 107 108 121 137 141 152 153 157
160 161  45 109"""
OUT = "46 62 64 95 110 119 120 136 140 143 155 156 158  79 151  48 54 74"


class Node:
    """One GPU. Its memory goes through the stored format at each step."""

    def __init__(self, **env):
        self.configure(**env)
        self.gpu = Gpu(id="GPU-a", index="0", uuid="GPU-a", health=HealthReadings(0, False, 0))
        self.memory, self.requests, self.now, self.boot = HealthMemory(1), {}, 1e9, "first"

    def configure(self, **env):
        self.settings = resolve(["plugin"], {}, env).settings

    def clear(self, cause="operator"):
        self.requests[self.gpu.id] = ClearRequest(f"token-{self.now}", self.now, cause)

    def step(self, *xids, after=1, lost=False, hung=False, **readings):
        """Why the GPU is out after these events and changes of its readings; empty if it is healthy."""
        self.now += after
        fault = "lost" if lost or hung else None
        self.gpu = replace(self.gpu, fault=fault, timed_out=hung, health=replace(self.gpu.health, **readings))
        inventory = Inventory(platform="nvml", gpus=(self.gpu,), boot_id=self.boot)
        events = [GpuEvent("GPU-a", xid) for xid in xids]
        memory = health.assess(self.memory, inventory, events, self.requests, self.settings, self.now)
        self.memory = stored.decode(stored.encode(memory), HealthMemory, Path())
        return health.reasons(self.memory, inventory, self.settings).get(Atom(self.gpu.id), "")


@pytest.mark.parametrize("action", [0, None])
def test_every_xid(action):
    """A listed Xid keeps the GPU or takes it out for good; another passes, if the driver reports no recovery action."""
    found, expected, node = {}, {}, Node()
    for xid in [*range(1, 200), 999]:
        node.memory = HealthMemory(1)
        found[xid] = f"Xid {xid};" in node.step(xid, recovery_action=action), bool(node.step(after=1e6))
        out, keep = str(xid) in OUT.split(), str(xid) in KEEP.split()
        expected[xid] = out or (not keep and action is None), out
    assert found == expected


def test_the_guide_lists_each_class():
    """Each row of the guide's table is exactly one class, and no class is left out."""
    table = (Path(__file__).parents[2] / "docs/guides/health.md").read_text().partition("## Xids")[2]
    rows = []
    for cell in re.findall(r"(?m)\| ([0-9][-0-9, ]*) \|$", table.partition("\n## ")[0]):
        ranges = [[int(end) for end in text.split("-")] for text in cell.split(",")]
        rows.append([xid for ends in ranges for xid in range(ends[0], ends[-1] + 1)])
    assert sorted(rows) == sorted(sorted(row.xids) for row in xids._CLASSES)


def test_recovery_action_decides():
    """An Xid that depends on the recovery action takes the GPU out with the probe that follows, until that ends."""
    node = Node()
    assert not node.step(154)
    assert "asks for a drain and reset" in node.step(recovery_action=4)
    assert "recovery action 99" in node.step(recovery_action=99)
    assert not node.step(recovery_action=0)


@pytest.mark.parametrize(("action", "was_reset"), [(1, True), (2, True), (3, False), (4, True), (5, False), (6, True)])
def test_reset_by_somebody_else(action, was_reset):
    """A recovery action that ends clears an Xid only if it takes a reset to end it."""
    node = Node()
    node.step(119, recovery_action=action)
    node.step(recovery_action=None)
    assert bool(node.step(recovery_action=0)) != was_reset


@pytest.mark.parametrize(
    ("reading", "reason"),
    [
        ({"uncorrected_ecc": 2}, "2 uncorrected ECC"),
        ({"remapping_failed": True}, "remapping a memory row failed"),
        ({"recovery_action": 1}, "asks for a reset"),
        ({"fabric_problem": "not joined"}, "not joined; check nvidia-fabricmanager"),
    ],
)
def test_readings(reading, reason):
    """A bad reading needs no event and outlasts a reset that left it; an operator can accept it."""
    node = Node()
    assert reason in node.step(**reading)
    node.clear("reset")
    assert reason in node.step(after=1e6)
    node.clear()
    assert not node.step()


def test_fabric_that_completes():
    """A GPU is out for as long as it has not joined its fabric, and comes back by itself."""
    node = Node()
    assert all([node.step(fabric_problem="not joined"), node.step(after=1e4)])
    node.step(fabric_problem=None)
    assert not node.step(after=30)


def test_fabric_check_is_skipped_on_vfio_and_when_it_is_off():
    node = Node(GPUPLUG_CHECK_NVLINK_FABRIC="false")
    assert not node.step(fabric_problem="not joined")
    node.configure()
    assert node.step()
    node.gpu = replace(node.gpu, passed_through=True)
    assert not node.step()


def test_xid_109_leaves_it_to_the_recovery_action():
    node = Node()
    assert not node.step(109, recovery_action=None)
    assert "asks for a reset" in node.step(109, recovery_action=1)


def test_a_stored_xid_109_is_dropped():
    node = Node()
    node.memory = HealthMemory(
        1, node.boot, {"GPU-a": History(faults=(Fault(atom="GPU-a", reason="Xid 109", kind="reset", xid=109),))}
    )
    assert not node.step()


@pytest.mark.parametrize("named", ["GPU-a/gi0", "GPU-a/gi0/ci0"])
def test_an_instance_that_does_not_exist_is_the_whole_gpu(named):
    inventory, settings = Inventory(platform="nvml", gpus=(Gpu(id="GPU-a", index="0"),)), Settings()
    memory = health.assess(HealthMemory(1), inventory, [GpuEvent(named, 119)], {}, settings, 1e9)
    assert list(health.reasons(memory, inventory, settings)) == [Atom("GPU-a")]


def test_a_hang_is_no_relapse():
    """Hangs neither lengthen their own quiet period nor that of a later fault."""
    node = Node()
    for _ in range(3):
        assert "after 30 s" in node.step(hung=True)
        assert node.step()
        assert not node.step(after=30)
    assert "after 30 s" in node.step(lost=True)


def test_accepted_ecc():
    """An accepted count outlasts a probe that cannot read it, but covers no further error, even after a reset."""
    node = Node()
    node.step(uncorrected_ecc=1)
    node.clear()
    assert not any([node.step(), node.step(uncorrected_ecc=None), node.step(uncorrected_ecc=1)])
    assert node.step(uncorrected_ecc=2)
    assert not node.step(uncorrected_ecc=0)
    assert node.step(uncorrected_ecc=1)


def test_double_bit_event():
    """A double-bit event lasts although the counter falls, as it does when the driver lets go of an idle GPU."""
    node = Node()
    node.step(None, uncorrected_ecc=1)
    assert "a double-bit ECC error" in node.step(after=1e6, uncorrected_ecc=0)


def test_contained_ecc():
    """Xid 94 excuses the count that rises with it, in either order, but neither a later nor an earlier one."""
    node = Node()
    assert not any([node.step(94), node.step(uncorrected_ecc=1), node.step(after=100)])
    assert node.step(uncorrected_ecc=2)
    assert not node.step(94)
    assert node.step(after=100, uncorrected_ecc=3)
    assert node.step(94, after=100, uncorrected_ecc=4)


def test_quiet_period_doubles():
    """The quiet period starts when the GPU answers, doubles at each relapse up to 32 minutes, and shrinks again."""
    node = Node()
    for calm, quiet in [*((1, q) for q in (30, 60, 120, 240, 480, 960, 1920, 1920)), (3601, 30)]:
        assert f"after {quiet} s" in node.step(lost=True, after=calm)
        assert all([node.step(lost=True, after=1e4), node.step(), node.step(after=quiet - 1)])
        assert health.next_return(node.memory, node.now) == node.now + 1
        assert not node.step()


def test_relapse_within_the_quiet_period():
    """A GPU that drops out again before it has returned starts its quiet period again."""
    node = Node()
    assert all([node.step(lost=True), node.step(), node.step(lost=True, after=20), node.step(), node.step(after=29)])
    assert not node.step()


def test_clock_set_back():
    """A clock that is set back does not stretch the quiet period."""
    node = Node()
    assert all([node.step(lost=True), node.step(), node.step(after=-1e6)])
    assert not node.step(after=30)


def test_ways_back():
    """A reboot, a reset and a clear each end a fault, once: the same request does not clear the next one."""
    node = Node()
    for way_back in (node.clear, lambda: node.clear("reset"), lambda: setattr(node, "boot", "second")):
        assert node.step(119)
        assert node.step()
        way_back()
        assert not node.step()
    assert node.step(119)
    assert node.step()


@pytest.mark.parametrize("cause", ["operator", "reset"])
def test_old_request_with_a_lost_memory(cause):
    """When the faults file is lost, an old request to clear accepts nothing."""
    node = Node()
    node.clear(cause)
    node.step()
    node.memory = HealthMemory(1)
    assert node.step(after=61, uncorrected_ecc=1)


@pytest.mark.parametrize(
    ("disable", "enable", "out"),
    [
        ("", "", [79, 119, None]),
        (" 119, junk,-1", "", [79, None]),
        ("ALL", "", []),
        ("xids", "", []),
        ("0", "", []),
        ("", "13,junk", [13, 79, 119, None]),
        ("79", "79", [79, 119, None]),
        ("all", "13", [13]),
        ("all", "Xids", [13, 31, 79, 119, None]),
    ],
)
def test_nvidias_variables(disable, enable, out):
    """NVIDIA's two variables choose the events that take a GPU out."""
    env = {"DP_DISABLE_HEALTHCHECKS": disable, "DP_ENABLE_HEALTHCHECKS": enable}
    assert [xid for xid in (13, 31, 79, 119, None) if Node(**env).step(xid)] == out


def test_disabling_afterwards():
    """Disabling a check drops its remembered fault, and no other; with all off, only a lost GPU is out."""
    node = Node()
    node.step(74, 119, uncorrected_ecc=1)
    node.configure(DP_DISABLE_HEALTHCHECKS="74")
    assert "Xid 119" in node.step()
    node.configure(DP_DISABLE_HEALTHCHECKS="all")
    assert [bool(node.step(lost=lost)) for lost in (False, True, False)] == [False, True, False]


def test_event_of_a_jetson():
    """An event under Thor's UUID marks the GPU that is offered as `tegra`."""
    node = Node()
    node.gpu = replace(node.gpu, id="tegra")
    assert "Xid 119" in node.step(119)


def test_event_before_the_inventory(tmp_path):
    """An event waits for the scan that first lists its GPU."""
    settings = Settings(state_dir=str(tmp_path))
    monitor = Health(faults_file(settings))
    monitor.events.append(GpuEvent("GPU-b", 119))
    assert not monitor.faults(Inventory(platform="nvml", gpus=(Gpu(id="GPU-a", index="0"),)), settings)
    assert list(monitor.faults(Inventory(platform="nvml", gpus=(Gpu(id="GPU-b", index="0"),)), settings)) == [
        Atom("GPU-b")
    ]


@pytest.mark.parametrize(("name", "kind"), [("faults.json", HealthMemory), ("cleared.json", Cleared)])
def test_formats(name, kind):
    """The samples of format 1 open with no field lost."""
    expected = json.loads((FORMATS / name).read_text())
    for fault in (fault for gpu in expected["gpus"].values() for fault in gpu.get("faults", ())):
        fault |= {"timedOut": False, "at": None}  # optional, and not in the sample
    assert json.loads(stored.encode(stored.load(FORMATS / name, kind))) == expected


def test_damaged_files(tmp_path):
    """Damaged faults are set aside; damaged requests clear nothing, and do not stand in the next one's way."""
    settings = Settings(state_dir=str(tmp_path))
    (tmp_path / "faults.json").write_text((FORMATS / "faults.json").read_text().replace("/gi2", "/junk"))
    (tmp_path / "cleared.json").write_text("{")
    assert not Health(faults_file(settings)).faults(
        Inventory(platform="nvml", gpus=(Gpu(id="GPU-a", index="0"),), boot_id="boot"), settings
    )
    assert len(list(tmp_path.glob("faults.json.unreadable-*"))) == 1
    assert request_clear(settings, ["GPU-a"]) == read_cleared(settings)["GPU-a"].token


def test_unwritable_faults(tmp_path):
    """A fault that cannot be stored still counts, with a warning, and is stored as soon as it can be."""
    settings, inventory = (
        Settings(state_dir=str(tmp_path / "state")),
        Inventory(platform="nvml", gpus=(Gpu(id="GPU-a", index="0"),)),
    )
    monitor = Health(faults_file(settings))
    (tmp_path / "state/faults.json/in-the-way").mkdir(parents=True)
    monitor.events.append(GpuEvent("GPU-a", 119))
    assert monitor.faults(inventory, settings)
    assert "a restart forgets it" in monitor.memory.problem
    shutil.rmtree(tmp_path / "state/faults.json")
    monitor.faults(inventory, settings)
    assert Health(faults_file(settings)).faults(inventory, settings)


def test_a_front_end_that_missed_a_clear_still_shares_its_later_faults():
    plugin, dra = Node(), Node()
    plugin.clear()
    plugin.step()
    dra.requests = plugin.requests
    assert dra.step(79, after=61)
    known = health.with_faults_of_peer(plugin.memory, dra.memory, plugin.requests, plugin.settings)
    assert [fault.xid for fault in known.gpus["GPU-a"].faults] == [79]


@pytest.mark.parametrize(("cleared_after", "stays"), [(1, False), (-1, True)])
def test_a_late_clear_ends_only_the_faults_from_before_it(cleared_after, stays):
    node = Node()
    node.step(79)
    node.requests["GPU-a"] = ClearRequest("token", node.now + cleared_after)
    assert bool(node.step(after=100)) == stays


def test_a_clear_that_cannot_be_stored_names_the_folder_and_the_remedy(tmp_path):
    (folder := tmp_path / "state").touch()
    with pytest.raises(GpuplugError, match=f"the state folder {folder} cannot be written.*--state-dir"):
        request_clear(Settings(state_dir=str(folder)), ["GPU-a"])
