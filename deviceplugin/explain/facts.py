"""Matches a pod's requests against the cluster's devices, once for all the checks."""

from collections.abc import Iterator

from deviceplugin.explain import requests
from deviceplugin.explain.availability import DeviceUsage
from deviceplugin.explain.core import Pod
from deviceplugin.explain.matching import Option, match
from deviceplugin.explain.placement import may_run_on
from deviceplugin.explain.pools import current_pools
from deviceplugin.explain.resource import Claim, ExactRequest
from deviceplugin.explain.snapshot import Snapshot, known
from deviceplugin.model.evidence import Unknown


class PodFacts:
    """What follows from the snapshot of a pod that exists. Every boundary's check reads it."""

    def __init__(self, snapshot: Snapshot, pod: Pod) -> None:
        self.snapshot = snapshot
        self.pod = pod
        self.node = pod.spec.node_name
        self.eligible_nodes = {node.metadata.name: node for node in known(snapshot.nodes) if may_run_on(pod, node)}

        self.entries = requests.claim_entries(pod)
        named = {entry: snapshot.claims.get(entry.claim or "") for entry in self.entries}
        # A claim that is missing or unreadable has only its entry.
        self.claims = {entry: claim for entry, claim in named.items() if isinstance(claim, Claim)}
        self.unallocated_claims = [claim for claim in self.claims.values() if claim.status.allocation is None]
        self.results = [result for claim in self.claims.values() for result in claim.results]

        # Either DRA or a device plugin serves an extended resource.
        self._counts = requests.extended_resources(pod)
        self.dra_resources = self._served_by_dra()
        self.plugin_resources = {name: count for name, count in self._counts.items() if name not in self.dra_resources}
        self.uses_dra = bool(self.entries or self.dra_resources)

        self.pools = current_pools(known(snapshot.slices))
        self.usage = DeviceUsage(self.pools, known(snapshot.other_claims))
        devices = [device for pool in self.pools for device in pool.devices]
        self.published = {device.key: device for device in devices}
        # Without a known node to go by, no device is ruled out.
        self.reachable = [one for one in devices if not self.eligible_nodes or one.reaches(self.eligible_nodes)]
        self.pending_requests = [] if pod.ended else list(self._pending_requests())

    def _served_by_dra(self) -> dict[str, str]:
        """The name of each such resource's DeviceClass, or "" if that is unknown."""
        mapped = {mapping.resource_name for mapping in self.pod.status.extended_resource_claim_status.request_mappings}
        classes, served = known(self.snapshot.classes), {}
        for resource in self._counts:
            name = next((one.metadata.name for one in classes if one.spec.extended_resource_name == resource), "")
            # Where a node's device plugin offers the resource, the plugin serves it.
            advertised = any(node.allocatable(resource) for node in self.eligible_nodes.values())
            no_plugin = not advertised and not isinstance(self.snapshot.nodes, Unknown)
            if resource.startswith(requests.CLASS_RESOURCE):
                served[resource] = resource.removeprefix(requests.CLASS_RESOURCE)
            elif resource in mapped or (name and no_plugin and not self.node):
                served[resource] = name
        return served

    def _pending_requests(self) -> Iterator[list[Option]]:
        """The options of each request that is yet to be allocated."""
        for claim in self.unallocated_claims:
            for request in claim.requests:
                if request.options:
                    yield [self._match(request.label(option, claim.name), option) for option in request.options]
        if not self.pod.status.extended_resource_claim_status.resource_claim_name:
            for resource, name in self.dra_resources.items():
                yield [self._match(resource, ExactRequest(device_class_name=name, count=self._counts[resource]))]

    def _match(self, label: str, request: ExactRequest) -> Option:
        classes = {one.metadata.name: one for one in known(self.snapshot.classes)}
        return match(label, request, classes.get(request.device_class_name), self.reachable)
