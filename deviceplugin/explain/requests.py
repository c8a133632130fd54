"""What a pod asks for: claims, and counted resources such as nvidia.com/gpu."""

from msgspec import Struct

from deviceplugin.explain.core import Container, Pod
from deviceplugin.parsing.quantities import amount

# Every DeviceClass also answers to a counted resource of this form.
CLASS_RESOURCE = "deviceclass.resource.kubernetes.io/"


class Entry(Struct, frozen=True):
    """A claim as the pod names it."""

    name: str  # in spec.resourceClaims; empty for the claim that the scheduler makes for counted resources
    claim: str | None  # None until it is made from the template
    template: str | None = None


def entries(pod: Pod) -> tuple[Entry, ...]:
    made = {status.name: status.resource_claim_name for status in pod.status.resource_claim_statuses}
    listed = tuple(
        Entry(one.name, one.resource_claim_name or made.get(one.name), one.resource_claim_template_name)
        for one in pod.spec.resource_claims
    )
    extended = pod.status.extended_resource_claim_status.resource_claim_name
    return (*listed, Entry("", extended)) if extended else listed


def limits(container: Container) -> dict[str, int]:
    counts = {name: int(amount(text)) for name, text in container.resources.limits.items()}
    return {name: count for name, count in counts.items() if count and name.startswith(("nvidia.com/", CLASS_RESOURCE))}


def counted(pod: Pod) -> dict[str, int]:
    """As the scheduler adds them up: a plain init container hands its devices on."""
    totals = {}
    for name in sorted({name for container in pod.containers for name in limits(container)}):
        lasting = peak = 0
        for container in pod.containers:
            count = limits(container).get(name, 0)
            peak = max(peak, lasting + count)
            if container in pod.spec.containers or container.restart_policy == "Always":
                lasting += count
        totals[name] = peak
    return totals


def users(pod: Pod, entry: Entry, request: str) -> tuple[str, ...]:
    """The containers that get the devices of a request."""
    main = request.partition("/")[0]
    if not entry.name:
        mappings = pod.status.extended_resource_claim_status.request_mappings
        return tuple(mapping.container_name for mapping in mappings if mapping.request_name == main)
    return tuple(
        container.name
        for container in pod.containers
        if any(used.name == entry.name and used.request in ("", main) for used in container.resources.claims)
    )
