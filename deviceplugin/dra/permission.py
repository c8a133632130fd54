"""Whether the ledger permits a claim to be prepared."""

from collections.abc import Callable

from deviceplugin.dra.policy.preparation import NotYetError, has_allocation
from deviceplugin.model.atoms import atom
from deviceplugin.model.claims import Claim, PreparedClaim
from deviceplugin.model.ledger import Ledger, Release
from deviceplugin.model.owners import Owner, units_of


def require_permission(
    record: PreparedClaim,
    ledger: Ledger | None,
    read_releases: Callable[[], tuple[Release, ...]],
    read_claim: Callable[[str], Claim | None],
) -> None:
    """Raises NotYetError unless every device of the record may go to the claim's pods.

    Only a call after the record is stored is proof. The agent marks a GPU as leaving first, and reads the checkpoint
    after, so either it sees the record or this check sees the mark.

    A GPU that is leaving may still go to a pod that was scheduled before, or a hold that waits for that pod would
    wait for ever. But the agent may be about to end the move, unless it is known to wait for this very pod.
    """
    if ledger is None:
        raise NotYetError("there is no ledger, so DRA has no GPU", "run `gpuplug agent` on this node")
    owners = ledger.view(Owner.DRA)
    for device in record.devices:
        if not owners.may_inject(atom(device.atom)):
            raise NotYetError(f"{device.name} is not DRA's now, as `gpuplug status` shows", "delete the pod")
    listed = frozenset(map(atom, ledger.units))
    leaving = owners.leaving & {unit for device in record.owned for unit in units_of(atom(device.atom), listed)}
    if not leaving:
        return
    releases, claim = read_releases(), read_claim(record.name)
    pods = claim.pods if claim and has_allocation(record, claim) else ()
    awaited = {atom(r.atoms[0]) for r in releases if r.source == Owner.DRA and any(h.uid in pods for h in r.holders)}
    if refused := sorted(map(str, leaving - awaited)):
        raise NotYetError(f"{refused[0]} is leaving DRA, as `gpuplug status` shows", "delete the pod")
