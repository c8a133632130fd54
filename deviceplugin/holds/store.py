"""Where a command keeps its requests: in the node's files (`files.py`), or as GPUHolds (`objects.py`).

A store only reads and writes. The checks (`requests.py`), the waiting (`waiting.py`) and the words (`messages.py`) are
the same for both.
"""

from collections.abc import Sequence
from typing import Protocol

from deviceplugin.agent.dry_run_files import EvictionRefusal
from deviceplugin.model.assignments import Assignment
from deviceplugin.model.status import AssignmentStatus, Blocker, Status


class HoldStore(Protocol):
    """The holds of one node, for the length of one command."""

    status: Status  # as it was when the command began
    gone: str  # why the node has no agent; its status is then an old one
    poll_seconds: float
    status_command: str  # for messages

    @property
    def user(self) -> str:
        """Who runs the command. Empty if that cannot be found out."""

    def source(self, hold_id: str) -> str:
        """The file or object in which this store has that hold, or would put it."""

    def read(self, hold_id: str) -> Assignment | None:
        """The stored request, unless it has ended."""

    def remedy_for(self, hold_id: str, source: str) -> str:
        """How to change a hold that comes from somewhere else."""

    def check(self, request: Assignment) -> None:
        """Raises if this store cannot take the request."""

    def write(self, request: Assignment) -> None: ...

    def is_stored(self, request: Assignment) -> bool:
        """Whether this command's `write` had effect, and nobody has written since."""

    def take_back(self, request: Assignment) -> bool:
        """Undoes `write` if the request is stored, and returns whether it was."""

    def answer(self, request: Assignment) -> AssignmentStatus | Sequence[Blocker]:
        """The agent's answer to the request, or why there is none yet. Raises if the hold has been ended."""

    def end(self, hold_id: str) -> bool:
        """Returns whether there was anything to end. Raises for a hold that this store cannot end."""

    def leaving(self, hold_id: str) -> Sequence[Blocker] | None:
        """What the ended hold's GPUs wait for. None once they have moved on."""

    def is_caller(self, blocker: Blocker, hold_id: str = "") -> bool:
        """Whether the blocker is about this very command, or, given `hold_id`, about a workload that it is part of."""

    def try_evictions(self, pods: Sequence[str], seconds: float) -> dict[str, EvictionRefusal]:
        """The pods whose eviction the API server would refuse now. Raises where that cannot be found out."""
