"""The files through which `hold --dry-run`, which has no credentials, asks the agent to try evictions."""

import os
import re
import time
from collections.abc import Sequence
from typing import Literal

from deviceplugin.errors import GpuplugError
from deviceplugin.host.live import LiveFile, read_live
from deviceplugin.model.assignments import Record
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths

_POLL_SECONDS = 0.05


class DryRunRequest(Record, frozen=True):
    """A live file, which the command writes."""

    version: Literal[1]
    pods: tuple[str, ...]  # namespace/name


class EvictionRefusal(Record, frozen=True):
    message: str
    by_budget: bool = False

    @classmethod
    def of(cls, answer: str) -> "EvictionRefusal":
        """The status code is not enough: 429 also means that the server is busy, and two budgets give a 500."""
        return cls(answer, bool(re.search(r"(?i)disruption ?budget", answer)))


class DryRunAnswers(Record, frozen=True):
    """A live file, which the agent writes."""

    version: Literal[1]
    refusals: dict[str, dict[str, EvictionRefusal]] = {}  # by the name of the request's file, then by pod


def try_evictions(paths: Paths, pods: Sequence[str], seconds: float) -> dict[str, EvictionRefusal]:
    """The pods whose eviction the API server would refuse now. Raises where that cannot be found out."""
    request = LiveFile(paths.dry_runs / f"{os.urandom(8).hex()}.json")
    end = time.monotonic() + seconds
    try:
        request.write(stored.encode(DryRunRequest(1, tuple(pods))))
        while (data := read_live(paths.dry_run_answers)) is not None:
            answers = stored.decode(data, DryRunAnswers, paths.dry_run_answers)
            if request.path.name in answers.refusals:
                return answers.refusals[request.path.name]
            if time.monotonic() > end:
                raise GpuplugError(f"the agent has not answered after {seconds:g} s", "read `gpuplug status`")
            time.sleep(_POLL_SECONDS)
    finally:
        request.remove()
    raise GpuplugError("the agent takes no dry runs", "upgrade it, or read `gpuplug status`")
