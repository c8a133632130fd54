"""The runtime step for a runtime that answers, and for each setting of NVIDIA's toolkit."""

import contextlib

import pytest
from msgspec.structs import replace

from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.summary import unmet_requirements
from deviceplugin.host.view import HostView
from deviceplugin.model.report import PluginReport, ResourceReport
from deviceplugin.settings.table import Settings
from deviceplugin.state.reports import ReportFile

RUNTIME = "/usr/bin/nvidia-container-runtime"
MAIN = "/etc/containerd/config.toml"
NO_VARIABLE = "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n"
MOUNTS = "accept-nvidia-visible-devices-as-volume-mounts = true\n"
IGNORES, REFUSES, BROKEN = "failure toolkit-ignores-answer", "failure toolkit-refuses-name", "failure toolkit-broken"
OK, UNCHECKED = "ok ok", "unchecked unchecked"


@contextlib.contextmanager
def answering(target, strategies, *, kubelet_plugin="kubernetes", **fields):
    file = ReportFile(Settings(run_dir=target.node.env["GPUPLUG_RUN_DIR"]), "a", kubelet_plugin)
    resources = (ResourceReport("nvidia.com/gpu", 1, 0, True),)
    file.write(
        PluginReport(
            version=1,
            instance="a",
            list_strategies=tuple(strategies.split(",")),
            resources=resources,
            not_ready=None,
            **fields,
        )
    )
    with contextlib.closing(file):
        yield


def first_finding(target, strategies, env=None, **fields):
    """The first finding of the runtime step, as 'level code', and the step's text."""
    with answering(target, strategies, **fields):
        result = target.doctor(**env or {})
    first = result.findings("runtime")[0]
    return f"{first['level']} {first['code']}", result.text("runtime")


def mode(name):
    return f'nvidia-container-runtime.mode = "{name}"\n'


ON_A_DISCRETE_GPU = [
    ("1.19.0", "", "envvar", OK, "mode jit-cdi"),
    ("1.17.8", "", "envvar", OK, "mode legacy"),
    ("1.17.8", NO_VARIABLE, "envvar", IGNORES, "when-unprivileged=true"),
    ("1.19.0", NO_VARIABLE, "envvar", IGNORES, "when-unprivileged=true"),
    ("?", NO_VARIABLE, "envvar", IGNORES, "when-unprivileged=true"),
    ("1.19.0", NO_VARIABLE, "envvar,cdi-cri", OK, "CDI on"),
    ("1.19.0", "", "volume-mounts", IGNORES, "as-volume-mounts=true"),
    ("1.17.8", NO_VARIABLE + MOUNTS, "volume-mounts", OK, "from the mounts"),
    ("1.17.8", MOUNTS + mode("cdi"), "volume-mounts", IGNORES, "upgrade"),
    ("1.19.0", mode("cdi"), "envvar", REFUSES, "nvidia.com/gpu=GPU-"),
    ("1.19.0", mode("cdi"), "cdi-cri", OK, "CDI on"),
    ("1.19.0", mode("csv"), "envvar", BROKEN, "no Jetson"),
    ("1.17.8", mode("jit-cdi"), "cdi-cri", BROKEN, "no mode"),
    ("?", mode("jit-cdi"), "cdi-cri", UNCHECKED, "version"),
    ("1.19.0", "nvidia-container-runtime.mode = 1", "cdi-cri", BROKEN, "config default"),
    ("1.17.8", "nvidia-container-cli.no-cgroups = true", "envvar", BROKEN, "PASS_DEVICE_SPECS"),
    ("1.19.0", "nvidia-container-cli.no-cgroups = true", "envvar", OK, "jit-cdi"),
    ("1.17.8", 'supported-driver-capabilities = "utility"', "envvar", BROKEN, "compute"),
    ("1.17.8", 'nvidia-container-cli.root = "/run/nvidia/driver"', "envvar", BROKEN, "cli.root"),
    ("1.19.0", 'nvidia-container-cli.root = "/run/nvidia/driver"', "envvar", BROKEN, "cli.root"),
    ("1.17.8", 'nvidia-container-cli.path = "/absent"', "envvar", BROKEN, "cli.path"),
    ("1.17.8", 'nvidia-container-cli.ldcache = "/absent"', "envvar", BROKEN, "cli.ldcache"),
    ("1.17.8", 'nvidia-container-cli.ldconfig = "@/absent"', "envvar", BROKEN, "cli.ldconfig"),
    ("1.17.8", 'nvidia-container-cli.ldconfig = "@/sbin/ldconfig.real"', "envvar", OK, "legacy"),
    ("1.17.8", 'nvidia-container-runtime-hook.path = "/absent"', "cdi-cri", BROKEN, "hook.path"),
    ("1.19.0", 'nvidia-ctk.path = "/absent"', "envvar", BROKEN, "ctk.path"),
    ("1.19.0", 'nvidia-container-runtime.modes.jit-cdi.nvcdi-disable-hooks = ["all"]', "envvar", UNCHECKED, "image"),
]
ON_A_JETSON = [
    ("1.17.8", NO_VARIABLE, "envvar", OK, "gets round a hold"),
    ("1.18.2", NO_VARIABLE, "envvar", IGNORES, "when-unprivileged=true"),
    ("1.18.2", "", "volume-mounts", OK, "from the variable"),
    ("1.19.0", "", "volume-mounts", IGNORES, "as-volume-mounts=true"),
    ("1.19.0", "", "envvar", REFUSES, "DEVICE_ID_STRATEGY=index"),  # the plugin finds no toolkit, so it says `tegra`
    ("1.19.0", MOUNTS, "volume-mounts,cdi-cri", REFUSES, "DEVICE_ID_STRATEGY=index"),
    ("1.17.8", mode("legacy"), "envvar", UNCHECKED, "mode=auto"),
]


@pytest.mark.parametrize(("host", "cases"), [("t4", ON_A_DISCRETE_GPU), ("orin", ON_A_JETSON)], ids=["t4", "orin"])
def test_finding_follows_the_toolkits_version_and_settings(make_target, host, cases):
    target = make_target(host)
    target.run_runtime().load("2.1.4", default="nvidia")
    for version, config, strategies, expected, words in cases:
        target.toolkit(version, config)
        found, text = first_finding(target, strategies)
        assert (found, words in text) == (expected, True), (version, config, strategies, text)


def test_fixes_on_the_plugins_side_work(make_target):
    for host, config, fields in (
        ("orin", "", {"id_strategy": "index"}),
        ("t4", mode("legacy") + "nvidia-container-cli.no-cgroups = true", {"pass_device_specs": True}),
    ):
        target = make_target(host)
        target.run_runtime().load("2.1.4", default="nvidia")
        target.toolkit("1.19.0", config)
        assert first_finding(target, "envvar", **fields)[0] == OK


def test_the_config_is_that_of_the_program_that_containerd_runs(target):
    """The GPU Operator's has one of its own, which a removed Operator leaves behind."""
    operator = "/usr/local/nvidia/toolkit"
    runtime = target.run_runtime()
    runtime.load("2.1.4", default="nvidia")
    assert first_finding(target, "cdi-cri")[0] == BROKEN
    target.toolkit()
    target.toolkit(folder=operator)
    target.write(f"{operator}/.config/nvidia-container-runtime/config.toml", NO_VARIABLE)
    assert first_finding(target, "envvar")[0] == OK
    runtime.load("2.1.4", default="nvidia", nvidia=f"{operator}/nvidia-container-runtime")
    assert first_finding(target, "envvar")[0] == IGNORES


def test_annotations_need_a_reader_of_their_prefix(target):
    runtime, prefix = target.run_runtime(), {"CDI_ANNOTATION_PREFIX": "nvidia.cdi.k8s.io/"}
    assert first_finding(target, "cdi-annotations", prefix)[0] == "failure cdi-off"
    runtime.load("2.1.4", default="nvidia", annotations=["nvidia.cdi.k8s.io/*"])
    target.toolkit(config='nvidia-container-runtime.modes.cdi.annotation-prefixes = ["nvidia.cdi.k8s.io/"]')
    assert first_finding(target, "cdi-annotations", prefix)[0] == REFUSES
    target.serve()
    assert first_finding(target, "cdi-annotations", prefix)[0] == OK


def test_the_running_containerd_counts_and_not_its_file(target):
    runtime = target.run_runtime()
    target.nvidia_runtime()
    found, text = first_finding(target, "envvar")
    assert found == "failure envvar-without-nvidia-runtime"
    assert "-> restart containerd" in text
    runtime.load("2.1.4", default="nvidia")
    target.write(MAIN, "version = 2")
    with answering(target, "envvar"):
        assert target.doctor().faults("runtime") == {"warning broken-at-restart", "warning default-runtime-gives-gpus"}
        target.write(MAIN, "version = [")
        result = target.doctor()
    assert "warning broken-at-restart" in result.faults("runtime") and "not valid TOML" in result.text("runtime")


def test_files_alone_are_never_ok(target, close):
    target.nvidia_runtime()
    assert "ok:" not in first_finding(target, "envvar")[1]
    runtime = target.run_runtime()
    runtime.config = {"unknown": "form"}
    assert "ok:" not in first_finding(target, "envvar")[1]
    runtime.load("2.1.4", default="nvidia")
    assert first_finding(target, "envvar")[0] == OK
    assert "ok:" not in target.doctor().text("runtime"), "no plugin says how it answers"
    close(target.root / "run/containerd/containerd.sock")
    assert "as root" in first_finding(target, "envvar")[1]


def test_containerd_without_the_switch_has_cdi_from_version_2(target):
    runtime = target.run_runtime()
    for version, expected in (("v1.6.33", "failure cdi-off"), ("v2.4.0", OK)):
        runtime.load(version, cdi=None)
        assert first_finding(target, "cdi-cri")[0] == expected


def test_crio_is_trusted_only_with_files_that_are_older_than_it(target):
    target.run_runtime("/run/crio/crio.sock")
    assert first_finding(target, "cdi-cri")[0] == OK
    target.write("/etc/crio/crio.conf.d/10-new.conf")
    assert first_finding(target, "cdi-cri")[0] == UNCHECKED


def test_a_kubelet_that_may_drop_cdi_names_is_not_ok(target):
    target.run_runtime()
    target.write("/usr/bin/kubelet", "#!/bin/sh\necho Kubernetes v1.28.9").chmod(0o755)
    assert first_finding(target, "cdi-cri")[0] == UNCHECKED
    assert first_finding(target, "cdi-annotations")[0] == OK


def test_claims_need_cdi_whatever_the_plugin_answers(target):
    target.run_runtime().load("1.7.27", cdi=False)
    with answering(target, "", kubelet_plugin="dra"):
        assert target.doctor().faults("DRA") == {"failure cdi-off"}


def test_runtime_classes_are_a_warning_only_where_gpu_pods_use_them(target):
    runtime = target.run_runtime()
    runtime.load("2.1.4", nvidia=RUNTIME)
    target.toolkit()
    target.node.kubelet.start()
    target.node.start("serve")
    target.wait_for_report('"registered": true')
    assert target.doctor().faults("runtime") == {"failure runtime-class-needed"}
    runtime.pods.append({"metadata": {"uid": "other"}, "runtime_handler": "nvidia"})
    assert target.doctor().faults("runtime") == {"warning runtime-class-needed"}
    pod = target.node.kubelet.run_pod("ml/train", target.node.kubelet.plugin().healthy)
    runtime.pods.append({"metadata": {"uid": pod.uid, "namespace": "ml", "name": "train"}})
    result = target.doctor(GPUPLUG_PROC_ROOT="/nonexistent")
    assert result.faults("runtime", "capacity") == {"failure runtime-class-needed", "failure all-gpus-taken"}
    assert "pod ml/train" in result.text("capacity")


def test_a_spec_in_the_containers_own_folder_does_not_count(target, tmp_path):
    target.run_runtime()
    target.serve(GPUPLUG_CDI_DIR=str(tmp_path))
    result = target.doctor(GPUPLUG_CDI_DIR=str(tmp_path))
    assert result.faults("CDI specs") == {"failure spec-missing"}
    assert "sound" not in result.text("CDI specs")


def test_the_plugin_knows_when_nothing_on_the_node_reads_its_answer(make_target):
    target = make_target("orin")
    settings = target.node.host.apply(Settings(host_root=str(target.root)))

    def unmet(**changes):
        view = HostView(settings)
        inventory = Discovery(target.node.host.load_library).scan(view, settings)
        return "\n".join(unmet_requirements(view, inventory, replace(settings, **changes)))

    assert unmet() == "", "a root without the kubelet's folder may be the container's own"
    (target.root / "var/lib/kubelet/pods").mkdir(parents=True)
    assert "--runtime nvidia" in unmet()
    assert unmet(device_list_strategy=("cdi-cri",)) == ""
    target.toolkit()
    assert unmet() == ""
    next(target.node.host.root.rglob("libcuda.so.1.1")).unlink()
    assert "pods get no CUDA" in unmet()
