"""The agent, the plugin and the DRA driver together."""

from deviceplugin.host.files import identity
from deviceplugin.simulation.kubelet import wait_for
from tests.maintenance.test_driver_swap import NEW, SWAP


def test_a_gpu_goes_from_the_plugin_to_dra_and_from_a_claim_to_a_hold(make_rig):
    rig = make_rig("a100")
    rig.kubelet.start()
    rig.start("serve")
    rig.start_driver().start_agent()
    rig.offers(*range(8))
    pod = rig.kubelet.run_pod("ml/old", [rig.gpus[0]])
    rig.assign({"id": "keep", "binding": "kubernetes", "devices": rig.gpus[2:]}, unassigned="dra")
    rig.publishes("gpu-1")
    assert pod.active
    rig.kubelet.delete_pod(pod)
    rig.publishes("gpu-0", "gpu-1")
    rig.offers(*range(2, 8))

    def blockers():
        return [blocker.message for release in rig.status().releases for blocker in release.waiting_for]

    rig.prepare(claim := rig.claim("gpu-0"))
    late = rig.claim("gpu-1", pods=["late"])
    late_pod = {
        "metadata": {"namespace": "ml", "name": "late", "uid": "late"},
        "spec": {"nodeName": "node", "resourceClaims": [{"name": "gpu", "resourceClaimName": late.name}]},
        "status": {"phase": "Pending"},
    }
    rig.api.record("pods", "ADDED", late_pod)
    rig.prepare(rig.claim("gpu-0", adminAccess=True))
    rig.assign({"id": "job", "devices": rig.gpus[:2], "ifBusy": "wait"}, unassigned="kubernetes")
    rig.publishes()
    wanted = [f"claim ml/{claim.name} is prepared", "ml/late holds it", f"claim ml/{late.name} is allocated"]
    wait_for(lambda: blockers() == wanted, "both claims to block")
    rig.prepare(late)
    rig.delete(claim)
    rig.delete(late)
    rig.api.record("pods", "DELETED", late_pod)
    wait_for(lambda: blockers() == [wanted[0], f"claim ml/{late.name} is prepared"], "the records to block")
    rig.unprepare(claim, late)
    rig.assignment("job", "bound")


def test_the_gpus_of_a_binding_to_dra_come_back_on_a_new_driver(make_rig):
    rig = make_rig("t4")
    rig.kubelet.start()
    rig.start("serve")
    rig.start_driver().start_agent()
    rig.assign({"id": "claims", "binding": "dra", "devices": rig.gpus})
    rig.publishes("gpu-0")
    before = identity(rig.registration)
    done = rig.run("maintain", "--", "sh", "-c", SWAP)
    assert done.returncode == 0, done.stderr
    wait_for(lambda: identity(rig.registration) not in (None, before), "the driver to start again")
    rig.register()  # as the kubelet does for a new socket
    wait_for(lambda: "580.65" in str(rig.devices()), "the device on the new driver")
    rig.prepare(claim := rig.claim("gpu-0"))
    assert NEW in rig.spec_file(claim).read_text()
