"""What differs between the versions of Kubernetes and between runtimes."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from deviceplugin.doctor.dra import check_dra
from deviceplugin.dra import hardware, specs
from deviceplugin.dra.policy.publication import publication
from deviceplugin.kube.api import Api
from deviceplugin.kube.client import ApiError
from deviceplugin.kube.resources import Claims, PodClaims
from deviceplugin.model.claims import Result
from deviceplugin.model.evidence import Pod
from deviceplugin.model.status import Problem, ProblemKind, Status
from deviceplugin.settings.table import Settings
from tests.dra.test_prepare import SMALL
from tests.dra.test_preparer import FIRST, LATER
from tests.dra.test_preparer import node as node


def test_an_unregistered_driver_leaves_the_slices_for_a_while_and_then_withdraws_them():
    assert [publication(seconds) for seconds in (None, 0, 45, 60)] == ["publish", "leave", "leave", "withdraw"]


def test_the_doctor_misses_a_driver_for_which_gpus_wait(tmp_path):
    status = Status(version=1).with_problems([Problem("the GPUs stay", ProblemKind.DRA_UNAVAILABLE)])
    (finding,) = check_dra(SimpleNamespace(status=status, settings=Settings(run_dir=str(tmp_path))))
    assert (finding.code, finding.evidence) == ("dra-not-running", "the GPUs stay")


@pytest.mark.parametrize("end", [{"phase": "Failed"}, {"grace_ends": 1.0}])
def test_a_shared_claim_stays_for_a_pod_that_has_no_process_between_two_containers(node, end):
    """As under CRI-O, which runs no pause process."""
    claim = node.prepared("a", 0)
    node.allocate("a", 0, LATER)
    pods = [Pod(LATER, "ml/crashing", "Running"), Pod("other", "ml/unrelated", "Running")]
    node.api.node_pods = lambda: pods
    node.preparer.unprepare("a")
    node.cleaner.clean_if_due()
    assert node.rig.spec_file(claim).exists()
    pods[0] = replace(pods[0], **end)
    node.cleaner.clean_if_due()
    assert not node.rig.records()


def test_a_claim_that_is_reserved_for_a_group_has_the_groups_pods(idle_hopper):
    rig = idle_hopper
    claim = rig.claim("gpu-0", pods=[FIRST])
    group = {"apiGroup": "scheduling.k8s.io", "resource": "podgroups", "name": "job", "uid": "group"}
    rig.edit("resourceclaims", lambda claims: claims.items["ml", claim.name]["status"]["reservedFor"].append(group))
    name = f"ml/{claim.name}"
    pods = [
        Pod(LATER, "ml/member", "Pending", claims=(name,)),
        Pod("done", "ml/done", "Succeeded", claims=(name,)),
        Pod("other", "ml/other", "Running", claims=("ml/other",)),
    ]
    listing = SimpleNamespace(all=lambda: ({pod.uid: pod for pod in pods}, "1"))
    client = Api(str(rig.api.kubeconfig), "node").client
    assert [one.pods for one in (Claims(client, listing).get(name), *PodClaims(client).read(pods))] == [
        (FIRST, LATER)
    ] * 2


def test_the_claims_of_a_nodes_pods_are_read_once_while_they_cannot_change(idle_hopper):
    rig = idle_hopper
    ours, _ = rig.claim("gpu-0", pods=[FIRST]), rig.claim("gpu-0", node="elsewhere")
    claims, name = PodClaims(Api(str(rig.api.kubeconfig), "node").client), f"ml/{ours.name}"
    first, later = (Pod(uid, "ml/pod", "Running", claims=(name,)) for uid in (FIRST, LATER))

    def reads(*pods):
        before = len(rig.api.requests)
        assert [[claim.name for claim in claims.read(pods)] for _ in range(3)] == [[name]] * 3
        return len(rig.api.requests) - before

    assert reads(first) == 1
    assert reads(first, later) == 3  # It is not reserved for the later pod yet.
    rig.claim("gpu-1", pods=[LATER], name=ours.name, uid=ours.uid)
    assert reads(replace(first, phase="Succeeded"), later) == 1
    assert claims.read([later])[0].results[0].device == "gpu-1"


def test_a_conflict_on_the_budget_is_no_eviction(idle_hopper, monkeypatch):
    conflict = 'Operation cannot be fulfilled on poddisruptionbudgets.policy "guard": the object has been modified'
    monkeypatch.setattr(idle_hopper.api, "evict", lambda _options: (409, {"message": conflict}))
    with pytest.raises(ApiError, match="poddisruptionbudgets"):
        Api(str(idle_hopper.api.kubeconfig), "node").evict(Pod(FIRST, "ml/guarded", "Running"))


def test_a_node_on_which_no_claim_can_have_a_spec_says_so(node):
    assert specs.specs_error(node.scan) is None
    capped = replace(node.scan, settings=replace(node.settings, cdi_max_version="0.4.0"))
    assert "raise --cdi-max-version" in specs.specs_error(capped)


@pytest.mark.parametrize("create", [True, False])
def test_the_nodes_of_a_new_mig_instance_are_made_only_if_the_settings_allow(node, monkeypatch, create):
    def fresh(_seconds):
        return node.rescan()

    made = []
    monkeypatch.setattr(hardware.mig, "ensure_nodes", lambda _view, instance: made.append(instance))
    settings = replace(node.settings, create_device_nodes=create)
    node.preparer.hardware = hardware.Hardware(settings, node.nvml, SimpleNamespace(fresh=fresh))
    node.preparer.features = replace(node.preparer.features, gates=frozenset({"DynamicMIG"}))
    node.nvml.with_attributes = True
    node.rescan()
    claim = node.allocate("a", 0)
    node.claims["ml/a"] = replace(node.claims["ml/a"], results=(Result("r", "node", SMALL),))
    assert node.ask(claim) == [""]
    node.preparer.unprepare("a")
    assert len(made) == create
