"""A whole card goes to VFIO for a claim, and comes back."""

import pytest

from deviceplugin.simulation.machine import Companion

AS_FOUND = [("nvidia", None), ("snd_hda_intel", None), ("xhci_hcd", None)]


@pytest.fixture
def node(hopper):
    """Its second card has audio, and a USB port with something plugged in."""
    with hopper.host.changing() as machine:
        machine.gpus[1].companions = [
            Companion(pci="0000:2a:00.1", kind="audio", bound_to="snd_hda_intel"),
            Companion(pci="0000:2a:00.2", kind="usb", bound_to="xhci_hcd", usb_devices=1),
        ]
    return hopper


def bindings(rig):
    card = rig.card(1)
    return [(device.bound_to, device.driver_override) for device in (card, *card.companions)]


def test_the_cards_functions_follow_its_claim_once_none_is_in_use(node):
    claim = node.claim("gpu-vfio-1")
    assert "plugged in" in node.refusal(claim)
    assert (bindings(node), node.records()) == (AS_FOUND, {})

    with node.host.changing() as machine:
        machine.gpus[1].companions[1].usb_devices = 0
    node.prepare(claim)
    assert bindings(node) == [("vfio-pci", "vfio-pci")] * 3
    node.unprepare(claim)
    assert bindings(node) == AS_FOUND


def test_gpus_that_share_an_iommu_group_go_only_together(hopper):
    with hopper.host.changing() as machine:
        machine.gpus[2].iommu_group = machine.gpus[3].iommu_group = 40
    assert "is not part of the card and is bound to nvidia" in hopper.refusal(hopper.claim("gpu-vfio-2"))
    hopper.prepare(both := hopper.claim("gpu-vfio-2", "gpu-vfio-3"))
    assert [hopper.nodes(both, name) for name in ("gpu-vfio-2", "gpu-vfio-3")] == [["/dev/vfio/40"]] * 2
