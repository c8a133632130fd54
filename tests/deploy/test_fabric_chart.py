"""What the Helm chart renders for fabric GPUs."""

import pytest
import yaml

from deviceplugin.fabric.config import DEFAULT_CREDENTIALS, parse_config
from deviceplugin.fabric.records import LEASE
from deviceplugin.settings.table import SETTINGS, Settings
from tests.deploy.test_chart import env_of, helm, mounted, pytestmark, settings_of  # noqa: F401

FILE = {"redfish": {"url": "https://fabric:8443"}, "pools": [{"name": "a", "nodeSelector": {"rack": "010"}}]}


def render(**fabric):
    done = helm({"fabric": {"enabled": True, "config": FILE} | fabric})
    assert done.returncode == 0, done.stderr
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.load_all(done.stdout, yaml.CSafeLoader) if one}


def template_of(objects, kind="Deployment"):
    (found,) = (one for one in objects.values() if one["kind"] == kind)
    return found["spec"]["template"]


def rights(objects, account):
    """Each as (namespace, resource, verb)."""
    found = set()
    for binding in (one for one in objects.values() if account in [s["name"] for s in one.get("subjects", ())]):
        role = objects[binding["roleRef"]["kind"], binding["roleRef"]["name"]]
        where = binding["metadata"].get("namespace")
        assert role["metadata"].get("namespace") == where
        found |= {(where, what, verb) for r in role["rules"] for what in r["resources"] for verb in r["verbs"]}
    return found


def test_it_brings_dra_and_lets_each_node_follow_the_controller():
    objects = render()
    containers = template_of(objects, "DaemonSet")["spec"]["containers"]
    assert {one["name"]: settings_of(one).fabric for one in containers} == {"plugin": True, "agent": True, "dra": True}
    assert ("DeviceClass", "gpu.nvidia.com") in objects
    assert {(None, "nodes", verb) for verb in ("list", "watch", "patch")} < rights(objects, "r-gpuplug")
    switched_off = {"dra": {"enabled": True}, "fabric": {"config": FILE}}
    assert "fabric" not in helm(switched_off | {"admissionPolicies": False, "installCRDs": False}).stdout.lower()
    assert "r-gpuplug-fabric" not in helm(switched_off).stdout  # The policies and CRDs name the fabric's keys anyway.


@pytest.mark.parametrize("file", [FILE, yaml.dump(FILE)])
def test_controller_finds_its_file_its_credentials_and_its_times(file):
    objects = render(config=file, idleSeconds=0.5, deadlineSeconds=90, retrySeconds=86400, pollSeconds=7)
    pod = template_of(objects)["spec"]
    (container,) = pod["containers"]
    own = settings_of(container)
    assert (own.fabric_idle, own.fabric_deadline, own.fabric_retry, own.fabric_poll) == (0.5, 90, 86400, 7)
    known = {name for setting in SETTINGS.values() for name in setting.variables}
    assert set(env_of(container)) - known == {"NVIDIA_VISIBLE_DEVICES"}
    folder, _, key = own.fabric_file.rpartition("/")
    text = objects["ConfigMap", mounted(pod, container, folder)["configMap"]["name"]]["data"][key]
    assert parse_config(text.encode(), key).pools[0].node_selector == {"rack": "010"}
    assert mounted(pod, container, DEFAULT_CREDENTIALS)["secret"]["secretName"] == "gpuplug-fabric"
    assert own.fabric_namespace == Settings().fabric_namespace  # or `status --fabric` would need a flag
    assert {LEASE} == {n for r in objects["Role", "r-gpuplug-fabric"]["rules"] for n in r.get("resourceNames", ())}


def test_a_changed_file_restarts_the_controller():
    assert template_of(render()) != template_of(render(config=FILE | {"version": "v1"}))


def test_controller_writes_config_maps_only_in_its_own_namespace_and_reads_no_secret():
    objects = render(namespace="own")
    granted = rights(objects, template_of(objects)["spec"]["serviceAccountName"])
    assert {(where, what) for where, what, _ in granted if not what.startswith("resource")} == {
        ("own", "configmaps"),
        ("own", "leases"),
        ("default", "events"),
        (None, "nodes"),
    }
    assert (None, "resourceclaims/driver", "arbitrary-node:patch") in granted
    assert objects["Namespace", "own"]["metadata"]["labels"] == {"pod-security.kubernetes.io/enforce": "restricted"}
    assert settings_of(template_of(objects)["spec"]["containers"][0]).fabric_namespace == "own"


def test_controller_can_share_the_daemon_sets_namespace_and_do_without_a_secret():
    objects = render(namespace="gpu", config={}, configMap="mine", credentialsSecret="")
    assert not {"Namespace", "ConfigMap"} & {kind for kind, _ in objects}
    assert template_of(objects)["spec"]["volumes"] == [{"name": "fabric-file", "configMap": {"name": "mine"}}]
    selector = objects["DaemonSet", "r-gpuplug"]["spec"]["selector"]["matchLabels"]
    assert not selector.items() <= template_of(objects)["metadata"]["labels"].items()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"fabric": {"enabled": True}}, "either fabric.config or fabric.configMap"),
        ({"fabric": {"enabled": True, "config": FILE, "configMap": "mine"}}, "either fabric.config or"),
        ({"fabric": {"enabled": True, "config": FILE, "namespace": ""}}, "fabric.namespace is empty"),
        ({"fabric": {"enabled": True, "config": FILE}, "agent": {"enabled": False}}, "and agent.enabled"),
    ],
)
def test_wrong_values_are_refused(values, message):
    done = helm(values)
    assert done.returncode and message in done.stderr
