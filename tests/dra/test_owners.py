"""The agent, the plugin and the DRA driver together."""

from deviceplugin.simulation.kubelet import wait_for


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
    rig.prepare(rig.claim("gpu-0", adminAccess=True))
    rig.assign({"id": "job", "devices": rig.gpus[:2], "ifBusy": "wait"}, unassigned="kubernetes")
    rig.publishes()
    wanted = [f"claim ml/{claim.name} is prepared", f"claim ml/{late.name} is allocated"]
    wait_for(lambda: blockers() == wanted, "both claims to block")
    rig.prepare(late)
    rig.delete(claim)
    rig.delete(late)
    wait_for(lambda: blockers() == [wanted[0], f"claim ml/{late.name} is prepared"], "the records to block")
    rig.unprepare(claim, late)
    rig.assignment("job", "bound")
