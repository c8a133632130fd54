"""The node's half of attaching and detaching a fabric GPU.

    expected: in the ledger as nobody's --it answers--> DRA's --wanted back: an ordinary move--> nobody's
        --`gpuplug dra` takes it from its kernel driver--> released --the controller forgets it--> (dropped)

An echo tells only of a stored ledger. So the GPU is known to be the fabric's before any process can see it.
"""

from msgspec.structs import replace

from deviceplugin.agent.planner.draft import Draft
from deviceplugin.agent.planner.observation import Observation, Plan
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.attach import AttachRequest, AttachStatus
from deviceplugin.model.claims import DRIVER
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.ledger import Ledger, OwnerRecord
from deviceplugin.model.owners import Owner


def follow_wishes(draft: Draft) -> None:
    seen = draft.seen
    if not isinstance(seen.wishes, Unknown):
        for uuid, wish in seen.wishes.items():
            if uuid in draft.fabric or not (wish.state == "expect" and seen.answers(uuid)):  # else it is our own
                draft.fabric[uuid] = wish
        # A Node that is made anew has no annotation for a moment, so a GPU that is here stays the fabric's.
        for uuid in (uuid for uuid in draft.fabric.keys() - seen.wishes.keys() if not seen.answers(uuid)):
            draft.fabric[uuid] = replace(draft.fabric[uuid], state="release")
    for uuid in (uuid for uuid in draft.fabric if not seen.answers(uuid)):
        draft.units.setdefault(Atom(uuid), OwnerRecord(Owner.NOBODY))


def forget_detached(draft: Draft) -> None:
    seen = draft.seen
    for uuid in () if isinstance(seen.wishes, Unknown) else draft.fabric.keys() - seen.wishes.keys():
        if not seen.answers(uuid) and uuid in dict(draft.before.unplugging) and not draft.claimants(Atom(uuid)):
            del draft.fabric[uuid], draft.units[Atom(uuid)]


def awaited(ledger: Ledger | None, seen: Observation) -> list[str]:
    """The GPUs that the fabric has attached, and that the driver does not show."""
    wishes = ledger.fabric if ledger else {}
    return [uuid for uuid, wish in wishes.items() if wish.state == "attached" and not seen.answers(uuid)]


def echoes(seen: Observation, plan: Plan) -> dict[str, AttachStatus]:
    """Call once the plan's steps are done."""
    known = plan.ledger.fabric if plan.ledger else {}
    why = "the node has that GPU already; check `uuids`" if plan.ledger else "the agent has no ledger yet"
    asked = {} if isinstance(seen.wishes, Unknown) else seen.wishes
    found = {uuid: AttachStatus(wish.token, "unready", why) for uuid, wish in asked.items()}
    for uuid, wish in known.items() if plan.ledger else ():
        found[uuid] = _going(uuid, wish, seen, plan) if wish.state == "release" else _coming(uuid, wish, seen, plan)
    return found


def _coming(uuid: str, wish: AttachRequest, seen: Observation, plan: Plan) -> AttachStatus:
    if isinstance(seen.offers, Unknown):
        return AttachStatus(wish.token, "unready", seen.offers.why)
    epoch, units = (plan.ledger.epoch, plan.ledger.units) if plan.ledger else (None, {})
    drivers = [offer for offer in seen.offers if offer.kubelet_plugin == Owner.DRA]
    if not drivers:
        return AttachStatus(wish.token, "unready", "no `gpuplug dra` is running")
    for offer in (
        offer for offer in seen.offers if offer.epoch != epoch
    ):  # without a ledger it offers all that it sees
        return AttachStatus(wish.token, "unready", f"plugin {offer.instance} has not read the ledger")
    if not seen.answers(uuid):
        strays = [
            gpu.id for gpu in (seen.inventory.gpus if seen.inventory else ()) if gpu.answers and gpu.id not in units
        ]
        why = f"{strays[0]} has appeared in its place; check `uuids`" if strays else "the driver does not show it"
        return AttachStatus(
            wish.token, "expecting", why if wish.state == "attached" else "", unhealthy=units[uuid].owner == Owner.DRA
        )
    faults = [device.fault for offer in drivers for device in offer.resources.get(DRIVER, ()) if device.atom == uuid]
    if not faults or (units[uuid].owner, units[uuid].leaving_since) != (Owner.DRA, None):
        return AttachStatus(wish.token, "expecting", "`gpuplug dra` does not serve it yet")
    return (
        AttachStatus(wish.token, "expecting", faults[0], unhealthy=True)
        if faults[0]
        else AttachStatus(wish.token, "present")
    )


def _going(uuid: str, wish: AttachRequest, seen: Observation, plan: Plan) -> AttachStatus:
    free = dict(plan.ledger.unplugging if plan.ledger else ())
    if uuid not in free:
        waits = (b.message for record, why in plan.pending if atom(record.atoms[0]).gpu == uuid for b in why)
        return AttachStatus(wish.token, "releasing", "; ".join(waits)[:500] or "an assignment names it")
    taken_over = {gpu.pci for gpu in (seen.inventory.gpus if seen.inventory else ()) if gpu.answers}
    if seen.answers(uuid) or free[uuid] in seen.bound - taken_over:
        why = next((report.faults[uuid] for report in seen.reports if uuid in report.faults), None)
        return AttachStatus(wish.token, "releasing", why or "`gpuplug dra` has not taken it from its kernel driver yet")
    return AttachStatus(wish.token, "released")
