"""What the driver reports to the agent and to people after a reconcile."""

from collections.abc import Collection, Iterator

from deviceplugin.dra.policy.features import Features
from deviceplugin.dra.policy.taints import Taints
from deviceplugin.model.atoms import Atom
from deviceplugin.model.claims import DRIVER
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.ledger import OfferedDevice
from deviceplugin.model.owners import Owners
from deviceplugin.model.report import ResourceReport


def resource_report(offer: Collection[OfferedDevice], *, registered: bool) -> ResourceReport:
    unhealthy = sum(device.fault is not None for device in offer)
    return ResourceReport(DRIVER, len(offer) - unhealthy, unhealthy, registered)


def offer_note(resource: ResourceReport, *, has_fabric: bool) -> str:
    if resource.healthy or resource.unhealthy or has_fabric:
        return f"offering {resource.healthy} devices"
    return "offering 0 devices; the agent gives DRA its GPUs, by `unassigned: dra` or `binding: dra`"


def reported_faults(taints: Taints, faults: Collection[Atom], owners: Owners) -> dict[str, str]:
    """A taint that only DRA has, such as for the lack of a spec, is no fault of a GPU that another owner has."""
    ours = {where for where in taints if where.gpu in owners.fabric_gpus or owners.may_offer(where)}
    return {str(where): taint.reason for where, taint in taints.items() if where in faults or where in ours}


def inventory_warnings(inventory: Inventory, features: Features) -> Iterator[str]:
    yield from (*inventory.warnings, *inventory.gpu_warnings)
    for gpu in inventory.gpus:
        if features.dynamic_mig and gpu.responds and gpu.mig_enabled and not gpu.attributes.profiles:
            yield f"GPU {gpu.index} offers no MIG instances on demand, because this driver does not list its profiles"
