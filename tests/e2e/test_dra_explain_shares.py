"""Mistakes that need a cluster with consumable capacity, or one without any MIG instance."""

import pytest

from tests.e2e.cluster import SHARES
from tests.e2e.dra import MIG_CLASS
from tests.e2e.lab import documents
from tests.e2e.mistakes_scenes import Mistake, Scene, assert_explained_and_mended, exactly, play
from tests.e2e.mistakes_stage import Stage, manifest

pytestmark = pytest.mark.cluster(SHARES)

WHOLE = {"name": "gpu-0", "attributes": {"type": {"string": "gpu"}}, "capacity": {"memory": {"value": "40Gi"}}}
POLICY = {"default": "40Gi", "validRange": {"min": "1Mi", "max": "40Gi", "step": "1Mi"}}
SHARED = WHOLE | {"allowMultipleAllocations": True, "capacity": {"memory": {"value": "40Gi", "requestPolicy": POLICY}}}


def share(**amounts):
    return (exactly(capacity={"requests": amounts}),)


def too_large(device):
    scene = Scene(share(memory="48Gi"), devices=lambda _: [device])
    return Mistake(
        scene, "allocation", "never", "48Gi", r"at most (\w+)", lambda most: {"requests": share(memory=most)}
    )


def used_up(requests, evidence):
    scene = Scene(requests, rival=Scene(share(memory="30Gi")))
    return Mistake(scene, "allocation", "wait", evidence, "wait for", lambda: {"rival": None})


MISTAKES = {
    "mig-off": Mistake(
        Scene((exactly(of=MIG_CLASS),)),
        *("class", "never", "type is an attribute", r"mig apply.* has devices: (\S+)"),
        lambda name: {"requests": (exactly(of=name),)},
    ),
    "shares-off": Mistake(
        Scene(share(shares="1"), devices=lambda _: [WHOLE]),
        *("allocation", "never", "no capacity shares", "take shares out", lambda: {"requests": (exactly(),)}),
    ),
    "capacity-name": Mistake(
        Scene(share(vram="8Gi")),
        *(
            "allocation",
            "never",
            "no capacity vram",
            r"ask for (\w+)",
            lambda name: {"requests": share(**{name: "8Gi"})},
        ),
    ),
    "larger-than-the-gpu": too_large(WHOLE),
    "larger-than-a-share": too_large(SHARED),
    "used-up": used_up(share(memory="16Gi"), "10Gi of 40Gi is left"),
    "all-by-default": used_up((exactly(),), "needs 40Gi"),
}


@pytest.fixture(scope="module")
def outcomes(clusters):
    stage = Stage(clusters.node(SHARES))
    try:
        classes = (one for one in documents("dra.yaml") if one["kind"] == "DeviceClass")
        stage.create(*(manifest("DeviceClass", one["metadata"]["name"], one["spec"]) for one in classes))
        return play(stage, MISTAKES, [SHARED])
    finally:
        stage.clear()


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake(outcomes, name):
    assert_explained_and_mended(MISTAKES[name], outcomes[name])
