"""What the Helm chart renders, judged by gpuplug's own settings where it can be."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from deviceplugin.model.claims import DRIVER
from deviceplugin.settings.gates import enabled_gates
from deviceplugin.settings.resolve import resolve
from deviceplugin.settings.table import SETTINGS

TOP = Path(__file__).resolve().parents[2]
CHART = TOP / "manifests/helm/gpuplug"
AWKWARD = 'a: b # "c" {{ d }}\n- e'

pytestmark = pytest.mark.skipif(not shutil.which("helm"), reason="helm is not on PATH")


def helm(values, namespace="gpu", *, flags=(), chart=CHART):
    command = ["helm", "template", "r", chart, "--namespace", namespace, "--values", "-", *flags]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, check=False)


def render(**values):
    return objects_of(helm(values))


def objects_of(done):
    assert done.returncode == 0, done.stderr
    return {found["kind"]: found for found in yaml.load_all(done.stdout, yaml.CSafeLoader) if found}


def warnings_of(done):
    assert done.returncode == 0, done.stderr
    return [line for line in done.stdout.splitlines() if line.startswith("# Warning: ")]


def pod_of(objects):
    return objects["DaemonSet"]["spec"]["template"]["spec"]


def env_of(container):
    env = {entry["name"]: entry.get("value") for entry in container["env"]}
    assert len(env) == len(container["env"])
    return env


def settings_of(container):
    env = {name: value for name, value in env_of(container).items() if value is not None}
    return resolve(tuple({setting.group for setting in SETTINGS.values()}), {}, env).settings


def mounted(pod, container, path):
    (name,) = (mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == path)
    return next(volume for volume in pod["volumes"] if volume["name"] == name)


def test_plain_manifests_agree_with_the_chart():
    subprocess.run([TOP / "scripts/render-manifests.sh", "--check"], check=True)


def test_defaults_leave_nvidias_flags_to_the_config_file_and_need_no_labels():
    pod = pod_of(render())
    own = {"GPUPLUG_HOST_ROOT", "GPUPLUG_HOST_ETC", "GPUPLUG_METRICS_ADDRESS", "NODE_NAME", "NVIDIA_VISIBLE_DEVICES"}
    assert set(env_of(pod["containers"][0])) - own == {"MPS_ROOT"}  # as NVIDIA's chart sets it
    assert not {"affinity", "nodeSelector"} & set(pod)


def test_values_reach_the_settings_of_both_containers():
    pod = pod_of(
        render(
            failOnInitError=False,
            deviceListStrategy=["envvar", "cdi-cri"],
            deviceIDStrategy="index",
            deviceDiscoveryStrategy="nvml",
            compatWithCPUManager=True,
            gdsEnabled=True,
            nvidiaDriverRoot="/run/nvidia/driver",
            nvidiaDevRoot="/devices",
            cdi={"nvidiaHookPath": "/opt/hook", "featureFlags": "disable-ipc-discoverer"},
            excludeDevices=[0, "0000:3b:00.0"],
            logFormat="json",
        )
    )
    expected = {
        "fail_on_init_error": False,
        "device_list_strategy": ("envvar", "cdi-cri"),
        "device_id_strategy": "index",
        "discovery_strategy": "nvml",
        "pass_device_specs": True,
        "gds_enabled": True,
        "driver_root": "/run/nvidia/driver",
        "dev_root": "/devices",
        "hook_path": "/opt/hook",
        "cdi_feature_flags": ("disable-ipc-discoverer",),
        "log_format": "json",
    }
    for container in pod["containers"]:
        settings = settings_of(container)
        assert {name: getattr(settings, name) for name in expected} == expected
        assert len(settings.exclude_devices) == 2
        assert mounted(pod, container, settings.container_driver_root)["hostPath"]["path"] == "/run/nvidia/driver"
        assert mounted(pod, container, settings.host_root)["hostPath"]["path"] == "/"


def test_every_variable_is_one_that_gpuplug_reads():
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    unset = {key: "true" for key, value in defaults.items() if value is None}
    unset |= {"migStrategy": "none", "admissionPolicies": None, "installCRDs": None}
    dra = {"enabled": True, "featureGates": {"ConsumableShares": True}, "consumableShares": "memory"}
    known = {name for setting in SETTINGS.values() for name in setting.variables}
    for container in pod_of(render(**unset, dra=dra))["containers"]:
        assert {"MIG_STRATEGY", "GPUPLUG_SIMULATE"} < set(env_of(container))
        assert set(env_of(container)) - known == {"NVIDIA_VISIBLE_DEVICES"}


def test_text_stays_text():
    objects = render(
        nvidiaDriverRoot=AWKWARD, env={"A": AWKWARD}, podAnnotations={"a": AWKWARD}, config={"map": {"1": AWKWARD}}
    )
    pod = pod_of(objects)
    plugin = pod["containers"][0]
    assert env_of(plugin)["A"] == env_of(plugin)["NVIDIA_DRIVER_ROOT"] == AWKWARD
    assert mounted(pod, plugin, "/driver-root")["hostPath"]["path"] == AWKWARD
    assert objects["DaemonSet"]["spec"]["template"]["metadata"]["annotations"]["a"] == AWKWARD
    assert objects["ConfigMap"]["data"] == {"1": AWKWARD}


def test_a_large_number_keeps_its_digits():
    agent = pod_of(render(env={"GPUPLUG_JOURNAL_SIZE": 33554432}))["containers"][1]
    assert settings_of(agent).journal_size == 32 << 20


def test_env_wins_over_other_values():
    for container in pod_of(render(logLevel="info", env={"GPUPLUG_LOG_LEVEL": "debug"}))["containers"]:
        assert env_of(container)["GPUPLUG_LOG_LEVEL"] == "debug"


@pytest.mark.parametrize(
    ("config", "config_map", "key"),
    [
        ({"map": {"a": "", "b": ""}, "default": "b"}, "r-gpuplug-configs", "b"),
        ({"map": {"a": "", "default": ""}}, "r-gpuplug-configs", "default"),
        ({"map": {"a": {"version": "v1"}}}, "r-gpuplug-configs", "a"),
        ({"map": {"a": "", "b": ""}, "fallbackStrategies": ["named", "empty"]}, "r-gpuplug-configs", None),
        ({"name": "mine", "default": "b"}, "mine", "b"),
        ({"name": "mine"}, "mine", "default"),
    ],
)
def test_config_file_is_chosen_as_in_nvidias_chart(config, config_map, key, tmp_path):
    for name in config.get("map", ("default", "b")):
        (tmp_path / name).touch()
    objects = render(config=config)
    assert ("ConfigMap" in objects) == ("map" in config)
    pod = pod_of(objects)
    for container in pod["containers"]:
        env = {name: value for name, value in env_of(container).items() if value is not None}
        assert mounted(pod, container, env["CONFIG_FILE_SRCDIR"])["configMap"]["name"] == config_map
        env |= {"CONFIG_FILE_SRCDIR": str(tmp_path), "GPUPLUG_STATE_DIR": str(tmp_path / "state")}
        assert resolve(("plugin", "files"), {}, env).settings.config_file == (str(tmp_path / key) if key else "")


@pytest.mark.parametrize(
    ("values", "verbs", "labels"),
    [
        ({}, {"get", "list", "watch"}, "none"),
        ({"config": {"map": {"a": "", "b": ""}}}, {"get", "list", "watch"}, "none"),
        ({"gfd": {"enabled": True}}, {"get", "list", "watch", "patch"}, "node"),
        ({"migManager": {"enabled": True}}, {"get", "list", "watch", "patch"}, "none"),
        ({"autoRepair": {"enabled": True}}, {"get", "list", "watch"}, "none"),
    ],
)
def test_rights_on_nodes_follow_the_features(values, verbs, labels):
    objects = render(**values)
    rules = [rule for rule in objects["ClusterRole"]["rules"] if rule["resources"] == ["nodes"]]
    assert {verb for rule in rules for verb in rule["verbs"]} == verbs
    assert env_of(pod_of(objects)["containers"][1])["GPUPLUG_LABELS"] == labels


def test_mps_container_comes_with_a_config_that_can_use_it():
    config = {"map": {"a": "sharing: {mps: {}}"}}
    for values in ({}, {"config": {"map": {"a": ""}}}, {"config": config, "mps": {"enabled": False}}):
        assert [container["name"] for container in pod_of(render(**values))["containers"]] == ["plugin", "agent"]
    pod = pod_of(render(config=config, mps={"root": "/run/m"}, agent={"enabled": False}))
    mps = pod["containers"][1]
    assert (mps["command"], pod["hostPID"]) == (["gpuplug", "mps"], True)
    assert env_of(mps)["GPUPLUG_MPS_METRICS_ADDRESS"] == f":{mps['ports'][0]['containerPort']}"
    assert mps["livenessProbe"]["httpGet"] == {"path": "/healthz", "port": mps["ports"][0]["name"]}
    paths = [mounted(pod, mps, path)["hostPath"]["path"] for path in (env_of(mps)["MPS_ROOT"], "/dev/shm")]
    assert paths == ["/run/m", "/run/m/shm"]


@pytest.mark.parametrize(
    ("values", "namespace", "message"),
    [
        ({}, "default", "allowDefaultNamespace"),
        ({"config": {"name": "mine", "map": {"a": ""}}}, "gpu", "keep one"),
        ({"config": {"map": {"a": ""}, "default": "b"}}, "gpu", "the configs are [a]"),
        ({"config": {"map": {"a": ""}, "fallbackStrategies": ["first"]}}, "gpu", "allowed: named"),
        ({"dra": {"enabled": True}, "agent": {"enabled": False}}, "gpu", "needs devicePlugin.enabled and agent"),
        ({"dra": {"enabled": True, "unassigned": "hold"}}, "gpu", "allowed: dra, kubernetes, none"),
        ({"dra": {"enabled": True, "featureGates": "DynamicMIG=true"}}, "gpu", "dra.featureGates is a map"),
    ],
)
def test_wrong_values_are_refused(values, namespace, message):
    done = helm(values, namespace)
    assert done.returncode and message in done.stderr


def test_plugin_alone_has_no_rbac_and_sees_no_processes():
    objects = render(agent={"enabled": False})
    pod = pod_of(objects)
    assert list(objects) == ["DaemonSet"]
    assert (len(pod["containers"]), pod.get("hostPID"), pod["automountServiceAccountToken"]) == (1, None, False)


def test_unprivileged_plugin_asks_nvidias_runtime_for_the_gpus():
    confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    plugin = pod_of(render(securityContext=confined))["containers"][0]
    assert (plugin["securityContext"], env_of(plugin)["NVIDIA_VISIBLE_DEVICES"]) == (confined, "all")

    plugin = pod_of(render(securityContext=confined, compatWithCPUManager=True))["containers"][0]
    assert plugin["securityContext"] == {"privileged": True, "capabilities": {"drop": ["ALL"]}}


def test_scheduling_values_and_a_moved_kubelet_reach_the_pod():
    values = {"nodeSelector": {"a": "true"}, "runtimeClassName": "nvidia", "imagePullSecrets": [{"name": "s"}]}
    objects = render(**values, kubeletRootDir="/data/kubelet/", updateStrategy={"type": "OnDelete"})
    pod = pod_of(objects)
    assert {key: pod[key] for key in values} == values
    assert objects["DaemonSet"]["spec"]["updateStrategy"] == {"type": "OnDelete"}
    folders = (f"/var/lib/kubelet/{name}" for name in ("pod-resources", "device-plugins"))
    assert [mounted(pod, pod["containers"][1], folder)["hostPath"]["path"] for folder in folders] == [
        "/data/kubelet/pod-resources",
        "/var/lib/kubelet/device-plugins",
    ]


@pytest.mark.parametrize(
    ("given", "rolling"),
    [
        ({}, {"maxSurge": 1, "maxUnavailable": 0}),
        ({"updateStrategy": {"rollingUpdate": None}}, {"maxSurge": 1, "maxUnavailable": 0}),
        ({"updateStrategy": {"rollingUpdate": {"maxUnavailable": 2}}}, {"maxSurge": 0, "maxUnavailable": 2}),
        ({"updateStrategy": {"rollingUpdate": {"maxUnavailable": "9%"}}}, {"maxSurge": 0, "maxUnavailable": "9%"}),
        ({"updateStrategy": {"rollingUpdate": {"maxSurge": 0}}}, {"maxSurge": 0, "maxUnavailable": 1}),
        ({"updateStrategy": {"rollingUpdate": {"maxSurge": "25%"}}}, {"maxSurge": "25%", "maxUnavailable": 0}),
    ],
)
def test_new_pod_starts_beside_the_old_one_unless_the_user_says_otherwise(given, rolling):
    strategy = render(**given)["DaemonSet"]["spec"]["updateStrategy"]
    assert strategy == {"type": "RollingUpdate", "rollingUpdate": rolling}


def test_containers_that_run_once_on_a_node_stand_by():
    containers = pod_of(render(dra={"enabled": True}, mps={"enabled": True}))["containers"]
    waiting = {one["name"] for one in containers if env_of(one).get("GPUPLUG_STAND_BY") == "true"}
    assert waiting == {"agent", "dra", "mps"}


def test_dra_is_absent_unless_asked_for():
    objects = render(dra={"unassigned": "dra", "extendedResourceName": "nvidia.com/gpu"})
    pod = pod_of(objects)
    assert "DeviceClass" not in objects
    assert all(rule["apiGroups"] in ([""], ["gpuplug.dev"]) for rule in objects["ClusterRole"]["rules"])
    assert [container["name"] for container in pod["containers"]] == ["plugin", "agent"]
    assert settings_of(pod["containers"][1]).unassigned == "kubernetes"


def test_dra_values_reach_the_driver_and_the_agent():
    gates = {"ConsumableShares": True, "MPSSupport": False, "TimeSlicingSettings": True}
    pod = pod_of(render(dra={"enabled": True, "unassigned": "none", "featureGates": gates, "consumableShares": 4}))
    _, agent, dra = map(settings_of, pod["containers"])
    assert agent.unassigned == "none"
    assert dra.consumable_shares == "4"
    assert enabled_gates(dra.feature_gates, dra.consumable_shares) == {"ConsumableShares", "TimeSlicingSettings"}
    assert len({settings_of(container).metrics_address for container in pod["containers"]}) == 3


def test_dra_writes_where_the_host_reads():
    """The kubelet and the runtime are given these paths, so each must be the same on both sides."""
    values = {"kubeletRootDir": "/data/kubelet/", "mps": {"root": "/run/m", "enabled": True}}
    pod = pod_of(render(dra={"enabled": True}, **values))
    (dra,) = (container for container in pod["containers"] if container["name"] == "dra")
    own = settings_of(dra)
    assert (own.registrar_dir, own.kubelet_plugins_dir) == ("/data/kubelet/plugins_registry", "/data/kubelet/plugins")
    written = own.registrar_dir, f"{own.kubelet_plugins_dir}/{DRIVER}", own.cdi_dir, own.state_dir, own.run_dir
    read_only = {mount["mountPath"] for mount in dra["volumeMounts"] if mount.get("readOnly")}
    for path in (*written, own.mps_root, "/sys"):
        assert mounted(pod, dra, path)["hostPath"]["path"] == path
        assert path not in read_only
    assert len({volume["name"] for volume in pod["volumes"]}) == len(pod["volumes"])


@pytest.mark.parametrize(("runtime", "visible"), [(None, "void"), ("nvidia", "all")])
def test_a_runtime_class_lets_nvidias_runtime_bring_the_driver(runtime, visible):
    pod = pod_of(render(runtimeClassName=runtime, dra={"enabled": True}, mps={"enabled": True}))
    assert [env_of(container)["NVIDIA_VISIBLE_DEVICES"] for container in pod["containers"]] == [visible] * 4


@pytest.mark.parametrize(
    ("host", "expected"), [("HostToContainer", ["Bidirectional", "HostToContainer"]), ("None", [None, None])]
)
def test_the_tmpfs_of_mps_reaches_the_host_where_mounts_propagate(host, expected):
    pod = pod_of(render(hostRootPropagation=host, dra={"enabled": True}, mps={"enabled": True}))
    for container in pod["containers"][2:]:
        mounts = {mount["name"]: mount.get("mountPropagation") for mount in container["volumeMounts"]}
        assert [mounts["mps"], mounts["mps-shm"]] == expected
