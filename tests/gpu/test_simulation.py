import os
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from deviceplugin.cli import main
from deviceplugin.errors import GpuplugError
from deviceplugin.model.inventory import GpuProcess
from deviceplugin.simulation.faults import FAULTS
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.simulation.machine import Card, Machine, host_names

PAGE = Path(__file__).parents[2] / "docs/guides/simulation.md"


def fault(rig, *words):
    return CliRunner().invoke(main, ["simulate", "fault", *words, "--simulate=pcie", f"--simulate-root={rig.root}"])


def test_fault_command(make_rig):
    """A fault injected from the command line reaches a discovery that is already running."""
    rig = make_rig()
    uuid = rig.scan().gpus[3].id
    assert fault(rig, "lose", uuid).exit_code == 0
    assert rig.faulty() == [3]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("lose", "lose GPU"),
        ("lose 4", "an index below 4"),
        ("upgrade new", "upgrade VERSION"),
        ("unsupport 0 nvmlDeviceGetMemory", "no query that the simulation answers"),
        ("unsupport 0 nvmlDeviceGetCount", "no query that the simulation answers"),
    ],
)
def test_wrong_fault(make_rig, words, message):
    """A fault that would do nothing exits 2 and says how it is written."""
    result = fault(make_rig(), *words.split())
    assert (result.exit_code, message in result.stderr) == (2, True)


def test_mending_keeps_the_hardware(make_rig):
    """Mending a Jetson does not teach it to list processes; only `support` does."""
    rig = make_rig("orin")
    uuid = rig.scan().gpus[0].uuid
    rig.inject("mend", "0")
    with pytest.raises(Exception, match="NVML error 3"):
        rig.discovery.nvml.processes(uuid)
    rig.inject("support", "0", "nvmlDeviceGetComputeRunningProcesses_v3")
    rig.inject("use", "0", str(os.getpid()))
    assert rig.discovery.nvml.processes(uuid) == (GpuProcess(os.getpid()),)


def test_replaced_gpu(make_rig):
    """A replacement has the old GPU's place and no fault, and none of its UUIDs."""
    rig = make_rig("mig")
    old = rig.scan().gpus[0]
    for name in ("ecc", "lose", "replace"):
        rig.inject(name, "0")
    new = rig.scan().gpu(rig.card().uuid)
    assert (new.index, new.node, new.pci, new.health, new.fault) == (old.index, old.node, old.pci, old.health, None)
    assert len({part.uuid for gpu in (old, new) for part in (gpu, *gpu.instances)}) == 8


def test_renumbered_gpus(make_rig):
    """After renumbering, the same GPUs have each other's nodes and indexes."""
    rig = make_rig()
    before = rig.scan()
    rig.inject("renumber")
    after = rig.scan()
    assert after.boot_id != before.boot_id
    assert {gpu.node for gpu in after.gpus} == {gpu.node for gpu in before.gpus}
    for old in before.gpus:
        new = after.gpu(old.id)
        assert (new.node == old.node, new.index == old.index, new.fault) == (False, False, None)


def test_page_is_complete():
    """docs/guides/simulation.md names every host, fault and host file key."""
    text = PAGE.read_text()
    keys = [*Machine.__struct_encode_fields__, *Card.__struct_encode_fields__]
    names = [*host_names(), *(fault.usage(name) for name, fault in FAULTS.items()), *keys]
    assert [name for name in names if f"`{name}`" not in text] == []


def test_documented_host_file(make_rig, tmp_path):
    """The page's example host file gives the GPUs that it describes."""
    (tmp_path / "lab.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    gpus = make_rig(str(tmp_path / "lab.yaml")).scan().gpus
    assert [(gpu.node, gpu.numa) for gpu in gpus] == [("/dev/nvidia0", 0), ("/dev/nvidia1", 1)]


def test_an_agent_that_does_not_start_shows_its_log(make_node, monkeypatch):
    node = make_node("t4")

    def give_up(*_arguments):
        wait_for(lambda: "stuck-after" in node.log("agent"))
        raise GpuplugError("gave up")

    monkeypatch.setattr("deviceplugin.simulation.node.wait_for", give_up)
    with pytest.raises(GpuplugError, match=r"(?s)gave up.*stuck-after"):
        node.start_agent(GPUPLUG_STUCK_AFTER="never")
