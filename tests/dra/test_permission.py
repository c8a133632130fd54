"""When a GPU that is leaving DRA may still be prepared."""

import pytest
from msgspec.structs import replace

from deviceplugin.dra.policy.preparation import NotYetError, require_permission
from deviceplugin.model.claims import Claim, PreparedClaim, PreparedDevice, Result
from deviceplugin.model.evidence import Pod
from deviceplugin.model.ledger import Holder, Ledger, OwnerRecord, Release

LEDGER = Ledger(
    version=1, epoch="epoch", sequence=2, units={"GPU-a": OwnerRecord("dra", 2), "GPU-a/gi1": OwnerRecord("dra", 2)}
)
DEVICE = PreparedDevice(name="mig", pool="node", request="r", type="mig", atom="GPU-a/gi1/ci0", uuid="MIG-1")
CLAIM = Claim("uid", "ml/c", (Result("r", "node", "mig"),), pods=("pod",))
POD = Pod("pod", "ml/pod", "Pending")
RELEASE = Release(atoms=("GPU-a/gi1",), generation="", time=0, source="dra", to="hold", holders=(Holder("pod"),))


def is_permitted(device=DEVICE, release=RELEASE, claim=CLAIM, pods=(POD,)):
    try:
        require_permission(
            PreparedClaim(uid="uid", name="ml/c", pods=("pod",), devices=(device,)),
            LEDGER,
            lambda: (release,),
            lambda _: claim,
            lambda: pods,
        )
    except NotYetError:
        return False
    return True


def test_an_awaited_pod_is_permitted_and_so_is_admin_access():
    assert is_permitted()
    assert is_permitted(replace(DEVICE, admin=True), replace(RELEASE, holders=()))


@pytest.mark.parametrize(
    "change",
    [
        {"release": replace(RELEASE, holders=(Holder("other"),))},
        {"release": replace(RELEASE, atoms=("GPU-a",))},
        {"claim": None},
        {"claim": replace(CLAIM, uid="successor")},
        {"claim": replace(CLAIM, pods=("later",))},
        {"pods": ()},
        {"pods": (replace(POD, phase="Failed"),)},
    ],
    ids=["another pod", "another unit", "deleted", "recreated", "allocated again", "pod deleted", "pod ended"],
)
def test_no_permission_unless_the_agent_waits_for_this_allocation(change):
    assert not is_permitted(**change)
