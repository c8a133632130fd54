"""The files that tell a container which devices its claim got (KEP-5304). KubeVirt finds the PCI address there.

Each request of a claim has one file. It holds the same object once for each version of the API, newest first, and a
reader takes the first that it knows: KubeVirt 1.9 and the library of Kubernetes 1.36 know only v1alpha1.
"""

import json
import re
from collections.abc import Mapping

from msgspec.structs import replace

from deviceplugin.dra.policy.devices import Device
from deviceplugin.errors import GpuplugError
from deviceplugin.model.claims import DRIVER, Claim, ClaimMetadata, Json, PreparedClaim, PreparedDevice

_VERSIONS = ("metadata.resource.k8s.io/v1beta1", "metadata.resource.k8s.io/v1alpha1")
_IN_CONTAINER = "/var/run/kubernetes.io/dra-device-attributes"
_LABEL = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
_SUBDOMAIN = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")


def with_metadata(record: PreparedClaim, claim: Claim, devices: Mapping[str, Device]) -> PreparedClaim:
    """Raises for a name that would be more than one plain folder in a path. `devices` are by pool/name."""
    # The API server checks the other names too, but an annotation can hold any text.
    if claim.pod_claim_name and not _LABEL.fullmatch(claim.pod_claim_name):
        raise GpuplugError(
            f"the claim's annotation resource.kubernetes.io/pod-claim-name is {claim.pod_claim_name!r:.80}, "
            "which cannot name an entry of a pod's resourceClaims",
            "remove the annotation",
        )
    names = [(claim.name.partition("/")[2], _SUBDOMAIN), *((device.main_request, _LABEL) for device in record.devices)]
    for name, form in names:
        if not form.fullmatch(name):
            raise GpuplugError(f"{name!r:.80} cannot name a folder for device metadata", "use a DNS name")
    attributes = {result.address: devices[result.address].attributes for result in claim.results}
    return replace(record, metadata=ClaimMetadata(claim.pod_claim_name or None, attributes))


def container_path(record: PreparedClaim, request: str) -> str:
    """A pod cannot know the generated name of a claim from a template, so that one goes by the pod's name for it."""
    if record.metadata and record.metadata.pod_claim_name:
        folder = f"resourceclaimtemplates/{record.metadata.pod_claim_name}"
    else:
        folder = f"resourceclaims/{record.name.partition('/')[2]}"
    return f"{_IN_CONTAINER}/{folder}/{request}/{DRIVER}-metadata.json"


def contents(record: PreparedClaim) -> dict[str, bytes]:
    """Each request's file. A claim that was prepared without the gate has none."""
    if (metadata := record.metadata) is None:
        return {}
    by_request: dict[str, list[PreparedDevice]] = {}
    for device in record.devices:
        by_request.setdefault(device.main_request, []).append(device)
    return {request: _stream(_body(record, metadata, devices)) for request, devices in by_request.items()}


def _body(record: PreparedClaim, metadata: ClaimMetadata, devices: list[PreparedDevice]) -> Json:
    namespace, _, name = record.name.partition("/")
    body: Json = {"metadata": {"name": name, "namespace": namespace, "uid": record.uid, "generation": 1}}
    if metadata.pod_claim_name:
        body["podClaimName"] = metadata.pod_claim_name
    listed = []
    for device in devices:
        attributes = metadata.attributes.get(f"{device.pool}/{device.name}", {})
        listed.append({"driver": DRIVER, "pool": device.pool, "name": device.name, "attributes": attributes})
    # Inside the file the name keeps its subrequest, which is the same for all the devices of a request.
    return body | {"requests": [{"name": devices[0].request, "devices": listed}]}


def _stream(body: Json) -> bytes:
    objects = ({"apiVersion": version, "kind": "DeviceMetadata", **body} for version in _VERSIONS)
    return "".join(f"{json.dumps(one)}\n" for one in objects).encode()
