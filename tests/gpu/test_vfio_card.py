"""VFIO variant drivers, and the devices that share a GPU's IOMMU group."""

import errno

import pytest

from deviceplugin.errors import GpuplugError
from deviceplugin.gpu import iommu_group, vfio
from deviceplugin.gpu.pci import driver_of, override_of
from deviceplugin.gpu.vfio_driver import best_module
from deviceplugin.model.claims import PciFunction
from deviceplugin.simulation.machine import Companion
from deviceplugin.simulation.proc import SimulatedProc

GPU, AUDIO, USB = "0000:2a:00.0", "0000:2a:00.1", "0000:2a:00.2"  # the second card of h100
GRACE = "nvgrace_gpu_vfio_pci"
ALIASES = f"""\
alias pci:v000010DEd*sv*sd*bc03sc02i00* nvidia
alias pci:v000010DEd00002330sv*sd*bc*sc*i* ordinary_alias_vfio_pci
alias vfio_pci:v*d*sv*sd*bc*sc*i* vfio_pci
alias vfio_pci:v000010DEd00002342sv*sd*bc*sc*i* {GRACE}
alias vfio_pci:v000010DEd00002342sv000010DEsd00000001bc*sc*i* one_board_vfio_pci
alias vfio_pci:v000010DEd000020B0sv*sd*bc*sc*i* named_otherwise
"""


@pytest.mark.parametrize(
    ("aliases", "device", "board", "module"),
    [
        (ALIASES, "2342", "1809", GRACE),
        (ALIASES, "2342", "0001", "one_board_vfio_pci"),
        (ALIASES, "2330", "16C1", "vfio_pci"),
        (ALIASES, "20B0", "134F", "vfio_pci"),
        ("", "2342", "1809", "vfio_pci"),
    ],
)
def test_the_closest_alias_wins(aliases, device, board, module):
    assert best_module(aliases, f"pci:v000010DEd0000{device}sv000010DEsd0000{board}bc03sc02i00") == module


def with_card(make_rig, *companions, **fields):
    rig = make_rig("h100")
    with rig.host.changing() as machine:
        machine.gpus[1].companions = list(companions)
        for name, value in fields.items():
            setattr(machine.gpus[1], name, value)
    return rig


def audio(**fields):
    return Companion(**{"pci": AUDIO, "kind": "audio", "bound_to": "snd_hda_intel"} | fields)


def binding(rig, pci):
    return driver_of(rig.view(), pci), override_of(rig.view(), pci)


def test_a_variant_takes_only_its_own_model_and_gives_it_back(make_rig):
    rig = with_card(make_rig, audio(), name="NVIDIA GH200 480GB", vfio_variant=GRACE)
    view, other = rig.view(), rig.card(0).pci
    vfio.bind(view, GPU)
    vfio.bind(view, other)
    vfio.bind_function(view, PciFunction(AUDIO))
    assert [driver_of(view, pci) for pci in (GPU, other, AUDIO)] == [GRACE, "vfio-pci", "vfio-pci"]
    assert vfio.nodes(view, GPU, iommufd=False, api_device=False) == ("/dev/vfio/21",)
    vfio.restore(view, GPU)
    assert binding(rig, GPU) == ("nvidia", "")


def test_a_variant_that_is_not_loaded_is_named_and_not_replaced(make_rig):
    rig = with_card(make_rig, name="NVIDIA GH200 480GB", vfio_variant=GRACE)
    with rig.host.changing() as machine:
        machine.unloaded_drivers = [GRACE]
    with pytest.raises(GpuplugError, match=f"{GPU} needs it in place of vfio-pci; run `modprobe {GRACE}`"):
        vfio.check(rig.view(), rig.scan().gpus[1])


def test_only_the_cards_own_functions_in_its_group_are_taken(make_rig):
    rig = with_card(
        make_rig,
        audio(),
        Companion(pci=USB, kind="usb", bound_to="xhci_hcd", own_group=True),
        Companion(pci="0000:2a:00.3", kind="usb", bound_to="vfio-pci"),
        Companion(pci="0000:29:01.0", kind="bridge", bound_to="pcieport"),
        Companion(pci="0000:2b:00.0", kind="network", bound_to="pci-stub"),
        Companion(pci="0000:2b:00.1", kind="network"),
    )
    assert iommu_group.functions_to_take(rig.view(), GPU) == (PciFunction(AUDIO, "snd_hda_intel"),)


@pytest.mark.parametrize(
    "stranger",
    [
        audio(pci="0000:2b:00.1"),
        Companion(pci=AUDIO, kind="network", bound_to="mlx5_core"),
        audio(pci="0000:2b:00.1", bound_to="vfio-pci"),
    ],
    ids=["another slot", "another vendor", "somebody else's guest"],
)
def test_a_stranger_in_the_group_is_named(make_rig, stranger):
    rig = with_card(make_rig, stranger)
    with pytest.raises(GpuplugError, match=f"with {stranger.pci}, which is not part of the card and is bound to"):
        iommu_group.functions_to_take(rig.view(), GPU)


def test_another_gpu_is_never_a_function_even_in_the_same_slot(make_rig):
    rig = with_card(make_rig)
    with rig.host.changing() as machine:
        machine.gpus[2].pci, machine.gpus[2].iommu_group = AUDIO, 21
    with pytest.raises(GpuplugError, match="not part of the card and is bound to nvidia"):
        iommu_group.functions_to_take(rig.view(), GPU)
    assert iommu_group.functions_to_take(rig.view(), GPU, [GPU, AUDIO]) == ()


@pytest.mark.parametrize(("driver", "override"), [("snd_hda_intel", None), ("pci-stub", "pci-stub"), (None, None)])
def test_a_function_goes_back_as_it_was(make_rig, driver, override):
    """From VFIO, from a bind that has failed, and from where it is already."""
    rig = with_card(make_rig, audio(bound_to=driver, driver_override=override))
    with rig.host.changing() as machine:  # The simulation has a driver for as long as a device is bound to it.
        machine.gpus[0].companions = [audio(pci="0000:18:00.1", bound_to="pci-stub")]
    view = rig.view()
    (function,) = iommu_group.functions_to_take(view, GPU)
    vfio.bind_function(view, function)
    assert binding(rig, AUDIO) == ("vfio-pci", "vfio-pci")
    for _ in range(2):
        vfio.restore_function(view, function)
        assert binding(rig, AUDIO) == (driver, override or "")
    rig.inject("fail", "vfio-pci/bind", str(errno.EINVAL))
    with pytest.raises(GpuplugError, match=f"cannot bind {AUDIO} to vfio-pci"):
        vfio.bind_function(view, function)
    vfio.restore_function(view, function)
    assert binding(rig, AUDIO) == (driver, override or "")


def test_a_function_that_cannot_go_back_does_not_block_the_undo(make_rig, caplog):
    """Its driver was unloaded, somebody else has bound it, or it is gone."""
    rig, function = with_card(make_rig, audio()), PciFunction(AUDIO, "snd_hda_intel")
    vfio.bind_function(rig.view(), function)
    with rig.host.changing() as machine:
        machine.unloaded_drivers = ["snd_hda_intel"]
    vfio.restore_function(rig.view(), function)
    assert binding(rig, AUDIO) == (None, "")
    assert "until snd_hda_intel is loaded again" in caplog.text
    with rig.host.changing() as machine:
        machine.gpus[1].companions = [audio(bound_to="pci-stub")]
    vfio.restore_function(rig.view(), function)
    assert binding(rig, AUDIO) == ("pci-stub", "")
    with rig.host.changing() as machine:
        machine.unloaded_drivers, machine.gpus[1].condition = [], "gone"
    vfio.restore_function(rig.view(), function)


def test_a_function_in_use_is_named(make_rig, tmp_path):
    rig = with_card(make_rig, audio(), Companion(pci=USB, kind="usb", bound_to="xhci_hcd"))
    proc = SimulatedProc(tmp_path / "proc")
    sound, port = iommu_group.functions_to_take(rig.view(), GPU)
    pid = proc.spawn("pipewire")
    (proc.root / f"{pid}/fd/3").symlink_to("/dev/snd/controlC0")  # another card's
    for function in (sound, port):
        iommu_group.require_unused(rig.view(), str(proc.root), function)

    (proc.root / f"{pid}/fd/4").symlink_to("/dev/snd/controlC1")
    with pytest.raises(GpuplugError, match=rf"{AUDIO} \(snd_hda_intel\) is kept open by {pid} \(pipewire\)"):
        iommu_group.require_unused(rig.view(), str(proc.root), sound)
    with rig.host.changing() as machine:
        machine.gpus[1].companions[1].usb_devices = 2
    with pytest.raises(GpuplugError, match=rf"{USB} has 2 device\(s\) plugged in; unplug them"):
        iommu_group.require_unused(rig.view(), str(proc.root), port)
