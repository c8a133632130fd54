"""Which of a node's devices are unfit, and why."""

from collections.abc import Collection, Mapping

from msgspec import Struct

from deviceplugin.dra.policy.devices import Device
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.claims import DRIVER
from deviceplugin.model.health import HealthMemory
from deviceplugin.model.inventory import Inventory


class Unfit(Struct, frozen=True):
    why: str
    taint: str = f"{DRIVER}/unhealthy"
    value: str = ""
    spares_vfio: bool = False  # the fault does not concern a virtual machine


def unfit_atoms(
    inventory: Inventory,
    faults: Mapping[Atom, str],
    memory: HealthMemory,
    without_spec: Mapping[str, str],
    only_fabric: Collection[Atom] = (),
) -> dict[Atom, Unfit]:
    """`without_spec` says, by GPU ID or MIG UUID, why no container could be given a device.

    `only_fabric` are the GPUs whose one fault is that they have not joined their NVLink fabric.
    """
    unfit: dict[Atom, Unfit] = {}
    for gpu in (gpu for gpu in inventory.gpus if not gpu.passed_through):
        parts = {gpu.id: Atom(gpu.id)} | {i.uuid: Atom(gpu.id, i.gi, i.ci) for i in gpu.instances}
        unfit |= {where: Unfit(without_spec[key]) for key, where in parts.items() if key in without_spec}
    xids = {atom(f.atom): f.xid for history in memory.gpus.values() for f in history.faults if f.xid is not None}
    for where, why in faults.items():
        found = inventory.gpu(where.gpu)
        if found and found.fault:
            unfit[where] = Unfit(why, f"{DRIVER}/gpu-lost")
        elif where in only_fabric:
            unfit[where] = Unfit(why, spares_vfio=True)
        else:
            unfit[where] = Unfit(why, f"{DRIVER}/xid", str(xids[where])) if where in xids else Unfit(why)
    return unfit


def unfitness(device: Device, unfit: Mapping[Atom, Unfit]) -> Unfit | None:
    """Devices that share counters have one atom, so they come and go together and the counters stay true."""
    reasons = (why for where, why in unfit.items() if where.overlaps(device.atom))
    return next((why for why in reasons if not (why.spares_vfio and device.type == "vfio")), None)
