"""The chart's objects for Prometheus and Grafana. tests/e2e/test_monitoring.py runs what they say."""

import json

import pytest
import yaml

from tests.deploy.test_chart import AWKWARD, CHART, TOP, helm, pytestmark, render  # noqa: F401


def rendered(values):
    done = helm(values)
    assert done.returncode == 0, done.stderr
    return [found for found in yaml.load_all(done.stdout, yaml.CSafeLoader) if found]


@pytest.mark.parametrize(
    ("values", "has_agent"),
    [
        ({"mps": {"enabled": True}, "fabric": {"enabled": True, "configMap": "mine"}}, True),
        ({"agent": {"enabled": False}, "selectorLabelsOverride": {"app.kubernetes.io/name": "old"}}, False),
        ({"devicePlugin": {"enabled": False}, "gfd": {"enabled": True}}, False),
    ],
)
def test_each_container_is_scraped_once(values, has_agent):
    objects = rendered(values | {"podMonitor": {"enabled": True, "namespace": "monitoring"}})
    monitors = [found["spec"] for found in objects if found["kind"] == "PodMonitor"]
    for workload in (found for found in objects if found["kind"] in ("DaemonSet", "Deployment")):
        pod = workload["spec"]["template"]
        scraped = [
            (endpoint["port"], endpoint["path"])
            for monitor in monitors
            if workload["metadata"]["namespace"] in monitor["namespaceSelector"]["matchNames"]
            and monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
            for endpoint in monitor["podMetricsEndpoints"]
        ]
        expected = [(container["ports"][0]["name"], "/metrics") for container in pod["spec"]["containers"]]
        if has_agent and workload["kind"] == "DaemonSet":
            expected.append(("agent-metrics", "/metrics/gpus"))
        assert scraped == expected


def test_rules_and_dashboard_arrive_unchanged_with_the_users_labels():
    own = {"enabled": True, "namespace": "monitoring", "labels": {"release": "stack", "shard": 1}}
    objects = render(
        podMonitor=own | {"gpuMetrics": False},
        prometheusRule=own,
        grafanaDashboard=own | {"annotations": {"folder": AWKWARD}},
    )
    for kind in ("PodMonitor", "PrometheusRule", "ConfigMap"):
        assert objects[kind]["metadata"]["namespace"] == "monitoring"
        assert objects[kind]["metadata"]["labels"].items() >= {"release": "stack", "shard": "1"}.items()
    assert {endpoint["path"] for endpoint in objects["PodMonitor"]["spec"]["podMetricsEndpoints"]} == {"/metrics"}
    assert objects["PrometheusRule"]["spec"] == yaml.safe_load((TOP / "manifests/alerts.yaml").read_text())
    dashboard = objects["ConfigMap"]
    assert json.loads(dashboard["data"]["gpuplug.json"]) == json.loads((CHART / "files/dashboard.json").read_text())
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert dashboard["metadata"]["annotations"] == {"folder": AWKWARD}
