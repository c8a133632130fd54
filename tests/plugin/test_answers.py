import json
import re

import grpc
import pytest
from google.protobuf.json_format import MessageToDict

from deviceplugin.model.atoms import Atom
from deviceplugin.model.inventory import CLASS_NODES, IMEX_NODE, Gpu, Inventory
from deviceplugin.model.owners import EVERYTHING, NOTHING, Owners
from deviceplugin.plugin.policy.answer import answer
from deviceplugin.plugin.policy.offer import offer
from deviceplugin.settings.table import Settings

VENDOR = "k8s.device-plugin.nvidia.com"
MOUNTS = "/var/run/nvidia-container-devices"
GPUS = tuple(Gpu(id=f"GPU-{n}", index=str(n), minor=3 - n, pci=f"0000:0{n}:00.0") for n in range(4))
RECORDINGS = "default index volume-mounts cdi-annotations cdi-cri envvar-and-cdi device-specs jetson time-slicing"


def resource(classes=CLASS_NODES, owners=EVERYTHING, gpus=GPUS, **settings):
    inventory = Inventory(platform="nvml", gpus=gpus, control_nodes=("/dev/nvidiactl",), classes=frozenset(classes))
    return offer(inventory, Settings(**settings), owners)[0]


def plain(message):
    return MessageToDict(message, preserving_proto_field_name=True)


def without_response_ids(value):
    return json.loads(re.sub(r"plugin_[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "plugin_ID", json.dumps(value)))


def attempt(plugin, ids):
    try:
        return {"ids": ids, "answer": plain(plugin.allocate(ids))}
    except grpc.RpcError as error:
        return {"ids": ids, "refused": error.code() == grpc.StatusCode.UNKNOWN}


def test_no_recording_is_left_out(samples):
    """Each recording of NVIDIA's plugin has a test here."""
    assert {path.stem for path in (samples / "answers").iterdir()} == set(RECORDINGS.split())


@pytest.mark.parametrize("name", RECORDINGS.split())
def test_recording(samples, make_node, name):
    """`gpuplug serve` registers, lists and answers as NVIDIA's plugin was recorded to, socket name aside."""
    recording = json.loads((samples / f"answers/{name}.json").read_text())
    ((resource_name, expected),) = recording["answers"].items()
    uuids = dict.fromkeys(device["ID"].partition("::")[0] for device in expected["devices"])
    node = make_node("orin" if name == "jetson" else "a100")
    if name != "jetson":
        with node.host.changing() as machine:
            for card, uuid in zip(machine.gpus, uuids, strict=True):
                card.uuid, card.numa = uuid, -1
        (node.host.root / "dev/nvidia-modeset").unlink()
    node.kubelet.start()
    config = node.folder / "config.json"
    config.write_text(json.dumps(recording.get("config") or {}))
    node.start("serve", CONFIG_FILE=str(config), **recording.get("settings", {}))
    plugin = node.kubelet.plugin(resource_name)
    actual = {
        "registration": plain(plugin.request) | {"endpoint": expected["registration"]["endpoint"]},
        "devices": [plain(device) for device in plugin.devices],
        "allocate": [attempt(plugin, call["ids"]) for call in expected["allocate"]],
    }
    assert without_response_ids(actual) == without_response_ids(expected)


VISIBLE = "NVIDIA_VISIBLE_DEVICES"
CDI_NAME = f"{VENDOR}/gpu=GPU-a"
NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset", "/dev/nvidia0")
OWN_ANSWERS = {
    "": {"envs": {VISIBLE: "GPU-a"}},
    "DEVICE_ID_STRATEGY=index": {"envs": {VISIBLE: "0"}},
    "DEVICE_LIST_STRATEGY=volume-mounts": {
        "envs": {VISIBLE: MOUNTS},
        "mounts": [{"container_path": f"{MOUNTS}/GPU-a", "host_path": "/dev/null"}],
    },
    "DEVICE_LIST_STRATEGY=cdi-annotations": {"annotations": {"cdi.k8s.io/nvidia-device-plugin_ID": CDI_NAME}},
    "DEVICE_LIST_STRATEGY=cdi-cri": {"cdi_devices": [{"name": CDI_NAME}]},
    "DEVICE_LIST_STRATEGY=envvar,cdi-cri": {"envs": {VISIBLE: "GPU-a"}, "cdi_devices": [{"name": CDI_NAME}]},
    "PASS_DEVICE_SPECS=true": {
        "envs": {VISIBLE: "GPU-a"},
        "devices": [{"container_path": path, "host_path": path, "permissions": "rw"} for path in NODES],
    },
}


@pytest.mark.parametrize("setting", OWN_ANSWERS)
def test_each_strategy_on_the_wire(make_node, setting):
    """The registration, the list and the answers of each strategy, which needs no recording."""
    node = make_node("t4")
    with node.host.changing() as machine:
        machine.gpus[0].uuid, machine.gpus[0].numa = "GPU-a", -1
    node.kubelet.start()
    node.start("serve", **dict(pair.split("=") for pair in setting.split()))
    plugin = node.kubelet.plugin("nvidia.com/gpu")
    assert (plugin.request.version, plain(plugin.options)) == ("v1beta1", {"get_preferred_allocation_available": True})
    assert [plain(device) for device in plugin.devices] == [{"ID": "GPU-a", "health": "Healthy"}]
    given = json.dumps(attempt(plugin, ["GPU-a"])["answer"]).replace(str(node.host.root), "")
    assert without_response_ids(json.loads(given)) == OWN_ANSWERS[setting]
    assert attempt(plugin, ["GPU-b"])["refused"]


def test_imex():
    """The IMEX channel reaches the container by every strategy, and the strategies add up."""
    strategies = ("envvar", "volume-mounts", "cdi-annotations", "cdi-cri")
    offered = resource(device_list_strategy=strategies, imex_channel_ids=("0",), pass_device_specs=True, dev_root="/d/")
    given = answer(offered, ["GPU-1"], "id")
    assert given.env == {"NVIDIA_VISIBLE_DEVICES": MOUNTS, "NVIDIA_IMEX_CHANNELS": "0"}
    assert given.mounts == {f"{MOUNTS}/GPU-1": "/dev/null", f"{MOUNTS}/imex/0": "/dev/null"}
    assert given.nodes == {path: f"/d{path}" for path in ("/dev/nvidiactl", "/dev/nvidia2", IMEX_NODE)}
    assert given.cdi_devices == (f"{VENDOR}/gpu=GPU-1", f"{VENDOR}/imex-channel=0")
    assert given.annotations == {"cdi.k8s.io/nvidia-device-plugin_id": ",".join(given.cdi_devices)}


def test_missing_optional_imex():
    """An optional IMEX channel without its node is left out."""
    assert answer(resource((), imex_channel_ids=("0",)), ["GPU-1"], "id").env == {"NVIDIA_VISIBLE_DEVICES": "GPU-1"}


@pytest.mark.parametrize("present", [("gdrcopy", "gds", "mofed"), ("gds",), ()])
def test_optional_classes(present):
    """GDRCopy, GDS and MOFED always set their variable, and are CDI devices, in order, only where they exist."""
    switches = {"gdrcopy_enabled": True, "gds_enabled": True, "mofed_enabled": True}
    given = answer(resource(present, device_list_strategy=("cdi-cri",), **switches), ["GPU-0"], "id")
    assert given.env == {"NVIDIA_GDRCOPY": "enabled", "NVIDIA_GDS": "enabled", "NVIDIA_MOFED": "enabled"}
    assert given.cdi_devices == (f"{VENDOR}/gpu=GPU-0", *(f"{VENDOR}/{name}=all" for name in present))


def test_cdi_alone():
    """With CDI alone there are no device specs, and annotations take the configured prefix and the request's order."""
    settings = {"pass_device_specs": True, "cdi_annotation_prefix": "x.io/", "device_id_strategy": "index"}
    given = answer(resource(device_list_strategy=("cdi-annotations",), **settings), ["GPU-2", "GPU-0"], "id")
    assert (given.env, given.nodes) == ({}, {})
    assert given.annotations == {"x.io/nvidia-device-plugin_id": f"{VENDOR}/gpu=2,{VENDOR}/gpu=0"}


def test_offer():
    """Only GPUs that are ours and not excluded are offered, and the resource stays when there is none."""
    assert list(resource(exclude_devices=("GPU-0", "1", "0000:03:00.0")).devices) == ["GPU-2"]
    owners = Owners(offered=frozenset({Atom("GPU-1")}), leaving=frozenset({Atom("GPU-2")}))
    assert list(resource(owners=owners).devices) == ["GPU-1"]
    assert resource(owners=NOTHING).devices == {}
