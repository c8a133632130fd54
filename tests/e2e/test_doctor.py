"""The doctor's verdict beside the truth: it says ok exactly when a pod gets its GPU.

The node is a Jetson, and the doctor runs in the two-mount pod. THOROUGH=1 tries all 192 combinations on each
containerd; the usual run has each setting where something reads it. NVIDIA_TOOLKIT=FOLDER uses NVIDIA's own programs.
"""

import itertools
import os

import pytest

from tests.e2e.board import CDI_FOLDER, TOOLKIT_CONFIG, Board
from tests.e2e.cluster import on_both_runtimes

IGNORES_VARIABLE = "accept-nvidia-visible-devices-envvar-when-unprivileged = false"
READS_MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts = true"
REQUEST_SETTINGS = ("", IGNORES_VARIABLE, READS_MOUNTS, f"{IGNORES_VARIABLE}\n{READS_MOUNTS}")
STRATEGIES = ("envvar", "volume-mounts", "cdi-annotations", "cdi-cri", "envvar,cdi-cri", "volume-mounts,cdi-cri")
DEFAULTS = {"containerd1": "runc", "containerd2": "nvidia"}  # the usual run shares the combinations out


@pytest.fixture
def host(node, roots, tmp_path):
    board = Board(node, tmp_path, roots["debian"])
    yield board
    board.remove()


def verdict(host):
    """The doctor's failures, once a pod has shown that it is right."""
    diagnosis, truth = host.doctor(), host.pod_gets_gpu()
    assert diagnosis.says_ok == truth, diagnosis.findings
    return diagnosis.at("failure")


def combinations(containerd):
    """Each is (default runtime, CDI on, strategy, CDI folder mounted, toolkit's config), slowest to change first."""
    every = itertools.product(("runc", "nvidia"), (True, False), STRATEGIES, (True, False), REQUEST_SETTINGS)
    if os.environ.get("THOROUGH"):
        return list(every)
    return [one for one in every if one[0] == DEFAULTS[containerd] and matters(*one)]


def matters(default, cdi, strategy, mounted, toolkit):
    if "cdi-" not in strategy:
        return cdi and not mounted and (default == "nvidia" or (strategy == "envvar" and not toolkit))
    if "," in strategy:
        return default == "nvidia" and mounted and toolkit == REQUEST_SETTINGS[-1]
    return default == "runc" and (cdi or mounted) and not toolkit


@on_both_runtimes
def test_doctor_says_ok_exactly_when_a_pod_gets_its_gpu(node, host):
    wrong, truths = [], set()
    for combination in combinations(node.runtime):
        default, cdi, strategy, mounted, toolkit = combination
        host.set_containerd(default, cdi=cdi)
        host.set_plugin(strategy, cdi_mount=mounted)
        host.set_toolkit(toolkit)
        diagnosis, truth = host.doctor(), host.pod_gets_gpu()
        print(combination, truth, diagnosis.codes)
        truths.add(truth)
        if diagnosis.says_ok != truth:
            wrong.append((combination, truth, diagnosis.codes))
    assert not wrong
    assert truths == {True, False}


def test_each_bad_setting_of_the_toolkit_is_named_and_the_printed_command_mends_it(node, host):
    host.set_containerd("nvidia", cdi=False)
    host.set_plugin()
    for setting, code in (
        (IGNORES_VARIABLE, "toolkit-ignores-answer"),
        ('nvidia-container-runtime.mode = "cdi"', "toolkit-refuses-name"),
        ('nvidia-container-runtime.mode = "cvs"', "toolkit-broken"),
        ('nvidia-container-cli.ldconfig = "/sbin/ldconfig"', "toolkit-broken"),
        ("[unclosed", "toolkit-broken"),
    ):
        host.set_toolkit(setting)
        (finding,) = verdict(host)
        assert finding["code"] == code
        host.run_commands_of(finding)
        assert verdict(host) == []

    node.sh("mkdir -p /run/lists; : >/run/lists/l4t.csv")
    for setting, value in (("runtimes", '["/absent/runc"]'), ("modes.csv.mount-spec-path", '"/run/lists"')):
        host.set_toolkit(f"nvidia-container-runtime.{setting} = {value}")
        (finding,) = verdict(host)
        assert setting in finding["fix"] and TOOLKIT_CONFIG in finding["fix"]


def test_both_ways_out_of_a_node_without_nvidias_runtime_work(host):
    host.set_containerd(None, cdi=False)
    host.set_plugin()
    (first,) = verdict(host)
    assert first["code"] == "envvar-without-nvidia-runtime"
    for step in ("DEVICE_LIST_STRATEGY=cdi-cri", f"mount the host's {CDI_FOLDER}", "enable_cdi = true"):
        assert step in first["fix"]

    host.run_commands_of(first)
    (unapplied,) = verdict(host)
    assert unapplied["fix"].startswith("restart containerd")
    host.restart_containerd()
    assert verdict(host) == []

    host.edit_containerd(None, cdi=True)
    assert "broken-at-restart" in [finding["code"] for finding in host.doctor().at("warning")]
    host.set_containerd(None, cdi=True)
    host.set_plugin("cdi-cri")
    assert any(f"mount the host's {CDI_FOLDER}" in finding["fix"] for finding in verdict(host))
    host.set_plugin("cdi-cri", cdi_mount=True)
    assert verdict(host) == []


def test_each_known_jetson_failure_is_the_first_broken_step(node, host):
    host.set_containerd("runc", cdi=True)
    host.set_plugin()
    assert [finding["code"] for finding in verdict(host)] == ["runtime-class-needed"]
    assert host.pod_gets_gpu(runtimeClassName="nvidia")

    host.set_containerd("nvidia", cdi=True)
    node.run_pod("tenant", 1)
    (taken,) = verdict(host)
    assert (taken["code"], taken["evidence"]) == ("all-gpus-taken", "tegra: pod default/tenant")
    node.delete_pod("tenant")
    assert verdict(host) == []

    node.sh("mkdir /kind; rm /usr/lib/aarch64-linux-gnu/nvidia/libcuda.so.1.1 /etc/nvidia-container-runtime/*.d/*.csv")
    assert verdict(host)[0]["code"] == "kind-node-not-set-up"


def test_the_plugins_log_says_that_nothing_reads_its_answer(node, host):
    """As in kind after the script's default run."""
    node.run("rm", "/usr/bin/nvidia-container-runtime")
    host.set_plugin()
    assert not host.pod_gets_gpu()
    assert "WARNING pods get no GPU" in host.plugin_log()
