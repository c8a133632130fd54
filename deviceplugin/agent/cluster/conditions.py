"""The times of conditions."""

from collections.abc import Iterable

from msgspec.structs import replace

from deviceplugin.model.objects import Condition


def with_transition_times(wanted: Iterable[Condition], old: Iterable[Condition], now: str) -> tuple[Condition, ...]:
    """A condition keeps its time for as long as it keeps its status, also across a restart of the agent."""
    since = {(condition.type, condition.status): condition.last_transition_time for condition in old}
    return tuple(replace(one, last_transition_time=since.get((one.type, one.status)) or now) for one in wanted)
