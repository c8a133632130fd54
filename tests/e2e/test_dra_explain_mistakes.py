"""Mistakes that users make, on the real scheduler. `explain` names the boundary, and its step gets the pod placed.

Each Node has a copy of the real driver's devices: five GPUs of four kinds, and four MIG instances on three more.
"""

import pytest

from tests.e2e.cluster import GATED, HERE, KUBERNETES, RESOURCE
from tests.e2e.dra import MIG_CLASS, VFIO_CLASS, attribute
from tests.e2e.mistakes_scenes import TEMPLATE, Mistake, Scene, assert_explained_and_mended, exactly, on, play
from tests.e2e.mistakes_selectors import GPU, SIZES
from tests.e2e.mistakes_stage import Stage

pytestmark = pytest.mark.cluster(GATED)

HOST, DRIVER_FLAGS = HERE / "hosts/mixed.yaml", ()
T4 = f"{GPU}.productName == 'Tesla T4'"
HAS_T4 = Scene((exactly(T4),))
XID = {"key": "gpu.nvidia.com/xid", "value": "79", "effect": "NoSchedule"}
PLUGIN = {RESOURCE: "2"}


def asking(*requests, **fields):
    return {"requests": requests, **fields}


def selector(expression, evidence, **scene):
    """The mend is the very selector that `explain` writes. Another pod has a GPU, and must not be blamed."""
    scene = Scene((exactly(expression),), rival=Scene((exactly(f"{GPU}.uuid.endsWith('4')"),)), **scene)
    return Mistake(scene, "class", "never", evidence, "such as `(.+)`", lambda text: asking(exactly(text)))


def wrong_class(name, evidence, step, **scene):
    return Mistake(
        Scene((exactly(of=name),), **scene), "class", "never", evidence, step, lambda to: asking(exactly(of=to))
    )


def too_many(evidence, *selectors, count, of="gpu.nvidia.com", **scene):
    def mend(most):
        return asking(exactly(*selectors, of=of, count=int(most)))

    scene = Scene((exactly(*selectors, of=of, count=count),), **scene)
    return Mistake(scene, "allocation", "never", evidence, r"at most (\d+)", mend)


def constraint(name, evidence, *requests, step="take that constraint out"):
    def mend(*meant):
        return {"constraints": [{"matchAttribute": one} for one in meant]}

    scene = Scene(requests or (exactly(count=2),), constraints=({"matchAttribute": name},))
    return Mistake(scene, "allocation", "never", evidence, step, mend)


def taken(evidence, **scene):
    return Mistake(Scene(**scene), "allocation", "wait", evidence, "wait for", lambda: {"rival": None})


def too_high_a_limit(evidence, **scene):
    scene = Scene(limits={RESOURCE: 9}, **scene)
    return Mistake(scene, "allocation", "never", evidence, r"at most (\d+)", lambda most: {"limits": {RESOURCE: most}})


def whole_gpus(devices):
    return [device for device in devices if attribute(device, "type") == "gpu"]


def tainted(effect):
    return lambda devices: [device | {"taints": [XID | {"effect": effect}]} for device in devices]


def on_one_counter(devices):
    consumes = [{"counterSet": "card", "counters": {"memory": {"value": "1"}}}]
    return [device | {"consumesCounters": consumes} for device in devices]


ONE_COUNTER = {
    "devices": on_one_counter,
    "published": {"sharedCounters": [{"name": "card", "counters": {"memory": {"value": "1"}}}]},
}
NO_ZONE = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "Exists"}]}]}

MISTAKES = {
    # Selectors that match nothing
    "product": selector(f"{GPU}.productName == 'H100'", "NVIDIA H100 PCIe"),
    "product-case": selector(f"{GPU}.productName.contains('a100')", "NVIDIA A100 80GB PCIe"),
    "exists": selector(f"['B200', 'H200'].exists(name, {GPU}.productName.contains(name))", "Tesla T4"),
    "optional": selector(f"{GPU}.?product.orValue('') == 'Tesla T4'", "productName is an attribute of type string"),
    "arithmetic": selector(f"{GPU}.cudaComputeCapability.major() * 10 >= 100", "9.0.0"),
    "pattern": selector(rf"{GPU}.productName.matches('^A\\d+$')", "Tesla T4"),
    "bind": selector(f"cel.bind(gpu, {GPU}, gpu.productName == 'T4')", "Tesla T4"),
    "memory": selector(f"{SIZES}.memory.isGreaterThan(quantity('100Gi'))", "80Gi"),
    "contradiction": selector(f"{T4} && {SIZES}.memory.isGreaterThan(quantity('20Gi'))", "15Gi"),
    "new-driver": selector(f"{GPU}.driverVersion.isGreaterThan(semver('999.0.0'))", "of type version"),
    "number-as-text": selector("device.attributes['resource.kubernetes.io'].numaNode == '0'", "of type int"),
    "short-address": selector("device.attributes['resource.kubernetes.io'].pciBusID == '13:00.0'", "0000:13:00.0"),
    # Selectors that fail
    "version-as-text": selector(f"{GPU}.cudaComputeCapability == '8.0'", "of type version"),
    "version-as-number": selector(f"{GPU}.cudaComputeCapability >= 8", "of type version"),
    "version-as-double": selector(f"{GPU}.cudaComputeCapability >= 7.5", "of type version"),
    "short-version": selector(f"{GPU}.cudaComputeCapability.isGreaterThan(semver('7.5'))", "three numbers"),
    "memory-attribute": selector(f"{GPU}.memory == '40Gi'", "memory is a capacity"),
    "wrong-unit": selector(f"{SIZES}.memory.isGreaterThan(quantity('20GB'))", "'20GB' is no quantity"),
    "domain": selector("device.attributes['nvidia.com'].productName == 'Tesla T4'", "gpu.nvidia.com/productName"),
    "standard-domain": selector(f"{GPU}.pciBusID == '0000:13:00.0'", "resource.kubernetes.io/pciBusID"),
    "misspelt": selector(f"{GPU}.productname == 'Tesla T4'", "no such key: productname"),
    "unheard-of": Mistake(
        Scene((exactly(f"{GPU}.index == 0"),)),
        *("class", "never", "gpu.nvidia.com/uuid", "without that selector", lambda: asking(exactly())),
    ),
    "fails-before-fallback": Mistake(
        Scene(([exactly(f"{GPU}.product == 'H100'"), exactly()],)),
        *("class", "never", "no such key: product", "such as `(.+)`", lambda text: asking([exactly(text), exactly()])),
    ),
    # Classes, claims and templates
    "class-name": wrong_class("gpu.nvidia.org", "does not exist", "ask for the class `(.+)`"),
    "vfio-off": wrong_class(VFIO_CLASS, "gpu, mig", r"PassthroughSupport=true.* has devices: ([\w.]+)"),
    "no-claim": Mistake(
        Scene(source=("resourceClaimName", None)),
        *("class", "never", "ResourceClaim mistakes/no-claim", "create it", lambda: {"source": Scene.source}),
    ),
    "no-template": Mistake(
        Scene(source=(TEMPLATE[0], None)),
        *("class", "never", "ResourceClaimTemplate mistakes/no-template", "create it", lambda: {"source": TEMPLATE}),
    ),
    "template-as-claim": Mistake(
        Scene(source=("resourceClaimName", TEMPLATE[1])),
        *("class", "never", "does not exist", "in `(.+)`", lambda key: {"source": (key, TEMPLATE[1])}),
    ),
    "claim-as-template": Mistake(
        Scene(source=(TEMPLATE[0], "ResourceClaim")),
        *("class", "never", "does not exist", "in `(.+)`", lambda key: {"source": (key, "ResourceClaim")}),
    ),
    # What can never fit
    "nine": too_many("more than 5", count=9),
    "nine-and-busy": too_many("more than 5", count=9, rival=Scene((exactly(of=MIG_CLASS),))),
    "two-of-one": too_many("more than 1", T4, count=2),
    "five-instances": too_many("more than 4", of=MIG_CLASS, count=5),
    "overlapping": too_many("more than 1", count=2, **ONE_COUNTER),
    "together": Mistake(
        Scene((exactly(count=3), exactly(count=3))),
        *("allocation", "never", "at once", "fewer devices in all", lambda: asking(exactly(count=3), exactly(count=2))),
    ),
    "unknown-constraint": constraint("gpu.nvidia.com/nvlinkDomain", "which none of them has"),
    "parent-of-gpus": constraint("gpu.nvidia.com/parentUUID", "which none of them has"),
    "constraint-domain": constraint("nvidia.com/productName", "none of them", step="put `(.+)` in the constraint"),
    "three-alike": constraint("gpu.nvidia.com/productName", "Tesla T4", exactly(count=3)),
    "three-on-a-parent": constraint("gpu.nvidia.com/parentUUID", "no node has enough", *[exactly(of=MIG_CLASS)] * 3),
    # What must wait
    "taken": taken("is allocated to claim", requests=(exactly(T4),), rival=HAS_T4),
    "all-taken": taken("is allocated to claim", rival=Scene((exactly(count=5),))),
    "one-short": taken("gpu-3", requests=(exactly(count=5),), rival=HAS_T4),
    "all-of-them": taken("gpu-3", requests=(exactly(allocationMode="All"),), rival=HAS_T4),
    "twin-taken": taken(
        "is allocated to claim",
        requests=(exactly(count=2),),
        constraints=({"matchAttribute": "gpu.nvidia.com/productName"},),
        rival=Scene((exactly(f"{GPU}.uuid.endsWith('4')"),)),
    ),
    "counter-taken": taken("shared counter card/memory", rival=HAS_T4, **ONE_COUNTER),
    "faulty": Mistake(
        Scene(devices=tainted("NoSchedule")),
        *("allocation", "wait", "xid=79:NoSchedule", "tolerate the taint", lambda: asking(exactly(tolerations=[XID]))),
    ),
    "lost": Mistake(
        Scene(devices=tainted("NoExecute")),
        *("allocation", "wait", "xid=79:NoExecute", "^mend the fault [^,]+$", lambda: {"devices": Scene.devices}),
    ),
    # Nodes and pools
    "node-taint": Mistake(
        Scene(taints=({"key": RESOURCE, "effect": "NoSchedule"},)),
        *("publication", "never", "there is none", r"tolerate the taint (\S+):(\w+)"),
        lambda key, effect: {"pod": {"tolerations": [{"key": key, "operator": "Exists", "effect": effect}]}},
    ),
    "node-selector": Mistake(
        Scene(pod=on("absent")),
        *("publication", "never", "there is none", "change the pod's nodeSelector", lambda: {"pod": {}}),
    ),
    "node-affinity": Mistake(
        Scene(pod={"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": NO_ZONE}}}),
        *("publication", "never", "there is none", "change the pod's node affinity", lambda: {"pod": {}}),
    ),
    "no-driver": Mistake(
        Scene(devices=lambda devices: None),
        *("publication", "never", "(no-driver)", "run gpuplug on a node", lambda: {"devices": Scene.devices}),
    ),
    "mig-elsewhere": Mistake(
        Scene((exactly(of=MIG_CLASS),), devices=whole_gpus),
        *(
            "publication",
            "never",
            "a device that matches",
            "change the pod's nodeSelector",
            lambda: {"pod": on("nine")},
        ),
    ),
    "incomplete": Mistake(
        Scene((exactly(allocationMode="All"),), slices_expected=2),
        *("publication", None, "1 of 2 slices", "failed to write a ResourceSlice", lambda: {"slices_expected": 1}),
    ),
    # nvidia.com/gpu, from DRA and from a device plugin
    "limit": too_high_a_limit("more than 5"),
    "limit-taken": taken("is allocated to claim", limits={RESOURCE: 5}, rival=HAS_T4),
    "plugin-limit": too_high_a_limit("has 2", allocatable=PLUGIN),
    "plugin-taken": taken("has 2", limits={RESOURCE: 1}, rival=Scene(limits=PLUGIN), allocatable=PLUGIN),
    "resource-name": Mistake(
        Scene(limits={"nvidia.com/gpus": 1}),
        *("publication", "never", "no node advertises", r"is offered: ([\w./]+)", lambda name: {"limits": {name: 1}}),
    ),
    # Asked about by another name than the pod's
    "job": too_many("more than 5", count=8, owner="Job", source=TEMPLATE),
    "deployment": selector(f"{GPU}.productName == 'A100'", "Tesla T4", owner="Deployment", source=TEMPLATE),
    "claim": too_many("more than 5", count=6, ask="claim"),
}
if KUBERNETES == "1.34":
    MISTAKES["listed-at-zero"] = Mistake(
        Scene(limits={RESOURCE: 1}, allocatable={RESOURCE: "0"}),
        *("allocation", "never", "lists it, even at 0", "ask with a claim", lambda: {"limits": None}),
    )
else:  # Later versions keep counters in a slice of their own.
    del MISTAKES["overlapping"], MISTAKES["counter-taken"]


@pytest.fixture(scope="module")
def outcomes(module_dra):
    stage = Stage(module_dra.node)
    try:
        return play(stage, MISTAKES, list(module_dra.devices().values()))
    finally:
        stage.clear()


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake(outcomes, name):
    assert_explained_and_mended(MISTAKES[name], outcomes[name])
