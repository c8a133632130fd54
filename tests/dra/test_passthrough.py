"""A whole card goes to VFIO for a claim, and comes back."""

import contextlib
import errno

import pynvml
import pytest
from msgspec.structs import replace

from deviceplugin.errors import GpuplugError
from deviceplugin.gpu import sysfs
from deviceplugin.model.claims import Result
from deviceplugin.simulation.machine import Companion
from tests.dra.test_preparer import Inside

AS_FOUND = [("nvidia", None), ("snd_hda_intel", None), ("xhci_hcd", None)]


class Passthrough(Inside):
    """No scanner thread is there to close NVML on request, so it is closed after each scan."""

    def __init__(self, rig):
        super().__init__(rig)
        self.nvml.with_attributes = True
        self._scanner.fresh = lambda _seconds: self.rescan()
        self.rescan()

    def rescan(self):
        scan = super().rescan()
        self.nvml.close()
        return scan

    def vfio_claim(self, uid, *positions):
        claim, name = self.allocate(uid, 0), f"ml/{uid}"
        results = tuple(Result("r", "node", f"gpu-vfio-{position}") for position in positions)
        self.claims[name] = replace(self.claims[name], results=results)
        return claim


@pytest.fixture
def node(idle_hopper, monkeypatch):
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setitem(idle_hopper.env, "FEATURE_GATES", "PassthroughSupport")
    return Passthrough(idle_hopper)


def bindings(rig):
    card = rig.card(1)
    return [(device.bound_to, device.driver_override) for device in (card, *card.companions)]


def test_the_cards_functions_follow_its_claim_once_none_is_in_use(node):
    rig, claim = node.rig, node.vfio_claim("a", 1)
    with rig.host.changing() as machine:
        machine.gpus[1].companions = [
            Companion(pci="0000:2a:00.1", kind="audio", bound_to="snd_hda_intel"),
            Companion(pci="0000:2a:00.2", kind="usb", bound_to="xhci_hcd", usb_devices=1),
        ]
    assert "plugged in" in node.ask(claim)[0]
    assert (bindings(rig), rig.records()) == (AS_FOUND, {})

    with rig.host.changing() as machine:
        machine.gpus[1].companions[1].usb_devices = 0
    assert node.ask(claim) == [""]
    assert bindings(rig) == [("vfio-pci", "vfio-pci")] * 3
    node.preparer.unprepare("a")
    assert bindings(rig) == AS_FOUND


def test_gpus_that_share_an_iommu_group_go_only_together(node):
    with node.rig.host.changing() as machine:
        machine.gpus[2].iommu_group = machine.gpus[3].iommu_group = 40
    assert "is not part of the card and is bound to nvidia" in node.ask(node.vfio_claim("one", 2))[0]
    both = node.vfio_claim("both", 2, 3)
    assert node.ask(both) == [""]
    assert [node.rig.nodes(both, name) for name in ("gpu-vfio-2", "gpu-vfio-3")] == [["/dev/vfio/40"]] * 2
    node.preparer.unprepare("both")
    assert [node.rig.card(position).bound_to for position in (2, 3)] == ["nvidia"] * 2


@pytest.mark.parametrize("writes", range(22))  # Prepare and Unprepare make 21 in all
def test_the_next_driver_gives_the_card_back_after_a_stop_at_any_write(node, monkeypatch, writes):
    rig, left, write = node.rig, iter(range(writes)), sysfs.write
    with rig.host.changing() as machine:
        machine.gpus[1].companions = [
            Companion(pci="0000:2a:00.1", kind="audio", bound_to="snd_hda_intel"),
            Companion(pci="0000:2a:00.2", kind="usb", bound_to="xhci_hcd"),
        ]

    def until_stopped(*arguments):
        if next(left, None) is None:
            raise OSError(errno.EIO, "stopped")
        write(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(sysfs, "write", until_stopped)
        node.ask(node.vfio_claim("a", 1))
        with contextlib.suppress(GpuplugError):
            node.preparer.unprepare("a")
    assert rig.records() or bindings(rig) == AS_FOUND
    Passthrough(rig).preparer.unprepare("a")
    assert (bindings(rig), rig.records()) == (AS_FOUND, {})
