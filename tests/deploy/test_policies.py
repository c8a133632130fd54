"""The admission policies, the rights and the token that the chart renders. tests/e2e/test_rights.py enforces them."""

import json
import subprocess

import pytest
import yaml

from deviceplugin.kube.api import Inspector
from tests.deploy.test_chart import TOP, pytestmark, settings_of  # noqa: F401

EVERYTHING = {"fabric": {"enabled": True, "configMap": "mine"}, "gfd": {"enabled": True}, "mps": {"enabled": True}}
POLICY = "ValidatingAdmissionPolicy"


def helm(values, version):
    command = "helm", "template", "r", TOP / "manifests/helm/gpuplug", "--namespace=gpu", "--values=-"
    options = {"input": json.dumps(values), "capture_output": True, "text": True}
    return subprocess.run([*command, f"--kube-version={version}"], check=False, **options)


def render(version="1.36.0", **values):
    done = helm(values, version)
    assert done.returncode == 0, done.stderr
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.load_all(done.stdout, yaml.CSafeLoader) if one}


def named(objects, kind):
    return {name for found, name in objects if found == kind}


def containers(objects):
    return {one["name"]: one for one in objects["DaemonSet", "r-gpuplug"]["spec"]["template"]["spec"]["containers"]}


@pytest.mark.parametrize(
    ("version", "value", "expected"),
    [
        ("1.29.15", None, False),
        ("1.30.0-gke.1", None, True),
        ("1.37.0+k3s1", None, True),
        ("1.20.0", None, True),  # what some builds of Helm assume without a cluster
        ("1.29.15", True, True),
        ("1.37.0", False, False),
    ],
)
def test_policies_follow_the_clusters_version_unless_forced(version, value, expected):
    objects = render(version, admissionPolicies=value, gfd={"enabled": True})
    assert bool(named(objects, POLICY)) == expected
    assert named(objects, f"{POLICY}Binding") == named(objects, POLICY)


@pytest.mark.parametrize(
    "values",
    [EVERYTHING, {"dra": {"enabled": True}}, {"gfd": {"enabled": True}, "devicePlugin": {"enabled": False}}],
    ids=["everything", "dra", "labels alone"],
)
def test_without_eviction_every_right_to_write_outside_the_own_namespace_has_a_policy(values):
    objects = render(**values, agent={"evict": False})
    confined = {
        (spec["matchConditions"][0]["expression"].split('"')[1], resource)
        for spec in (objects[POLICY, name]["spec"] for name in named(objects, POLICY))
        if spec.get("matchConditions", [{}])[0].get("name") == "account"
        for resource in spec["matchConstraints"]["resourceRules"][0]["resources"]
    }
    unconfined = set()
    for binding in (one for one in objects.values() if "subjects" in one):
        (account,) = binding["subjects"]
        if binding["metadata"].get("namespace") == account["namespace"]:
            continue
        user = f"system:serviceaccount:{account['namespace']}:{account['name']}"
        for rule in objects[binding["roleRef"]["kind"], binding["roleRef"]["name"]]["rules"]:
            if {"create", "update", "patch", "delete", "deletecollection", "*"} & set(rule["verbs"]):
                unconfined |= {resource for resource in rule["resources"] if (user, resource) not in confined}
    assert confined and not unconfined


def test_shared_objects_come_with_the_agent_outlive_their_release_and_can_be_left_out():
    def kept(**values):
        annotations = {key: one["metadata"].get("annotations", {}) for key, one in render(**values).items()}
        return {name for (_, name), found in annotations.items() if found.get("helm.sh/resource-policy") == "keep"}

    crds = {f"{plural}.gpuplug.dev" for plural in ("gpuholds", "gpunodes", "gpureports")}
    assert kept() == crds | {"gpuplug-viewer", "gpuplug-operator", "gpuplug-top"}
    assert kept(installCRDs=False) == kept(agent={"enabled": False}) == set()


def test_only_a_role_in_the_agents_namespace_may_reach_pods_and_it_is_bound_to_nobody():
    objects = render()
    reaching = {key for key, one in objects.items() if "pods/proxy" in str(one.get("rules"))}
    assert reaching == {("Role", "gpuplug-top")}
    (daemon_set,) = (one for one in objects.values() if one["kind"] == "DaemonSet")
    assert objects["Role", "gpuplug-top"]["metadata"]["namespace"] == daemon_set["metadata"]["namespace"]
    assert "gpuplug-top" not in {one["roleRef"]["name"] for one in objects.values() if "roleRef" in one}


@pytest.mark.parametrize(("version", "selectable"), [("1.29.15", False), ("1.30.0", True)])
def test_holds_are_selectable_by_node_where_the_api_has_that_field(version, selectable):
    (served,) = render(version)["CustomResourceDefinition", "gpuholds.gpuplug.dev"]["spec"]["versions"]
    assert ("selectableFields" in served) == selectable


def test_only_the_containers_that_call_the_api_server_get_the_token():
    objects = render(**EVERYTHING)
    assert objects["DaemonSet", "r-gpuplug"]["spec"]["template"]["spec"]["automountServiceAccountToken"] is False
    has_token = {name: "serviceaccount" in str(one["volumeMounts"]) for name, one in containers(objects).items()}
    assert has_token == {"plugin": False, "agent": True, "dra": True, "mps": False}


@pytest.mark.parametrize("evict", [True, False, None])  # `helm upgrade --reuse-values` gives none
@pytest.mark.parametrize("impersonate", [True, False])
def test_the_rights_to_pods_are_exactly_those_that_the_doctor_asks_for(evict, impersonate, monkeypatch):
    objects = render(agent={"evict": evict, "impersonateNode": impersonate}, dra={"enabled": True})
    agent, driver = (settings_of(containers(objects)[name]) for name in ("agent", "dra"))
    assert agent.no_eviction == (evict is False)
    assert agent.impersonate_node == driver.impersonate_node == impersonate

    monkeypatch.setattr("deviceplugin.kube.api.Client", lambda *_, **__: None)
    monkeypatch.setattr(Inspector, "is_allowed", lambda *_: False)
    asked = Inspector("", "node", as_node=agent.impersonate_node).missing_rights(evicts=not agent.no_eviction)
    granted = [
        f"{verb} {'.'.join(filter(None, rule['resources'] + rule['apiGroups']))}"
        for rule in objects["ClusterRole", "r-gpuplug"]["rules"]
        for verb in rule["verbs"]
    ]

    def about_pods(rights):
        return {right for right in rights if "pods" in right or "impersonate" in right}

    assert about_pods(granted) == about_pods(asked)
    assert any("eviction" in right for right in granted) == (evict is not False)
    assert all(right.startswith("impersonate") == impersonate for right in about_pods(granted))


def test_impersonation_is_refused_where_the_cluster_lacks_it():
    done = helm({"agent": {"impersonateNode": True}}, "1.34.3")
    assert done.returncode and "agent.impersonateNode needs Kubernetes 1.36" in done.stderr
