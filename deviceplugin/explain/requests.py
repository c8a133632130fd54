"""What a pod asks for: claims, and extended resources such as nvidia.com/gpu."""

from msgspec.structs import replace

from deviceplugin.explain.core import ClaimEntry, Container, Pod
from deviceplugin.parsing.quantities import amount

# Every DeviceClass can also be requested as an extended resource with this prefix.
CLASS_RESOURCE = "deviceclass.resource.kubernetes.io/"


def claim_entries(pod: Pod) -> tuple[ClaimEntry, ...]:
    generated = {status.name: status.claim for status in pod.status.resource_claim_statuses}
    listed = tuple(replace(one, claim=one.claim or generated.get(one.name)) for one in pod.spec.resource_claims)
    extended = pod.status.extended_resource_claim_status.resource_claim_name
    return (*listed, ClaimEntry("", extended)) if extended else listed


def limits(container: Container) -> dict[str, int]:
    counts = {name: int(amount(text)) for name, text in container.resources.limits.items()}
    return {name: count for name, count in counts.items() if count and name.startswith(("nvidia.com/", CLASS_RESOURCE))}


def extended_resources(pod: Pod) -> dict[str, int]:
    """The pod's totals, as the scheduler adds them up: later containers reuse a plain init container's devices."""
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


def containers_using(pod: Pod, entry: ClaimEntry, request: str) -> tuple[str, ...]:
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
