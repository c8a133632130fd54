"""A running plugin, whose pods' stored answers date from before the GPUs were renumbered."""

import json

from deviceplugin.simulation.faults import inject
from deviceplugin.simulation.kubelet import wait_for
from tests.cdi.rig import Container, names
from tests.cdi.test_cdi_sync import GPU_SPEC, VENDOR


def renumbered_under_a_pod(node, *flags):
    """Returns the pod's GPU as it is afterwards."""
    node.kubelet.start()
    plugin = node.start("serve", *flags)
    uuid = wait_for(lambda: node.kubelet.plugin().healthy)[1]
    node.kubelet.run_pod("ml/train", [uuid])
    plugin.kill()
    plugin.wait()
    with node.host.changing() as machine:
        inject(machine, "renumber", ())
    return next(card for card in machine.gpus if card.uuid == uuid)


def spec_of(node):
    return json.loads((node.cdi_dir / GPU_SPEC).read_bytes())


def test_a_gpu_whose_index_a_stored_answer_uses_is_offered_by_its_uuid(make_node):
    node, flags = make_node("pcie"), ("--device-list-strategy", "cdi-cri", "--device-id-strategy", "index")
    own = renumbered_under_a_pod(node, *flags)
    registrations = node.kubelet.registrations
    node.start("serve", *flags)
    wait_for(lambda: node.kubelet.registrations > registrations and len(node.kubelet.plugin().healthy) == 4)
    other = node.host.state.read().gpus[1]
    assert [d.name for d in node.kubelet.plugin().allocate([other.uuid]).cdi_devices] == [f"{VENDOR}/gpu={other.uuid}"]
    assert f"/dev/nvidia{own.minor}" in Container(spec_of(node), "1").nodes
    assert f"/dev/nvidia{other.minor}" in Container(spec_of(node), other.uuid).nodes


def test_a_config_that_cannot_be_served_leaves_no_stale_spec(make_node):
    node = make_node("pcie")
    own = renumbered_under_a_pod(node, "--device-list-strategy", "cdi-cri")
    done = node.run("serve", "--device-list-strategy", "cdi-cri", IMEX_CHANNEL_IDS="0", IMEX_REQUIRED="true")
    assert done.returncode and "IMEX" in done.stderr
    assert names(spec_of(node)) == [own.uuid]
    assert f"/dev/nvidia{own.minor}" in Container(spec_of(node), own.uuid).nodes
