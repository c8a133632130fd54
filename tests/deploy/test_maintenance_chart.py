"""The chart's values for MIG layouts and repairs."""

from pathlib import PurePosixPath

import pytest
import yaml

from tests.deploy.test_chart import AWKWARD, env_of, helm, mounted, pod_of, pytestmark, render, settings_of  # noqa: F401

LAYOUTS = {"version": "v1", "mig-configs": {"mine": [{"devices": [0], "mig-enabled": False}]}}


def test_the_values_become_the_agents_settings_and_no_other_containers():
    repair = {"enabled": True, "limit": 5, "maxFaulty": "3"}
    plugin, agent = pod_of(render(migManager={"enabled": True, "ifBusy": "evict"}, autoRepair=repair))["containers"]
    own = settings_of(agent)
    assert (own.mig_manager, own.mig_if_busy, own.mig_config_file) == (True, "evict", "")
    assert (own.auto_repair, own.auto_repair_limit, own.auto_repair_max_faulty) == (True, 5, 3)
    assert not [name for name in env_of(plugin) if "MIG" in name or "REPAIR" in name]


def test_the_defaults_set_nothing_and_give_the_agent_nothing_more():
    _, agent = pod_of(render())["containers"]
    assert not [name for name in env_of(agent) if "MIG" in name or "REPAIR" in name]
    assert not {"dev", "mig-config"} & {mount["name"] for mount in agent["volumeMounts"]}


@pytest.mark.parametrize(
    ("values", "config_map"), [({"config": LAYOUTS}, "r-gpuplug-mig"), ({"configMap": "theirs"}, "theirs")]
)
def test_the_layouts_are_in_a_folder_that_follows_edits_and_may_be_missing(values, config_map):
    """The kubelet never updates a file that is mounted by `subPath`."""
    objects = render(migManager=values)
    pod = pod_of(objects)
    agent = pod["containers"][1]
    file = PurePosixPath(settings_of(agent).mig_config_file)
    assert mounted(pod, agent, str(file.parent))["configMap"] == {"name": config_map, "optional": True}
    assert file.name == "config.yaml"
    assert not any("subPath" in mount for mount in agent["volumeMounts"])
    assert ("ConfigMap" in objects) == ("config" in values)


def test_a_new_config_changes_its_config_map_and_restarts_no_pod():
    as_map, as_text = (render(migManager={"enabled": True, "config": config}) for config in (LAYOUTS, AWKWARD))
    assert as_map["ConfigMap"]["metadata"]["name"] == "r-gpuplug-mig"
    assert yaml.safe_load(as_map["ConfigMap"]["data"]["config.yaml"]) == LAYOUTS
    assert as_text["ConfigMap"]["data"] == {"config.yaml": AWKWARD}
    assert as_map["DaemonSet"] == as_text["DaemonSet"]


@pytest.mark.parametrize("dra", [False, True])
def test_an_agent_that_makes_instances_has_the_hosts_dev_and_leaves_no_file_there(dra):
    pod = pod_of(render(migManager={"enabled": True}, dra={"enabled": dra}))
    agent = pod["containers"][1]
    assert mounted(pod, agent, "/dev")["hostPath"]["path"] == "/dev"
    assert not agent["terminationMessagePath"].startswith("/dev")
    assert [volume["name"] for volume in pod["volumes"]].count("dev") == 1


@pytest.mark.parametrize(("runtime", "asked"), [(None, None), ("nvidia", "all")])
def test_nvidias_runtime_is_asked_for_the_right_to_make_instances_where_it_gives_the_gpus(runtime, asked):
    plugin, agent = map(env_of, pod_of(render(migManager={"enabled": True}, runtimeClassName=runtime))["containers"])
    assert agent.get("NVIDIA_MIG_CONFIG_DEVICES") == agent.get("NVIDIA_MIG_MONITOR_DEVICES") == asked
    assert "NVIDIA_MIG_CONFIG_DEVICES" not in plugin


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"migManager": {"config": LAYOUTS, "configMap": "theirs"}}, "both set; keep one"),
        ({"migManager": {"enabled": True}, "agent": {"enabled": False}}, "migManager.enabled needs"),
        ({"migManager": {"configMap": "theirs"}, "agent": {"enabled": False}}, "migManager.configMap needs"),
        (
            {"autoRepair": {"enabled": True}, "devicePlugin": {"enabled": False}, "gfd": {"enabled": True}},
            "autoRepair.enabled needs",
        ),
    ],
)
def test_values_that_could_do_nothing_are_refused(values, message):
    done = helm(values)
    assert done.returncode and message in done.stderr
