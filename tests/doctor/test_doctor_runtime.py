import os

import pytest

from deviceplugin.model.report import PluginReport
from deviceplugin.settings.table import Settings
from deviceplugin.state.reports import ReportFile

CRI = 'plugins."io.containerd.grpc.v1.cri"'
CRI_3 = "plugins.'io.containerd.cri.v1.runtime'"
MAIN, DROP_IN = "/etc/containerd/config.toml", "/etc/containerd/conf.d/99-nvidia.toml"
IMPORTS = 'imports = ["/etc/containerd/conf.d/*.toml"]\n'
CDI_ON = f"[{CRI}]\nenable_cdi = true\n"
DOCKERS = 'disabled_plugins = ["cri"]'
K3S = "/var/lib/rancher/k3s/agent/etc/containerd/config.toml"
LEAKS = "warning default-runtime-gives-gpus"


def nvidia(table=CRI, default="nvidia", options=""):
    return f"""
[{table}.containerd]
default_runtime_name = "{default}"
[{table}.containerd.runtimes.nvidia.options]
BinaryName = "/usr/bin/nvidia-container-runtime"
{options}
"""


@pytest.fixture
def examine(target):
    """The runtime step, for these files and a plugin that answers with these strategies."""
    report = ReportFile(Settings(run_dir=target.node.env["GPUPLUG_RUN_DIR"]), "a")

    def examine(strategies, files=None):
        report.write(PluginReport(version=1, instance="a", list_strategies=tuple(strategies.split(","))))
        target.toolkit("1.17.8")
        for path, text in (files or {}).items():
            target.write(path, text)
        result = target.doctor()
        return result.faults("runtime"), result.text("runtime")

    yield examine
    report.close()


@pytest.mark.parametrize(
    ("version", "strategies", "files", "faults", "words"),
    [
        ("1.7.27", "cdi-cri", {MAIN: f"version = 2\n{CDI_ON}"}, set(), "CDI on"),
        ("1.7.27", "envvar,cdi-cri", {MAIN: "version = 2"}, {"failure cdi-off"}, f"[{CRI}] in {MAIN}"),
        ("1.7.1", "cdi-cri", {MAIN: CDI_ON}, {"failure cdi-off"}, "upgrade"),
        ("1.7.1", "cdi-annotations", {MAIN: CDI_ON}, set(), "CDI on"),
        ("1.6.33", "cdi-annotations", {MAIN: CDI_ON}, {"failure cdi-off"}, "upgrade"),
        ("2.1.4", "cdi-cri", {}, set(), "CDI on"),
        ("2.1.4", "cdi-cri", {MAIN: f"version = 2\n[{CRI}]\nenable_cdi = false"}, {"failure cdi-off"}, CRI),
        ("2.1.4", "cdi-cri", {MAIN: f"version = 3\n[{CRI_3}]\nenable_cdi = false"}, {"failure cdi-off"}, "v1.runtime"),
        ("2.1.4", "cdi-cri", {MAIN: f"[{CRI}]\ncdi_spec_dirs = ['/etc/cdi']"}, {"failure cdi-off"}, "cdi_spec_dirs"),
        ("2.1.4", "envvar", {MAIN: "version = 3"}, {"failure envvar-without-nvidia-runtime"}, "cdi-cri"),
        ("1.7.27", "envvar", {MAIN: nvidia(default="runc")}, {"failure runtime-class-needed"}, "Name: nvidia"),
        ("1.7.27", "envvar,cdi-cri", {MAIN: IMPORTS, DROP_IN: nvidia()}, {LEAKS}, "is the default"),
        ("2.1.4", "envvar", {MAIN: f"version = 3\n{IMPORTS}", DROP_IN: nvidia(CRI_3)}, {LEAKS}, "is the default"),
        ("2.1.4", "envvar", {MAIN: "", DROP_IN: nvidia()}, {"failure envvar-without-nvidia-runtime"}, "has none"),
        ("1.7.27", "cdi-cri", {MAIN: IMPORTS + CDI_ON, DROP_IN: nvidia(default="runc")}, {"failure cdi-off"}, DROP_IN),
        ("2.1.4", "envvar", {MAIN: IMPORTS + nvidia(), DROP_IN: CDI_ON}, {LEAKS}, "is the default"),
        ("1.7.27", "cdi-cri", {MAIN: 'imports = ["./config.toml", "a.toml"]\n' + CDI_ON}, set(), "CDI on"),
        ("1.7.27", "cdi-cri", {MAIN: DOCKERS}, set(), "unchecked: /etc/containerd/config.toml disables CRI"),
        ("1.7.27", "cdi-cri", {"/run/cri-dockerd.sock": ""}, set(), "unchecked: cri-dockerd"),
        ("1.7.27", "cdi-cri", {MAIN: "[plugins"}, set(), "not valid TOML"),
        ("2.1.4", "cdi-cri", {MAIN: f"imports = 1\n[{CRI}]\ncdi_spec_dirs = 1\ncontainerd = 1"}, set(), "CDI on"),
        (None, "cdi-cri", {MAIN: "version = 2"}, set(), "version is unknown"),
        (None, "cdi-cri", {}, set(), "--host-root"),
    ],
)
def test_containerd(target, examine, version, strategies, files, faults, words):
    """The finding follows containerd's version, its imports and the plugin's strategy."""
    if version:
        target.containerd(version)
    found, text = examine(strategies, files)
    assert found == faults
    assert words in text


@pytest.mark.parametrize(
    ("program", "files", "edit"),
    [
        ("/var/lib/rancher/k3s/data/current/bin/containerd", [K3S], "the template of"),
        ("/var/lib/rancher/rke2/bin/containerd", [K3S.replace("k3s", "rke2")], "the template of"),
        ("/var/lib/k0s/bin/containerd", ["/etc/k0s/containerd.toml", "/run/k0s/containerd-cri.toml"], "containerd.d"),
        ("/snap/microk8s/current/bin/containerd", ["/var/snap/microk8s/current/args/containerd.toml"], "-template"),
    ],
)
def test_distributions(target, examine, program, files, edit):
    """A distribution's containerd counts, not Docker's beside it, and the fix names the file that lasts."""
    target.containerd("2.1.4", DOCKERS)
    target.containerd("1.7.27-k3s1", program=program)
    found, text = examine("cdi-cri", {files[0]: f"version = 2\nimports = {files[1:]}"})
    assert found == {"failure cdi-off"}
    assert edit in text
    assert examine("cdi-cri", {files[-1]: CDI_ON})[0] == set()


def test_leftovers_of_another_distribution(target, examine):
    """The containerd that runs counts before the config of one that was removed."""
    target.containerd("2.1.4", "version = 3")
    files = {K3S: f"[{CRI}]\nenable_cdi = false", "/run/containerd/containerd.sock": ""}
    assert examine("cdi-cri", files)[0] == set()
    assert examine("cdi-cri", {"/run/k3s/containerd/containerd.sock": ""})[0] == {"failure cdi-off"}


def test_closed_k3s_folder(target, examine, close):
    """A user who may not look into k3s's folder gets no finding about another containerd."""
    target.containerd("1.7.27", "version = 2")
    close(target.root / "var/lib/rancher/k3s/agent")
    found, text = examine("cdi-cri")
    assert found == set()
    assert "as root" in text


def test_crio(examine):
    """CRI-O always has CDI, and reads the variable through NVIDIA's runtime or its OCI hook."""
    assert examine("cdi-cri", {"/run/crio/crio.sock": "", MAIN: DOCKERS})[0] == set()
    assert examine("envvar")[0] == {"failure envvar-without-nvidia-runtime"}
    handler = '[crio.runtime.runtimes.nvidia]\nruntime_path = "/usr/bin/nvidia-container-runtime"'
    files = {
        "/etc/crio/crio.conf.d/10-crio.conf": '[crio.runtime]\ncgroup_manager = "cgroupfs"\ndefault_runtime = "crun"',
        "/etc/crio/crio.conf.d/99-nvidia.toml": handler,
    }
    assert examine("envvar", files)[0] == {"failure runtime-class-needed"}
    default = {"/etc/crio/crio.conf.d/99-nvidia.toml": f'[crio.runtime]\ndefault_runtime = "nvidia"\n{handler}'}
    assert examine("envvar", default)[0] == {LEAKS}
    hook = {"/etc/crio/crio.conf.d/99-nvidia.toml": "", "/usr/share/containers/oci/hooks.d/oci-nvidia-hook.json": "{}"}
    assert examine("envvar", hook)[0] == {LEAKS}


def test_locked_down_default_runtime(examine):
    """A default runtime that ignores the variable in unprivileged containers gives no GPU away."""
    locked = (
        "accept-nvidia-visible-devices-envvar-when-unprivileged = false\n"
        "accept-nvidia-visible-devices-as-volume-mounts = true"
    )
    assert examine("volume-mounts", {MAIN: nvidia(), "/etc/nvidia-container-runtime/config.toml": locked})[0] == set()


def test_daemon_reload(target, examine):
    """With systemd cgroups, pods keep their GPU only through CDI and /dev/char links."""
    target.containerd("2.1.4", nvidia(options="SystemdCgroup = true"))
    for strategy, words in (("envvar", "not told of the nodes"), ("cdi-cri", "/dev/char")):
        found, text = examine(strategy)
        assert found == {LEAKS, "warning lost-at-daemon-reload"}
        assert words in text
    dev = target.node.host.root / "dev"
    number = (dev / "nvidiactl").stat().st_rdev
    (dev / "char").mkdir()
    (dev / f"char/{os.major(number)}:{os.minor(number)}").symlink_to("../nvidiactl")
    assert examine("cdi-cri")[0] == {LEAKS}


def test_strategy_unknown(target):
    """The default strategy is not held against a plugin that has not said which one it uses."""
    target.containerd("2.1.4")
    assert target.doctor().text("runtime").startswith("unchecked: no plugin says")
