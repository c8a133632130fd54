"""The manifests fit the API of the oldest and the newest Kubernetes, and the chart follows the cluster's version."""

import kubernetes_validate
import pytest
import yaml

from tests.deploy.test_chart import TOP, helm, objects_of, pytestmark, warnings_of  # noqa: F401

NEWEST = "1.37"
DRA = {"dra": {"enabled": True}}
DRA_API = "resource.k8s.io/v1"
EVERYTHING_BUT_DRA = {
    "gfd": {"enabled": True},
    "config": {"map": {"a": "sharing: {mps: {}}"}},
    "devicePlugin": {"enableHostNetwork": True},
    "nvidiaDriverRoot": "/driver",
    "runtimeClassName": "nvidia",
    "priorityClassQuota": True,
    "securityContextConstraints": "privileged",
}
LABELS_ALONE = {"devicePlugin": {"enabled": False}, "gfd": {"enabled": True}}


def validate(text, version):
    """Strictly, so that a field which that version lacks is an error."""
    objects = [found for found in yaml.load_all(text, yaml.CSafeLoader) if found]
    assert {kubernetes_validate.validate(found, version, strict=True) for found in objects} == {version}


def on_cluster(values, version, *apis):
    """Helm lists kinds, and not only API versions, when it has asked a cluster."""
    flags = [f"--api-versions={api}" for api in ("apps/v1/DaemonSet", *apis)]
    return helm(values, flags=[f"--kube-version={version}", *flags])


@pytest.mark.parametrize(
    ("manifest", "oldest"),
    [("gpuplug.yaml", "1.30"), ("plugin-only/gpuplug.yaml", "1.28"), ("dra.yaml", "1.34"), ("fabric.yaml", "1.34")],
)
def test_plain_manifests_fit_the_api(manifest, oldest):
    for version in sorted({oldest, max(oldest, "1.30"), NEWEST}):
        validate((TOP / "manifests" / manifest).read_text(), version)


@pytest.mark.parametrize("values", [EVERYTHING_BUT_DRA, LABELS_ALONE], ids=["plugin", "labels"])
@pytest.mark.parametrize("version", ["1.28", "1.30", NEWEST])
def test_chart_fits_the_api_of_its_cluster(values, version):
    validate(on_cluster(values, f"{version}.0").stdout, version)


def test_a_field_that_the_api_lacks_is_found():
    wrong = (TOP / "manifests/gpuplug.yaml").read_text().replace("hostPID:", "hostPid:")
    with pytest.raises(kubernetes_validate.ValidationError, match="hostPid"):
        validate(wrong, NEWEST)


@pytest.mark.parametrize(
    ("values", "name"), [(DRA, "dra.enabled"), ({"fabric": {"enabled": True, "configMap": "mine"}}, "fabric.enabled")]
)
def test_dra_is_refused_on_a_cluster_without_its_api(values, name):
    done = on_cluster(values, "v1.33.4-gke.100")
    assert done.returncode and f"{name} needs the API {DRA_API}" in done.stderr and "(1.33)" in done.stderr
    assert "DeviceClass" in objects_of(on_cluster(values, "v1.34.0-eks-1", DRA_API))


@pytest.mark.parametrize("flags", [[], ["--kube-version=1.20.0"]], ids=["released", "built without a version"])
def test_dra_renders_for_a_helm_that_has_no_cluster(flags):
    assert "DeviceClass" in objects_of(helm(DRA, flags=flags))


@pytest.mark.parametrize(
    ("version", "strategy", "warned"),
    [
        ("1.28.9", "cdi-cri", True),
        ("1.28.9", ["cdi-cri"], True),
        ("1.28.9", "cdi-cri,cdi-annotations", False),
        ("1.29.0", "cdi-cri", False),
    ],
)
def test_a_strategy_that_the_kubelet_drops_is_warned_of(version, strategy, warned):
    warnings = warnings_of(on_cluster({"deviceListStrategy": strategy}, version))
    assert ["Use cdi-annotations" in line for line in warnings] == ([True] if warned else [])
