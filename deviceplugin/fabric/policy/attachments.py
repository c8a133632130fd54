"""The life of an attachment.

    (none) --allocated--> announcing --node--> attaching --fabric--> arriving --node sees it--> attached
       ^                      |                    |                     |                         |
       |                      | not needed         '-------failed--------'-----idle, or wanted elsewhere
       |                      v                                                                    v
       '----------------- resting, if it failed <--fabric-- detaching <--node confirms-------- releasing

Each arrow is one conditional write of the record, and only a stored phase makes a call or an annotation. So a new
leader repeats the call of each phase, and no GPU is ever attached without a record. An attach that has begun is
seen to its end even if nobody needs it any more: a node can release only a GPU that it knows.
"""

import functools
import math
from typing import Literal

from msgspec.structs import replace

from deviceplugin.fabric.policy.observation import Observation
from deviceplugin.fabric.policy.pools import device_name, pool_name
from deviceplugin.fabric.types import Attachment, Phase
from deviceplugin.model.attach import AttachRequest, AttachStatus

CALLS = ("attaching", "detaching")  # the phases that make a call to the fabric
_REQUESTS: dict[Phase, Literal["expect", "attached", "release"]] = {
    "announcing": "expect",
    "attaching": "expect",
    "arriving": "attached",
    "attached": "attached",
    "releasing": "release",
    "detaching": "release",
}
STATUS_SECONDS = 1  # a node has this long to respond before a claim's condition names it as silent
_STUCK_SECONDS = 60  # a GPU whose release takes longer is withdrawn


def request_of(record: Attachment) -> AttachRequest | None:
    state = _REQUESTS.get(record.phase)
    return AttachRequest(record.pool, record.device, record.token, state) if state else None


def next_record(observed: Observation) -> Attachment | None:
    if observed.record is None:
        return _begin(observed)
    record, claimant = observed.record, observed.claimant
    if claimant and not (claimant.ready or record.failure) and observed.now >= deadline(observed):
        why = waits_for(record, observed.status, observed.call_error)
        return replace(record, failure=f"not ready on {claimant.node} after {observed.timeouts.attach:g} s: {why}")
    return _advance(record, observed)


def deadline(observed: Observation) -> float:
    """When the claim's wait for its GPU ends in a failure. Time without a leader does not count."""
    began = observed.record.since if observed.record else observed.now
    if observed.claimant and observed.claimant.allocated_at:
        began = observed.claimant.allocated_at
    return max(began, observed.leading_since) + observed.timeouts.attach


def _begin(observed: Observation) -> Attachment | None:
    if (listed := observed.listed) is None:
        return None
    gpu, uuid, status = listed.gpu, listed.uuid, observed.node_status
    new = functools.partial(Attachment, version=1, device=device_name(uuid), gpu=gpu.id, uuid=uuid, since=observed.now)
    if gpu.state == "attached" and gpu.node and status:  # its record was lost, and its node remembers
        phase: Phase = "releasing" if status.state in ("releasing", "released") else "attached"
        return new(pool=pool_name(listed.pool), node=gpu.node, token=status.token, phase=phase)
    if gpu.state == "free" and (claimant := observed.claimant):
        record = new(pool=claimant.pool, node=claimant.node, token=observed.fresh_token, phase="announcing")
        return replace(record, claim=claimant.claim, claim_uid=claimant.uid)
    return None


def _advance(record: Attachment, observed: Observation) -> Attachment | None:
    def enter(phase: Phase, failure: str = "") -> Attachment:
        entered = replace(record, phase=phase, since=observed.now, idle_since=None, failure=record.failure or failure)
        return _with_retry_time(entered, observed) if phase == "resting" else entered

    claimant, age = observed.claimant, observed.now - record.since
    outcome = observed.outcome.state if observed.outcome else None
    bound = claimant is not None and claimant.ready
    needed = claimant is not None and claimant.node == record.node and (bound or not record.failure)
    node_state = observed.status.state if observed.status else None
    match record.phase:
        case "announcing" if not needed:
            return enter("resting") if record.failure else None
        case "announcing" if node_state == "expecting":
            return enter("attaching")
        case "attaching" if outcome == "done":
            return enter("arriving")
        case "attaching" if outcome == "refused":
            return enter("releasing", f"the fabric refuses to attach it to {record.node}: {observed.call_error}")
        case "attaching" if not needed and _came_to_nothing(observed):
            return enter("releasing")
        case "arriving" if node_state == "present":
            return enter("attached")
        case "arriving" if not needed and (record.failure or age >= observed.timeouts.attach):
            return enter("releasing", waits_for(record, observed.status))
        case "attached" if node_state == "expecting" and _is_free_already(record, observed) and not bound:
            return enter("releasing")  # somebody else has detached it, so a claim that waits needs a new attach
        case "attached" if claimant and needed:
            return replace(record, claim=claimant.claim, claim_uid=claimant.uid, pool=claimant.pool, idle_since=None)
        case "attached" if claimant or record.failure:
            return enter("releasing")
        case "attached" if any(d.admin and d.ready and d.node == record.node for d in observed.allocated):
            return replace(record, idle_since=None)  # admin access moves no GPU, but keeps one from going idle
        case "attached" if record.idle_since is None:
            return replace(record, idle_since=observed.now)
        case "attached" if record.idle_since is not None and observed.now - record.idle_since >= observed.timeouts.idle:
            return enter("releasing")
        case "releasing" if node_state == "released" or _is_free_already(record, observed):
            return enter("detaching")
        case "detaching" if outcome == "done":
            return enter("resting") if record.failure else None
        case "resting" if age >= observed.timeouts.retry:
            return None
        case "resting":  # The record may be from an earlier release, or from before a change of --fabric-retry.
            return _with_retry_time(record, observed)
    return record


def _with_retry_time(record: Attachment, observed: Observation) -> Attachment:
    return replace(record, retry_at=record.since + observed.timeouts.retry)


def _came_to_nothing(observed: Observation) -> bool:
    """Whether a list from after the failed call shows that nothing is under way.

    A failed call can leave a task running, whose GPU would arrive after the node has reported it as released.
    """
    outcome = observed.outcome
    listed_since = outcome is not None and outcome.state == "failed" and (observed.listed_at or 0) > outcome.at
    return listed_since and observed.listed_state in (None, "free", "failed")


def _is_free_already(record: Attachment, observed: Observation) -> bool:
    """True after a refused attach, or once an operator has detached the GPU from a dead node."""
    return observed.listed_state == "free" and (observed.listed_at or 0) > record.since


def is_withdrawn(observed: Observation) -> bool:
    """Whether the GPU is left out of its ResourceSlice, because a new claim could not get it soon."""
    if (record := observed.record) is None:
        return observed.listed_state != "free"
    stuck = _REQUESTS.get(record.phase) == "release" and observed.now - record.since >= _STUCK_SECONDS
    broken = observed.listed_state == "failed" or (observed.status and observed.status.unhealthy)
    return bool(record.failure or stuck or (broken and record.phase == "attached"))


def next_timeout(observed: Observation) -> float:
    """The next time at which a decision can change by the clock alone, or infinity."""
    times = [deadline(observed)] if observed.claimant and not observed.claimant.ready else []
    if record := observed.record:
        waits = observed.timeouts.attach, observed.timeouts.retry, _STUCK_SECONDS, STATUS_SECONDS
        times += [record.since + wait for wait in waits]
        if record.idle_since:
            times.append(record.idle_since + observed.timeouts.idle)
    return min((time for time in times if time > observed.now), default=math.inf)


def waits_for(record: Attachment, status: AttachStatus | None, call_error: str = "") -> str:
    """What the attachment waits for, as a sentence. Empty for a GPU that its node can use."""
    if record.phase == "attached" and status and status.state == "present":
        return ""
    node = record.node
    node_detail = status.why if status else f"the agent of {node} has not answered; it needs --fabric"
    sentences: dict[Phase, str] = {
        "announcing": f"waiting for {node} to expect it",
        "attaching": f"waiting for the fabric to attach it to {node}",
        "arriving": f"waiting for {node} to see it",
        "attached": f"waiting for {node} to be able to use it",
        "releasing": f"waiting for {node} to release it",
        "detaching": f"waiting for the fabric to detach it from {node}",
        "resting": "withdrawn after a failure",
    }
    detail = call_error if record.phase in (*CALLS, "resting") else node_detail
    return ": ".join(filter(None, [sentences[record.phase], detail]))
