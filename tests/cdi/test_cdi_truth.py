"""The plugin's spec never gives a name the nodes of another GPU."""

import errno
import json
import os
import subprocess
import sys

import msgspec
import pytest
from msgspec.structs import replace

from deviceplugin.cdi import folders
from deviceplugin.host import files
from deviceplugin.host.view import HostView
from deviceplugin.kubelet.api.deviceplugin_pb2 import ContainerAllocateResponse
from deviceplugin.kubelet.checkpoint import FILE_NAME, Checkpoint, CheckpointFile, PodEntry, checksum
from deviceplugin.model.owners import EVERYTHING
from deviceplugin.plugin.specs import PluginSpecs
from deviceplugin.simulation.faults import inject
from deviceplugin.simulation.kubelet import wait_for
from tests.cdi.rig import Container, names
from tests.cdi.test_cdi_sync import GPU_SPEC, VENDOR, Plugin


class Changing(Plugin):
    def __init__(self, rig):
        super().__init__(rig)
        self.uuids = [card.uuid for card in rig.host.state.read().gpus]

    def grants(self):
        """By name, the UUID of the GPU whose node it gives now."""
        owners = {f"/dev/nvidia{c.minor}": c.uuid for c in self.rig.host.state.read().gpus if c.condition != "gone"}
        spec = self.spec() if self.path.exists() else {"devices": []}
        return {name: owners[n] for name in names(spec) for n in Container(spec, name).nodes if n in owners}

    def store(self, *answers):
        """Each is a pod's devices, and the fields of its answer."""
        entries = [
            PodEntry(
                f"uid-{n}", "main", "nvidia.com/gpu", {"0": ids}, ContainerAllocateResponse(**f).SerializeToString()
            )
            for n, (ids, f) in enumerate(answers)
        ]
        data = Checkpoint(entries or None, {})
        (self.rig.root.parent / FILE_NAME).write_bytes(msgspec.json.encode(CheckpointFile(data, checksum(data))))

    def swap_minors(self):
        with self.rig.host.changing() as machine:
            machine.gpus[0].minor, machine.gpus[1].minor = machine.gpus[1].minor, machine.gpus[0].minor

    def fault(self, name, *arguments):
        with self.rig.host.changing() as machine:
            inject(machine, name, arguments)


def by_cdi(*indexes):
    return {"cdi_devices": [{"name": f"{VENDOR}/gpu={index}"} for index in indexes]}


@pytest.fixture
def plugin(make_rig):
    return Changing(make_rig("pcie"))


def test_a_lost_gpu_does_not_grant_the_one_that_has_its_minor_now(plugin):
    settings = replace(plugin.settings, device_id_strategy="uuid")
    lost = replace(plugin.rig.inventory().gpus[1], fault="the driver no longer answers for it")
    with plugin.rig.host.changing() as machine:
        machine.gpus[1].uuid = "GPU-00000000-0000-0000-0000-000000000001"
    inventory = plugin.rig.inventory()
    plugin.store(([lost.id], by_cdi(lost.id)))
    plugin.specs.sync(HostView(settings), replace(inventory, gpus=(*inventory.gpus, lost)), settings, EVERYTHING)
    assert plugin.grants() == {gpu.id: gpu.id for gpu in inventory.gpus}


def test_a_spec_that_cannot_be_rewritten_stops_granting(plugin, monkeypatch):
    def full(path, *_):
        raise OSError(errno.ENOSPC, "No space left on device", str(path))

    plugin.sync()
    plugin.swap_minors()
    monkeypatch.setattr(files, "write_if_changed", full)
    assert plugin.sync() == set()
    assert not plugin.path.exists()


def test_a_spec_that_could_not_be_read_once_is_read_again(plugin, monkeypatch):
    """Or it would never be trimmed."""

    def exhausted(path, _limit):
        raise OSError(errno.EMFILE, "Too many open files", str(path))

    plugin.sync()
    with monkeypatch.context() as patch:
        patch.setattr(folders, "read_file", exhausted)
        assert "Too many open files" in folders.read_spec(plugin.path).problem
    assert folders.read_spec(plugin.path).spec


def test_gpus_stay_advertised_while_the_cdi_folder_cannot_be_listed(plugin, monkeypatch):
    def exhausted(path):
        raise OSError(errno.EMFILE, "Too many open files", str(path))

    same = HostView(plugin.settings), plugin.rig.inventory(), plugin.settings, EVERYTHING
    defined = plugin.specs.sync(*same)
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", exhausted)
        assert plugin.specs.sync(*same) == defined != set()
    assert "Too many open files" in plugin.specs.warnings[0]
    assert plugin.specs.sync(*same) == defined and not plugin.specs.warnings


def test_a_kept_spec_loses_a_device_whose_drm_node_is_a_neighbours_now(plugin):
    plugin.sync()
    first, second = (plugin.rig.path(f"/sys/bus/pci/devices/{gpu.pci}/drm") for gpu in plugin.rig.inventory().gpus[:2])
    aside = first.rename(plugin.rig.root / "drm")
    second.rename(first)
    aside.rename(second)
    plugin.sync(cdi_source="vendor")
    assert names(plugin.spec()) == ["2", "3"]


def test_a_spec_of_an_earlier_boot_goes_although_nvml_does_not_answer(plugin):
    """As in a CDI folder that no reboot empties."""
    plugin.sync()
    plugin.swap_minors()
    plugin.fault("reboot")
    PluginSpecs().drop_broken(HostView(plugin.settings), plugin.settings)
    assert not plugin.path.exists()


def test_a_replayed_index_stays_with_the_pods_own_gpu(plugin):
    """The GPU that has that index now gets its UUID as its name, until the pod has gone."""
    _, one, two, three = plugin.uuids
    plugin.store(([f"{one}::3"], by_cdi(1)))
    plugin.fault("remove", "0")
    assert plugin.sync() == {"gpu=0", f"gpu={two}", "gpu=2"}
    assert plugin.grants() == {"0": one, "1": one, two: two, "2": three}
    plugin.store()
    plugin.sync()
    assert plugin.grants() == {"0": one, "1": two, "2": three}


def test_replayed_indexes_give_a_pod_all_of_its_gpus_and_nothing_for_one_that_is_gone(plugin):
    zero, one, two, three = plugin.uuids
    plugin.store(([zero], by_cdi(0)), ([three, two, one], by_cdi(1, 2, 3)), ([one], by_cdi(1)))
    plugin.fault("remove", "0")
    plugin.sync()
    grants = plugin.grants()
    assert "0" not in grants
    assert grants["1"] == one and {grants["2"], grants["3"]} == {two, three}


def test_a_replayed_answer_that_no_spec_can_mend_is_reported(plugin):
    _, one, two, three = plugin.uuids
    node = plugin.rig.inventory().gpus[1].node
    folder = "/var/run/nvidia-container-devices"
    plugin.store(
        ([one], {"envs": {"NVIDIA_VISIBLE_DEVICES": one}, "devices": [{"container_path": node}]}),
        ([two], {"envs": {"NVIDIA_VISIBLE_DEVICES": "2"}}),
        ([one], {"envs": {"NVIDIA_VISIBLE_DEVICES": folder}, "mounts": [{"container_path": f"{folder}/1"}]}),
        ([three], {"envs": {"NVIDIA_VISIBLE_DEVICES": three}}),
        ([two], {"envs": {"NVIDIA_VISIBLE_DEVICES": "2"}, **by_cdi(2)}),
    )
    plugin.sync(device_list_strategy=("envvar",))
    assert not plugin.specs.warnings
    with plugin.rig.host.changing() as machine:
        machine.gpus[0].minor, machine.gpus[1].minor = machine.gpus[1].minor, machine.gpus[0].minor
        machine.gpus[1], machine.gpus[2] = machine.gpus[2], machine.gpus[1]
    plugin.sync(device_list_strategy=("envvar",))
    assert [text.partition(", which")[0] for text in plugin.specs.warnings] == [
        f"pod uid-0 was given {one} as {node}",
        f"pod uid-1 was given {two} as 2",
        f"pod uid-2 was given {one} as 1",
    ]


MOUNTS = {
    "none": "mount -t tmpfs tmpfs $root$cdi",  # the host has a folder of its own, and ours is on our root
    "tmpfs": "mount -t tmpfs tmpfs $cdi",
    "emptyDir": "mount --bind $pod/kubernetes.io~empty-dir/cdi $cdi",
    "hostPath": "mount --bind $pod/host-path $cdi",
}


@pytest.mark.parametrize("volume", MOUNTS)
def test_gpus_are_advertised_only_if_the_cdi_folder_is_the_hosts(make_node, volume):
    """In a mount namespace that has the host's root as a pod does."""
    node, unshare = make_node("t4"), ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*unshare, "true"], capture_output=True, check=False).returncode:
        pytest.skip("this user may not make a mount namespace")
    if volume == "none" and any(map(os.path.ismount, node.folder.parents[:-1])):
        pytest.skip("temporary folders are not on the root file system")
    reaches_host = volume == "hostPath"
    script = f"""mkdir -p $root $cdi $pod/kubernetes.io~empty-dir/cdi $pod/host-path
        mount --rbind / $root; mount --make-rprivate $root; {MOUNTS[volume]}
        exec "$0" -m deviceplugin serve --device-list-strategy envvar,cdi-cri --host-root $root"""
    places = {"root": node.folder / "root", "cdi": node.cdi_dir, "pod": node.folder / "pod"}
    node.kubelet.start()
    with (node.folder / "serve.log").open("w") as log:
        process = subprocess.Popen([*unshare, "sh", "-ec", script, sys.executable], env=node.env | places, stderr=log)
    try:
        wait_for(lambda: "offering" in node.log("serve"), "the plugin's first list")
        assert len(node.kubelet.plugin().healthy) == int(reaches_host)
        assert (f"{node.cdi_dir} is not mounted from the host" in node.log("serve")) != reaches_host
    finally:
        process.kill()
        process.wait()
    if reaches_host:
        assert names(json.loads((node.folder / "pod/host-path" / GPU_SPEC).read_bytes()))
