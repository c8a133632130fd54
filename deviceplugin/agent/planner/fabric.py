"""The node's half of attaching and detaching a fabric GPU.

    expected: in the ledger as nobody's --the driver shows it--> DRA's --wanted back: an ordinary move--> nobody's
        --`gpuplug dra` unbinds it from its kernel driver--> released --the controller forgets it--> (dropped)

An `AttachStatus` reports only on a stored ledger. So a GPU is known to be the fabric's before any process can see it.
"""

from msgspec.structs import replace

from deviceplugin.agent.planner.actions import Plan
from deviceplugin.agent.planner.draft import Draft
from deviceplugin.agent.planner.observation import Observation
from deviceplugin.agent.planner.versions import dra_unavailable
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.attach import AttachRequest, AttachStatus
from deviceplugin.model.claims import DRIVER
from deviceplugin.model.evidence import Unknown, known_or
from deviceplugin.model.ledger import Ledger, OwnerRecord
from deviceplugin.model.owners import Owner


def follow_requests(draft: Draft) -> None:
    """Copies the fabric controller's requests into the ledger."""
    observed = draft.observed
    for uuid, request in known_or(observed.attach_requests, {}).items():
        is_nodes_own = uuid not in draft.fabric and request.state == "expect" and observed.gpu_responds(uuid)
        if not is_nodes_own:
            draft.fabric[uuid] = request
    for uuid in _abandoned(draft):
        draft.fabric[uuid] = replace(draft.fabric[uuid], state="release")
    for uuid in draft.fabric:
        if not observed.gpu_responds(uuid):
            draft.units.setdefault(Atom(uuid), OwnerRecord(Owner.NOBODY))


def forget_detached(draft: Draft) -> None:
    for uuid in _abandoned(draft):
        if uuid in dict(draft.before.unplugging) and not draft.allocations_on(Atom(uuid)):
            del draft.fabric[uuid], draft.units[Atom(uuid)]


def _abandoned(draft: Draft) -> list[str]:
    """The fabric GPUs that no request names and that the driver does not show.

    A Node that is recreated has no annotations for a moment, so a GPU that is still here stays the fabric's.
    """
    requests = draft.observed.attach_requests
    if isinstance(requests, Unknown):
        return []
    return [uuid for uuid in draft.fabric if uuid not in requests and not draft.observed.gpu_responds(uuid)]


def awaited_gpus(ledger: Ledger | None, observed: Observation) -> list[str]:
    """The GPUs that the fabric has attached, and that the driver does not show."""
    requests = ledger.fabric if ledger else {}
    return [uuid for uuid, r in requests.items() if r.state == "attached" and not observed.gpu_responds(uuid)]


def attach_statuses(observed: Observation, plan: Plan) -> dict[str, AttachStatus]:
    """The node's status for each of the controller's requests. Publish it only once the plan's ledger is stored."""
    requests, ledger = known_or(observed.attach_requests, {}), plan.ledger
    why = "the node has that GPU already; check `uuids`" if ledger else "the agent has no ledger yet"
    statuses = {uuid: AttachStatus(request.token, "unready", why) for uuid, request in requests.items()}
    if ledger:
        for uuid, request in ledger.fabric.items():
            if request.state == "release":
                statuses[uuid] = _detaching(uuid, request, ledger, observed, plan)
            else:
                statuses[uuid] = _attaching(uuid, request, ledger, observed)
    return statuses


def _attaching(uuid: str, request: AttachRequest, ledger: Ledger, observed: Observation) -> AttachStatus:
    if isinstance(observed.offers, Unknown):
        return AttachStatus(request.token, "unready", observed.offers.why)
    dra_offers = [offer for offer in observed.offers if offer.kubelet_plugin == Owner.DRA]
    if not dra_offers:
        return AttachStatus(request.token, "unready", "no `gpuplug dra` is running")
    if request.state == "expect" and (unavailable := dra_unavailable(observed)):
        return AttachStatus(request.token, "unready", unavailable)
    # A device plugin that has not read the ledger offers every GPU that it sees.
    if behind := [offer.instance for offer in observed.offers if offer.epoch != ledger.epoch]:
        return AttachStatus(request.token, "unready", f"plugin {behind[0]} has not read the ledger")
    if not observed.gpu_responds(uuid):
        unlisted = [gpu.id for gpu in observed.gpus if gpu.responds and gpu.id not in ledger.units]
        why = f"{unlisted[0]} has appeared in its place; check `uuids`" if unlisted else "the driver does not show it"
        was_here = ledger.units[uuid].owner == Owner.DRA
        return AttachStatus(request.token, "expecting", why if request.state == "attached" else "", unhealthy=was_here)
    faults = [device.fault for offer in dra_offers for device in offer.resources.get(DRIVER, ()) if device.atom == uuid]
    if not (faults and ledger.units[uuid].owner == Owner.DRA and ledger.units[uuid].offered):
        return AttachStatus(request.token, "expecting", "`gpuplug dra` does not serve it yet")
    if faults[0]:
        return AttachStatus(request.token, "expecting", faults[0], unhealthy=True)
    return AttachStatus(request.token, "present")


def _detaching(uuid: str, request: AttachRequest, ledger: Ledger, observed: Observation, plan: Plan) -> AttachStatus:
    addresses = dict(ledger.unplugging)
    if uuid not in addresses:
        waits = (b.message for r, blockers in plan.pending if atom(r.atoms[0]).gpu == uuid for b in blockers)
        return AttachStatus(request.token, "releasing", "; ".join(waits)[:500] or "an assignment names it")
    reused = {gpu.pci for gpu in observed.gpus if gpu.responds}  # Another GPU may have the PCI address by now.
    if observed.gpu_responds(uuid) or addresses[uuid] in observed.pci_with_driver - reused:
        fault = next((report.faults[uuid] for report in observed.reports if uuid in report.faults), None)
        why = fault or "`gpuplug dra` has not taken it from its kernel driver yet"
        return AttachStatus(request.token, "releasing", why)
    return AttachStatus(request.token, "released")
