"""Recognises the node's distribution, and checks the settings that its values file makes."""

import os
import re
from collections.abc import Iterator

from msgspec import Struct

from csvdiscovery import Root
from deviceplugin.doctor.facts import NodeFacts
from deviceplugin.doctor.finding import Finding, ok, warning
from deviceplugin.doctor.runtime_config import may_exist
from deviceplugin.host.files import is_read_only


class Distribution(Struct, frozen=True):
    """A distribution that has a values file. Either sign identifies it."""

    name: str
    os_release: str = ""  # a pattern of a line in that file
    path: str = ""  # that only its nodes have
    kubelet_root: str = "/var/lib/kubelet"
    holds_need_runtime: bool = False  # No other program on the node can run a container from a hold's spec.

    @property
    def values_file(self) -> str:
        return f"manifests/helm/distributions/{self.name.lower()}.yaml"


DISTRIBUTIONS = (
    Distribution("Talos", os_release=r'ID="?talos"?', holds_need_runtime=True),
    Distribution("OpenShift", os_release=r"OPENSHIFT_VERSION=.+"),
    Distribution("GKE", path="/home/kubernetes/kube-env"),
    Distribution("k3s", path="/var/lib/rancher/k3s/agent"),
    Distribution("k0s", path="/var/lib/k0s/kubelet", kubelet_root="/var/lib/k0s/kubelet"),
)


def recognise(host: Root) -> Distribution | None:
    lines = (host.read("/etc/os-release") or b"").decode(errors="replace").splitlines()
    for known in DISTRIBUTIONS:
        by_name = known.os_release and any(re.fullmatch(known.os_release, line) for line in lines)
        if by_name or (known.path and may_exist(host, known.path)):
            return known
    return None


def check_distribution(facts: NodeFacts) -> Iterator[Finding]:
    if (found := recognise(facts.view.host)) is None:
        yield ok(f"none of those that have a values file: {', '.join(known.name for known in DISTRIBUTIONS)}")
        return
    misfits = list(_misfits(facts, found))
    for misfit in misfits:
        yield warning("distribution-settings", f"on {found.name}, {misfit}", f"use the values of {found.values_file}")
    if not misfits:
        yield ok(f"{found.name}, for which the chart has {found.values_file}")


def _misfits(facts: NodeFacts, distribution: Distribution) -> Iterator[str]:
    settings, runtime = facts.settings, facts.runtime
    # The pod's other containers never have the socket.
    should_have_socket = facts.in_agent_pod or facts.view.host.folder == "/"
    theirs = f"{distribution.kubelet_root}/pod-resources/kubelet.sock"
    if should_have_socket and not os.path.exists(settings.pod_resources_socket) and facts.view.host.resolve(theirs):
        yield f"the kubelet's folder is {distribution.kubelet_root}, and gpuplug looks elsewhere for its sockets"
    if runtime is None:
        return
    if facts.plugin.instance and not facts.uses_cdi and not runtime.nvidia_is_default:
        yield "NVIDIA's runtime is not the default, so without CDI an ordinary pod gets no GPU"
    static = facts.paths.specs
    if distribution.holds_need_runtime and not is_read_only(static) and not facts.is_read_by(runtime, str(static)):
        yield f"{runtime.name} does not read {settings.cdi_static_dir}, where the specs of holds go"
