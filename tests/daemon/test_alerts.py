"""The shipped rules, run by Prometheus's own tool on the series that the collectors give."""

import json
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from deviceplugin.agent.metrics import agent_registry
from deviceplugin.daemon.metrics import PluginMetrics
from deviceplugin.model.report import PluginReport
from deviceplugin.model.status import AssignmentStatus, Blocker, GpuStatus, ReleaseStatus, Status

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")

RULES = Path(__file__).parents[2] / "manifests/alerts.yaml"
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
    return agent_registry(lambda: Status(version=1, node="gpu-7", **fields))


def scraped(registry, instance, first=0, last=20):
    """The series of a process that is scraped once a minute, from minute `first` to minute `last`."""
    for sample in (sample for family in registry.collect() for sample in family.samples):
        labels = {**sample.labels, "job": "gpuplug", "instance": instance}
        selector = ",".join(f"{key}={json.dumps(value)}" for key, value in labels.items())
        values = ["_"] * first + [str(sample.value)] * (last - first + 1) + ["stale"]
        yield {"series": f"{sample.name}{{{selector}}}", "values": " ".join(values)}


def alert(summary, severity="warning", **labels):
    return {"exp_labels": {"severity": severity, **labels}, "exp_annotations": {"summary": summary}}


@pytest.fixture
def check(tmp_path):
    def run(series, *expected):
        """Each of `expected` has a minute, an alert's name, and all that fire under that name."""
        cases = [{"eval_time": f"{at}m", "alertname": name, "exp_alerts": alerts} for at, name, *alerts in expected]
        test = {"interval": "1m", "input_series": list(series), "alert_rule_test": cases}
        (tmp_path / "test.json").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
        command = ["promtool", "test", "rules", tmp_path / "test.json"]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr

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
