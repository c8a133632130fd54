"""The chart's schema refuses mistakes, and nothing that the release took."""

import json
import shutil

import pytest
import yaml

from tests.deploy.test_chart import CHART, TOP, helm, objects_of, pytestmark, render  # noqa: F401

# Keys of NVIDIA's charts that values.yaml does not advertise, and those that a parent chart sets.
UNLISTED = {"noTimestamp", "sleepInterval", "namespace", "legacyDaemonsetAPI", "gfd.nameOverride"}
UNLISTED |= {"gfd.namespaceOverride", "global", "enabled"}
EVERYTHING = {
    "gfd": {"enabled": True},
    "mps": {"enabled": True},
    "dra": {"extendedResourceName": "nvidia.com/gpu"},
    "fabric": {"enabled": True, "configMap": "mine"},
    "migManager": {"enabled": True, "configMap": "mine"},
    "autoRepair": {"enabled": True},
    **{name: {"enabled": True} for name in ("podMonitor", "prometheusRule", "grafanaDashboard")},
}


def keys_not_in_both(schema, values, prefix=""):
    described = schema["properties"]
    yield from (prefix + key for key in described.keys() ^ values.keys())
    for key in described.keys() & values.keys():
        if "properties" in described[key]:
            yield from keys_not_in_both(described[key], values[key], f"{prefix}{key}.")


def values_of_the_release():
    values = {}
    for line in (TOP / "tests/release/recorded/chart.txt").read_text().splitlines():
        path, _, value = line.partition(" = ")
        *parents, key = path.split(".")
        inner = values
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[key] = json.loads(value)
    return values


def test_schema_and_values_yaml_have_the_same_keys():
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert set(keys_not_in_both(schema, yaml.safe_load((CHART / "values.yaml").read_text()))) == UNLISTED


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ({"migStrategi": "mixed"}, "migStrategi"),
        ({"agent": {"enable": False}}, "enable"),
        ({"agent": {"enabled": "false"}}, "enabled"),
        ({"resources": {"limit": {"cpu": 1}}}, "limit"),
        ({"nodeSelector": "gpu=true"}, "nodeSelector"),
        ({"tolerations": {"operator": "Exists"}}, "tolerations"),
        ({"port": "http"}, "port"),
        ({"hostPaths": {"state": "state"}}, "state"),
        ({"fabric": {"runAsUser": 0}}, "runAsUser"),
        ({"podMonitor": {"interval": "30"}}, "interval"),
        ({"migManager": {"ifBusy": "refuse"}}, "ifBusy"),
        ({"autoRepair": {"limit": 0}}, "limit"),
        ({"autoRepair": {"maxFaulty": "1001"}}, "maxFaulty"),
    ],
)
def test_unknown_and_mistyped_keys_are_refused(values, name):
    done = helm(values)
    assert done.returncode and "schema" in done.stderr and name in done.stderr


@pytest.mark.parametrize(
    "values",
    [
        {"failOnInitError": "false", "port": "9000", "image": {"tag": 7}, "excludeDevices": 0, "x-anchors": [1]},
        {"dra": {"enabled": "true", "consumableShares": 4}, "mps": {"enabled": 0}},
        dict.fromkeys(("resources", "tolerations", "affinity", "nfd", "env", "priorityClassName", "podAnnotations")),
        {"tolerations": "", "nodeSelector": "", "imagePullSecrets": {}, "mps": {"root": None}},
        {"priorityClassName": False, "nfd": False, "updateStrategy": {"type": "OnDelete", "rollingUpdate": ""}},
    ],
)
def test_loose_types_and_nulls_still_render(values):
    assert "DaemonSet" in render(**values)


@pytest.mark.parametrize("values", [{}, EVERYTHING, {"devicePlugin": {"enabled": False}, "gfd": {"enabled": True}}])
def test_reusing_the_releases_values_gives_what_the_defaults_give(values, tmp_path):
    """`helm upgrade --reuse-values` puts the old chart's defaults in the place of the new one's."""
    chart = shutil.copytree(CHART, tmp_path / "gpuplug")
    (chart / "values.yaml").write_text(json.dumps(values_of_the_release()))
    reused = helm(values, chart=chart)
    old_pod_first = {"updateStrategy": {"rollingUpdate": {"maxSurge": 0}}}  # the one default that has changed
    assert (reused.stderr, reused.stdout) == ("", helm(values | old_pod_first).stdout)


def test_chart_can_be_a_subchart(tmp_path):
    shutil.copytree(CHART, tmp_path / "charts/gpuplug")
    dependency = {"name": "gpuplug", "version": ">=0.0.0-0", "condition": "gpuplug.enabled"}
    parent = {"apiVersion": "v2", "name": "parent", "version": "1.0.0", "dependencies": [dependency]}
    (tmp_path / "Chart.yaml").write_text(json.dumps(parent))
    values = {"global": {"team": "a"}, "gpuplug": {"enabled": True, "affinity": None, "migStrategy": "mixed"}}
    assert objects_of(helm(values, chart=tmp_path)) == render(migStrategy="mixed")


@pytest.mark.parametrize(("user", "expected"), [(1000, 1000), ("", None)])
def test_fabric_controller_can_leave_its_user_to_the_cluster(user, expected):
    objects = render(fabric=EVERYTHING["fabric"] | {"runAsUser": user})
    security = objects["Deployment"]["spec"]["template"]["spec"]["securityContext"]
    assert [security.get(key) for key in ("runAsUser", "runAsGroup", "fsGroup")] == [expected] * 3
    assert security["runAsNonRoot"]
