"""Publication: a driver's ResourceSlices, or a node's status, offer the kind of device that the pod asks for."""

from collections.abc import Iterator

from msgspec.structs import replace

from deviceplugin.explain.facts import PodFacts
from deviceplugin.explain.matching import Option, match
from deviceplugin.explain.observe import known
from deviceplugin.explain.placement import reaches, why_excluded
from deviceplugin.explain.report import Finding, abridged, broken, listed, never, ok, plural, unknown, unread
from deviceplugin.explain.search import fits
from deviceplugin.model.claims import DRIVER
from deviceplugin.model.evidence import Unknown


def check(facts: PodFacts) -> Iterator[Finding]:
    yield from (_advertised(facts, resource) for resource in facts.plugin_resources)
    if facts.node and not facts.pod.ended and (faults := abridged(_faults(facts))):
        step = f"delete the pod, so that its successor gets another GPU; see `gpuplug status --node {facts.node}`"
        yield broken(*faults, next=step)
    if facts.uses_dra and isinstance(facts.snapshot.slices, Unknown):
        yield unread(facts.snapshot.slices)
    elif facts.uses_dra:
        yield from (_offered(facts, options) for options in facts.pending_requests)
        for result in facts.results:
            yield ok(f"{result.driver} {'publishes' if result.key in facts.published else 'has withdrawn'} {result}")
        if not (facts.pending_requests or facts.results):  # Without a claim to read, the driver is not known.
            drivers = ok(f"drivers with ResourceSlices: {listed(driver for driver, _ in facts.pools) or 'none'}")
            yield drivers if facts.pools or facts.node or facts.snapshot.unread else _not_published(facts, None)


def _faults(facts: PodFacts) -> Iterator[str]:
    """Of the GPUs that the pod has. One source needs the right to read GPUNodes, and the other a feature gate."""
    name = f"{facts.snapshot.namespace}/{facts.snapshot.name}"
    for gpu in (gpu for view in facts.snapshot.gpu_nodes for gpu in view.status.gpus):
        if gpu.fault and any(pod.name == name for pod in gpu.pods or ()):
            yield f"the pod's GPU {gpu.index} is unhealthy: {gpu.fault}"
    for resource in (one for status in facts.pod.statuses for one in status.allocated_resources_status):
        for device in (one for one in resource.get("resources", ()) if one.get("health") == "Unhealthy"):
            yield f"the kubelet says that {device['resourceID']} is unhealthy. {device.get('message', '')}"


def _offered(facts: PodFacts, options: list[Option]) -> Finding:
    drivers = {option.driver for option in options}
    if not (devices := [found for found in facts.reachable if drivers & {found.slice.driver, None}]):
        return _not_published(facts, options[0].driver)
    if not any(option.devices or option.errors for option in options):
        others = [found for found in facts.published.values() if not reaches(found, facts.eligible_nodes)]
        matching = (match(option, option.device_class, others) for option in options)
        if nodes := {found.node for option in matching if not option.unevaluated for found in option.devices}:
            return _elsewhere(facts, f"a device that matches {options[0].label}", nodes)
    pools = {key: facts.pools[key] for key in (found.key[:2] for found in devices)}
    counts = {key: (len(slices), slices[0].pool.resource_slice_count) for key, slices in pools.items()}
    gaps = {k: f"pool {k[1]} of {k[0]} is incomplete: {n} of {due} slices" for k, (n, due) in counts.items() if n < due}
    if gaps and all(option.device_class and not option.errors for option in options):
        # The scheduler of 1.34 may allocate from an incomplete pool. Later ones never do, and no kubelet is newer.
        is_later = not all(node.is_on_134 for node in facts.eligible_nodes.values())
        wants_all = any(option.request.allocation_mode == "All" for option in options)
        unused = gaps if is_later or wants_all or facts.is_refused else {}
        usable = [replace(one, devices=[d for d in one.devices if d.key[:2] not in unused]) for one in options]
        if fits([usable], facts.usage) is False:
            step = "read the log of the pool's driver: it has failed to write a ResourceSlice"
            return broken(*abridged(gaps.values()), next=step)
    count = sum(not found.is_placeholder for found in devices)
    summary = f"{listed(driver for driver, _ in pools)} publishes {plural(count, 'device')}"
    return ok(f"{summary} in {plural(len(pools), 'pool')}", *abridged(gaps.values()))


def _not_published(facts: PodFacts, driver: str | None) -> Finding:
    whose, ours = driver or "any driver", driver in (None, DRIVER)
    if nodes := {found.node for found in facts.published.values() if driver in (None, found.slice.driver)}:
        return _elsewhere(facts, f"a device of {whose}", nodes)
    if any(driver in (None, name) for name, _ in facts.pools):
        step = "see `gpuplug status` on the node: a GPU is published only while it is healthy and `dra` owns it"
        return never(f"the ResourceSlices of {whose} have no device", next=step if ours else "read its log", missing=1)
    start = "run `gpuplug dra` on the GPU nodes (manifests/dra.yaml)" if ours else f"install the driver {driver}"
    return never(f"there is no ResourceSlice of {whose}", next=f"{start}; if it runs, read its log", missing=1)


def _elsewhere(facts: PodFacts, what: str, names: set[str]) -> Finding:
    nodes = [node for node in known(facts.snapshot.nodes) if node.metadata.name in names]
    reasons = {node.metadata.name: why_excluded(facts.pod, node) for node in nodes}
    steps = sorted({f"{'tolerate' if why.startswith('the taint') else 'change'} {why}" for why in reasons.values()})
    return never(
        f"no node that the pod may use ({listed(facts.eligible_nodes) or 'there is none'}) has {what}",
        *abridged(f"node {name} has, but is ruled out by {why}" for name, why in reasons.items()),
        next=", or ".join([*abridged(steps), "run gpuplug on a node that the pod may use"]),
        missing=1,
    )


def _advertised(facts: PodFacts, resource: str) -> Finding:
    if isinstance(nodes := facts.snapshot.nodes, Unknown):
        return unread(nodes)
    if counts := listed(f"{count} on node {name}" for name, count in facts.advertised(resource).items()):
        return ok(f"{resource} is advertised: {counts}")
    if facts.node and facts.pod.status.reason != f"OutOf{resource}":
        return ok(f"node {facts.node} advertises no {resource} now, which does not take it from a pod that has it")
    if isinstance(facts.snapshot.classes, Unknown) and resource not in facts.pod.scheduler_message:
        return unknown(f"no node advertises {resource}, but a DeviceClass may serve it", facts.snapshot.classes.why)
    if elsewhere := {node.metadata.name for node in nodes if node.allocatable(resource)}:
        return _elsewhere(facts, resource, elsewhere)
    listing = [name for name, node in facts.eligible_nodes.items() if node.status.capacity.get(resource, "0") != "0"]
    sick = abridged(f"node {name} has some, but they are unhealthy or the plugin is down" for name in listing)
    names = sorted({name for node in facts.eligible_nodes.values() for name in node.status.allocatable})
    offered, step = [*filter(facts.advertised, names), *facts.class_for], "run `gpuplug doctor` on a GPU node"
    if others := listed(name for name in offered if name.startswith("nvidia.com/")):
        step = f"{step}, or ask for a resource that is offered: {others}"
    if resource == "nvidia.com/gpu" and any(found.slice.driver == DRIVER for found in facts.reachable):
        step = f"ask for DRA's GPUs with a claim, or {step}"
    return broken(f"no node advertises {resource}", *sick, next=step, outlook=None if sick else "never", missing=1)
