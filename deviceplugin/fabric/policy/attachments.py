"""The life of an attachment.

    (none) --allocated--> announcing --echo--> attaching --fabric--> arriving --node sees it--> attached
       ^                      |                    |                     |                         |
       |                      | not needed         '-------failed--------'-----idle, or wanted elsewhere
       |                      v                                                                    v
       '----------------- resting, if it failed <--fabric-- detaching <--node confirms-------- releasing

Each arrow is one conditional write of the record, and only a stored phase makes a call or an annotation. So a new
leader repeats the call of each phase, and no GPU is ever attached without a record. An attach that has begun is
seen to its end even if nobody needs it any more: a node can release only a GPU that it knows.
"""

import functools
from typing import Literal

from msgspec.structs import replace

from deviceplugin.fabric.policy.observation import Call, Sight
from deviceplugin.fabric.policy.pools import device_name, pool_name
from deviceplugin.fabric.types import Attachment, Phase
from deviceplugin.model.attach import AttachRequest, AttachStatus

CALLS: dict[Phase, Call] = {"attaching": "attach", "detaching": "detach"}
_WISHES: dict[Phase, Literal["expect", "attached", "release"]] = {
    "announcing": "expect",
    "attaching": "expect",
    "arriving": "attached",
    "attached": "attached",
    "releasing": "release",
    "detaching": "release",
}
ANSWER_SECONDS = 1  # for which a node's silence is no news
_STUCK_SECONDS = 60


def request_of(record: Attachment) -> AttachRequest | None:
    return (
        AttachRequest(record.pool, record.device, record.token, _WISHES[record.phase])
        if record.phase in _WISHES
        else None
    )


def next_record(seen: Sight) -> Attachment | None:
    if seen.record is None:
        return _begin(seen)
    record, owner = seen.record, seen.owner
    if owner and not (owner.ready or record.failure) and seen.now >= deadline(seen):
        why = waits_for(record, seen.answer, seen.outcome.why if seen.outcome else "")
        return replace(record, failure=f"not ready on {owner.node} after {seen.patience.attach:g} s: {why}")
    return _advance(record, seen)


def deadline(seen: Sight) -> float:
    """The time for which no controller ran is not the GPU's fault."""
    allocated_at = seen.owner and seen.owner.allocated_at
    return (
        max(allocated_at or (seen.record.since if seen.record else seen.now), seen.leading_since) + seen.patience.attach
    )


def _begin(seen: Sight) -> Attachment | None:
    if (listed := seen.listed) is None:
        return None
    new = functools.partial(
        Attachment, version=1, device=device_name(listed.uuid), gpu=listed.gpu.id, uuid=listed.uuid, since=seen.now
    )
    if listed.gpu.state == "attached" and listed.gpu.node and seen.echo:  # its record was lost, and its node remembers
        phase: Phase = "releasing" if seen.echo.state in ("releasing", "released") else "attached"
        return new(pool=pool_name(listed.pool), node=listed.gpu.node, token=seen.echo.token, phase=phase)
    if listed.gpu.state == "free" and (owner := seen.owner):
        return new(
            pool=owner.pool,
            node=owner.node,
            token=seen.fresh_token,
            phase="announcing",
            claim=owner.claim,
            claim_uid=owner.uid,
        )
    return None


def _advance(record: Attachment, seen: Sight) -> Attachment | None:
    def enter(phase: Phase, failure: str = "") -> Attachment:
        return replace(record, phase=phase, since=seen.now, idle_since=None, failure=record.failure or failure)

    owner, outcome, age = seen.owner, seen.outcome.state if seen.outcome else None, seen.now - record.since
    needed = owner is not None and owner.node == record.node and (owner.ready or not record.failure)
    said = seen.answer.state if seen.answer else None
    match record.phase:
        case "announcing" if not needed:
            return enter("resting") if record.failure else None
        case "announcing" if said == "expecting":
            return enter("attaching")
        case "attaching" if outcome == "done":
            return enter("arriving")
        case "attaching" if seen.outcome and outcome == "refused":
            return enter("releasing", f"the fabric refuses to attach it to {record.node}: {seen.outcome.why}")
        case "attaching" if not needed and _came_to_nothing(seen):
            return enter("releasing")
        case "arriving" if said == "present":
            return enter("attached")
        case "arriving" if not needed and (record.failure or age >= seen.patience.attach):
            return enter("releasing", waits_for(record, seen.answer))
        case "attached" if said == "expecting" and _is_free_already(record, seen) and not (owner and owner.ready):
            return enter("releasing")  # somebody else has detached it, so a claim that waits needs a new attach
        case "attached" if owner and needed:
            return replace(record, claim=owner.claim, claim_uid=owner.uid, pool=owner.pool, idle_since=None)
        case "attached" if owner or record.failure or _idle_for(record, seen) >= seen.patience.idle:
            return enter("releasing")
        case "attached":
            return replace(record, idle_since=None if _is_watched(record, seen) else record.idle_since or seen.now)
        case "releasing" if said == "released" or _is_free_already(record, seen):
            return enter("detaching")
        case "detaching" if outcome == "done":
            return enter("resting") if record.failure else None
        case "resting" if age >= seen.patience.retry:
            return None
    return record


def _is_watched(record: Attachment, seen: Sight) -> bool:
    return any(demand.admin and demand.ready and demand.node == record.node for demand in seen.demands)


def _idle_for(record: Attachment, seen: Sight) -> float:
    return -1 if record.idle_since is None or _is_watched(record, seen) else seen.now - record.idle_since


def _came_to_nothing(seen: Sight) -> bool:
    """A call that failed can have left a task running, whose GPU would arrive after the node has called it released."""
    if not (seen.outcome and seen.outcome.state == "failed" and (seen.listed_at or 0) > seen.outcome.at):
        return False
    return seen.listed is None or seen.listed.gpu.state in ("free", "failed")


def _is_free_already(record: Attachment, seen: Sight) -> bool:
    """As after a refused attach, or once an operator has detached it from a dead node: nothing is left to pull."""
    return bool(seen.listed and seen.listed.gpu.state == "free" and (seen.listed_at or 0) > record.since)


def is_withdrawn(seen: Sight) -> bool:
    """Whether a new claim could not be served with it soon."""
    if (record := seen.record) is None:
        return seen.listed is None or seen.listed.gpu.state != "free"
    stuck = _WISHES.get(record.phase) == "release" and seen.now - record.since >= _STUCK_SECONDS
    broken = (seen.listed and seen.listed.gpu.state == "failed") or (seen.answer and seen.answer.unhealthy)
    return bool(record.failure or stuck or (broken and record.phase == "attached"))


def next_look(seen: Sight) -> float | None:
    """The next time at which a decision can change with no news."""
    times = [deadline(seen)] if seen.owner and not seen.owner.ready else []
    if record := seen.record:
        times += [
            record.since + wait for wait in (seen.patience.attach, seen.patience.retry, _STUCK_SECONDS, ANSWER_SECONDS)
        ]
        times += [record.idle_since + seen.patience.idle] if record.idle_since else []
    return min((time for time in times if time > seen.now), default=None)


def waits_for(record: Attachment, answer: AttachStatus | None, trouble: str = "") -> str:
    """Empty for a GPU that its node can use."""
    if record.phase == "attached" and answer and answer.state == "present":
        return ""
    node = record.node
    silent = f"the agent of {node} has not answered; it needs --fabric"
    sentences: dict[Phase, str] = {
        "announcing": f"waiting for {node} to expect it",
        "attaching": f"waiting for the fabric to attach it to {node}",
        "arriving": f"waiting for {node} to see it",
        "attached": f"waiting for {node} to be able to use it",
        "releasing": f"waiting for {node} to release it",
        "detaching": f"waiting for the fabric to detach it from {node}",
        "resting": "withdrawn after a failure",
    }
    detail = trouble if record.phase in (*CALLS, "resting") else answer.why if answer else silent
    return ": ".join(filter(None, [sentences[record.phase], detail]))
