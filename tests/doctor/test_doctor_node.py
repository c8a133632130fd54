import contextlib
import json
import re
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from deviceplugin.doctor import checks
from deviceplugin.doctor.plugin import check_capacity
from deviceplugin.host.live import LiveFile
from deviceplugin.kube import gpu_reports
from deviceplugin.kubelet import evidence
from deviceplugin.model.ledger import Ledger, OwnerRecord
from deviceplugin.model.owners import Owner
from deviceplugin.model.report import PluginReport, ResourceReport
from deviceplugin.model.status import GpuStatus, Status
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.state import stored
from deviceplugin.state.reports import ReportFile

IN_POD = {"POD_NAME": "gpuplug-x", "POD_NAMESPACE": "gpu"}
OUR_SPEC = "k8s.device-plugin.nvidia.com-gpu.json"
OUR_KIND = "k8s.device-plugin.nvidia.com/gpu"


@contextlib.contextmanager
def listening(path):
    path.parent.mkdir(exist_ok=True)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path))
        server.listen()
        try:
            yield server
        finally:
            path.unlink()


@contextlib.contextmanager
def reporting(target, healthy=1, not_ready=None, warnings=()):
    """A plugin's report, without the plugin."""
    file = ReportFile(Settings(run_dir=target.node.env["GPUPLUG_RUN_DIR"]), "b")
    resources = (ResourceReport("nvidia.com/gpu", healthy, 0, True),)
    file.write(
        PluginReport(
            version=1,
            instance="b",
            list_strategies=("cdi-cri",),
            id_strategy="uuid",
            pass_device_specs=False,
            resources=resources,
            warnings=warnings,
            not_ready=not_ready,
        )
    )
    with contextlib.closing(file):
        yield


def write_spec(target, name=OUR_SPEC, folder="run/cdi", edits=None, **fields):
    path = target.node.folder / folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    devices = [{"name": "a", "containerEdits": edits or {"env": ["A=1"]}}]
    path.write_text(json.dumps({"cdiVersion": "0.5.0", "kind": OUR_KIND, "devices": devices} | fields))
    return path


def test_sound_node(working):
    """In the agent's pod on a sound node every step is checked and passes, and nothing is changed."""

    def files():
        return {path: path.lstat().st_ctime_ns for path in working.node.folder.rglob("*") if not path.is_dir()}

    def at_rest():
        before = files()
        time.sleep(0.3)
        return files() == before and before

    before = wait_for(at_rest, "the agent's first reconciles")
    result = working.doctor(**IN_POD)
    assert files() == before
    assert {f["level"] for f in result.findings()} == {"ok"}
    assert (result.exit_code, result.json["firstBrokenStep"]) == (0, None)
    assert not working.node.kubelet.api.events


def test_from_the_host(working):
    """On the host, with other paths and no kubeconfig, a sound node has no fault and the gaps are named."""
    result = working.doctor(KUBECONFIG="/nonexistent", GPUPLUG_POD_RESOURCES_SOCKET="/nonexistent")
    assert (result.exit_code, result.faults()) == (0, set())
    assert "unchecked: the agent's mounts" in result.text("holds")


def test_text_and_exit_codes(target):
    """A failure prints its code, its fix and the first broken step, and exits 1; bad usage exits 2."""
    target.inject("remove-uvm")
    target.node.host.state.note_nvml(is_open=False)  # the simulated driver makes these files on first use
    target.node.host.state.note_proc_root(str(target.node.kubelet.proc.root))
    before = set(target.node.folder.rglob("*"))
    result = target.invoke()
    assert result.exit_code == 1
    assert re.search(r"driver files +BROKEN +.*nvidia-uvm.*\[missing-device-node\]\n +fix: ", result.stdout)
    assert result.stdout.endswith("The first broken step is: driver files\n")
    assert set(target.node.folder.rglob("*")) == before
    assert target.invoke("--stuck-after", "soon").exit_code == 2


def test_host_without_kubernetes(target):
    """No plugin is a failure, unless the host has no kubelet."""
    assert target.doctor().faults() == {"failure plugin-not-registered"}
    assert target.doctor(GPUPLUG_NO_KUBERNETES="true").exit_code == 0


def test_other_plugin(working, close):
    """Another plugin's socket is a failure only while it is known to be served."""
    path = working.node.kubelet.folder / "nvidia-gpu.sock"
    with listening(path) as server:
        assert working.doctor().faults() == {"failure other-plugin"}
        server.close()
        assert working.doctor().faults() == set()
    with listening(path):
        close(path)
        assert "unchecked: which plugins serve" in working.doctor().text("plugin")
        assert working.doctor().faults() == set()
    with reporting(working):
        assert working.doctor().faults() == {"failure other-plugin"}


def test_plugin_that_cannot_be_seen(target, close):
    """A plugin that shares no run folder, or whose folder is closed, is not called missing."""
    with listening(target.node.kubelet.folder / "gpuplug-1-gpu.sock"):
        assert "does not share" in target.doctor().text("plugin")
        assert target.doctor().exit_code == 0
    close(target.node.kubelet.folder)
    assert target.doctor().exit_code == 0


def test_plugin_that_cannot_serve(target):
    """A registered plugin's own warnings are passed on."""
    with reporting(target, 0, "no spec", ("no spec", "exclude-devices: no GPU is 7")):
        assert target.doctor().faults() == {"failure plugin-not-ready", "warning plugin-warning"}


def test_plugin_that_offers_nothing(target):
    """A ready plugin with no healthy device fails the node, unless a setting or the ledger says why."""
    with reporting(target, 0):
        assert "failure no-gpu-offered" in target.doctor().faults()
        assert "warning no-gpu-offered" in target.doctor(GPUPLUG_EXCLUDE_DEVICES="0").faults()


def test_refused_query(make_target):
    target = make_target("mig")
    target.inject("fail", "nvmlDeviceGetMemoryInfo", "4")
    result = target.doctor()
    assert result.faults("driver") == {"warning gpu-unreadable"}
    assert "the driver refuses nvmlDeviceGetMemoryInfo" in result.text("driver")


def test_plugin_without_an_agent(target):
    """With no agent the checkpoint tells who has the GPUs, and a lost kubelet is seen."""
    target.serve()
    kubelet = target.node.kubelet
    pod = kubelet.run_pod("ml/train", kubelet.plugin().healthy)
    result = target.doctor()
    assert (result.exit_code, result.faults()) == (1, {"failure all-gpus-taken"})
    assert pod.uid in result.text("capacity")
    kubelet.delete_pod(pod)
    assert target.doctor().faults() == set()
    kubelet.stop()
    target.wait_for_report('"registered": false')
    assert target.doctor().faults() == {"failure plugin-not-registered"}


@pytest.mark.parametrize(
    ("spec", "faults"),
    [
        ({}, set()),
        ({"name": "other.json", "kind": "example.com/nic", "cdiVersion": "9"}, {"failure spec-missing"}),
        ({"cdiVersion": "9.0.0"}, {"failure spec-rejected"}),
        ({"devices": 3}, {"failure spec-rejected"}),
        ({"extra": 1}, {"failure spec-rejected"}),
        ({"cdiVersion": "0.7.0"}, {"failure spec-rejected"}),
        ({"edits": {"mounts": [{"hostPath": "/gone", "containerPath": "/a"}]}}, {"failure spec-stale"}),
        ({"edits": {"mounts": [{"hostPath": "/lib/libcuda.so.1.2", "containerPath": "/a"}]}}, {"failure spec-stale"}),
    ],
)
def test_specs(target, spec, faults):
    """A spec that the runtime would drop, or that names what is gone, is a failure."""
    target.containerd("1.7.12", '[plugins."io.containerd.grpc.v1.cri"]\nenable_cdi = true')
    target.write("/lib/libcuda.so.1.2")
    write_spec(target, **spec)
    with reporting(target):
        assert target.doctor().faults() == faults


def test_other_specs(target, close):
    """A second definition in one folder is a failure; a bad spec that no answer reaches is a warning."""
    target.write("/etc/containerd/config.toml", "[not toml")
    write_spec(target)
    with reporting(target):
        shadowed = write_spec(target, folder="etc/cdi", extra=1)
        assert target.doctor().faults() == {"warning spec-rejected"}
        close(shadowed)
        assert target.doctor().faults() == set()
        write_spec(target, "copy.json")
        assert target.doctor().faults() == {"failure spec-conflict"}


def test_agent_pod(working, denied, monkeypatch):
    """A missing right, mount or hostPID is a failure in the agent's pod, where they are the agent's own."""
    assert working.doctor(**IN_POD, GPUPLUG_POD_RESOURCES_SOCKET="/nonexistent").faults() == {"failure privileges"}
    denied.add(("create", "pods"))
    assert working.doctor(**IN_POD).faults() == {"failure rbac"}
    assert "create pods/eviction" in working.doctor(**IN_POD).text("holds")
    assert working.doctor().faults() == {"warning rbac"}
    monkeypatch.setattr(evidence, "listener_pid", lambda _: 0)
    assert "hostPID: true" in working.doctor(**IN_POD).text("holds")


def test_a_manifest_that_is_older_than_the_image(working, denied, monkeypatch):
    """The agent works without the CRDs and their rights, so they are warnings."""
    denied.update({("patch", "gpuholds"), ("watch", "gpureports")})
    monkeypatch.setattr(working.node.kubelet.api, "refuse", lambda _, target: "gpuplug.dev" in target and 404)
    result = working.doctor(**IN_POD)
    assert (result.exit_code, result.faults()) == (0, {"warning crds-missing", "warning rights-missing"})
    for words in ("GPUHold, GPUNode, GPUReport", "patch gpuholds.gpuplug.dev", "watch gpureports.", "helm upgrade"):
        assert words in result.text("holds")


def test_the_agent_answers_as_the_doctor_does_on_the_node(working, monkeypatch):
    api = working.node.kubelet.api
    monkeypatch.setattr(gpu_reports, "require_agent", lambda *_: None)  # This API server has no Node that is ready.
    remote, local = working.invoke("--node", "node"), working.invoke()
    assert (remote.exit_code, remote.stdout) == (0, local.stdout)
    assert api.objects["gpureports"].changes[-1]["type"] == "DELETED"


def test_rights_on_the_node(working, denied):
    """Labels need list, watch and patch on nodes, per-node config the first two, and otherwise none is a failure."""
    denied.update((verb, "nodes") for verb in ("list", "watch", "patch"))
    assert "may not: list nodes, watch nodes, patch nodes ->" in working.doctor(**IN_POD).text("holds")
    assert working.doctor(**IN_POD, GPUPLUG_LABELS="file").faults() == {"warning rights-missing"}
    configs = working.write("/configs/default").parent
    result = working.doctor(**IN_POD, GPUPLUG_LABELS="none", CONFIG_FILE_SRCDIR=str(configs))
    assert "may not: list nodes, watch nodes ->" in result.text("holds")


@pytest.mark.parametrize(
    ("env", "config", "count"),
    [
        ({"MIG_STRATEGY": "mixed"}, "", 4),
        ({"GPUPLUG_EXCLUDE_DEVICES": "0"}, "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 2}]}}", 2),
    ],
    ids=["mig", "replicas"],
)
def test_capacity_of_parts(make_target, env, config, count):
    """Capacity counts MIG instances and replicas, not GPUs, even where the two numbers happen to agree."""
    target = make_target("mig")
    target.serve(CONFIG_FILE=str(target.write("/config.yaml", config)), **env)
    target.node.start_agent()
    kubelet = target.node.kubelet

    def devices():
        found = [(name, key) for name, plugin in list(kubelet.connections.items()) for key in plugin.healthy]
        return len(found) == count and found

    *others, (resource, last) = wait_for(devices)
    for number, (name, key) in enumerate(others):
        kubelet.run_pod(f"ml/pod-{number}", [key], name)
    assert f"1 of {count} are free" in target.doctor().text("capacity")
    kubelet.run_pod("ml/last", [last], resource)
    assert target.doctor().faults("capacity") == {"failure all-gpus-taken"}


def test_privileged_pods(working, monkeypatch):
    """Privileged pods are a warning, but for our own, the system's and those that have ended."""

    def add(namespace, name, phase="Running"):
        pod = {"metadata": {"namespace": namespace, "name": name}, "status": {"phase": phase}}
        pod["spec"] = {"containers": [{"securityContext": {"privileged": True}}]}
        monkeypatch.setitem(working.node.kubelet.api.pods, name, pod)

    add("gpu", "gpuplug-x")
    add("kube-system", "kube-proxy")
    add("ml", "done", "Succeeded")
    assert working.doctor(**IN_POD).faults() == set()
    add("ml", "debug")
    assert working.doctor(**IN_POD).faults() == {"warning privileged-pods"}


def test_agent_without_rbac(target, monkeypatch):
    """An agent that the API server refuses is a failure on the host too, and one that cannot reach it a warning."""
    code = 403
    api = target.node.kubelet.api
    answer = api.answer

    def refuse_reads(method, path, body):
        return (code, {"message": "no"}) if method == "GET" else answer(method, path, body)

    monkeypatch.setattr(api, "answer", refuse_reads)
    agent = target.node.start_agent()
    assert target.doctor(KUBECONFIG="/nonexistent").faults("holds") == {"failure rbac"}
    code = 503
    wait_for(lambda: "503" in str(target.node.status().problems))
    assert target.doctor(KUBECONFIG="/nonexistent").faults("holds") == {"warning agent-problem"}
    agent.kill()
    agent.wait()
    assert target.doctor().faults("holds") == {"warning agent-not-running"}
    (target.node.folder / "state/releasing.unreadable").touch()
    assert "failure releases-unreadable" in target.doctor().faults("holds")


def test_agent_settings(target):
    """An agent that is not root is seen before any hold is refused, and so are answers by index."""
    status = LiveFile(target.node.folder / "run/gpuplug/status.json")
    status.write(b'{"version": 1}')
    assert target.doctor(DEVICE_ID_STRATEGY="index").faults("holds") == {"warning index-answers"}
    gpu = GpuStatus(id="GPU-a", index="0", name=None, fault=None, owners={}, holds=(), pods=(), processes=())
    for capabilities, faults in (((), {"warning gpu-binding"}), (("cdi",), set())):
        status.write(stored.encode(Status(version=1, gpus=(gpu,), capabilities=capabilities)))
        assert target.doctor().faults("holds") == faults
    status.remove()


def test_taken_and_stuck(target, denied):
    """The pod that has the last GPU is named, and so is a release that it blocks past the agent's limit."""
    node = target.node
    target.serve()
    node.start_agent(GPUPLUG_STUCK_AFTER="0.2")
    node.kubelet.run_pod("ml/train", node.kubelet.plugin().healthy).protected = True
    gpu = wait_for(lambda: [gpu for gpu in node.status().gpus if gpu.pods])[0]
    assert "failure: GPU 0: pod ml/train" in target.doctor().text("capacity")
    assignments = node.folder / "etc/gpuplug/assignments.yaml"
    assignments.parent.mkdir(parents=True, exist_ok=True)
    assignments.write_text(f"version: v1\nassignments: [{{id: a, binding: hold, devices: [{gpu.id}]}}]")
    wait_for(lambda: "ml/train" in str(node.status().problems))
    result = target.doctor()
    assert (result.exit_code, result.faults("holds")) == (1, {"failure release-stuck"})
    assert "ml/train" in result.text("holds")


def test_every_code_is_documented_and_tested():
    """The manual's table has exactly the codes that the checks can give, and a test expects each."""

    def read(folder):
        return "".join(path.read_text() for path in folder.glob("*.py"))

    here = Path(__file__).parent
    source = read(Path(checks.__file__).parent)
    codes = set(re.findall(r'(?:\b(?:failure|warning|report)\)?\(\s*|yield |\[\()"([a-z-]+)",', source))
    manual = (
        (here.parents[1] / "docs/guides/troubleshooting.md")
        .read_text()
        .partition("## Findings")[2]
        .partition("\n## ")[0]
    )
    assert set(re.findall(r"^\| `([a-z-]+)` \|", manual, re.MULTILINE)) == codes
    assert set(re.findall(r'"(?:failure|warning) ([a-z-]+)"', read(here))) == codes


def test_dra(target):
    """GPUs that DRA owns need its driver, and do not count against the plugin's capacity."""
    run_dir = target.node.env["GPUPLUG_RUN_DIR"]
    status = LiveFile(Path(run_dir, "status.json"))
    status.write(
        stored.encode(
            Status(
                version=1,
                gpus=(
                    GpuStatus(
                        id="GPU-a",
                        index="0",
                        name=None,
                        fault=None,
                        owners={"GPU-a": "dra"},
                        holds=(),
                        pods=(),
                        processes=(),
                    ),
                ),
            )
        )
    )
    assert target.doctor().faults("DRA", "capacity") == {"failure dra-not-running"}
    report = ReportFile(Settings(run_dir=run_dir), "d", "dra")
    report.write(PluginReport(version=1, instance="d", warnings=("a gate is off",), not_ready="cannot publish"))
    assert target.doctor().faults("DRA", "capacity") == {"failure dra-not-ready", "warning dra-warning"}
    report.close()
    status.remove()


def test_a_missing_gpu_does_not_hide_the_free_one_that_has_its_index(tmp_path):
    free = GpuStatus(
        id="GPU-free",
        index="0",
        name=None,
        fault=None,
        owners={"GPU-free": "kubernetes"},
        holds=(),
        pods=(),
        processes=(),
    )
    gone = GpuStatus(
        id="GPU-gone",
        index="0",
        name=None,
        fault="gone",
        owners={"GPU-gone": "kubernetes"},
        holds=(),
        pods=(),
        processes=(),
        missing=True,
    )
    facts = SimpleNamespace(
        status=SimpleNamespace(gpus=(free, gone), assignments=()),
        plugin=PluginReport(version=1, instance="a", resources=(ResourceReport("nvidia.com/gpu", 1, 1, True),)),
        settings=Settings(kubelet_socket=str(tmp_path / "kubelet.sock")),
    )
    assert [finding.evidence for finding in check_capacity(facts)] == ["1 of 2 are free"]


@pytest.mark.parametrize(
    ("other", "taken_from", "unassigned", "code"),
    [
        (Owner.DRA, Owner.DRA, "kubernetes", "ok"),
        (Owner.DRA, Owner.KUBERNETES, "dra", "ok"),
        (Owner.DRA, Owner.KUBERNETES, "kubernetes", "all-gpus-taken"),
        (Owner.HOLD, Owner.DRA, "dra", "all-gpus-taken"),
    ],
)
def test_one_hold_does_not_fill_a_node_whose_gpus_dra_has(tmp_path, other, taken_from, unassigned, code):
    units = {"GPU-0": OwnerRecord(Owner.HOLD, taken_from=taken_from), "GPU-1": OwnerRecord(other)}
    (ledger := tmp_path / "owners.json").write_bytes(
        msgspec.json.encode(Ledger(version=1, epoch="a", sequence=1, units=units))
    )
    idle = {"name": None, "fault": None, "holds": (), "pods": (), "processes": ()}
    gpus = tuple(GpuStatus(id=unit, index=unit[-1], owners={unit: one.owner}, **idle) for unit, one in units.items())
    facts = SimpleNamespace(
        status=SimpleNamespace(gpus=gpus, assignments=()),
        paths=SimpleNamespace(ledger=ledger),
        plugin=PluginReport(version=1, instance="a", resources=()),
        settings=Settings(kubelet_socket=str(tmp_path / "kubelet.sock"), unassigned=unassigned),
    )
    (finding,) = check_capacity(facts)
    assert finding.code == code
