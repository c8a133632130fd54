"""Publication: a driver's ResourceSlices, or a node's status, offer the kind of device that the pod asks for."""

from collections.abc import Iterator

from deviceplugin.explain.facts import PodFacts
from deviceplugin.explain.matching import Option
from deviceplugin.explain.report import Finding, abridged, broken, listed, ok, plural, unknown, unread
from deviceplugin.explain.snapshot import known
from deviceplugin.kube.resources import DeviceKey
from deviceplugin.model.claims import DRIVER
from deviceplugin.model.evidence import Unknown
from deviceplugin.parsing.quantities import amount

_CANNOT_ALLOCATE = "cannot allocate all claims"


def check(facts: PodFacts) -> Iterator[Finding]:
    for resource in facts.plugin_resources:
        yield _advertised(facts, resource)
    if not facts.uses_dra:
        return
    if isinstance(facts.snapshot.slices, Unknown):
        yield unread(facts.snapshot.slices)
        return
    for options in facts.pending_requests:
        yield _offered(facts, options)
    for result in facts.results:
        if result.key in facts.published:
            yield ok(f"{result.driver} publishes {result}")
        else:
            yield ok(f"{result.driver} published {result} for the allocation, but does so no longer")
    if not (facts.pending_requests or facts.results):  # Without a claim to read, the driver is not known.
        if facts.pools or facts.node:
            yield ok(f"drivers with ResourceSlices: {listed(pool.driver for pool in facts.pools) or 'none'}")
        else:
            yield _not_published(facts, None)


def _offered(facts: PodFacts, options: list[Option]) -> Finding:
    drivers = dict.fromkeys(option.driver for option in options)
    devices = [found for found in facts.reachable if found.slice.driver in drivers or None in drivers]
    if not devices:
        return _not_published(facts, options[0].driver)
    used = {(found.slice.driver, found.slice.pool.name) for found in devices}
    pools = [pool for pool in facts.pools if (pool.driver, pool.name) in used]
    gaps = abridged(
        f"pool {one.name} of {one.driver} is incomplete: {len(one.slices)} of {plural(one.expected_slices, 'slice')}"
        for one in pools
        if not one.is_complete
    )
    # The scheduler of 1.34 allocates from an incomplete pool, and later ones never do. So such a pool's devices count
    # only until the scheduler says that it cannot allocate.
    refused = _CANNOT_ALLOCATE in facts.pod.scheduler_message
    unused = {device.key for one in pools if refused and not one.is_complete for device in one.devices}
    served = any(_can_serve(facts, option, unused) for option in options)
    if gaps and not served and any(option.device_class for option in options):
        return broken(*gaps, next="read the log of the pool's driver: it has failed to write a ResourceSlice")
    names = listed(pool.driver for pool in pools)
    return ok(f"{names} publishes {plural(len(devices), 'device')} in {plural(len(pools), 'pool')}", *gaps)


def _can_serve(facts: PodFacts, option: Option, unused: set[DeviceKey]) -> bool:
    """Where a pool is incomplete. No version serves a request for all devices then."""
    free = facts.usage.available((one for one in option.devices if one.key not in unused), option.request)
    return option.request.allocation_mode != "All" and len(free) >= option.request.count


def _not_published(facts: PodFacts, driver: str | None) -> Finding:
    pools = [pool for pool in facts.pools if driver in (None, pool.driver)]
    whose = f"of {driver}" if driver else "of any driver"
    ours = driver in (None, DRIVER)
    if not pools:
        start = "run `gpuplug dra` on the GPU nodes (manifests/dra.yaml)" if ours else f"install the driver {driver}"
        return broken(f"there is no ResourceSlice {whose}", next=f"{start}; if it runs, read its log")
    if not any(pool.devices for pool in pools):
        step = "see `gpuplug status` on the node: a GPU is published only while it is healthy and `dra` owns it"
        return broken(f"the ResourceSlices {whose} have no device", next=step if ours else "read the driver's log")
    return broken(
        f"no device {whose} is on a node that the pod may use ({listed(facts.eligible_nodes)})",
        f"there are devices in the pools {listed(pool.name for pool in pools if pool.devices)}",
        next="run the driver on those nodes, or change the pod's nodeSelector or node affinity",
    )


def _advertised(facts: PodFacts, resource: str) -> Finding:
    if isinstance(facts.snapshot.nodes, Unknown):
        return unread(facts.snapshot.nodes)
    if offering := [node for node in facts.eligible_nodes.values() if node.allocatable(resource)]:
        counts = listed(f"{node.allocatable(resource)} on node {node.metadata.name}" for node in offering)
        return ok(f"{resource} is advertised: {counts}")
    if facts.node and facts.pod.status.reason != f"OutOf{resource}":
        return ok(f"node {facts.node} advertises no {resource} now, which does not take it from a pod that has it")
    if isinstance(facts.snapshot.classes, Unknown) and resource not in facts.pod.scheduler_message:
        return unknown(f"no node advertises {resource}, but a DeviceClass may serve it", facts.snapshot.classes.why)
    return _not_advertised(facts, resource)


def _not_advertised(facts: PodFacts, resource: str) -> Finding:
    everywhere = known(facts.snapshot.nodes)
    if elsewhere := listed(node.metadata.name for node in everywhere if node.allocatable(resource)):
        return broken(
            f"no node that the pod may use advertises {resource}; these do: {elsewhere}",
            next="change the pod's nodeSelector or node affinity, or run the device plugin on its nodes",
        )
    evidence = [f"no node advertises {resource}"]
    evidence += abridged(
        f"node {node.metadata.name} has {node.status.capacity[resource]}, but they are unhealthy or the plugin is down"
        for node in facts.eligible_nodes.values()
        if amount(node.status.capacity.get(resource, "0"))
    )
    offered = (name for node in everywhere for name in node.status.allocatable if node.allocatable(name))
    if others := listed(name for name in offered if name.startswith("nvidia.com/")):
        evidence.append(f"nodes advertise {others}")
    step = "check the resource's name, then run `gpuplug doctor` on a GPU node"
    if any(found.slice.driver == DRIVER for found in facts.reachable):
        evidence.append(f"{DRIVER} publishes devices through DRA")
        step += f"; to use DRA's GPUs, ask with a claim or give a DeviceClass `extendedResourceName: {resource}`"
        step += ", which Kubernetes 1.34 heeds only where the Node does not list that name, even at 0"
    return broken(*evidence, next=step)
