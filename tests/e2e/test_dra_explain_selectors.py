"""`explain` and the real scheduler give random selectors the same verdict. SELECTORS and SEED choose others."""

import os
import random
from collections import Counter

import msgspec
import pytest

from deviceplugin.explain import cel
from deviceplugin.explain.resource import Device
from tests.e2e.cluster import wait_for
from tests.e2e.dra import DRIVER
from tests.e2e.mistakes_selectors import DEVICES, random_selector
from tests.e2e.mistakes_stage import Stage, manifest, node_object, pod_spec, refusal

COUNT, SEED = int(os.environ.get("SELECTORS", "200")), int(os.environ.get("SEED", "0"))
BATCH = 100  # The scheduler keeps retrying the pods whose selectors fail, which slows the others down.
FAILS, CANNOT_TELL = "fails", "cannot tell"
NAME = "selectors"


@pytest.fixture
def stage(node):
    stage = Stage(node)
    yield stage
    stage.clear()


def our_verdict(selector):
    try:
        return [one["name"] for one in DEVICES if cel.selects(selector, DRIVER, msgspec.convert(one, Device))]
    except cel.EvaluationError:
        return FAILS
    except cel.UnsupportedError:
        return CANNOT_TELL


def submit(stage, name, selector):
    """Admin access to all that match shows each device's verdict, and takes none from the other claims."""
    request = {"deviceClassName": NAME, "allocationMode": "All", "adminAccess": True}
    requests = [{"name": "gpu", "exactly": request | {"selectors": [{"cel": {"expression": selector}}]}}]
    try:
        stage.create(manifest("ResourceClaim", name, {"devices": {"requests": requests}}))
    except AssertionError as error:
        assert " 422 " in str(error), error
        return False  # The API server's type check refuses it, so `explain` never meets it.
    stage.create(manifest("Pod", name, pod_spec(NAME, resourceClaimName=name)))
    return True


def schedulers_verdicts(stage, selectors):
    pool = {"name": NAME, "generation": 1, "resourceSliceCount": 1}
    published = manifest("ResourceSlice", NAME, {"driver": DRIVER, "nodeName": NAME, "pool": pool, "devices": DEVICES})
    stage.create(node_object(NAME), published, manifest("DeviceClass", NAME, {}))
    submit(stage, "first", "true")
    wait_for("the scheduler to see the devices", lambda: stage.items("Pod")["first"]["spec"].get("nodeName"))
    taken = {name: selector for name, selector in selectors.items() if submit(stage, name, selector)}

    def verdict(pod, claim):
        if pod["spec"].get("nodeName"):
            return sorted(result["device"] for result in claim["status"]["allocation"]["devices"]["results"])
        return FAILS if "CEL runtime error" in refusal(pod) else [] if "cannot allocate" in refusal(pod) else None

    def verdicts():
        pods, claims = stage.items("Pod"), stage.items("ResourceClaim")
        found = {selector: verdict(pods[name], claims[name]) for name, selector in taken.items()}
        return None not in found.values() and found

    found = wait_for("the scheduler to judge every selector", verdicts, pause=0.5)
    stage.clear()
    return found


def test_selectors_get_the_schedulers_verdict(stage):
    chance, selectors, theirs = random.Random(SEED), set(), {}
    while len(selectors) < COUNT:
        selectors.add(random_selector(chance))
    named = [(f"s{number}", selector) for number, selector in enumerate(sorted(selectors))]
    for start in range(0, COUNT, BATCH):
        theirs |= schedulers_verdicts(stage, dict(named[start : start + BATCH]))

    ours = {selector: our_verdict(selector) for selector in theirs}
    kinds = Counter(one if isinstance(one, str) else "matches" if one else "matches nothing" for one in ours.values())
    print(f"{len(theirs)} of {COUNT} selectors compared: {dict(kinds)}")
    assert {one: (ours[one], theirs[one]) for one in theirs if ours[one] not in (theirs[one], CANNOT_TELL)} == {}
    assert kinds[CANNOT_TELL] < COUNT / 10 < min(kinds[FAILS], kinds["matches"], kinds["matches nothing"])
