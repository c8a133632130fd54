"""The simulated driver refuses the resets, mode changes and unloads that the real one refuses."""

import json
import os

import pynvml
import pytest
from click.testing import CliRunner

from deviceplugin.cli import main
from deviceplugin.errors import GpuplugError
from deviceplugin.gpu import layout, mig
from deviceplugin.gpu.programs import run_program
from deviceplugin.model.attributes import Placement
from deviceplugin.sharing.mps_daemon import Daemon
from deviceplugin.simulation import smi_commands
from deviceplugin.simulation.proc import SimulatedProc


def smi(rig, *words):
    """The error message, or None."""
    return smi_commands.run(rig.root, list(words))


def reset(rig, *positions):
    return smi(rig, "--gpu-reset", "-i", ",".join(rig.card(position).uuid for position in positions))


def ask(rig, query):
    """Asks about GPU 0, and closes NVML again."""
    try:
        return rig.discovery.nvml.ask(rig.scan().gpus[0].id, query, 10)
    finally:
        rig.discovery.nvml.close()


def set_mode(rig, on):
    return ask(rig, lambda handle: pynvml.nvmlDeviceSetMigMode(handle, int(on)))


def split(rig, placement):
    gpu = rig.discovery.nvml, rig.scan().gpus[0].id
    mig.create_compute_instance(*gpu, mig.create_gpu_instance(*gpu, placement))
    rig.discovery.nvml.close()


def test_a_reset_waits_for_nvml_to_close(make_rig):
    rig = make_rig()
    rig.inject("recovery", "0", "1")
    rig.scan()
    assert ("in use" in reset(rig, 0), rig.card().recovery_action) == (True, 1)
    rig.discovery.nvml.close()
    assert (reset(rig, 0), rig.card().recovery_action) == (None, 0)


def test_persistence_blocks_the_reset_of_its_own_gpu(make_rig, tmp_path):
    rig = make_rig()
    rig.inject("persist")
    assert "in use" in reset(rig, 0)
    assert smi(rig, "-i", rig.card().pci, "-pm", "0") is None
    query = ["--query-gpu=persistence_mode", "--format=csv,noheader"]
    commands = (["nvidia-smi", "-i", rig.card(position).pci, *query] for position in (0, 1))
    assert [run_program(rig.view(), str(tmp_path), command, {}) for command in commands] == ["Disabled", "Enabled"]
    assert reset(rig, 0) is None
    rig.inject("stop-persistenced")
    assert reset(rig, 1) is None


def test_a_process_on_one_listed_gpu_keeps_all_from_being_reset(make_rig, tmp_path):
    rig, proc = make_rig(), SimulatedProc(tmp_path / "proc")
    rig.host.state.note_proc_root(str(proc.root))
    rig.inject("use", "1", str(pid := proc.spawn("train")))
    rig.inject("wedge", "0")
    assert ("in use" in reset(rig, 0, 1), rig.card().wedged, reset(rig, 2)) == (True, True, None)
    proc.end(pid)
    assert (reset(rig, 0, 1), rig.card().wedged) == (None, False)


@pytest.mark.parametrize(("host", "count"), [("v100x16", 16), ("a30", 2)])
def test_nvlink_peers_are_reset_together(make_rig, host, count):
    """Volta needs that even with Fabric Manager, and a bridge has no Fabric Manager."""
    rig = make_rig(host)
    assert reset(rig, *range(count - 1)).endswith(f"NVLink peers: {rig.card(count - 1).uuid}")
    assert reset(rig, *range(count)) is None


def test_the_peers_of_a_peer_count(make_rig):
    rig = make_rig()
    with rig.host.changing() as machine:
        machine.gpus[0].nvlinks, machine.gpus[1].nvlinks, machine.gpus[2].nvlinks = [1], [0, 2], [1]
    assert reset(rig, 0).endswith(f"{rig.card(1).uuid}, {rig.card(2).uuid}")
    assert reset(rig, 0, 1, 2) is None


def test_fabric_manager_lets_an_ampere_gpu_be_reset_alone(make_rig):
    rig = make_rig("a100")
    pid_file = rig.root / "run/nvidia-fabricmanager/nv-fabricmanager.pid"
    assert (pid_file.exists(), reset(rig, 0)) == (True, None)
    rig.inject("stop-fabric-manager")
    assert (pid_file.exists(), "NVLink peers" in reset(rig, 0)) == (False, True)


def test_a_virtual_machine_changes_the_mode_only_by_a_reboot(make_rig):
    rig = make_rig("a100")
    assert ask(rig, pynvml.nvmlDeviceGetVirtualizationMode) == 0
    rig.inject("pass-through")
    assert ask(rig, pynvml.nvmlDeviceGetVirtualizationMode) == 1
    assert set_mode(rig, True) == pynvml.NVML_ERROR_RESET_REQUIRED
    assert "virtual machine" in reset(rig, 0)
    rig.inject("rmmod")
    rig.inject("load")
    assert ask(rig, pynvml.nvmlDeviceGetMigMode) == [0, 1]
    rig.inject("reboot")
    assert ask(rig, pynvml.nvmlDeviceGetMigMode) == [1, 1]


def test_persistence_leaves_an_ampere_mode_change_pending_as_in_use(make_rig):
    rig = make_rig("a100")
    rig.inject("persist")
    assert (set_mode(rig, True), ask(rig, pynvml.nvmlDeviceGetMigMode)) == (pynvml.NVML_ERROR_IN_USE, [0, 1])


@pytest.mark.parametrize("fault", ["reboot", "rmmod"])
@pytest.mark.parametrize(("host", "left"), [("a100", []), ("h100", None)])
def test_only_ampere_keeps_its_mode_and_no_gpu_its_instances(make_rig, host, left, fault):
    rig = make_rig(host)
    set_mode(rig, True)
    assert reset(rig, 0) is None
    split(rig, Placement(9, 4, 4))
    rig.inject(fault)
    assert rig.card().mig == left


@pytest.mark.parametrize(
    ("host", "names", "device"),
    [
        ("a30", "1g.6gb 2g.12gb 4g.24gb 1g.6gb+me 2g.12gb+me", "0x20b7"),
        ("b200", "1g.23gb 2g.45gb 3g.90gb 4g.90gb 7g.180gb 1g.23gb+me 1g.45gb", "0x2901"),
    ],
)
def test_profiles_and_pci_ids_are_the_real_ones(make_rig, host, names, device):
    """The names that gpuplug works out from the memory agree with the driver's own."""
    rig = make_rig(host)
    for memory in (rig.card().memory_mib << 20, None):
        profiles = ask(rig, lambda handle, memory=memory: layout.profiles(handle, memory))
        assert [profile.name for profile in profiles] == names.split()
    assert (rig.root / f"sys/bus/pci/devices/{rig.card().pci}/device").read_text() == f"{device}\n"


def test_an_a30_has_four_slices(make_rig):
    rig = make_rig("a30")
    set_mode(rig, True)
    assert reset(rig, 0, 1) is None
    for placement in (Placement(5, 0, 2), Placement(14, 2, 1), Placement(14, 3, 1)):
        split(rig, placement)
    assert [(one.gi, one.profile) for one in rig.scan().gpus[0].instances] == [
        (1, "2g.12gb"),
        (5, "1g.6gb"),
        (6, "1g.6gb"),
    ]
    with pytest.raises(GpuplugError, match="in the way"):
        split(rig, Placement(21, 1, 1))


def test_a_driver_can_keep_its_profiles_until_mig_is_on(make_rig):
    rig = make_rig("h100")
    with rig.host.changing() as machine:
        machine.profiles_need_mig = True
    assert ask(rig, lambda handle: layout.profiles(handle, None)) == ()
    set_mode(rig, True)
    assert len(ask(rig, lambda handle: layout.profiles(handle, None))) == 7


def test_a_gpu_keeps_failing_until_it_is_mended(make_rig):
    rig = make_rig()
    rig.inject("keep-failing", "0")
    assert (reset(rig, 0), rig.card().recovery_action) == (None, 1)
    rig.inject("mend", "0")
    assert (reset(rig, 0), rig.card().recovery_action) == (None, 0)


def test_a_reset_can_be_made_to_fail(make_rig):
    rig = make_rig()
    rig.inject("wedge", "0")
    rig.inject("fail", "nvidia-smi/reset", "15")
    assert (reset(rig, 0), rig.card().wedged) == ("GPU Reset failed with error 15", True)


def test_the_module_unloads_only_when_its_last_user_has_gone(make_rig, tmp_path):
    rig = make_rig()

    def rmmod():
        return CliRunner().invoke(
            main, ["simulate", "fault", "rmmod", "--simulate=pcie", f"--simulate-root={rig.root}"]
        )

    daemon = Daemon(rig.view(), str(tmp_path / "run"), str(tmp_path / "mps/gpu"), rig.card().uuid)
    daemon.start()
    rig.scan()
    rig.inject("persist")
    rig.inject("use", "1", str(os.getpid()))
    for user, end in {
        "NVML open": rig.discovery.nvml.close,
        "nvidia-persistenced": lambda: rig.inject("stop-persistenced"),
        rig.card(1).uuid: lambda: rig.inject("mend", "1"),
        "MPS daemon": (daemon.pipe / "control").unlink,
    }.items():
        result = rmmod()
        assert (result.exit_code, "Module nvidia is in use" in result.stderr, user in result.stderr) == (1, True, True)
        end()
    assert (rmmod().exit_code, (rig.root / "dev/nvidiactl").exists()) == (0, False)
    assert "not currently loaded" in rmmod().stderr


def test_the_state_has_a_later_key_only_while_it_is_set(make_rig):
    """The first release refuses the keys that it does not know."""
    rig = make_rig("mig")

    def keys():
        machine = json.loads(rig.host.state.path.read_bytes())
        return [set(record) for record in (machine, machine["gpus"][0], machine["gpus"][0]["mig"][0])]

    first = keys()
    assert [len(names) for names in first] == [21, 29, 8]  # as many as the first release has
    for fault in (["pass-through"], ["keep-failing", "0"], ["reading", "0", "temperature", "90"]):
        rig.inject(*fault)
    added = [now - before for now, before in zip(keys(), first, strict=True)]
    assert added == [{"passedThrough"}, {"keepsFailing", "readings"}, set()]
    rig.inject("bare-metal")
    rig.inject("mend", "0")
    assert keys() == first
