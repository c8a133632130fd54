"""Publication: a driver's slices, or a node's status, offer the kind of device that the pod asks for."""

from collections.abc import Iterator

from deviceplugin.explain.case import Case, Want, allocatable
from deviceplugin.explain.core import Node
from deviceplugin.explain.report import Finding, broken, few, listed, ok, plural, unknown, unread
from deviceplugin.explain.snapshot import Unknown, known
from deviceplugin.model.claims import DRIVER
from deviceplugin.parsing.quantities import amount


def check(case: Case) -> Iterator[Finding]:
    for resource in case.counted:
        yield _advertised(case, resource)
    if not case.uses_dra:
        return
    if isinstance(case.seen.slices, Unknown):
        yield unread(case.seen.slices)
        return
    for want in case.wants:
        yield _offered(case, want)
    results = [result for _, claim in case.claims for result in claim.results]
    for result in results:
        where = f"{result.device} in pool {result.pool}"
        if case.published(result.key):
            yield ok(f"{result.driver} publishes {where}")
        else:
            yield ok(f"{result.driver} published {where} for the allocation, but does so no longer")
    if not (case.wants or results):  # with no claim to read, the driver is not known
        drivers = listed(pool.driver for pool in case.pools)
        yield ok(f"drivers with ResourceSlices: {drivers or 'none'}") if drivers or case.node else _nothing(case, None)


def _offered(case: Case, want: Want) -> Finding:
    drivers = dict.fromkeys(option.driver for option in want)
    devices = [found for found in case.reachable if found.slice.driver in drivers or None in drivers]
    if not devices:
        return _nothing(case, want[0].driver)
    used = {found.key[:2] for found in devices}
    pools = [pool for pool in case.pools if (pool.driver, pool.name) in used]
    gaps = few(
        f"pool {pool.name} of {pool.driver} is incomplete: {len(pool.slices)} of {plural(pool.promised, 'slice')}"
        for pool in pools
        if len(pool.slices) < pool.promised
    )
    # The scheduler of 1.34 allocates from an incomplete pool, unless a request is for all devices.
    served = any(
        option.request.allocation_mode != "All"
        and sum(not case.usage.obstacle(found, option.request) for found in option.devices) >= option.request.count
        for option in want
    )
    if gaps and not served and any(option.device_class for option in want):
        return broken(*gaps, next="read the log of the pool's driver: it has failed to write a ResourceSlice")
    names = listed(pool.driver for pool in pools)
    return ok(f"{names} publishes {plural(len(devices), 'device')} in {plural(len(pools), 'pool')}", *gaps)


def _nothing(case: Case, driver: str | None) -> Finding:
    pools = [pool for pool in case.pools if driver in (None, pool.driver)]
    whose = f"of {driver}" if driver else "of any driver"
    ours = driver in (None, DRIVER)
    if not pools:
        start = "run `gpuplug dra` on the GPU nodes (manifests/dra.yaml)" if ours else f"install the driver {driver}"
        return broken(f"there is no ResourceSlice {whose}", next=f"{start}; if it runs, read its log")
    if not any(pool.devices for pool in pools):
        step = "see `gpuplug status` on the node: a GPU is published only while it is healthy and `dra` owns it"
        return broken(f"the ResourceSlices {whose} have no device", next=step if ours else "read the driver's log")
    return broken(
        f"no device {whose} is on a node that the pod may use ({listed(case.nodes or ())})",
        f"there are devices in the pools {listed(pool.name for pool in pools if pool.devices)}",
        next="run the driver on those nodes, or change the pod's nodeSelector or node affinity",
    )


def _advertised(case: Case, resource: str) -> Finding:
    if isinstance(case.seen.nodes, Unknown):
        return unread(case.seen.nodes)
    nodes = list((case.nodes or {}).values())
    if offering := [node for node in nodes if allocatable(node, resource)]:
        counts = listed(f"{allocatable(node, resource)} on node {node.metadata.name}" for node in offering)
        return ok(f"{resource} is advertised: {counts}")
    if case.node and case.pod.status.reason != f"OutOf{resource}":
        return ok(f"node {case.node} advertises no {resource} now, which does not take it from a pod that has it")
    if isinstance(case.seen.classes, Unknown) and resource not in case.pod.refusal:
        return unknown(f"no node advertises {resource}, but a DeviceClass may serve it", case.seen.classes.reason)
    return _not_advertised(case, resource, nodes)


def _not_advertised(case: Case, resource: str, nodes: list[Node]) -> Finding:
    everywhere = known(case.seen.nodes)
    if elsewhere := listed(node.metadata.name for node in everywhere if allocatable(node, resource)):
        return broken(
            f"no node that the pod may use advertises {resource}; these do: {elsewhere}",
            next="change the pod's nodeSelector or node affinity, or run the device plugin on its nodes",
        )
    evidence = [f"no node advertises {resource}"]
    evidence += few(
        f"node {node.metadata.name} has {node.status.capacity[resource]}, but they are unhealthy or the plugin is down"
        for node in nodes
        if amount(node.status.capacity.get(resource, "0"))
    )
    offered = (name for node in everywhere for name in node.status.allocatable if allocatable(node, name))
    if others := listed(name for name in offered if name.startswith("nvidia.com/")):
        evidence.append(f"nodes advertise {others}")
    step = "check the resource's name, then run `gpuplug doctor` on a GPU node"
    if any(found.slice.driver == DRIVER for found in case.reachable):
        evidence.append(f"{DRIVER} publishes devices through DRA")
        step += f"; to use DRA's GPUs, ask with a claim or give a DeviceClass `extendedResourceName: {resource}`"
        step += ", which Kubernetes 1.34 heeds only where the Node does not list that name, even at 0"
    return broken(*evidence, next=step)
