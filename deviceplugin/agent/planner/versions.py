"""What the node's kubelet or its cluster cannot use. docs/reference/versions.md has the versions."""

from collections.abc import Iterator

from deviceplugin.agent.planner.observation import Observation
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.owners import Owner
from deviceplugin.model.status import Problem
from deviceplugin.parsing.versions import kubernetes_version

_KUBELET_PASSES_CDI_SINCE = (1, 29)


def dra_unavailable(observed: Observation) -> str | None:
    """Why no pod could get a GPU that went to DRA now."""
    if isinstance(observed.offers, Unknown):
        return observed.offers.why
    reasons = [offer.not_ready for offer in observed.offers if offer.kubelet_plugin == Owner.DRA]
    if not reasons:
        return "no `gpuplug dra` is running"
    return reasons[0] if all(reasons) else None


def kubelet_problems(observed: Observation) -> Iterator[Problem]:
    """The device plugin cannot report this itself, because the kubelet never tells a plugin its version."""
    version = kubernetes_version(observed.kubelet_version)
    if version is None or version >= _KUBELET_PASSES_CDI_SINCE:
        return
    strategies = {strategy for report in observed.reports for strategy in report.list_strategies}
    if "cdi-cri" in strategies and "cdi-annotations" not in strategies:
        yield Problem(
            f"kubelet {observed.kubelet_version} drops the answers of cdi-cri unless its gate DevicePluginCDIDevices "
            "is on, so pods may start without their GPU; add cdi-annotations to DEVICE_LIST_STRATEGY"
        )
