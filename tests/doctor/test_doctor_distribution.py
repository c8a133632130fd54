"""The doctor on the files by which each distribution is known. No real one was run."""

from pathlib import Path

import pytest

from deviceplugin.doctor.distribution import DISTRIBUTIONS
from deviceplugin.host.live import LiveFile
from deviceplugin.model.report import PluginReport
from deviceplugin.state import stored

TOP = Path(__file__).resolve().parents[2]
SIGNS = {
    "Talos": ("/etc/os-release", 'NAME="Talos"\nID=talos\n'),
    "OpenShift": ("/etc/os-release", 'ID="rhel"\nOPENSHIFT_VERSION="4.19"\n'),
    "GKE": ("/home/kubernetes/kube-env", ""),
    "k3s": ("/var/lib/rancher/k3s/agent/client-ca.crt", ""),
    "k0s": ("/var/lib/k0s/kubelet/config.yaml", ""),
}
MISFIT = {"warning distribution-settings"}


@pytest.fixture
def answer_with(target):
    """Stands for a plugin with that list strategy."""
    report = LiveFile(Path(target.node.env["GPUPLUG_RUN_DIR"], "plugins/1.json"))
    yield lambda strategy: report.write(
        stored.encode(PluginReport(version=1, instance="1", list_strategies=(strategy,)))
    )
    report.remove()


def test_each_is_recognised_and_its_values_file_is_named(target, answer_with):
    assert {TOP / known.values_file for known in DISTRIBUTIONS} == set((TOP / "manifests/helm/distributions").iterdir())
    target.containerd("2.1.4", "version = 3")
    answer_with("envvar")
    target.write("/etc/os-release", "ID=debian\nID_LIKE=talos\n")
    assert target.doctor().text("distribution").startswith("ok: none of")
    for name, (path, text) in reversed(SIGNS.items()):
        target.write(path, text)
        result = target.doctor()
        assert result.faults("distribution") == MISFIT
        assert f"on {name}, " in result.text("distribution") and f"/{name.lower()}.yaml" in result.text("distribution")


def test_k0s_has_its_kubelet_elsewhere(target):
    socket = target.write("/var/lib/k0s/kubelet/pod-resources/kubelet.sock")
    assert "folder is /var/lib/k0s/kubelet" in target.doctor(POD_NAME="p").text("distribution")
    fitting = target.doctor(POD_NAME="p", GPUPLUG_POD_RESOURCES_SOCKET=str(socket))
    assert fitting.text("distribution").startswith("ok: k0s")


def test_talos_has_its_containerd_config_elsewhere_and_reads_one_folder(target, answer_with):
    answer_with("cdi-cri")
    target.write(*SIGNS["Talos"])
    target.write("/etc/cri/containerd.toml", 'version = 3\nimports = ["/etc/cri/conf.d/cri.toml"]')
    cri = '[plugins."io.containerd.cri.v1.runtime"]\ncdi_spec_dirs = ["/run/cdi"]'
    target.write("/etc/cri/conf.d/cri.toml", f"version = 3\n{cri}")
    result = target.doctor()
    assert result.faults("distribution") == MISFIT and "where the specs of holds go" in result.text("distribution")
    assert target.doctor(GPUPLUG_CDI_STATIC_DIR=str(target.node.cdi_dir)).faults("distribution", "runtime") == set()


def test_containerd_2_4_has_no_switch_for_cdi(target, answer_with):
    answer_with("cdi-cri")
    config = 'version = 3\n[plugins."io.containerd.cri.v1.runtime"]\nenable_cdi = false'
    for version, faults in (("2.3.1", {"failure cdi-off"}), ("2.4.0", set())):
        target.containerd(version, config)
        assert target.doctor().faults("runtime") == faults
