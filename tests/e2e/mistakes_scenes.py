"""Plays a table of mistakes at once. Each gets a Node of its own, is explained, and is mended as its step says."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tests.e2e.cluster import wait_for
from tests.e2e.dra import DRIVER
from tests.e2e.mistakes_stage import HOSTNAME, manifest, node_object, pod_spec, refusal

TEMPLATE = "resourceClaimTemplateName", "ResourceClaimTemplate"
_MENDING_SECONDS = 30  # The scheduler's back-off is at most 10 s.


def exactly(*selectors, of=DRIVER, **fields):
    return {"deviceClassName": of, "selectors": [{"cel": {"expression": one}} for one in selectors], **fields}


@dataclass(frozen=True)
class Scene:
    """What a user applies, and the node on which it is to run."""

    requests: tuple = (exactly(),)  # a list in place of one stands for firstAvailable
    constraints: tuple = ()
    limits: dict | None = None  # in place of a claim
    source: tuple = ("resourceClaimName", "ResourceClaim")  # the pod's field, and the kind that is created for it
    pod: dict = field(default_factory=dict)
    owner: str = "Pod"
    ask: str = ""  # the kind to ask about, if it is not the owner
    rival: "Scene | None" = None  # a pod that comes first
    devices: Callable = lambda devices: devices  # changes those that the real driver publishes
    published: dict = field(default_factory=dict)  # further fields of the ResourceSlice
    slices_expected: int = 1
    taints: tuple = ()
    allocatable: dict = field(default_factory=dict)

    def cluster(self, name, devices, version):
        node = node_object(name)
        node["spec"]["taints"] = self.taints
        node["status"]["nodeInfo"] = {"kubeletVersion": version}
        for amounts in ("capacity", "allocatable"):
            node["status"][amounts] |= self.allocatable
        pool = {"name": name, "generation": 1, "resourceSliceCount": self.slices_expected}
        spec = {"driver": DRIVER, "nodeName": name, "pool": pool, "devices": self.devices(devices), **self.published}
        return [node, manifest("ResourceSlice", name, spec)]

    def workload(self, name, node):
        (key, kind), objects = self.source, []
        spec = pod_spec(node, **{key: name})
        if self.limits:
            spec["resourceClaims"], spec["containers"][0]["resources"] = [], {"limits": self.limits}
        elif kind:
            requests = [{"name": f"r{number}", **_request(one)} for number, one in enumerate(self.requests)]
            claim = {"devices": {"requests": requests, "constraints": self.constraints}}
            objects.append(manifest(kind, name, claim if kind == "ResourceClaim" else {"spec": claim}))
        spec |= self.pod | {"tolerations": [*spec["tolerations"], *self.pod.get("tolerations", ())]}
        labels = {"scene": name}
        template = {"metadata": {"labels": labels}, "spec": spec}
        specs = {
            "Pod": spec,
            "Job": {"template": template | {"spec": spec | {"restartPolicy": "Never"}}},
            "Deployment": {"selector": {"matchLabels": labels}, "template": template},
        }
        return [*objects, manifest(self.owner, name, specs[self.owner], labels=labels)]

    def rivals(self, name):
        return self.rival.workload(f"{name}-rival", name) if self.rival else []


def _request(one):
    if isinstance(one, list):
        return {"firstAvailable": [{"name": f"o{number}", **option} for number, option in enumerate(one)]}
    return {"exactly": one}


class Mistake(NamedTuple):
    scene: Scene
    boundary: str
    outlook: str | None
    evidence: str
    step: str  # a pattern, whose groups go to `mend`
    mend: Callable  # returns the fields of the scene that following the step changes


class Outcome(NamedTuple):
    explanation: dict
    was_placed: bool
    is_placed: bool


def on(node):
    return {"nodeSelector": {HOSTNAME: node}}


def play(stage, mistakes, devices):
    """The outcome of each mistake, by name."""
    version = stage.node.get("node", "node")["status"]["nodeInfo"]["kubeletVersion"]
    scenes = {name: mistake.scene for name, mistake in mistakes.items()}

    def pods():
        return {pod["metadata"]["labels"]["scene"]: pod for pod in stage.items("Pod").values()}

    def placed():
        return {name for name, pod in pods().items() if pod["spec"].get("nodeName")}

    def all_judged():
        # The scheduler does not look at a pod whose claim is missing.
        due = {name for name, scene in scenes.items() if scene.source in (Scene.source, TEMPLATE)}
        return due <= {name for name, pod in pods().items() if refusal(pod) or pod["spec"].get("nodeName")}

    for name, scene in scenes.items():
        stage.create(*scene.cluster(name, devices, version), *scene.rivals(name))
    wait_for("the rivals to be placed", lambda: len(placed()) == sum(bool(one.rival) for one in scenes.values()))
    for name, scene in scenes.items():
        stage.create(*scene.workload(name, name))
    wait_for("the scheduler to judge every pod", all_judged, pause=0.3)
    targets = (f"{scene.ask or scene.owner}/{name}" for name, scene in scenes.items())
    told, before = dict(zip(scenes, stage.explain(*targets), strict=True)), placed()

    mended = set()
    for name, mistake in mistakes.items():
        if step := re.search(mistake.step, first_broken(told[name]).get("next", "")):
            old, new = mistake.scene, replace(mistake.scene, **mistake.mend(*step.groups()))
            _change(stage, old.cluster(name, devices, version)[1:], new.cluster(name, devices, version)[1:])
            _change(stage, old.rivals(name), new.rivals(name))
            _change(stage, old.workload(name, name), new.workload(name, name))
            mended.add(name)
    with contextlib.suppress(AssertionError):  # Each mistake's own test reports it.
        wait_for("the mended pods to be placed", lambda: mended <= placed(), _MENDING_SECONDS, pause=0.3)
    after = placed()
    return {name: Outcome(told[name], name in before, name in after) for name in mistakes}


def _change(stage, old, new):
    if old != new:
        for one in reversed(old):
            stage.delete(one["kind"], one["metadata"]["name"])
        stage.create(*new)


def first_broken(explanation):
    return next((one for one in explanation["boundaries"] if one["name"] == explanation["firstBroken"]), {})


def assert_explained_and_mended(mistake, outcome):
    found = first_broken(outcome.explanation)
    assert not outcome.was_placed
    assert (found.get("name"), found.get("outlook")) == (mistake.boundary, mistake.outlook), outcome.explanation
    assert mistake.evidence in found["evidence"]
    assert re.search(mistake.step, found["next"]), found["next"]
    assert ("-rival" in found["evidence"]) == bool(mistake.scene.rival and mistake.outlook == "wait"), found["evidence"]
    assert outcome.is_placed, found["next"]
