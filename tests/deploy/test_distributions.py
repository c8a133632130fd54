"""The values files of the distributions, and the host paths that they rely on. No real distribution was run."""

import shutil
import subprocess

import pytest
import yaml

from deviceplugin.doctor.distribution import DISTRIBUTIONS
from deviceplugin.uninstall.pods import node_pod
from tests.deploy.test_chart import TOP, env_of, helm, mounted, pod_of, render, settings_of

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="helm is not on PATH")

EVERYTHING = {"fabric": {"enabled": True, "configMap": "fabric"}, "mps": {"enabled": True}}


def on(distribution, *options):
    """Every object, with every container turned on."""
    chart, values = TOP / "manifests/helm/gpuplug", TOP / f"manifests/helm/distributions/{distribution}.yaml"
    command = ["helm", "template", "r", chart, "-n", "gpu", "--kube-version=1.34.0", "-f", values, "-f", "-", *options]
    done = subprocess.run(command, input=yaml.safe_dump(EVERYTHING), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return [found for found in yaml.load_all(done.stdout, yaml.CSafeLoader) if found]


def of_kind(objects, kind):
    return [found for found in objects if found["kind"] == kind]


def pod_in(objects, kind="DaemonSet"):
    (found,) = of_kind(objects, kind)
    return found["spec"]["template"]["spec"]


def host_paths(pod):
    return {volume["hostPath"]["path"]: volume["hostPath"]["type"] for volume in pod["volumes"] if "hostPath" in volume}


@pytest.mark.parametrize("distribution", DISTRIBUTIONS, ids=lambda distribution: distribution.name)
def test_each_file_agrees_with_the_doctor_and_makes_nothing_in_etc(distribution):
    pod = pod_in(on(distribution.name.lower()))
    paths = host_paths(pod)
    assert {path: kind for path, kind in paths.items() if path.startswith("/etc")} == {"/etc": "Directory"}
    assert {f"{distribution.kubelet_root}/{name}" for name in ("pod-resources", "plugins_registry")} <= paths.keys()
    assert "/var/lib/kubelet/device-plugins" in paths
    for container in pod["containers"]:
        settings = settings_of(container)
        assert "cdi-cri" in settings.device_list_strategy and not settings.fail_on_init_error
        places = [mount["mountPath"] for mount in container["volumeMounts"]]
        assert len(places) == len(set(places))


def test_talos_has_every_spec_where_its_containerd_reads():
    pod = pod_in(on("talos"))
    (agent,) = (container for container in pod["containers"] if container["name"] == "agent")
    settings = settings_of(agent)
    assert (settings.cdi_dir, settings.cdi_static_dir, settings.hold_store) == ("/run/cdi", "/run/cdi", "state")
    assert mounted(pod, agent, "/run/cdi")["hostPath"]["path"] == "/run/cdi"


def test_gke_has_a_quota_for_each_critical_pod():
    objects = on("gke")
    covered = {
        (quota["metadata"]["namespace"], name)
        for quota in of_kind(objects, "ResourceQuota")
        for name in quota["spec"]["scopeSelector"]["matchExpressions"][0]["values"]
    }
    workloads = of_kind(objects, "DaemonSet") + of_kind(objects, "Deployment")
    assert len(workloads) == 2
    assert covered == {
        (w["metadata"]["namespace"], w["spec"]["template"]["spec"]["priorityClassName"]) for w in workloads
    }
    assert len(of_kind(on("gke", "--set=fabric.namespace=gpu"), "ResourceQuota")) == 1


def test_openshift_lets_the_daemon_set_use_the_scc_and_fixes_no_user():
    objects = on("openshift")
    (role,) = (role for role in of_kind(objects, "Role") if "security.openshift.io" in role["rules"][0]["apiGroups"])
    assert (role["rules"][0]["resourceNames"], role["rules"][0]["verbs"]) == (["privileged"], ["use"])
    (binding,) = (one for one in of_kind(objects, "RoleBinding") if one["roleRef"]["name"] == role["metadata"]["name"])
    account = {"kind": "ServiceAccount", "name": pod_in(objects)["serviceAccountName"], "namespace": "gpu"}
    assert binding["subjects"] == [account]
    controller = pod_in(objects, "Deployment")
    for context in (controller["securityContext"], controller["containers"][0]["securityContext"]):
        assert not {"runAsUser", "runAsGroup", "fsGroup"} & set(context)
    assert "default account" in helm({"securityContextConstraints": "privileged", "agent": {"enabled": False}}).stderr


def test_every_host_path_is_a_value_that_reaches_the_settings_and_the_uninstall_pod():
    keys = yaml.safe_load((TOP / "manifests/helm/gpuplug/values.yaml").read_text())["hostPaths"]
    values = {"hostPaths": {key: f"/moved/{key}" for key in keys}, "kubeletRootDir": "/moved/kubelet"}
    objects = render(**values, mps={"root": "/moved/mps"}, dra={"enabled": True})
    pod = pod_of(objects)
    assert all(path.startswith("/moved/") for path in host_paths(pod))
    assert {f"/moved/{key}" for key in keys} <= host_paths(pod).keys()
    (agent,) = (container for container in pod["containers"] if container["name"] == "agent")
    (cleaner,) = node_pod(objects["DaemonSet"], "node", "run", dry_run=True)["spec"]["containers"]
    folders = {"state": "state", "run": "run", "config": "config", "cdi": "cdi", "cdiStatic": "cdi_static"}
    for key, setting in folders.items():
        assert getattr(settings_of(agent), f"{setting}_dir") == getattr(settings_of(cleaner), f"{setting}_dir")
        assert mounted(pod, agent, getattr(settings_of(agent), f"{setting}_dir"))["hostPath"]["path"] == f"/moved/{key}"
    assert settings_of(cleaner).plugin_dir == "/moved/devicePlugins"
    assert env_of(cleaner)["GPUPLUG_POD_RESOURCES_SOCKET"] == "/moved/kubelet/pod-resources/kubelet.sock"


def test_the_values_of_the_first_release_give_the_default_paths():
    """`helm upgrade --reuse-values` gives no hostPaths, and neither does null."""
    assert pod_of(render(hostPaths=None, dra={"enabled": True})) == pod_of(render(dra={"enabled": True}))


def test_only_the_agent_may_write_to_etc():
    containers = pod_in(on("k3s"))["containers"]
    mounts = ((container["name"], mount) for container in containers for mount in container["volumeMounts"])
    assert [name for name, mount in mounts if mount["name"] == "etc" and not mount.get("readOnly")] == ["agent"]
