"""The plugin keeps its specs true."""

import json
import signal

import msgspec
import pytest
from msgspec.structs import replace

from deviceplugin.host.view import HostView
from deviceplugin.kubelet.api.deviceplugin_pb2 import ContainerAllocateResponse
from deviceplugin.kubelet.checkpoint import FILE_NAME, Checkpoint, CheckpointFile, PodEntry, checksum
from deviceplugin.model.atoms import Atom
from deviceplugin.model.owners import EVERYTHING, Owners
from deviceplugin.plugin.specs import PluginSpecs
from deviceplugin.simulation.faults import inject
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.simulation.tree import Special
from tests.cdi.rig import DRIVER, LIB, Container, host_paths, names

VENDOR = "k8s.device-plugin.nvidia.com"
GPU_SPEC = f"{VENDOR}-gpu.json"


def foreign(name, kind=f"{VENDOR}/gpu"):
    devices = [{"name": name, "containerEdits": {"deviceNodes": [{"path": "/dev/gone"}]}}]
    return json.dumps({"cdiVersion": "0.5.0", "kind": kind, "devices": devices})


def stamp(path):
    return path.stat().st_ino, path.stat().st_mtime_ns


class Plugin:
    """Reconciles of the plugin, one at a time."""

    def __init__(self, rig):
        self.rig, self.specs, self.path = rig, PluginSpecs(), rig.dynamic / GPU_SPEC
        self.settings = replace(rig.settings, device_list_strategy=("cdi-cri",), device_id_strategy="index")

    def sync(self, owners=EVERYTHING, view=None, **changes):
        settings = replace(self.settings, **changes)
        return self.specs.sync(view or HostView(settings), self.rig.inventory(), settings, owners)

    def spec(self):
        return json.loads(self.path.read_bytes())

    def admit(self, *devices):
        response = ContainerAllocateResponse(cdi_devices=[{"name": f"{VENDOR}/{device}"} for device in devices])
        data = Checkpoint([PodEntry("pod", "main", "nvidia.com/gpu", {"0": ["x"]}, response.SerializeToString())], {})
        (self.rig.root.parent / FILE_NAME).write_bytes(msgspec.json.encode(CheckpointFile(data, checksum(data))))


@pytest.fixture
def plugin(make_rig):
    return Plugin(make_rig("pcie"))


def test_running_plugin(make_node):
    """`serve` waits for nvidia-uvm, restores a deleted spec, follows an upgrade, and restarts without rewriting."""
    node = make_node("t4")
    path, other = node.cdi_dir / GPU_SPEC, node.cdi_dir / "other.json"
    node.cdi_dir.mkdir(parents=True)
    other.write_text(foreign("a", "example.com/fpga"))
    untouched = stamp(other)

    def fault(*faults):
        with node.host.changing() as machine:
            for name, *arguments in faults:
                inject(machine, name, tuple(arguments))

    def start(strategy="cdi-cri"):
        before = node.kubelet.registrations
        process = node.start("serve", "--device-list-strategy", strategy, "--fail-on-init-error=false")
        wait_for(lambda: node.kubelet.registrations > before)
        return process

    def stop(process):
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) == 0

    def text():
        try:
            return path.read_text()
        except FileNotFoundError:
            return ""

    fault(["remove-uvm"])
    node.kubelet.start()
    process = start()
    assert (node.kubelet.plugin().healthy, text()) == ([], "")
    assert "nvidia-modprobe" in node.log("serve")
    fault(["create-uvm"])
    wait_for(lambda: node.kubelet.plugin().healthy)
    wait_for(lambda: "/dev/nvidia-uvm-tools" in text())

    path.unlink()
    wait_for(text, "the spec to come back")

    fault(["upgrade", "580.65.06"], ["load"])
    wait_for(lambda: "libcuda.so.580.65.06" in text() and DRIVER not in text(), "the new driver's spec")
    stop(process)
    written = stamp(path)
    stop(start())
    assert stamp(path) == written

    start("envvar")
    assert list(node.cdi_dir.iterdir()) == [other]
    assert stamp(other) == untouched


def test_deleted_at_once(plugin):
    """A spec that is deleted right after it was written comes back, although nothing else changed."""
    view = HostView(plugin.settings)
    for _ in range(2):
        plugin.sync(view=view)
        plugin.path.unlink()


def test_late_drm_nodes(plugin):
    """DRM nodes that come after the first spec outdate the view that it was made from."""
    dri = plugin.rig.path("/dev/dri")
    hidden = dri.rename(plugin.rig.root.parent / "dri")
    view = HostView(plugin.settings)
    plugin.sync(view=view)
    assert not view.changed()
    hidden.rename(dri)
    assert view.changed()


def test_classes_come_and_go(plugin):
    """A class has a spec exactly while it is enabled and has a node."""
    path = plugin.rig.dynamic / f"{VENDOR}-gdrcopy.json"
    assert "gdrcopy=all" not in plugin.sync(gdrcopy_enabled=True)
    plugin.rig.add({"/dev/gdrdrv": Special(9)})
    assert "gdrcopy=all" in plugin.sync(gdrcopy_enabled=True)
    assert path.exists()
    plugin.sync()
    assert not path.exists()


def test_replayed_names(plugin):
    """Names in the kubelet's checkpoint stay defined after a change of strategy, until their pods are gone."""
    plugin.admit("gpu=2")
    assert len(plugin.sync(device_id_strategy="uuid")) == 5
    assert plugin.sync(device_list_strategy=("envvar",)) == {"gpu=2"}
    (plugin.rig.root.parent / FILE_NAME).write_text("damaged")
    assert plugin.sync(device_list_strategy=("envvar",)) == {"gpu=2"}
    plugin.admit()
    plugin.sync(device_list_strategy=("envvar",))
    assert not plugin.path.exists()


def test_mig_change(make_rig):
    """A MIG instance that is made again gets its new capabilities, and one that is gone loses its name."""
    plugin = Plugin(make_rig("mig"))
    plugin.admit("gpu=0:0", "gpu=0:2")
    assert {"gpu=0:0", "gpu=0:2"} < plugin.sync()
    with plugin.rig.host.changing() as machine:
        machine.gpus[0].mig[0].gi = 1
        machine.gpus[0].mig.pop()
    assert "gpu=0:2" not in plugin.sync()
    assert "/dev/nvidia-caps/nvidia-cap147" in Container(plugin.spec(), "0:0").nodes


def test_earlier_spec_is_trimmed(plugin):
    """While no new spec can be made, the old one loses the GPUs that changed minor or owner and keeps the rest."""
    plugin.sync()
    with plugin.rig.host.changing() as machine:
        machine.gpus[0].minor, machine.gpus[1].minor = machine.gpus[1].minor, machine.gpus[0].minor
    owners = Owners(offered=frozenset(Atom(gpu.uuid) for gpu in machine.gpus[:3]))
    assert plugin.sync(owners, cdi_source="vendor") == set()
    assert names(plugin.spec()) == ["2"]


def test_no_inventory(plugin):
    """While NVML does not answer, a spec stays for as long as its files do."""
    plugin.sync()
    plugin.specs.drop_broken(HostView(plugin.settings), plugin.settings)
    assert f"{LIB}/libcuda.so.{DRIVER}" in host_paths(plugin.spec())
    plugin.rig.path(f"{LIB}/libcuda.so.{DRIVER}").unlink()
    plugin.specs.drop_broken(HostView(plugin.settings), plugin.settings)
    assert not plugin.path.exists()


def test_left_by_nvidias_plugin(plugin):
    """NVIDIA's file under our name is never removed, and is replaced once we have names to define."""
    plugin.path.write_text(foreign("0"))
    plugin.sync(device_list_strategy=("envvar",))
    plugin.sync(cdi_source="vendor")
    assert plugin.path.read_text() == foreign("0")
    plugin.admit("gpu=0")
    plugin.sync(device_list_strategy=("envvar",))
    assert "/dev/nvidia2" in Container(plugin.spec(), "0").nodes


def test_name_defined_elsewhere(plugin, caplog):
    """A name that another file starts to define is withdrawn from ours, and that file is named."""
    plugin.sync()
    (plugin.rig.dynamic / "copy.json").write_text(foreign("1"))
    assert plugin.sync() == set()
    assert names(plugin.spec()) == ["0", "2", "3"]
    assert "copy.json already defines" in caplog.text


def test_unwritable_folder(plugin, caplog):
    """While the spec cannot be written nothing is defined, and the next reconcile tries again."""
    view = HostView(plugin.settings)
    plugin.rig.dynamic.rmdir()
    plugin.rig.dynamic.touch()
    assert plugin.sync(view=view) == set()
    assert "cannot write" in caplog.text
    plugin.rig.dynamic.unlink()
    assert len(plugin.sync(view=view)) == 4
