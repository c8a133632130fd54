"""The shipped rules, run by Prometheus's own tool on the series that the collectors give."""

import json
import shutil
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from deviceplugin.agent.metrics import agent_registry
from deviceplugin.agent.stats.exposition import render
from deviceplugin.daemon.metrics import PluginMetrics
from deviceplugin.model.report import PluginReport
from deviceplugin.model.stats import Figures, GpuStats, HolderStats, NodeStats
from deviceplugin.model.status import AssignmentStatus, Blocker, GpuStatus, ReleaseStatus, Status

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")

RULES = Path(__file__).parents[2] / "manifests/alerts.yaml"
DASHBOARD = RULES.parent / "helm/gpuplug/files/dashboard.json"
HELD = GpuStatus(
    id="GPU-a",
    index="0",
    name="Tesla T4",
    fault=None,
    owners={"GPU-a": "hold"},
    holds=("train",),
    pods=(),
    processes=(),
)


def plugin(**fields):
    return PluginMetrics(lambda: PluginReport(version=1, instance="plugin", node="gpu-7", **fields)).registry


def agent(**fields):
    return agent_registry("gpu-7", lambda: Status(version=1, **fields))


def gpus(**fields_by_id):
    """Stands for a registry that has what `/metrics/gpus` says."""
    stats = tuple(GpuStats(id=name, index="0", **fields) for name, fields in fields_by_id.items())
    text = render(NodeStats(version=1, node="gpu-7", time=0, gpus=stats)).decode()
    return SimpleNamespace(collect=lambda: text_string_to_metric_families(text))


def scraped(registry, instance, first=0, last=20):
    """The series of a process that is scraped once a minute, from minute `first` to minute `last`."""
    for sample in (sample for family in registry.collect() for sample in family.samples):
        labels = {**sample.labels, "job": "gpuplug", "instance": instance}
        selector = ",".join(f"{key}={json.dumps(value)}" for key, value in labels.items())
        values = ["_"] * first + [str(sample.value)] * (last - first + 1) + ["stale"]
        yield {"series": f"{sample.name}{{{selector}}}", "values": " ".join(values)}


def alert(summary, severity="warning", **labels):
    return {"exp_labels": {"severity": severity, **labels}, "exp_annotations": {"summary": summary}}


def promtool(folder, series, **cases):
    test = {"interval": "1m", "input_series": list(series), **cases}
    (folder / "test.json").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    command = ["promtool", "test", "rules", folder / "test.json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def check(tmp_path):
    def run(series, *expected):
        """Each of `expected` has a minute, an alert's name, and all that fire under that name."""
        cases = [{"eval_time": f"{at}m", "alertname": name, "exp_alerts": alerts} for at, name, *alerts in expected]
        promtool(tmp_path, series, alert_rule_test=cases)

    return run


def test_a_held_gpu_has_one_alert_that_outlasts_an_upgrade_and_a_rising_count(check):
    def pod(address, count, first, last):
        why = f"{count} uncorrected ECC error(s) since the driver loaded; a reboot brings it back"
        yield from scraped(plugin(faults={"GPU-a": why}), f"{address}:9410", first, last)
        yield from scraped(agent(gpus=(replace(HELD, fault=why),)), f"{address}:9411", first, last)

    cause, name = "uncorrected ECC error(s) since the driver loaded", "GpuplugDeviceUnhealthy"
    firing = alert(f"GPU-a on gpu-7 is unhealthy: {cause}.", node="gpu-7", gpu="GPU-a", cause=cause)
    series = [*pod("old", 1, 0, 7), *pod("new", 2, 9, 12)]
    check(series, (4, name), *((minute, name, firing) for minute in range(5, 13)), (15, name))


def test_the_agents_alerts_name_the_node_the_gpu_and_the_cause(check):
    release = ReleaseStatus(("GPU-a",), "hold", "kubernetes", time.time() - 400, (Blocker("WorkloadRunning", ""),))
    refusal = AssignmentStatus(
        id="typo", binding="hold", generation="", source="", atoms=("GPU-b",), state="refused", reason="device-missing"
    )
    registry = agent(gpus=(HELD,), releases=(release,), assignments=(refusal,), problems=("the disk is full",))
    target = {"job": "gpuplug", "instance": "pod:9411", "node": "gpu-7"}
    stuck = alert(
        "GPU-a on gpu-7 has not left hold: WorkloadRunning. See `gpuplug status`.",
        **target | {"atoms": "GPU-a", "from": "hold", "reason": "WorkloadRunning"},
    )
    refused = alert(
        "The agent on gpu-7 refuses typo for GPU-b: device-missing.",
        **target | {"assignment": "typo", "atoms": "GPU-b", "reason": "device-missing"},
    )
    check(
        scraped(registry, "pod:9411"),
        (11, "GpuplugReleaseStuck", stuck),
        (11, "GpuplugAssignmentRefused", refused),
        (11, "GpuplugAgentProblem", alert("The agent on gpu-7 has a problem. See `gpuplug status`.", **target)),
        (11, "GpuplugDeviceUnhealthy"),
    )


def test_a_process_that_is_not_ready_is_named_with_or_without_a_node(check):
    def firing(place, **labels):
        summary = f"gpuplug on {place} cannot serve. /readyz and `gpuplug doctor` say why."
        return alert(summary, "critical", job="gpuplug", **labels)

    down = [{"series": f'gpuplug_ready{{job="gpuplug",instance="{at}"}}', "values": "0x20"} for at in ("pod", "fabric")]
    both = firing("gpu-7", instance="pod", node="gpu-7"), firing("fabric", instance="fabric")
    check([*down, *scraped(plugin(), "pod")], (6, "GpuplugNotReady", *both))


@pytest.mark.parametrize(("node", "count"), [(".+", 2), ("gpu-8", 1)])
def test_the_dashboard_counts_a_process_that_is_not_ready_with_or_without_a_node(tmp_path, node, count):
    (panel,) = (one for one in json.loads(DASHBOARD.read_text())["panels"] if one["title"] == "Daemons not ready")
    down = [{"series": f'gpuplug_ready{{job="gpuplug",instance="{at}"}}', "values": "0x20"} for at in ("pod", "mps")]
    query = panel["targets"][0]["expr"].replace("$node", node)
    case = {"expr": query, "eval_time": "1m", "exp_samples": [{"labels": "{}", "value": count}]}
    promtool(tmp_path, [*down, *scraped(plugin(), "pod")], promql_expr_test=[case])


def test_only_a_holder_that_is_known_to_be_idle_for_an_hour_has_an_alert(check):
    def holders(kind):
        times = {"forgotten": 7200, "pausing": 3500, "working": 0, "unknown": None}
        fields = {"kind": kind, "namespace": "team-a", "utilization": 0}
        return {"holders": tuple(HolderStats(name=name, idle_seconds=idle, **fields) for name, idle in times.items())}

    pod = alert(
        "The pod team-a/forgotten has not used a on gpu-7 for 2h 0m 0s.",
        node="gpu-7",
        gpu="a",
        pod_namespace="team-a",
        pod_name="forgotten",
    )
    hold = alert("The hold forgotten has not used b on gpu-7 for 2h 0m 0s.", node="gpu-7", gpu="b", hold="forgotten")
    series = scraped(gpus(a=holders("pod"), b=holders("hold"), free={"figures": Figures(utilization=0)}), "pod", last=1)
    check(series, (1, "GpuplugPodIdle", pod), (1, "GpuplugHoldIdle", hold), (3, "GpuplugPodIdle"))


def test_a_gpu_is_hot_near_its_own_limit_or_else_at_a_fixed_one(check):
    def at(degrees, limit):
        return {"figures": Figures(temperature_celsius=degrees, slowdown_temperature_celsius=limit)}

    def hot(gpu, degrees):
        return alert(f"{gpu} on gpu-7 is at {degrees} °C. Check its cooling.", node="gpu-7", gpu=gpu)

    node = gpus(a=at(86, 89), b=at(90, None), warm=at(85, 89), hardy=at(91, 100), mild=at(89, None), mute=at(None, 89))
    check(scraped(node, "pod"), (9, "GpuplugGpuHot"), (10, "GpuplugGpuHot", hot("a", 86), hot("b", 90)))


def test_throttling_has_an_alert_if_it_lasts_and_is_not_the_power_cap(check):
    def by(*reasons):
        return {"figures": Figures(throttled_by=reasons)}

    def now_and_then(gpu, values):
        return {"series": f'gpuplug_gpu_throttled{{node="gpu-7",gpu="{gpu}",reason="thermal"}}', "values": values * 5}

    def firing(gpu):
        summary = f"{gpu} on gpu-7 is throttled: thermal. Check its cooling and power supply."
        return alert(summary, node="gpu-7", gpu=gpu, reason="thermal")

    steady = scraped(gpus(a=by("thermal", "power-cap"), capped=by("power-cap"), free=by(), unknown={}), "pod")
    series = [*steady, now_and_then("mostly", "1 1 1 0 "), now_and_then("seldom", "1 0 0 0 ")]
    check(series, (9, "GpuplugGpuThrottled"), (15, "GpuplugGpuThrottled", firing("a"), firing("mostly")))
