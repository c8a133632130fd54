"""For how long each holder has left its GPU idle.

Only time that samples have covered counts, so the figure is a lower bound. It starts again after a sample that cannot
tell, and with the agent, because nobody has looked in between.
"""

from collections.abc import Iterable

from msgspec import Struct

from deviceplugin.agent.stats.attribution import Share
from deviceplugin.agent.stats.holdings import HoldingKey


class IdleTimes(Struct, frozen=True):
    """The times are monotonic."""

    sampled_at: float = 0
    since: dict[HoldingKey, float | None] = {}  # None for a holder that works; no entry where that is unknown

    def after_sample(self, shares: Iterable[Share], now: float) -> "IdleTimes":
        """`shares` cover all holders, and the time since the last sample."""
        since: dict[HoldingKey, float | None] = {}
        for share in shares:
            key = share.holding.key
            if share.active:
                since[key] = None
            elif share.active is False:
                earlier = self.since.get(key)
                since[key] = now if earlier is None else earlier
        return IdleTimes(now, since)

    def after_reading(self, shares: Iterable[Share]) -> "IdleTimes":
        """A reading between two samples can show work, but cannot show that there was none."""
        working = (share.holding.key for share in shares if share.active)
        return IdleTimes(self.sampled_at, self.since | dict.fromkeys(working))

    def seconds(self, key: HoldingKey) -> int | None:
        if key not in self.since:
            return None
        since = self.since[key]
        return 0 if since is None else int(self.sampled_at - since)
