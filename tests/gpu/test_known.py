"""Which GPUs a new process misses, and which device nodes they may still have."""

import json
import shutil
from pathlib import Path

import pytest

from deviceplugin.daemon.exclusions import Exclusions
from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.known import KnownFile, forget, known_file
from deviceplugin.model.owners import Owner
from deviceplugin.settings.table import Settings

FORMATS = Path(__file__).parents[1] / "health/formats"


@pytest.fixture
def make_node(make_rig):
    """A rig that has been scanned once, and has the IDs of that time."""

    def make(host="pcie", **settings):
        rig = make_rig(host, **settings)
        rig.ids = [gpu.id for gpu in restarted(rig).gpus]
        return rig

    return make


def new_process(rig):
    discovery = Discovery(rig.host.load_library)
    discovery.remember_in(KnownFile(known_file(rig.settings)))
    return discovery


def restarted(rig):
    rig.discovery.nvml.close()
    rig.discovery = new_process(rig)
    return rig.scan()


def missing(inventory):
    return {gpu.id: gpu.node for gpu in inventory.gpus if gpu.missing and gpu.fault}


def test_a_lost_gpu_keeps_its_node_across_a_restart_but_not_a_reboot(make_node):
    rig = make_node()
    rig.inject("lose", "1")
    assert missing(restarted(rig)) == missing(restarted(rig)) == {rig.ids[1]: "/dev/nvidia3"}
    rig.inject("reboot")
    assert missing(restarted(rig)) == missing(restarted(rig)) == {rig.ids[1]: None}
    rig.inject("mend", "1")
    assert [(gpu.fault, gpu.remembered) for gpu in rig.scan().gpus] == [(None, False)] * 4


@pytest.mark.parametrize("fault", ["lose", "remove"])
def test_a_missing_gpu_has_no_node_after_renumbering(make_node, fault):
    """Not even when no GPU answers that could show the change."""
    rig = make_node("mig")
    rig.inject(fault, "0")
    rig.inject("lose", "1")
    rig.inject("renumber")
    inventory = restarted(rig)
    assert missing(inventory) == dict.fromkeys(rig.ids)
    assert [instance.capability_nodes for instance in inventory.gpu(rig.ids[0]).instances] == [()] * 3


@pytest.mark.parametrize("condition", ["ok", "lost"])
def test_a_running_process_gives_up_a_minor_that_may_be_anothers(make_node, condition):
    """The other GPU need not answer: that it was bound since is enough."""
    rig = make_node("mig")
    rig.inject("remove", "0")
    assert missing(rig.scan()) == {rig.ids[0]: "/dev/nvidia1"}
    with rig.host.changing() as machine:
        card = type(machine.gpus[0])(
            uuid="GPU-1234", name="NVIDIA L4", minor=1, pci="0000:99:00.0", condition=condition
        )
        machine.gpus.append(card)
    gone = rig.scan().gpu(rig.ids[0])
    assert (gone.missing, gone.node, {i.capability_nodes for i in gone.instances}) == (True, None, {()})


@pytest.mark.parametrize("scan", [restarted, lambda rig: rig.scan()])
def test_a_replaced_gpu_is_not_missed(make_node, scan):
    rig = make_node()
    rig.inject("remove", "1")
    rig.inject("remove", "2")
    rig.scan()
    rig.inject("replace", "1")
    assert list(missing(scan(rig))) == list(missing(restarted(rig))) == [rig.ids[2]]


def test_a_neighbour_that_moves_into_the_slot_is_no_replacement(make_node):
    rig = make_node()
    with rig.host.changing() as machine:
        machine.gpus[1].pci = machine.gpus.pop(1).pci
    gone = restarted(rig).gpu(rig.ids[1])
    assert (gone.missing, gone.node, gone.pci) == (True, None, None)


def test_a_virtual_machine_may_come_back_with_other_gpus_at_other_addresses(make_node):
    rig = make_node()
    for position in range(4):
        rig.inject("replace", str(position))
    with rig.host.changing() as machine:
        for number, card in enumerate(machine.gpus, 1):
            card.pci = f"000{number}:00:00.0"
    assert [gpu.fault for gpu in restarted(rig).gpus] == [None] * 4


def test_every_process_follows_when_a_gpu_is_forgotten(make_node):
    """A GPU that answers cannot be forgotten."""
    rig = make_node()
    rig.inject("remove", "1")
    processes = [rig.discovery, new_process(rig)]
    assert [len(process.scan(rig.view(), rig.settings).gpus) for process in processes] == [4, 4]
    for gpu_id in rig.ids[:2]:
        forget(rig.settings, gpu_id)
    assert [len(process.scan(rig.view(), rig.settings).gpus) for process in processes] == [3, 3]
    rig.inject("remove", "0")
    assert list(missing(restarted(rig))) == rig.ids[:1]


def test_gpus_that_leave_on_purpose_are_not_missed(make_node):
    rig = make_node()
    rig.discovery.expect_removal([rig.ids[0]])
    rig.scan()
    rig.inject("remove", "0")
    rig.inject("bind", "1", "vfio-pci")
    assert [gpu.id for gpu in restarted(rig).gpus] == rig.ids[2:]


def test_a_driver_that_does_not_start_is_told_apart_from_a_gpu_that_is_gone(make_node):
    rig = make_node("t4")
    rig.inject("lose", "0")
    assert (list(missing(restarted(rig))), rig.discovery.start_failure) == (rig.ids, None)
    rig.inject("unload")
    assert missing(restarted(rig)) == {rig.ids[0]: None}
    assert "modprobe nvidia" in str(rig.discovery.start_failure)


def test_an_idle_node_writes_nothing(make_node):
    rig = make_node("mig")
    rig.inject("remove", "0")
    restarted(rig)
    before = known_file(rig.settings).stat()
    restarted(rig)
    rig.scan()
    assert known_file(rig.settings).stat().st_mtime_ns == before.st_mtime_ns


@pytest.mark.parametrize("text", ["{", '{"version": 1, "gpus": [{"id": "../x", "index": "0"}]}'])
def test_a_damaged_list_is_written_again_and_forgets_nothing_that_is_known(make_node, text):
    rig = make_node()
    rig.inject("remove", "1")
    known_file(rig.settings).write_text(text)
    with pytest.raises(GpuplugError, match="is damaged"):
        forget(rig.settings, rig.ids[1])
    assert list(missing(rig.scan())) == list(missing(restarted(rig))) == [rig.ids[1]]


def test_a_list_that_cannot_be_written_costs_only_a_warning(make_node, caplog):
    rig = make_node()
    shutil.rmtree(rig.settings.state_dir)
    Path(rig.settings.state_dir).touch()
    rig.inject("remove", "1")
    assert list(missing(rig.scan())) == [rig.ids[1]]
    assert "a restart would forget a GPU" in caplog.text


def test_simulated_gpus_stay_out_of_the_real_list(make_rig):
    simulated = known_file(make_rig("a100", simulate="a100").settings)
    assert (simulated.name, known_file(Settings()).name) == ("gpus.a100.json", "gpus.json")


def excluded(rig, kubelet_plugin, *names):
    """What a new process means by these exclusions."""
    settings = Settings(state_dir=rig.settings.state_dir, exclude_devices=names)
    return Exclusions(settings, kubelet_plugin).pinned(restarted(rig), settings).exclude_devices


def test_an_excluded_index_keeps_its_gpu_for_every_process(make_node):
    rig = make_node()
    assert excluded(rig, Owner.KUBERNETES, "1", "9") == (rig.ids[1], "9")
    rig.inject("remove", "0")
    assert excluded(rig, Owner.DRA) == ()
    assert excluded(rig, Owner.DRA, "1") == (rig.ids[1],)
    rig.inject("renumber")
    rig.inject("renumber")
    assert excluded(rig, Owner.KUBERNETES, "1") == excluded(rig, Owner.DRA, "1") == (rig.ids[1],)


def test_an_exclusion_passes_to_a_replacement_and_not_to_a_neighbour(make_node):
    rig = make_node()
    excluded(rig, Owner.KUBERNETES, "1")
    rig.inject("remove", "0")
    rig.inject("remove", "1")
    forget(rig.settings, rig.ids[1])
    assert excluded(rig, Owner.KUBERNETES, "1") == (rig.ids[1],)
    rig.inject("replace", "1")
    assert excluded(rig, Owner.KUBERNETES, "1") == (rig.card(1).uuid,)


def test_an_index_that_is_excluded_again_means_the_gpu_that_has_it_now(make_node):
    rig = make_node()
    excluded(rig, Owner.KUBERNETES, "1")
    rig.inject("renumber")
    excluded(rig, Owner.KUBERNETES)
    assert excluded(rig, Owner.KUBERNETES, "1") == (rig.ids[2],)


def test_removing_the_file_matches_again_an_index_that_a_departed_kubelet_plugin_keeps(make_node, caplog):
    rig = make_node()
    excluded(rig, Owner.DRA, "1")
    settings = Settings(state_dir=rig.settings.state_dir, exclude_devices=("1",))
    running = Exclusions(settings, Owner.KUBERNETES)
    running.pinned(rig.scan(), settings)
    assert "still means" not in caplog.text
    rig.inject("renumber")
    inventory = restarted(rig)
    assert running.pinned(inventory, settings).exclude_devices == (rig.ids[1],)
    assert f"1 still means {rig.ids[1]}" in caplog.text
    Path(caplog.messages[-1].rpartition("remove ")[2]).unlink()
    assert running.pinned(inventory, settings).exclude_devices == (rig.ids[2],)


def test_the_first_formats_open(make_rig):
    rig = make_rig("t4")
    shutil.copytree(FORMATS, rig.settings.state_dir)
    rig.inject("remove", "0")
    stored = [gpu["id"] for gpu in json.loads((FORMATS / "gpus.json").read_text())["gpus"]]
    assert missing(restarted(rig)) == dict.fromkeys(stored)
    assert excluded(rig, Owner.KUBERNETES, "1") == (stored[1],)
