"""A pod's demand set against the cluster's supply: what all the boundaries look at."""

from collections.abc import Iterator

from msgspec import Struct

from deviceplugin.explain import requests as demand
from deviceplugin.explain import supply
from deviceplugin.explain.core import Node, Pod
from deviceplugin.explain.matching import Option, match
from deviceplugin.explain.obstacles import Usage
from deviceplugin.explain.placement import may_run_on
from deviceplugin.explain.requests import Entry
from deviceplugin.explain.resource import Claim, DeviceClass, ExactRequest
from deviceplugin.explain.snapshot import Snapshot, Unknown, known
from deviceplugin.parsing.quantities import amount

Want = tuple[Option, ...]


class Case(Struct, frozen=True, kw_only=True):
    seen: Snapshot
    pod: Pod
    claims: tuple[tuple[Entry, Claim], ...]  # those that exist and could be read
    counted: dict[str, int]  # from a device plugin
    through_dra: dict[str, str]  # counted resources that DRA serves, with their class if it is known
    nodes: dict[str, Node] | None  # where the pod may run; None if unknown, or if it is nowhere
    pools: tuple[supply.PublishedPool, ...]
    reachable: tuple[supply.Published, ...]  # from those nodes
    wants: tuple[Want, ...]  # the requests that are yet to be allocated
    usage: Usage

    @property
    def uses_dra(self) -> bool:
        return bool(demand.entries(self.pod) or self.through_dra)

    @property
    def node(self) -> str:
        return self.pod.spec.node_name

    def published(self, key: tuple[str, str, str]) -> supply.Published | None:
        pools = (pool for pool in self.pools if (pool.driver, pool.name) == key[:2])
        return next((found for pool in pools for found in pool.devices if found.key == key), None)


def allocatable(node: Node, resource: str) -> int:
    return int(amount(node.status.allocatable.get(resource, "0")))


def class_for(resource: str, seen: Snapshot) -> DeviceClass | None:
    for one in known(seen.classes):
        if resource in (one.spec.extended_resource_name, demand.CLASS_RESOURCE + one.metadata.name):
            return one
    return None


def build(seen: Snapshot, pod: Pod) -> Case:
    named = ((entry, seen.claims.get(entry.claim or "")) for entry in demand.entries(pod))
    claims = tuple((entry, claim) for entry, claim in named if isinstance(claim, Claim))
    nodes = {node.metadata.name: node for node in known(seen.nodes) if may_run_on(pod, node)} or None
    pools = supply.pools(known(seen.slices))
    reachable = tuple(found for pool in pools for found in pool.devices if nodes is None or found.reaches(nodes))
    through_dra = dict(_served_by_dra(seen, pod, nodes or {}))
    counted = {name: count for name, count in demand.counted(pod).items() if name not in through_dra}
    classes = {one.metadata.name: one for one in known(seen.classes)}
    wants = tuple(
        tuple(match(label, one, classes.get(one.device_class_name), reachable) for label, one in options)
        for options in (() if pod.ended else _open_requests(pod, claims, through_dra))
    )
    usage = Usage(pools, known(seen.other_claims))
    return Case(
        seen=seen,
        pod=pod,
        claims=claims,
        counted=counted,
        through_dra=through_dra,
        nodes=nodes,
        pools=pools,
        reachable=reachable,
        wants=wants,
        usage=usage,
    )


def _served_by_dra(seen: Snapshot, pod: Pod, nodes: dict[str, Node]) -> Iterator[tuple[str, str]]:
    """On a node whose device plugin offers the resource, the plugin serves it."""
    mapped = {mapping.resource_name for mapping in pod.status.extended_resource_claim_status.request_mappings}
    for resource in demand.counted(pod):
        device_class = class_for(resource, seen)
        no_plugin = not isinstance(seen.nodes, Unknown) and not any(allocatable(n, resource) for n in nodes.values())
        if resource.startswith(demand.CLASS_RESOURCE):
            yield resource, resource.removeprefix(demand.CLASS_RESOURCE)
        elif resource in mapped or (device_class and no_plugin and not pod.spec.node_name):
            yield resource, device_class.metadata.name if device_class else ""


def _open_requests(
    pod: Pod, claims: tuple[tuple[Entry, Claim], ...], through_dra: dict[str, str]
) -> Iterator[list[tuple[str, ExactRequest]]]:
    for claim in (claim for _, claim in claims if claim.status.allocation is None):
        for request in (request for request in claim.requests if request.options):
            names = ("/".join(filter(None, (request.name, one.name))) for one in request.options)
            yield [
                (f"request {name} of claim {claim.name}", one) for name, one in zip(names, request.options, strict=True)
            ]
    if not pod.status.extended_resource_claim_status.resource_claim_name:
        for resource, name in through_dra.items():
            yield [(resource, ExactRequest(device_class_name=name, count=demand.counted(pod)[resource]))]
