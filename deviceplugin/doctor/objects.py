"""Checks what the agent needs for the cluster's objects. It works quietly without them, so only the doctor tells."""

from collections.abc import Iterator

from deviceplugin.doctor.finding import Finding, warning
from deviceplugin.kube.api import Inspector
from deviceplugin.kube.client import Client
from deviceplugin.model.assignments import Record
from deviceplugin.model.objects import API_VERSION, GROUP

_APPLY = "`kubectl apply` this release's manifest, or `helm upgrade`; the agent notices within 5 minutes"
_KINDS = {"gpuholds": "GPUHold", "gpunodes": "GPUNode", "gpureports": "GPUReport"}
# By what is lost without them. Each is a verb and a resource, with its group and subresource.
_RIGHTS = {
    "GPUHolds": (
        *(f"{verb} gpuholds.{GROUP}" for verb in ("list", "watch", "patch", "delete")),
        f"update gpuholds.{GROUP}/status",
    ),
    "its GPUNode": tuple(f"{verb} gpunodes.{GROUP}" for verb in ("list", "watch", "create", "update")),
    "GPUReports": (
        *(f"{verb} gpureports.{GROUP}" for verb in ("list", "watch", "delete")),
        f"patch gpureports.{GROUP}/status",
    ),
    "the Node's condition": ("list nodes", "watch nodes", "patch nodes/status"),
}


class _Resource(Record, frozen=True):
    name: str


class _Discovery(Record, frozen=True):
    resources: tuple[_Resource, ...] = ()


def check_definitions(client: Client) -> Iterator[Finding]:
    """By discovery, which every account may read. A list would be forbidden before it is found missing."""
    served = {resource.name for resource in (client.find(f"apis/{API_VERSION}", _Discovery) or _Discovery()).resources}
    if missing := [kind for name, kind in _KINDS.items() if name not in served]:
        evidence = f"the cluster has no CustomResourceDefinition for {', '.join(missing)}, which --node needs"
        yield warning("crds-missing", evidence, _APPLY)


def check_object_rights(api: Inspector, account: str, *, evicts: bool) -> Iterator[Finding]:
    denied = {use: [right for right in rights if not api.is_allowed(*right.split())] for use, rights in _RIGHTS.items()}
    if evicts and not api.is_allowed("create", "events", namespace=""):
        denied["evicted pods"] = ["create events in every namespace"]
    if lines := [f"for {use}: {', '.join(rights)}" for use, rights in denied.items() if rights]:
        yield warning("rights-missing", "\n".join([f"{account} lacks rights", *lines]), _APPLY)
