"""Which of a node's devices no new claim should get, and why."""

from collections.abc import Collection, Mapping

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.health.policy import reasons
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.claims import DRIVER, DeviceType
from deviceplugin.model.health import HealthMemory
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.owners import Owners
from deviceplugin.settings.table import Settings

_FALLEN_OFF_THE_BUS = 79
_MIG_ON_FABRIC = "MIG mode is on, and a fabric GPU is given whole; turn it off"


class Taint(Struct, frozen=True):
    """Where the cluster has no device taints, a tainted device is left out instead."""

    reason: str
    key: str = f"{DRIVER}/unhealthy"
    value: str = ""
    effect: str = "NoSchedule"
    spares_vfio: bool = False  # the fault does not concern a virtual machine


Taints = dict[Atom, Taint]


def fault_taints(inventory: Inventory, settings: Settings, faults: Mapping[Atom, str], health: HealthMemory) -> Taints:
    """The taints of the faults in the GPU snapshot."""
    besides_nvlink = reasons(health, inventory, replace(settings, check_nvlink_fabric=False))
    remembered = [fault for history in health.gpus.values() for fault in history.faults if fault.xid is not None]
    xids = {atom(fault.atom): fault.xid for fault in remembered}
    # Other Xids follow that of a lost GPU, and must not hide it.
    xids |= {atom(fault.atom): fault.xid for fault in remembered if fault.xid == _FALLEN_OFF_THE_BUS}
    taints = {}
    for where, reason in faults.items():
        gpu = inventory.gpu(where.gpu)
        # A driver that hangs or does not start is no reason to evict: the pods may still be working.
        is_lost = (gpu and gpu.lost) or xids.get(where) == _FALLEN_OFF_THE_BUS
        effect = settings.lost_gpu_taint if is_lost else "NoSchedule"
        if gpu and gpu.fault:
            taints[where] = Taint(reason, f"{DRIVER}/gpu-lost", effect=effect)
        elif where not in besides_nvlink:  # a GPU on VFIO joins its NVLink fabric in the virtual machine
            taints[where] = Taint(reason, spares_vfio=True)
        elif where in xids:
            taints[where] = Taint(reason, f"{DRIVER}/xid", str(xids[where]), effect)
        else:
            taints[where] = Taint(reason)
    return taints


def setup_taints(inventory: Inventory, without_spec: Mapping[str, str], fabric_gpus: frozenset[str]) -> Taints:
    """The taints of devices that work, but cannot go to a container. `without_spec` is by GPU ID or MIG UUID."""
    taints: Taints = {}
    for gpu in inventory.gpus:
        if not gpu.passed_through:
            parts = {gpu.id: Atom(gpu.id)} | {i.uuid: Atom(gpu.id, i.gi, i.ci) for i in gpu.instances}
            taints |= {where: Taint(without_spec[key]) for key, where in parts.items() if key in without_spec}
        if gpu.mig_enabled and gpu.id in fabric_gpus:
            taints[Atom(gpu.id)] = Taint(_MIG_ON_FABRIC)
    return taints


def taint_of(device: Atom, kind: DeviceType, taints: Taints) -> Taint | None:
    """Devices that share counters have one atom, so they come and go together and the counters stay true."""
    overlapping = (taint for where, taint in taints.items() if where.overlaps(device))
    relevant = (taint for taint in overlapping if not (taint.spares_vfio and kind == "vfio"))
    return max(relevant, key=lambda taint: taint.effect == "NoExecute", default=None)


def reported_faults(taints: Taints, faults: Collection[Atom], owners: Owners) -> dict[str, str]:
    """A taint that only DRA has, such as for the lack of a spec, is no fault of a GPU that another owner has."""
    ours = {where for where in taints if where.gpu in owners.fabric_gpus or owners.may_offer(where)}
    return {str(where): taint.reason for where, taint in taints.items() if where in faults or where in ours}
