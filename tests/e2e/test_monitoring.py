"""A real Prometheus scrapes a real node, and a simulated Jetson beside it, and answers the dashboards' queries.

Three pods share GPU 0 by time-slicing, and GPUs 1 and 2 are held. GPU 3 and the MIG instance of GPU 5 have claims.
GPU 4 has no holder, and has had an Xid.
"""

import json
import re
import time

import pytest

from tests.e2e.cluster import GPUPLUG, HERE, PATIENCE, PLAIN, wait_for
from tests.e2e.dra import MIG_CLASS, DraHost, request
from tests.e2e.holds import WITNESS, pod
from tests.e2e.prometheus import CHART, Prometheus, require_programs, scrape_configs
from tests.e2e.test_sharing import write_config

MIB = 1 << 20
PLUGIN, AGENT, DRA, JETSON = 9410, 9411, 9412, 9421
WORK = {  # each holder's GPU, percent and MiB
    "busy": (0, 50, 8000),
    "light": (0, 20, 3000),
    "parked": (0, 0, 500),
    "train": (1, 60, 6000),
    "debug": (2, 0, 700),
    "claiming": (3, 80, 9000),
    "small": (5, 40, 2000),
}
SHARING, HOLDS = ("busy", "light", "parked"), ("train", "debug")
HUNG, FREE = 1, 4
UUIDS = [f"GPU-e2e00000-0000-4000-8000-00000000000{gpu}" for gpu in range(6)]
USED_MIB = [11501, 6001, 701, 9001, 1, 2001]  # the simulation's idle GPU uses 1


class AtLeast(float):
    """For a time that goes on."""

    def __eq__(self, other):
        return other >= float(self)

    __hash__ = None


class Scene(DraHost):
    def __init__(self, node, folder):
        ports = {"plugin-metrics": [PLUGIN], "agent-metrics": [AGENT, JETSON], "dra-metrics": [DRA]}
        # The agent is scraped again with other values, which must not make our dashboard count anything twice.
        configs = [
            *scrape_configs("usual", ports),
            *scrape_configs("no-dcgm", {"agent-metrics": [AGENT]}, dcgmMetrics=False),
            *scrape_configs("exported", {"agent-metrics": [AGENT]}, honorLabels=False),
        ]
        self.prometheus = Prometheus(node, folder, configs)
        env = {"CONFIG_FILE": write_config(node, "monitored", len(SHARING)), "GPUPLUG_IDLE_SAMPLE_INTERVAL": 0.5}
        env |= {"GPUPLUG_METRICS_ADDRESS": _address(PLUGIN), "GPUPLUG_SCAN_INTERVAL": 1}
        super().__init__(node, HERE / "hosts/monitored.yaml", ("--metrics-address", _address(DRA)), env)
        self._start_jetson(folder)
        self._start_holders()

    def start_agent(self):
        self._flags += ["--metrics-address", _address(AGENT)]
        super().start_agent()

    def uninstall(self):
        """A pod with a claim ends only while the driver runs."""
        self.fault("mend", HUNG)
        for kind in ("pods", "resourceclaims"):
            self.node.kubectl("delete", kind, "--all")
        super().uninstall()

    def _start_jetson(self, folder):
        env = {f"GPUPLUG_{name}_DIR": folder / name for name in ("STATE", "RUN", "CONFIG", "CDI", "CDI_STATIC")}
        env["GPUPLUG_SIMULATE"] = "orin"
        faults = ("work", 0, 1, 30, 1024), ("reading", 0, "temperature", 45), ("reading", 0, "powerWatts", 10)
        for fault in faults:
            self.node.gpuplug("simulate", "fault", *fault, env=env)
        # It stands for another machine, which has its own name and no kubelet.
        named = "unshare", "--uts", "sh", "-c", 'hostname jetson && exec "$@"', "sh"
        flags = "--no-kubernetes", "--kubelet-socket", folder / "none", "--pod-resources-socket", folder / "none"
        self.node.spawn(*named, GPUPLUG, "agent", *flags, "--metrics-address", _address(JETSON), env=env)

    def _start_holders(self):
        assignments = [{"id": "sliced", "binding": "kubernetes", "devices": [UUIDS[0]]}]
        assignments += [{"id": name, "binding": "hold", "devices": [UUIDS[WORK[name][0]]]} for name in HOLDS]
        text = json.dumps({"version": "v1", "assignments": assignments})
        self.node.sh("mkdir -p /etc/gpuplug; cd /etc/gpuplug; cat >.new; mv .new assignments.yaml", stdin=text)
        self.ask("claiming", request(uuid=UUIDS[3]))
        self.ask("small", request(MIG_CLASS))
        self.node.wait_allocatable(len(SHARING))
        self.node.apply(*(pod(name, terminationGracePeriodSeconds=1) for name in SHARING))
        self.fault("xid", FREE, 119)
        for name, (gpu, percent, mib) in WORK.items():
            self.fault("work", gpu, self._start_job(name) if name in HOLDS else self._pid_of(name), percent, mib)

    def _start_job(self, hold):
        variables = f"/run/gpuplug/allocations/{hold}.env"
        wait_for(f"{hold} to be bound", self.node.path(variables).exists)
        return self.node.spawn("sh", "-ac", f". {variables}; exec sleep 86400").pid

    def _pid_of(self, name):
        assert self.wait_beat(name) == [WORK[name][0]]
        return int(self.node.run("pgrep", "--oldest", "--full", f"{WITNESS}/{name}$").stdout)

    def assert_answers(self, queries, expected):
        """Waits for the scrapes to catch up. A query has a legend, by which `expected` names each of its series."""
        deadline = time.monotonic() + PATIENCE
        while (found := self._answers(queries)) != expected and time.monotonic() < deadline:
            time.sleep(0.5)
        assert found == expected

    def _answers(self, queries):
        answers = self.prometheus.query(expression for _, expression, _ in queries)
        found = {}
        for (title, _, legend), answer in zip(queries, answers or (), strict=False):
            for labels, value in answer:
                name = _filled(legend, labels)
                assert name not in found.setdefault(title, {}), f"{title} has two series named {name!r}"
                found[title][name] = round(value, 9)
            found.setdefault(title, {})
        return found


def _address(port):
    return f"127.0.0.1:{port}"


def _filled(legend, labels):
    """As Grafana names a series. A table has no legend, and shows every label."""
    if legend is None:
        return " ".join(value for _, value in sorted(labels.items()))
    return re.sub(r"{{(\w+)}}", lambda match: labels.get(match[1], ""), legend).strip()


def dashboard_queries(node):
    for panel in json.loads((CHART / "files/dashboard.json").read_text())["panels"]:
        for target in panel.get("targets", ()):
            yield (
                panel["title"],
                target["expr"].replace("$node", node).replace("$idle", "1"),
                target.get("legendFormat"),
            )


@pytest.fixture(scope="module")
def host(clusters, tmp_path_factory):
    require_programs()
    with clusters.installed(PLAIN, Scene, tmp_path_factory.mktemp("monitoring")) as scene:
        yield scene


def test_each_query_of_our_dashboard_returns_the_simulated_figure(host):
    devices = [*(f"node GPU {gpu}" for gpu in range(5)), "node GPU 5 2"]
    holders = {name: f"{name} on {devices[gpu]}" for name, (gpu, _, _) in WORK.items()}
    pods = {f"default/{holders[name]}": WORK[name] for name in WORK if name not in HOLDS}
    holds = {holders[name]: WORK[name] for name in HOLDS}
    totals = [80000] * 5 + [40000]
    memory = {name: round(used / total, 9) for name, used, total in zip(devices, USED_MIB, totals, strict=True)}
    expected = {
        "GPUs": {"": 7},
        "Unhealthy GPUs": {"": 1},
        "GPUs without figures": {"": 0},
        "Daemons not ready": {"": 0},
        "Faults": {f"Xid 119 {UUIDS[FREE]} node": 1},
        "Temperature": {f"node GPU {gpu}": 60 + gpu for gpu in range(6)} | {"jetson GPU 0": 45},
        "Throttling": {"node GPU 0 power-cap": 1},
        "Compute": dict(zip(devices, (0.7, 0.6, 0, 0.8, 0, 0.4), strict=True)) | {"jetson GPU 0": 0.3},
        "Memory": memory | {"jetson GPU 0": 1 / 256},
        "Power": {f"node GPU {gpu}": 200 + gpu for gpu in range(6)}
        | {"jetson VDD_GPU_SOC": 10, "jetson VDD_CPU_CV": 2},
        "Compute by pod": {name: percent / 100 for name, (_, percent, _) in pods.items()},
        "Memory by pod": {name: mib * MIB for name, (_, _, mib) in pods.items()},
        "Idle holders": {"": 2},
        "Memory of idle holders": {"": (500 + 700) * MIB},
        "Idle pods": {"0 node parked default": AtLeast(1)},
        "Idle holds": {"debug 2 node": AtLeast(1)},
        "Held GPUs": {f"{UUIDS[1]} train node": 1, f"{UUIDS[2]} debug node": 1},
        "Compute by hold": {name: percent / 100 for name, (_, percent, _) in holds.items()},
        "Memory by hold": {name: mib * MIB for name, (_, _, mib) in holds.items()},
        "Assignments": {"bound": 3, "waiting": 0, "refused": 0},
    }
    host.assert_answers(list(dashboard_queries(".+")), expected)


def test_our_dashboard_shows_only_the_chosen_node(host):
    queries = list(dashboard_queries("jetson"))
    expected = {title: {} for title, _, _ in queries} | {
        "GPUs": {"": 1},
        "Unhealthy GPUs": {"": 0},
        "GPUs without figures": {"": 0},
        "Daemons not ready": {"": 0},
        "Temperature": {"jetson GPU 0": 45},
        "Compute": {"jetson GPU 0": 0.3},
        "Memory": {"jetson GPU 0": 1 / 256},
        "Power": {"jetson VDD_GPU_SOC": 10, "jetson VDD_CPU_CV": 2},
        "Assignments": {"bound": 0, "waiting": 0, "refused": 0},
    }
    host.assert_answers(queries, expected)


def test_the_queries_of_nvidias_dashboard_return_the_simulated_figures(host):
    """It selects by `instance` and `gpu`. A MIG instance has no GPU_UTIL in dcgm-exporter either."""
    figures = {
        "DEV_GPU_TEMP": range(60, 66),
        "DEV_POWER_USAGE": range(200, 206),
        "DEV_SM_CLOCK": range(1400, 1406),
        "DEV_GPU_UTIL": (70, 60, 0, 80, 0),
        "DEV_FB_USED": USED_MIB,
        "PROF_PIPE_TENSOR_ACTIVE": (0.1, 0.11, 0.12, 0.13, 0.14, 0.15),
    }
    selector = f'{{job="usual", instance=~"{_address(AGENT)}", gpu=~"0|1|2|3|4|5"}}'
    selected = {name: f"DCGM_FI_{name}{selector}" for name in figures}
    queries = [(name, expression, "{{gpu}}") for name, expression in selected.items()]
    queries += [("mean", f"avg({selected['DEV_GPU_TEMP']})", ""), ("sum", f"sum({selected['DEV_POWER_USAGE']})", "")]
    expected = {name: {str(gpu): value for gpu, value in enumerate(values)} for name, values in figures.items()}
    host.assert_answers(queries, expected | {"mean": {"": 62.5}, "sum": {"": 1215}})


def test_dcgms_series_name_the_workload_and_never_gpuplugs_own_pod(host):
    legend = "{{gpu}} {{namespace}} {{pod}} {{container}} {{dra_claim_name}} {{GPU_I_PROFILE}}"
    queries = [
        ("pods", 'DCGM_FI_DEV_FB_USED{job="usual", Hostname="node"}', legend),
        ("xid", 'DCGM_FI_DEV_XID_ERRORS{job="usual"} > 0', "{{gpu}} {{err_code}}"),
        ("up", f'up{{job="usual", instance="{_address(AGENT)}"}}', "{{endpoint}}"),
    ]
    names = "0", "1", "2", "3 default claiming claiming claiming", "4", "5 default small small small 3g.40gb"
    expected = {"pods": dict(zip(names, USED_MIB, strict=True)), "xid": {"4 119": 119}}
    host.assert_answers(queries, expected | {"up": {"agent-metrics": 1, "gpu-metrics": 1}})


def test_the_chart_can_drop_dcgms_series_or_rename_their_pod_labels(host):
    queries = [
        ("ours", 'gpuplug_gpu_temperature_celsius{node="node", index="3"}', "{{job}}"),
        ("theirs", 'DCGM_FI_DEV_GPU_TEMP{gpu="3"}', "{{job}} {{pod}} {{exported_pod}}"),
    ]
    expected = {
        "ours": {"usual": 63, "no-dcgm": 63, "exported": 63},
        "theirs": {"usual claiming": 63, "exported gpuplug-x7k2p claiming": 63},
    }
    host.assert_answers(queries, expected)


def test_a_hung_gpu_loses_only_its_own_rows(host):
    host.fault("hang", HUNG)
    queries = [
        ("readable", 'gpuplug_gpu_readable{job="usual", node="node"}', "{{index}}"),
        ("temperature", 'DCGM_FI_DEV_GPU_TEMP{job="usual", hostname="node"}', "{{gpu}}"),
        ("holds", 'gpuplug_hold_gpu_memory_bytes{job="usual"}', "{{hold}}"),
        ("idle", 'gpuplug_hold_gpu_idle_seconds{job="usual"}', "{{hold}}"),
        ("pods", 'gpuplug_pod_gpu_utilization_ratio{job="usual", index="0"}', "{{pod_name}}"),
    ]
    expected = {
        "readable": {str(gpu): gpu != HUNG for gpu in range(6)},
        "temperature": {str(gpu): 60 + gpu for gpu in range(6) if gpu != HUNG},
        "holds": {"debug": 700 * MIB},
        "idle": {"debug": AtLeast(1)},
        "pods": {"busy": 0.5, "light": 0.2, "parked": 0},
    }
    host.assert_answers(queries, expected)
