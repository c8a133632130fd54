"""Makes the request that a command stores out of its flags and the hold's earlier request, and checks it."""

import time
from collections.abc import Collection

from msgspec.structs import asdict, replace

from deviceplugin.agent import client
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.holds.store import HoldStore
from deviceplugin.model.assignments import Action, Assignment, terms_problem, text_problem
from deviceplugin.model.atoms import Atom
from deviceplugin.model.limits import Limits
from deviceplugin.model.owners import Owner
from deviceplugin.model.status import MAINTENANCE_HOLDS, SHARED_HOLDS, AssignmentStatus, Status
from deviceplugin.parsing.text import printable
from deviceplugin.parsing.times import duration_text

_TERMS = ("reason", "expires_after", "queue", "cordon")  # They stay through a change that does not give them.
_OPTIONS = ("if_busy", "env", "reservation", "force")  # A change that names the GPUs again states these anew.
_SHARED_FLAGS = {
    "cordon": "a cordon",
    "count": "--count",
    "queue": "--queue",
    "expires_after": "--for",
    "reason": "--reason",
}


def changed(earlier: Assignment, request: Assignment, given: Collection[str]) -> Assignment:
    """The request, with what stays of the earlier one. `given` has the names of the fields that flags have set."""
    if request.devices or request.count:
        return replace(request, **{name: getattr(earlier, name) for name in _TERMS if name not in given})
    kept = {name: getattr(earlier, name) for name in (*_TERMS, *_OPTIONS) if name not in given}
    new_limits = {name: value for name, value in asdict(request.limits or Limits()).items() if name in given}
    limits = replace(earlier.limits, **new_limits) if earlier.limits else request.limits
    return replace(request, devices=earlier.devices, count=earlier.count, limits=limits, **kept)


def attributed(store: HoldStore, request: Assignment, earlier: Assignment | None) -> Assignment:
    """Adds who asks. An agent that does not know these keys would refuse the whole file."""
    if SHARED_HOLDS not in store.status.capabilities and not store.gone:
        for name, flag in _SHARED_FLAGS.items():
            if getattr(request, name):
                problem = f"the agent does not have the capability {SHARED_HOLDS}, which {flag} needs"
                raise GpuplugError(problem, "upgrade it, or mend the problems that `gpuplug status` shows")
        return request
    if earlier:
        request = replace(request, requested_by=earlier.requested_by, requested_at=earlier.requested_at)
        request = replace(request, changed_by=store.user)
    else:
        request = replace(request, requested_by=store.user, requested_at=time.time())
    if mistake := text_problem(request) or terms_problem(request):
        raise BadInputError(mistake)
    return request


def require_maintenance(store: HoldStore) -> None:
    if MAINTENANCE_HOLDS not in store.status.capabilities:
        problem = f"the agent does not have the capability {MAINTENANCE_HOLDS}"
        raise GpuplugError(problem, "upgrade it, or mend the problems that `gpuplug status` shows")


def holds_before_maintenance(status: Status) -> list[AssignmentStatus]:
    """The holds that a reset or a driver swap has to respect. The agent's own for a MIG layout give way."""
    return [one for one in client.accepted(status) if one.binding == Owner.HOLD and one.action != Action.REPARTITION]


def way_to_end(hold: AssignmentStatus) -> str:
    if hold.action:
        return "wait for that maintenance to end"
    return "uncordon it first" if hold.cordon else "release it first"


def shown_hold(status: Status, hold_id: str) -> AssignmentStatus | None:
    return next((shown for shown in client.accepted(status) if shown.id == hold_id), None)


def request_behind(shown: AssignmentStatus) -> Assignment:
    """As much of a request as the status tells."""
    return Assignment(
        id=shown.id,
        devices=() if shown.count else shown.atoms,
        binding=shown.binding,
        if_busy=shown.if_busy,
        count=shown.count,
        queue=shown.queue,
        cordon=shown.cordon,
        expires_after=shown.expires_after,
        reason=shown.request_reason,
        requested_by=shown.requested_by,
        requested_at=shown.requested_at,
        generation=shown.generation,
        source=shown.source,
    )


def _other_source(store: HoldStore, hold_id: str) -> str | None:
    return min(client.sources_of(store.status, hold_id) - {store.source(hold_id)}, default=None)


def check_source(store: HoldStore, hold_id: str) -> None:
    """Raises for a hold that the store can neither change nor end."""
    if source := _other_source(store, hold_id):
        raise GpuplugError(printable(f"{hold_id} comes from {source}: {store.remedy_for(hold_id, source)}"))


def check_request(store: HoldStore, request: Assignment) -> None:
    store.check(request)
    if source := _other_source(store, request.id):
        raise GpuplugError(printable(f"the id {request.id} is already used in {source}"), "choose another")
    shown = shown_hold(store.status, request.id)
    if shown is None:
        return
    if not same_gpus(request, request_behind(shown)):
        has = f"holds {', '.join(shown.atoms)}" if shown.atoms else f"asks for {shown.count} GPUs"
        raise GpuplugError(f"{request.id} already {has}", "release it first")
    is_new_length = request.expires_after != shown.expires_after
    if is_new_length and request.expires_after and shown.bound_at is not None:
        age = time.time() - shown.bound_at
        if age >= request.expires_after:
            problem = f"--for counts from the bind, and {request.id} was bound {duration_text(age, units=2)} ago"
            raise GpuplugError(problem, "give a longer time, or release it")


def same_gpus(one: Assignment, other: Assignment) -> bool:
    return one.count == other.count and set(map(Atom.parse, one.devices)) == set(map(Atom.parse, other.devices))
