"""Matches a pod's requests against the cluster's devices, once for all the checks."""

from collections.abc import Iterator

from msgspec.structs import replace

from deviceplugin.explain.availability import usage_by
from deviceplugin.explain.core import CLASS_RESOURCE, Pod
from deviceplugin.explain.matching import Option, match
from deviceplugin.explain.observe import Snapshot, known
from deviceplugin.explain.placement import reaches, why_excluded
from deviceplugin.explain.resource import Claim, ExactRequest, PublishedDevice, current_pools


class PodFacts:
    """What follows from the snapshot of a pod that exists. Every boundary's check reads it."""

    def __init__(self, snapshot: Snapshot, pod: Pod) -> None:
        self.snapshot = snapshot
        self.pod = pod
        self.node = pod.spec.node_name
        self.eligible_nodes = {one.metadata.name: one for one in known(snapshot.nodes) if not why_excluded(pod, one)}
        self.classes = {one.metadata.name: one for one in known(snapshot.classes)}
        self.class_for = {one.spec.extended_resource_name: name for name, one in self.classes.items()}
        self.is_refused = "cannot allocate all claims" in pod.scheduler_message

        named = {entry: snapshot.claims.get(entry.claim or "") for entry in pod.claim_entries}
        # A claim that is missing or unreadable has only its entry.
        self.claims = {entry: claim for entry, claim in named.items() if isinstance(claim, Claim)}
        self.unallocated_claims = [claim for claim in self.claims.values() if claim.status.allocation is None]
        self.results = [result for claim in self.claims.values() for result in claim.results]

        # Either DRA or a device plugin serves an extended resource.
        self._counts = pod.extended_resources
        self.dra_resources = dict(self._served_by_dra())
        self.plugin_resources = {name: count for name, count in self._counts.items() if name not in self.dra_resources}
        self.uses_dra = bool(pod.claim_entries or self.dra_resources)

        self.pools = current_pools(known(snapshot.slices))
        slices = (one for pool in self.pools.values() for one in pool)
        devices = [PublishedDevice(one, device) for one in slices for device in one.devices]
        self.published = {device.key: device for device in devices}
        self.usage = usage_by(known(snapshot.other_claims), self.pools, self.published)
        # Without a known node to go by, no device is ruled out.
        self.reachable = [one for one in devices if not known(snapshot.nodes) or reaches(one, self.eligible_nodes)]
        self.pending_requests = [] if pod.ended else [list(map(self.matched, one)) for one in self._pending() if one]
        self.options = [option for options in self.pending_requests for option in options]

    def _served_by_dra(self) -> Iterator[tuple[str, str]]:
        """Each such resource, with the name of its DeviceClass, or "" if that is unknown."""
        mapped = {m["resourceName"] for m in self.pod.status.extended_resource_claim_status.get("requestMappings", ())}
        for resource in self._counts:
            # Where a node's device plugin offers the resource, the plugin serves it.
            no_plugin = known(self.snapshot.nodes) and not self.advertised(resource)
            if resource.startswith(CLASS_RESOURCE):
                yield resource, resource.removeprefix(CLASS_RESOURCE)
            elif resource in mapped or (resource in self.class_for and no_plugin and not self.node):
                yield resource, self.class_for.get(resource, "")

    def _pending(self) -> Iterator[list[Option]]:
        """The options of each request that is yet to be allocated."""
        for claim in self.unallocated_claims:
            for request in claim.spec.devices.requests:
                yield [_option(claim, request.name, one) for one in request.options]
        if not self.pod.status.extended_resource_claim_status:
            for resource, name in self.dra_resources.items():
                yield [Option(resource, ExactRequest(device_class_name=name, count=self._counts[resource]))]

    def advertised(self, resource: str) -> dict[str, int]:
        return {name: count for name, node in self.eligible_nodes.items() if (count := node.allocatable(resource))}

    def matched(self, option: Option) -> Option:
        return match(option, self.classes.get(option.request.device_class_name), self.reachable)


def _option(claim: Claim, main: str, request: ExactRequest) -> Option:
    name = f"{main}/{request.name}" if request.name else main
    own = (replace(one, claim=claim.name) for one in claim.spec.devices.constraints)
    constraints = tuple(one for one in own if not one.requests or {main, name}.intersection(one.requests))
    return Option(f"request {name} of claim {claim.name}", request, constraints)
