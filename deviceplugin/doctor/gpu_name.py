"""Checks whether pods that ask for `nvidia.com/gpu` can get the GPUs that DRA has on this node.

That takes a DeviceClass with this `extendedResourceName`, and a Node on which the name is not the device plugin's. From
Kubernetes 1.35 it is the plugin's while the Node offers at least one. On 1.34 it is the plugin's while the Node lists
it at all, and only somebody's patch removes it from there.
"""

from collections.abc import Iterator

from msgspec import Struct

from deviceplugin.doctor.facts import NodeFacts
from deviceplugin.doctor.finding import Finding, ok, unchecked, warning
from deviceplugin.errors import GpuplugError
from deviceplugin.kubelet.checkpoint import read_checkpoint
from deviceplugin.parsing.versions import kubernetes_version

NAME = "nvidia.com/gpu"
_INTENDED_NAME = "gpuplug.dev/extended-resource-name"  # The chart's annotation, which no feature gate drops.
_PODS = f"pods that ask for {NAME}"
_ONLY_CLAIMS = 'If every pod uses claims, set the chart\'s dra.extendedResourceName=""'


class NameFacts(Struct, frozen=True, kw_only=True):
    """What decides who serves the name on one node."""

    node: str
    kubelet_version: str
    allocatable: int | None  # None if the Node does not list the name
    plugin_has_name: bool
    kubelet_has_name: bool  # It remembers a plugin's resource for five minutes after that plugin has gone.
    classes: tuple[str, ...]  # the DeviceClasses that have the name
    intended: tuple[str, ...]  # those that were applied with it


def check_gpu_name(facts: NodeFacts) -> Iterator[Finding]:
    try:
        found = _read(facts)
    except GpuplugError as error:
        fix = "apply the roles of manifests/dra.yaml" if facts.in_agent_pod else "run this in the agent's container"
        yield unchecked(f"whether {_PODS} get DRA's GPUs: {error.problem}", fix)
    else:
        yield from judge(found)


def _read(facts: NodeFacts) -> NameFacts:
    from deviceplugin.kube.api import Api
    from deviceplugin.kube.device_classes import device_classes

    api = Api(facts.settings.kubeconfig, facts.settings.own_node)
    allocatable = api.allocatable()
    classes = device_classes(api.client)
    checkpoint = read_checkpoint(facts.settings.plugin_dir)
    return NameFacts(
        node=api.node,
        kubelet_version=api.kubelet_version,
        allocatable=allocatable.get(NAME),
        plugin_has_name=any(resource.name == NAME for report in facts.reports for resource in report.resources),
        kubelet_has_name=checkpoint is not None and NAME in (checkpoint.registered or ()),
        classes=tuple(one.metadata.name for one in classes if one.spec.extended_resource_name == NAME),
        intended=tuple(one.metadata.name for one in classes if one.metadata.annotations.get(_INTENDED_NAME) == NAME),
    )


def judge(found: NameFacts) -> Iterator[Finding]:
    version = kubernetes_version(found.kubelet_version)
    if len(found.classes) > 1:
        evidence = f"the DeviceClasses {', '.join(found.classes)} all have the name {NAME}, and the scheduler uses one"
        yield warning("gpu-name-twice", evidence, "remove extendedResourceName from all but one of them")
    if found.allocatable:
        yield ok(f"{_PODS} get only the plugin's {found.allocatable} on this node; DRA's GPUs need a claim")
    elif not found.classes and found.intended:
        evidence = (
            f"{_PODS} get no GPU here: the DeviceClass {found.intended[0]} has lost its extendedResourceName, "
            "which a cluster without the gate DRAExtendedResource drops"
        )
        fix = (
            "turn that gate on, as it is from Kubernetes 1.36, and apply the manifest or chart again; "
            f"or give the GPUs to the plugin with `unassigned: kubernetes`. {_ONLY_CLAIMS}"
        )
        yield warning("gpu-name-dropped", evidence, fix)
    elif not found.classes:
        yield ok(f"no DeviceClass has the name {NAME}, so DRA's GPUs need a claim")
    elif found.allocatable == 0 and version == (1, 34):
        evidence = f"{_PODS} get no GPU here: Kubernetes 1.34 leaves that name to the plugin while the Node lists it"
        yield warning("gpu-name-listed", evidence, _how_to_unlist(found))
    elif len(found.classes) == 1:
        # The control plane can be newer than the kubelet, and have the gate by default.
        proviso = ", if the kubelet has the gate DRAExtendedResource" if version is None or version < (1, 36) else ""
        yield ok(f"{_PODS} are served through the DeviceClass {found.classes[0]}{proviso}")


def _how_to_unlist(found: NameFacts) -> str:
    if found.plugin_has_name:
        return (
            f"rename the plugin's resource, with the chart's dra.extendedResourceName={NAME} or with "
            f"GPUPLUG_RESOURCE_NAME={NAME}-plugin in its container; run this again once its pods have ended"
        )
    if found.kubelet_has_name:  # After a patch now, it would ask the plugin for the GPU of a pod, and fail that pod.
        return "run this again in five minutes, when the kubelet has forgotten the plugin's old name"
    patch = f'{{"status":{{"capacity":{{"{NAME}":null}},"allocatable":{{"{NAME}":null}}}}}}'
    return f"run `kubectl patch node {found.node} --subresource status -p '{patch}'`"
