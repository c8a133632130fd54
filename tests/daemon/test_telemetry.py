import contextlib
import http.client
import itertools
import json
import re
import shutil
import socket
import time
import weakref
from pathlib import Path
from typing import get_args

import pytest
import yaml
from msgspec.structs import replace
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from deviceplugin.agent.stats.exposition import render
from deviceplugin.daemon.metrics import PluginMetrics
from deviceplugin.daemon.probes import serve_http
from deviceplugin.errors import GpuplugError
from deviceplugin.fabric.metrics import fabric_registry
from deviceplugin.fabric.types import Attachment, FabricReport, Phase
from deviceplugin.model.report import PluginReport
from deviceplugin.model.stats import NodeStats
from deviceplugin.simulation.faults import inject
from deviceplugin.simulation.kubelet import wait_for
from tests.agent.stats.test_exposition import GPU, HOLD, POD
from tests.support.node import Node

REPOSITORY = Path(__file__).parents[2]
JSON = {"GPUPLUG_LOG_FORMAT": "json"}


class Endpoint:
    def __init__(self):
        # Bound and not listening: gpuplug can listen on the port, and no other test is given it meanwhile.
        reserved = socket.socket()
        weakref.finalize(self, reserved.close)
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{reserved.getsockname()[1]}"
        self.env = {"GPUPLUG_METRICS_ADDRESS": self.address}

    def get(self, path, method="GET"):
        with contextlib.closing(http.client.HTTPConnection(self.address, timeout=20)) as connection:
            try:
                connection.request(method, path)
            except ConnectionRefusedError:
                return None, ""
            response = connection.getresponse()
            return response.status, response.read().decode()

    def wait_until_ready(self):
        wait_for(lambda: self.get("/readyz") == (200, "ok\n"), "readiness")

    def families(self):
        return list(text_string_to_metric_families(self.get("/metrics")[1]))

    def samples(self):
        return [sample for family in self.families() for sample in family.samples]

    def value(self, name, **labels):
        found = [s.value for s in self.samples() if s.name == f"gpuplug_{name}" and labels.items() <= s.labels.items()]
        return sum(found) if found else None


@pytest.fixture(scope="module")
def busy():
    """A node on which a pod has GPU 0 and blocks a hold on it, GPU 1 is held, and one more hold is refused."""
    with Node.temporary("pcie") as node:
        plugin = Endpoint()
        node.kubelet.start()
        node.start("serve", **plugin.env, **JSON)
        plugin.wait_until_ready()
        agent = Endpoint()
        node.start_agent(**agent.env, **JSON)
        gpus = [gpu.id for gpu in node.status().gpus]
        node.kubelet.run_pod("ml/train", gpus[:1])
        assignments = [{"id": f"h{n}", "binding": "hold", "devices": [gpus[n]], "ifBusy": "wait"} for n in (0, 1)]
        assignments.append({"id": "typo", "binding": "hold", "devices": ["GPU-1234"]})
        file = node.folder / "etc/gpuplug/assignments.yaml"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"version": "v1", "assignments": assignments}))
        wait_for(lambda: [a.state for a in node.status().assignments] == ["waiting", "bound", "refused"], "the hold")
        yield node, plugin, agent, gpus


def test_probes(busy):
    """Both processes are live and ready, also to HEAD, and name their paths to a wrong one."""
    for endpoint in busy[1:3]:
        assert endpoint.get("/healthz") == endpoint.get("/readyz?verbose") == (200, "ok\n")
        assert endpoint.get("/healthz", "HEAD") == (200, "")
        assert endpoint.value("ready") == 1
    assert busy[1].get("/") == (404, "try /healthz, /readyz or /metrics\n")
    assert busy[2].get("/") == (404, "try /healthz, /readyz, /metrics, /metrics/gpus or /stats\n")


def test_plugin_metrics(busy):
    """The plugin counts what the kubelet has seen."""
    node, plugin, _, gpus = busy
    assert plugin.value("devices", resource="nvidia.com/gpu", health="healthy") == len(gpus) - 2
    assert plugin.value("registered") == plugin.value("node_info", node="node") == 1
    assert plugin.value("registrations_total") == node.kubelet.registrations
    assert plugin.value("rpc_duration_seconds_count", method="Allocate") == 1


def test_agent_metrics(busy):
    """The agent tells each GPU's owner, pod and hold, and what is pending."""
    _, _, agent, gpus = busy
    assert agent.value("gpu", health="healthy") == len(gpus)
    assert agent.value("gpu", gpu=gpus[2], index="2", owner="kubernetes") == 1
    assert agent.value("gpu", gpu=gpus[1], owner="kubernetes") is None
    assert agent.value("gpu_pod") == agent.value("gpu_pod", gpu=gpus[0], pod_namespace="ml", pod_name="train") == 1
    assert agent.value("gpu_hold") == agent.value("gpu_hold", gpu=gpus[1], hold="h1") == 1
    assert [agent.value("assignments", state=state) for state in ("waiting", "bound", "refused")] == [1, 1, 1]
    assert agent.value("assignment_refused", assignment="typo", atoms="GPU-1234", reason="device-missing") == 1
    assert agent.value("pending_releases") == 1
    assert agent.value("pending_release_age_seconds", atoms=gpus[0], **{"from": "kubernetes"}) > 0


def served_families(busy):
    """Of the plugin and the agent, a plugin with an unhealthy GPU, a fabric controller with one GPU in each phase, and
    a GPU that has every figure, a pod and a hold.
    """
    records = tuple(
        Attachment(
            version=1, pool="pool", device="device", gpu="0", uuid="GPU-a", node="node", token="", phase=phase, since=0
        )
        for phase in get_args(Phase)
    )
    registry = fabric_registry(lambda: FabricReport(leads=True, records=records))
    faulty = PluginMetrics(lambda: PluginReport(version=1, instance="plugin", faults={"GPU-a": "Xid 79"})).registry
    stats = NodeStats(version=1, node="node", time=0, gpus=(replace(GPU, holders=(POD, HOLD)),))
    of_gpus = text_string_to_metric_families(render(stats).decode())
    return [*busy[1].families(), *busy[2].families(), *registry.collect(), *faulty.collect(), *of_gpus]


def test_alerts_name_what_is_served(busy):
    """Every metric, matcher and label in the example rules is really served."""
    samples = [sample for family in served_families(busy) for sample in family.samples]
    (group,) = yaml.safe_load((REPOSITORY / "manifests/alerts.yaml").read_text())["groups"]
    for rule in group["rules"]:
        labels = set()
        for name, matchers in re.findall(r"(gpuplug_\w+)(\{.*?\})?", rule["expr"]):
            choices = {key: values.split("|") for key, values in re.findall(r'(\w+)=~?"(.*?)"', matchers)}
            for values in itertools.product(*choices.values()):
                wanted = dict(zip(choices, values, strict=True))
                matching = [s for s in samples if s.name == name and wanted.items() <= s.labels.items()]
                assert matching, rule["alert"]
            labels |= {"instance", *matching[0].labels}
        assert labels >= {"instance", *re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])}, rule["alert"]


def test_manual_lists_metrics_and_alerts(busy):
    """The manual has exactly the metrics that are served and the alerts that are shipped."""
    manual = (REPOSITORY / "docs/guides/monitoring.md").read_text()
    families = [f for f in served_families(busy) if re.match("gpuplug_(?!.*_created$)", f.name)]
    served = {f.name + "_total" * (f.type == "counter") for f in families}
    first_cells = " ".join(re.findall(r"^\| (`gpuplug_.*?) \|", manual, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", first_cells)) == served
    alerts = re.findall(r"alert: (\w+)", (REPOSITORY / "manifests/alerts.yaml").read_text())
    first_cells = " ".join(re.findall(r"^\| (`Gpuplug.*?) \|", manual, re.MULTILINE))
    assert re.findall(r"`(\w+)`", first_cells) == alerts


def test_logs_are_json_and_quiet(busy):
    """Each line is a JSON object, and scans, probes and scrapes add none."""
    node = busy[0]
    before = node.log("serve"), node.log("agent")
    for _ in range(5):
        for endpoint in busy[1:3]:
            endpoint.get("/readyz")
            endpoint.get("/metrics")
        time.sleep(float(node.env["GPUPLUG_SCAN_INTERVAL"]))
    assert (node.log("serve"), node.log("agent")) == before
    for log in before:
        assert {tuple(json.loads(line)) for line in log.splitlines()} == {("time", "level", "message")}


def test_driver_mismatch(make_node):
    """A plugin with a mismatched driver is live but not ready, and says why."""
    node, plugin = make_node("t4"), Endpoint()
    with node.host.changing() as machine:
        inject(machine, "upgrade", ("999.20",))
    node.start("serve", FAIL_ON_INIT_ERROR="false", **plugin.env)
    wait_for(lambda: "999.20" in plugin.get("/readyz")[1], "the reason")
    assert (plugin.get("/healthz")[0], plugin.get("/readyz")[0], plugin.value("ready")) == (200, 503, 0)


def test_node_without_a_gpu(make_node):
    """Both processes are ready on a node that has no GPU, so that a rollout goes on."""
    node, plugin = make_node("t4"), Endpoint()
    for folder in ("usr", "dev", "proc", "sys/bus"):
        shutil.rmtree(node.host.root / folder)
    node.kubelet.api.start()
    node.start("serve", FAIL_ON_INIT_ERROR="false", **plugin.env)
    plugin.wait_until_ready()
    agent = Endpoint()
    node.start("agent", **agent.env)
    agent.wait_until_ready()
    assert plugin.value("devices") is agent.value("gpu") is None


def test_gpu_without_a_driver(make_node):
    """A plugin that may wait for a driver is not ready while the bus shows a GPU."""
    node, plugin = make_node("t4"), Endpoint()
    for folder in ("usr", "dev", "proc"):
        shutil.rmtree(node.host.root / folder)
    node.start("serve", FAIL_ON_INIT_ERROR="false", **plugin.env)
    wait_for(lambda: "an NVIDIA GPU on its PCI bus" in node.log("serve"), "the complaint")
    wait_for(lambda: "an NVIDIA GPU on its PCI bus" in plugin.get("/readyz")[1], "the reason")
    assert plugin.get("/readyz")[0] == 503


def test_port_in_use(make_node):
    """A taken port ends the process with the address and the setting to change."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = make_node("t4").run("serve", GPUPLUG_METRICS_ADDRESS=address)
    assert result.returncode == 1
    assert f"cannot listen on {address}: Address already in use; choose another --metrics-address" in result.stderr


def test_stalled_loop():
    """A main loop that has stopped turning fails both probes."""
    endpoint = Endpoint()
    serve_http(endpoint.address, CollectorRegistry(), lambda: time.monotonic() - 1000, lambda: None)
    assert (endpoint.get("/healthz")[0], endpoint.get("/readyz")[0], endpoint.value("ready")) == (503, 503, 0)


def test_unreadable_source():
    """A source that cannot be read gives 500 and the reason, and leaves the process live."""

    def unreadable():
        raise GpuplugError("status.json is damaged")

    endpoint = Endpoint()
    serve_http(endpoint.address, CollectorRegistry(), time.monotonic, unreadable)
    assert endpoint.get("/readyz") == endpoint.get("/metrics") == (500, "status.json is damaged\n")
    assert endpoint.get("/healthz")[0] == 200
