"""What else has to go to VFIO with a GPU.

The kernel opens an IOMMU group for a guest only while no device in it has a driver of the host. So the card's other
functions, such as its HDMI audio and its USB-C port, go along. Any other device is not ours to take, nor to give: the
group's node would also open one that somebody else has bound to VFIO.
"""

from collections.abc import Collection

from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.pci import children_of, driver_of, group_members, is_function_of, is_vfio, override_of
from deviceplugin.host.processes import command_of, openers
from deviceplugin.host.view import HostView
from deviceplugin.model.claims import PciFunction

_HARMLESS_DRIVERS = (None, "pcieport", "pci-stub")  # These start no DMA, so the kernel allows them in a guest's group.


def functions_to_take(view: HostView, pci: str, claimed: Collection[str] = ()) -> tuple[PciFunction, ...]:
    """Raises if a device of another card keeps the group from a guest. `claimed` are the GPUs that go to it too."""
    functions = []
    for member in group_members(view, pci):
        driver = driver_of(view, member)
        if member in claimed:
            continue
        if is_function_of(view, member, pci):
            if not is_vfio(driver):
                functions.append(PciFunction(member, driver, override_of(view, member)))
        elif driver not in _HARMLESS_DRIVERS and not any(is_function_of(view, member, gpu) for gpu in claimed):
            raise GpuplugError(
                f"{pci} shares its IOMMU group with {member}, which is not part of the card and is bound to {driver}",
                "unbind that device, or give the GPU a group of its own with ACS or another slot",
            )
    return tuple(functions)


def require_unused(view: HostView, proc_root: str, function: PciFunction) -> None:
    children = children_of(view, function.pci)
    # A mounted disk or a keyboard is in use without any process having it open. Device 1 of a bus is its own hub.
    if plugged := [one for one in children if one.get("DEVTYPE") == "usb_device" and one.get("DEVNUM") != "001"]:
        problem = f"the card's USB port {function.pci} has {len(plugged)} device(s) plugged in"
        raise GpuplugError(problem, "unplug them, or claim another GPU")
    nodes = [f"/dev/{child['DEVNAME']}" for child in children if "DEVNAME" in child]
    if nodes and (pids := openers(proc_root, nodes)):
        names = ", ".join(f"{pid} ({command_of(proc_root, pid)})" for pid in pids)
        problem = f"the card's function {function.pci} ({function.driver}) is kept open by {names}"
        raise GpuplugError(problem, "stop them, and try again")
