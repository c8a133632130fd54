"""Each value of NVIDIA's chart works or is refused by name. docs/reference/chart-values.md has the table."""

import pytest

from tests.deploy.test_chart import (
    env_of,
    helm,
    mounted,
    objects_of,
    pod_of,
    pytestmark,  # noqa: F401
    render,
    settings_of,
    warnings_of,
)

CONFINED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
ADMIN = {"capabilities": {"add": ["SYS_ADMIN"]}}
LABELS_ALONE = {"devicePlugin": {"enabled": False}, "gfd": {"enabled": True}}
MPS = {"config": {"map": {"a": "sharing: {mps: {}}"}}}


def labels_alone(**gfd):
    return LABELS_ALONE | {"gfd": {"enabled": True, **gfd}}


def test_a_runtime_class_is_enough_where_etc_is_read_only():
    pod = pod_of(render(runtimeClassName="nvidia"))
    assert [env_of(container)["NVIDIA_VISIBLE_DEVICES"] for container in pod["containers"]] == ["all", "all"]
    paths = [volume["hostPath"]["path"] for volume in pod["volumes"] if "hostPath" in volume]
    assert not [path for path in paths if path.startswith("/etc/")]


@pytest.mark.parametrize(
    ("values", "asked"),
    [
        ({"runtimeClassName": "nvidia", "migStrategy": "mixed"}, True),
        ({"runtimeClassName": "nvidia", "config": {"name": "mine"}}, True),
        ({"runtimeClassName": "nvidia", "config": {"name": "mine"}, "migStrategy": "none"}, False),
        ({"runtimeClassName": "nvidia"}, False),
        ({"securityContext": ADMIN, "migStrategy": "single"}, True),
        ({"securityContext": CONFINED, "config": {"name": "mine"}}, False),  # the runtime would fail the container
        ({"migStrategy": "mixed"}, False),
        ({"migStrategy": "mixed", "env": {"NVIDIA_VISIBLE_DEVICES": "all"}}, True),
        (labels_alone(securityContext={"privileged": False, **ADMIN}) | {"migStrategy": "mixed"}, True),
    ],
)
def test_nvidias_runtime_is_asked_for_mig_instances_where_it_gives_the_gpus(values, asked):
    env = env_of(pod_of(render(**values))["containers"][0])
    assert env.get("NVIDIA_MIG_MONITOR_DEVICES") == ("all" if asked else None)


@pytest.mark.parametrize("agent", [True, False])
def test_labels_alone_touch_neither_the_kubelet_nor_the_hosts_files(agent):
    values = {"agent": {"enabled": agent}, "migStrategy": "mixed", "nvidiaDriverRoot": "/driver", **MPS}
    objects = render(**LABELS_ALONE, **values)
    pod = pod_of(objects)
    (container,) = pod["containers"]
    own = settings_of(container)
    assert (container["command"], own.labels, own.mig_strategy) == (["gpuplug", "labels"], "node", "mixed")
    assert "hostPID" not in pod
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    assert set(volumes) == {mount["name"] for mount in container["volumeMounts"]}
    on_host = [mount for mount in container["volumeMounts"] if "hostPath" in volumes[mount["name"]]]
    assert {mount["mountPath"]: mount["readOnly"] for mount in on_host} == {
        own.host_root: True,
        own.container_driver_root: True,
    }
    assert all("emptyDir" in mounted(pod, container, folder) for folder in (own.state_dir, own.run_dir))
    assert mounted(pod, container, own.config_choices)["configMap"]["name"] == objects["ConfigMap"]["metadata"]["name"]
    assert [rule["resources"] for rule in objects["ClusterRole"]["rules"]] == [["nodes"]]
    assert objects["ClusterRoleBinding"]["subjects"][0]["name"] == pod["serviceAccountName"]


def test_labels_alone_are_confined_by_the_agents_policy():
    objects = objects_of(helm(LABELS_ALONE, flags=["--kube-version=1.30.0"]))
    policy = objects["ValidatingAdmissionPolicy"]
    assert objects["ValidatingAdmissionPolicyBinding"]["spec"]["policyName"] == policy["metadata"]["name"]
    assert f"system:serviceaccount:gpu:{pod_of(objects)['serviceAccountName']}" in str(policy["spec"])


def test_labels_alone_take_gfds_security_context():
    given = {"privileged": False, **CONFINED}
    (container,) = pod_of(render(**labels_alone(securityContext=given), securityContext=ADMIN))["containers"]
    assert (container["securityContext"], env_of(container)["NVIDIA_VISIBLE_DEVICES"]) == (given, "all")


@pytest.mark.parametrize("values", [{"noTimestamp": True}, {"gfd": {"noTimestamp": True}}])
def test_no_timestamp_is_read_where_nvidias_chart_lists_it_and_where_it_reads_it(values):
    assert settings_of(pod_of(render(**values))["containers"][1]).no_timestamp


@pytest.mark.parametrize(
    ("values", "shared"),
    [
        ({"devicePlugin": {"enableHostNetwork": True}}, True),
        ({"gfd": {"enabled": True, "enableHostNetwork": True}}, True),
        ({"gfd": {"enableHostNetwork": True}}, False),
        ({"mps": {"enableHostNetwork": True}, **MPS}, True),
        ({"mps": {"enableHostNetwork": True}}, False),
        (labels_alone(enableHostNetwork=True), True),
    ],
)
def test_on_the_hosts_network_the_old_pod_gives_up_its_ports_first(values, shared):
    objects = render(**values)
    pod, rolling = pod_of(objects), objects["DaemonSet"]["spec"]["updateStrategy"]["rollingUpdate"]
    expected = (True, "ClusterFirstWithHostNet", 0) if shared else (None, None, 1)
    assert (pod.get("hostNetwork"), pod.get("dnsPolicy"), rolling["maxSurge"]) == expected


def test_pods_keep_the_usual_labels_beside_another_selector():
    daemons = render(selectorLabelsOverride={"name": "mine"})["DaemonSet"]["spec"]
    assert daemons["selector"]["matchLabels"] == {"name": "mine"}
    usual = {"app.kubernetes.io/name": "gpuplug", "app.kubernetes.io/instance": "r"}
    assert daemons["template"]["metadata"]["labels"] == {"name": "mine", **usual}


@pytest.mark.parametrize(
    "values",
    [
        {"resources": {"limits": {"cpu": 0.01, "memory": "0.5Gi"}}},
        {"resources": {"limits": {"cpu": 1, "memory": 200_000_000}, "requests": {"memory": "200M"}}},
        {"image": {"repository": "registry.example/k8s-device-plugin", "tag": "mine"}},
        {"gfd": {"nameOverride": "gfd", "namespaceOverride": "", "sleepInterval": "60s"}, "sleepInterval": 60},
        {"nfd": {"nameOverride": "nfd", "master": {"config": {"extraLabelNs": ["nvidia.com"]}}}},
        {"legacyDaemonsetAPI": False},
        {"securityContext": CONFINED, "agent": {"enabled": False}},
        {"gfd": {"enabled": True}, "nodeSelector": {"nvidia.com/gpu.present": "true"}},
    ],
)
def test_sound_values_render_without_a_warning(values):
    assert warnings_of(helm(values)) == []


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"resources": {"limits": {"memory": "50Mi"}}}, "resources.limits.memory is 50Mi, below the request of 64Mi"),
        ({"resources": {"limits": {"memory": "65M"}}}, "raise it to 128Mi"),
        ({"agent": {"resources": {"limits": {"cpu": "5m"}}}}, "lower agent.resources.requests.cpu"),
        ({"resources": {"limits": {"memory": "50Mi"}}, **LABELS_ALONE}, "resources.limits.memory"),
        ({"image": {"repository": "mirror.example/nvidia/k8s-device-plugin"}}, "NVIDIA's image"),
        ({"image": {"repository": "mirror.example/k8s-device-plugin", "tag": "v0.17.1-ubi9"}}, "image.repository is"),
        ({"image": {"tag": "v0.17.1"}}, "image.tag is v0.17.1"),
        ({"devicePlugin": {"enabled": False}}, "devicePlugin.enabled and gfd.enabled are both off"),
        ({"updateStrategy": {"rollingUpdate": {"maxUnavailable": 0}}}, "exactly one of maxSurge and maxUnavailable"),
        ({"updateStrategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 1}}}, "exactly one of maxSurge"),
        ({"port": 9411}, "port and agent.port are both 9411"),
        ({"namespace": "mine"}, "use --namespace"),
        ({"legacyDaemonsetAPI": True}, "legacyDaemonsetAPI"),
        (
            {"devicePlugin": {"enableHostNetwork": True}, "updateStrategy": {"rollingUpdate": {"maxSurge": 1}}},
            "maxSurge cannot go with devicePlugin.enableHostNetwork",
        ),
    ],
)
def test_values_that_give_no_working_pod_are_refused_by_name(values, message):
    done = helm(values)
    assert done.returncode and message in done.stderr


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"nfd": {"enabled": True}}, "nfd.enabled installs nothing"),
        ({"nodeSelector": {"feature.node.kubernetes.io/pci-10de.present": "true"}}, "leaves every node"),
        ({"nodeSelector": {"nvidia.com/gpu.family": "ampere"}, **LABELS_ALONE}, "gpuplug itself writes"),
        ({"resources": {"limits": {"memory": "100Mi"}}}, "below 128Mi"),
        ({"podSecurityContext": {"runAsNonRoot": True}}, "other than root"),
        ({"securityContext": CONFINED}, "The agent is privileged"),
        ({"securityContext": CONFINED, "compatWithCPUManager": True}, "makes the plugin privileged"),
        ({"securityContext": CONFINED, "migStrategy": "mixed"}, "Add SYS_ADMIN"),
        ({"mps": {"enableHostPID": False}}, "mps.enableHostPID=false has no effect"),
        ({"gfd": {"enabled": True}, "agent": {"enabled": False}}, "no GPU labels"),
    ],
)
def test_values_that_do_less_than_in_nvidias_chart_are_warned_of(values, message):
    assert any(message in line for line in warnings_of(helm(values)))
