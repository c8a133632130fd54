"""What a waiting claim is told."""

from msgspec import Struct

from deviceplugin.fabric.policy.attachments import ANSWER_SECONDS, is_withdrawn, waits_for
from deviceplugin.fabric.policy.observation import Sight
from deviceplugin.fabric.types import FAILED, READY, Condition, Demand


class Verdict(Struct, frozen=True):
    demand: Demand
    condition: Condition
    uuid: str | None = None


def verdicts(seen: Sight, *, is_published: bool) -> list[Verdict]:
    """`is_published`: whether a slice may still list the device, which the scheduler would then pick again."""
    found = (_verdict(demand, seen, is_published) for demand in seen.demands if not (demand.ready or demand.failed))
    return [verdict for verdict in found if verdict and verdict.condition != verdict.demand.condition]


def _verdict(demand: Demand, seen: Sight, is_published: bool) -> Verdict | None:
    record = seen.record
    if failure := _failure(seen):
        return None if is_published else Verdict(demand, Condition(FAILED, True, "AttachFailed", failure))
    why = waits_for(record, seen.answer, seen.outcome.why if seen.outcome else "") if record else None
    if record and record.node == demand.node and why == "":
        return Verdict(demand, Condition(READY, True, "Attached", f"attached to {record.node}"), record.uuid)
    if demand.admin:
        return Verdict(
            demand, Condition(READY, False, "NotAttached", "admin access moves no GPU, and this one is not here")
        )
    if record is None:
        return Verdict(demand, Condition(READY, False, "Unlisted", "waiting for the fabric to list its GPUs"))
    if why and (seen.answer or record.phase != "announcing" or seen.now - record.since >= ANSWER_SECONDS):
        return Verdict(demand, Condition(READY, False, record.phase.capitalize(), why))
    return None


def _failure(seen: Sight) -> str:
    if seen.record:
        return seen.record.failure
    if seen.listed_at is None or not is_withdrawn(seen):
        return ""
    return f"the fabric lists it as {seen.listed.gpu.state}" if seen.listed else "the fabric no longer lists it"
