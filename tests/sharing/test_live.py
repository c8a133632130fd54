"""MIG and changes of shape, with `gpuplug serve` as a process."""

import json
import signal

import pytest

from deviceplugin.host.files import write_if_changed
from deviceplugin.host.view import HostView
from deviceplugin.kubelet.api.deviceplugin_pb2 import ContainerAllocateResponse
from deviceplugin.kubelet.checkpoint import FILE_NAME
from deviceplugin.model.inventory import Gpu, Inventory
from deviceplugin.model.ledger import Ledger, OwnerRecord
from deviceplugin.model.owners import EVERYTHING
from deviceplugin.model.sharing import Share
from deviceplugin.settings.table import Settings
from deviceplugin.sharing import ended_pods as ended
from deviceplugin.sharing import reconciler as shapes
from deviceplugin.simulation.faults import inject
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths
from tests.support.node import Pod

WHOLE, SHARED = "nvidia.com/gpu", "nvidia.com/gpu.shared"
SLICED = "sharing: {timeSlicing: {renameByDefault: true, resources: [{name: gpu, replicas: %d}]}}"
SPEC = "k8s.device-plugin.nvidia.com-gpu.json"


def started(make_node, host, config):
    node = make_node(host)
    node.kubelet.start()
    node.env["CONFIG_FILE"] = str(node.folder / "config.yaml")
    configure(node, config)
    return node


def configure(node, text):
    (node.folder / "new").write_text(text)
    (node.folder / "new").replace(node.folder / "config.yaml")


def offered(node):
    return {name: c.healthy for name, c in list(node.kubelet.connections.items()) if c.healthy}


def offers(node, expected):
    wait_for(lambda: {name: len(ids) for name, ids in offered(node).items()} == expected, str(expected))


def logged(node, text):
    wait_for(lambda: text in node.log("serve"), text)


def test_instances_come_and_go(make_node):
    """Instances are offered, with their CDI names defined, when they appear, and withdrawn when they vanish."""
    node = started(make_node, "mig", "flags: {migStrategy: mixed, plugin: {deviceListStrategy: cdi-cri}}")

    def split(count):
        with node.host.changing() as machine:
            inject(machine, "split", ("0", count))

    split("0")
    node.start("serve")
    offers(node, {WHOLE: 1})
    split("2")
    offers(node, {WHOLE: 1, "nvidia.com/mig-1g.5gb": 2})
    spec = (node.cdi_dir / SPEC).read_text()
    assert all(name in spec for name in offered(node)["nvidia.com/mig-1g.5gb"])
    split("0")
    offers(node, {WHOLE: 1})


def test_switch_without_an_agent(make_node):
    """A busy GPU keeps its shape through a switch and restarts with and without shapes.json, until its pod ends."""
    node = started(make_node, "mig", SLICED % 4)
    process = node.start("serve")
    offers(node, {SHARED: 8})
    pod = node.kubelet.run_pod("ml/old", offered(node)[SHARED][2:3], SHARED)
    configure(node, SLICED % 60000)
    logged(node, "at most 4 MiB")
    configure(node, "version: v1")
    offers(node, {SHARED: 4, WHOLE: 1})
    logged(node, f"keeps its old shape: the pods with these UIDs hold it so: {pod.uid}")
    node.kubelet.run_pod("ml/new", offered(node)[WHOLE])
    for replicas in (4, 1):
        process.send_signal(signal.SIGTERM)
        process.wait(20)
        offers(node, {})
        if replicas == 1:  # as NVIDIA's plugin leaves a node
            (node.folder / "state/shapes.json").unlink()
        process = node.start("serve")
        offers(node, {SHARED: replicas, WHOLE: 1})
    assert offered(node)[SHARED] == pod.ids
    node.kubelet.delete_pod(pod)
    offers(node, {WHOLE: 2})


def test_switch_with_an_agent(make_node):
    """With an agent the GPU is withdrawn, `status` says why, and it returns in the new shape with no eviction."""
    node = started(make_node, "t4", "version: v1")
    node.start("serve")
    node.start_agent()
    offers(node, {WHOLE: 1})
    pod = node.kubelet.run_pod("ml/old", offered(node)[WHOLE])
    configure(node, SLICED % 4)
    wait_for(lambda: [b for r in node.status().releases for b in r.waiting_for if "ml/old holds" in b.message])
    offers(node, {})  # The agent reports a move before the plugin has read it.
    printed = node.run("status").stdout
    assert ("GPU 0 keeps its old shape" in printed, offered(node), pod.active) == (True, {}, True)
    node.kubelet.delete_pod(pod)
    offers(node, {SHARED: 4})


def test_list_too_long_at_start(make_node):
    """A list that the kubelet could not receive exits 2 with the reason."""
    result = started(make_node, "mig", SLICED % 60000).run("serve")
    assert (result.returncode, "120000 replicas" in result.stderr) == (2, True)


def test_two_plugins(make_node):
    """Two plugins with different settings do not undo each other's spec, and the survivor makes it its own."""
    node = started(make_node, "t4", "flags: {plugin: {deviceListStrategy: cdi-cri}}")
    first = node.start("serve")
    (uuid,) = node.kubelet.plugin().healthy
    second = node.start("serve", "--device-id-strategy=index")
    wait_for(lambda: node.kubelet.registrations == 2)
    assert {device["name"] for device in json.loads((node.cdi_dir / SPEC).read_text())["devices"]} == {uuid, "0"}
    second.terminate()
    second.wait(20)
    first.send_signal(signal.SIGHUP)
    wait_for(lambda: node.log("serve").count("wrote ") >= 3 and uuid in (node.cdi_dir / SPEC).read_text())
    assert node.log("serve").count("wrote ") == 3


@pytest.mark.parametrize("case", ["ended", "listed", "running", "no pod-resources", "bad checksum", "held", "forced"])
def test_stale_entries(make_node, monkeypatch, case):
    """An entry is stale if neither pod-resources nor /proc shows its pod, or if a hold got its GPU without force."""
    node = make_node("t4")
    kubelet, uid = node.kubelet, "bf52b2cd-b611-4e79-86b1-280b283185c3"
    kubelet.start()
    kubelet.pods[uid] = Pod(
        name="ml/old", uid=uid, resource=WHOLE, ids=["GPU-a"], response=ContainerAllocateResponse(), pid=0
    )
    kubelet.pods[uid].active = case in ("listed", "bad checksum", "held", "forced")
    kubelet.proc.spawn("python", f"/kubepods/pod{uid}/init" if case == "running" else "/system.slice")
    kubelet.on_list()
    if case == "no pod-resources":
        kubelet.pod_resources_socket.unlink()
    if case == "bad checksum":
        path = kubelet.folder / FILE_NAME
        path.write_text(path.read_text().replace('"main"', '"other"'))
    monkeypatch.setattr(ended, "_EMPTY_LIST_SECONDS", 0)
    monkeypatch.setattr(ended, "_ENDED_SECONDS", 0)
    settings = Settings(
        kubelet_socket=str(kubelet.socket),
        pod_resources_socket=str(kubelet.pod_resources_socket),
        proc_root=str(kubelet.proc.root),
        state_dir=str(node.folder / "state"),
        run_dir=str(node.folder / "run"),
        host_root=str(node.host.root),
    )
    if case in ("held", "forced"):
        ledger = Ledger(
            version=1, epoch="epoch", sequence=1, units={"GPU-a": OwnerRecord("hold", forced=case == "forced")}
        )
        write_if_changed(Paths(settings).ledger, stored.encode(ledger))
    wanted = {"GPU-a": (Share(atom="GPU-a", device="GPU-a", resource=SHARED, mode="time-slicing", replicas=2),)}
    reconciler = shapes.ShapeReconciler(settings, "test")
    inventory = Inventory(platform="nvml", gpus=(Gpu(id="GPU-a", index="0"),))
    decision = reconciler.reconcile(wanted, inventory, settings, EVERYTHING, HostView(settings))
    (share,) = decision.offered["GPU-a"]
    assert share.resource == (SHARED if case in ("ended", "held") else WHOLE)
    assert ("--pod-resources-socket" in str(decision.kept)) == (case == "no pod-resources")


def test_config_forms(make_node):
    """One plugin serves small configs of the same forms as NVIDIA's published ones, in turn."""
    node = started(make_node, "mig", "")
    node.start("serve")
    large, medium, small = (f"nvidia.com/mig-{profile}" for profile in ("3g.20gb", "2g.10gb", "1g.5gb"))
    mixed = "version: v1\nflags:\n  migStrategy: mixed\n  plugin:\n    deviceIDStrategy: index\n"
    defaults = "    renameByDefault: false\n    failRequestsGreaterThanOne: false\n"
    sliced = f"sharing:\n  timeSlicing:\n{defaults}    resources:\n"
    entry = "    - name: %s\n      replicas: %d\n"
    for text, counts in [
        ('version: v1\nflags:\n  migStrategy: "none"\n  failOnInitError: true\n', {WHOLE: 2}),
        (mixed, {WHOLE: 1, large: 1, medium: 1, small: 1}),
        (mixed + sliced + entry % (WHOLE, 5) + entry % (medium, 3), {WHOLE: 5, large: 1, medium: 3, small: 1}),
        (sliced + entry % (WHOLE, 3), {WHOLE: 6}),
    ]:
        configure(node, text)
        offers(node, counts)
    with node.host.changing() as machine:
        inject(machine, "join", ("0",))
    configure(node, "sharing:\n  mps:\n    resources:\n" + entry % (WHOLE, 2))
    wait_for(lambda: [device.health for device in node.kubelet.plugin().devices] == ["Unhealthy"] * 4)


def test_published_files(samples, make_node):
    """One plugin serves each of NVIDIA's published configs in turn; MPS replicas are unhealthy without a daemon."""
    node = started(make_node, "mig", "")
    node.start("serve")
    instances = [f"nvidia.com/mig-{profile}" for profile in ("3g.20gb", "2g.10gb", "1g.5gb")]
    for name, counts in {
        "flags-only": [2],
        "mig-mixed": [1, 1, 1, 1],
        "time-slicing-mig-mixed": [8, 3, 2, 2],
        "gpu-operator-plugin-config": [20],
        "time-slicing-explicit-defaults": [8],
    }.items():
        configure(node, (samples / f"config/{name}.yaml").read_text())
        offers(node, dict(zip([WHOLE, *instances], counts, strict=False)))
    with node.host.changing() as machine:
        inject(machine, "join", ("0",))
    configure(node, (samples / "config/mps.yaml").read_text())
    wait_for(lambda: [device.health for device in node.kubelet.plugin().devices] == ["Unhealthy"] * 20)
