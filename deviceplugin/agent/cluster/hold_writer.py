"""Answers each GPUHold: its finalizer, its status, and its deletion once the hold has ended on the node."""

import functools
import time
from collections.abc import Callable

from msgspec.structs import replace

from deviceplugin.agent.cluster.conditions import with_transition_times
from deviceplugin.agent.cluster.worker import Worker
from deviceplugin.kube import holds
from deviceplugin.kube.client import Client, timestamp
from deviceplugin.kube.holds import GpuHold
from deviceplugin.model.objects import FINALIZER, HoldObject, HoldOutcome, HoldStatus
from deviceplugin.model.status import Blocker
from deviceplugin.parsing.redaction import redacted
from deviceplugin.parsing.text import one_line

_PROGRESS_SECONDS = 1  # What a hold waits for can change with each process that comes or goes.


def stored_status(wanted: HoldStatus, old: HoldStatus, now: str) -> HoldStatus:
    conditions = (replace(condition, message=_public(condition.message)) for condition in wanted.conditions)
    return replace(
        wanted,
        waiting_for=tuple(Blocker(one.reason, _public(one.message), one.until) for one in wanted.waiting_for),
        conditions=with_transition_times(conditions, old.conditions, now),
    )


def _public(message: str) -> str:
    return one_line(redacted(message))


def _without_progress(status: HoldStatus) -> HoldStatus:
    conditions = (replace(one, reason="", message="") if one.type == "Bound" else one for one in status.conditions)
    return replace(status, waiting_for=(), conditions=tuple(conditions))


class HoldWriter(Worker):
    """Each write is conditional on the version that was read, so none lands on an object that was not judged."""

    def __init__(
        self,
        client: Client,
        current: Callable[[], dict[str, GpuHold]],
        node_is_gone: Callable[[], bool],
        on_problems: Callable[[], None],
    ) -> None:
        super().__init__("gpuholds", on_problems)
        self._client, self._current, self._node_is_gone = client, current, node_is_gone
        self._outcomes: dict[tuple[str, int], HoldOutcome] = {}  # by UID and the generation that was judged
        self._replaced: dict[str, set[str]] = {}  # by UID, the versions that our own writes have outdated
        self._next_progress: dict[str, float] = {}  # by UID

    def publish(self, judged: tuple[HoldObject, ...], outcomes: dict[str, HoldOutcome]) -> None:
        """Call only once the ledger that the outcomes rest on is stored."""
        by_generation = {(one.uid, one.generation): outcomes[one.uid] for one in judged if one.uid in outcomes}
        if by_generation != self._outcomes:
            self._outcomes = by_generation
            self.wake()

    def work(self) -> None:
        current = self._current()
        self._replaced = {uid: versions for uid, versions in self._replaced.items() if uid in current}
        self._next_progress = {uid: when for uid, when in self._next_progress.items() if when > time.monotonic()}
        for uid, hold in current.items():
            if hold.metadata.resource_version in self._replaced.get(uid, ()):
                continue  # The watch has yet to bring our last write, and that starts another round.
            self._replaced[uid] = set()
            what = f"answer the GPUHold {hold.metadata.name}"
            self.attempt((uid, hold.metadata.generation), what, functools.partial(self._answer, hold))

    def _answer(self, hold: GpuHold) -> None:
        outcome = self._outcomes.get((hold.uid, hold.metadata.generation))
        deleting = hold.metadata.deletion_timestamp is not None
        # After the Node, the agent's pod goes, and then nobody would remove the finalizer.
        if self._node_is_gone() or (outcome and outcome.action == "let go"):
            hold = self._set_finalizer(hold, present=False)
        elif outcome and not deleting:  # The API server takes no new finalizer after a deletion.
            hold = self._set_finalizer(hold, present=True)
        if outcome is None or (deleting and not hold.metadata.finalizers):
            return
        hold = self._set_status(hold, outcome.status)
        if outcome.action == "delete" and not deleting:
            holds.delete_hold(self._client, hold)
            self._replaced[hold.uid].add(hold.metadata.resource_version)

    def _set_finalizer(self, hold: GpuHold, *, present: bool) -> GpuHold:
        if (FINALIZER in hold.metadata.finalizers) == present:
            return hold
        others = tuple(name for name in hold.metadata.finalizers if name != FINALIZER)
        finalizers = (*others, FINALIZER) if present else others
        written = holds.set_finalizers(self._client, hold, finalizers)
        self._replaced[hold.uid].add(hold.metadata.resource_version)
        # When the last finalizer goes, the reply is the object as it was before.
        return replace(written, metadata=replace(written.metadata, finalizers=finalizers))

    def _set_status(self, hold: GpuHold, wanted: HoldStatus) -> GpuHold:
        old = hold.typed_status()
        if (status := stored_status(wanted, old, timestamp())) == old:
            return hold
        if hold.uid in self._next_progress and _without_progress(status) == _without_progress(old):
            self.again_at(self._next_progress[hold.uid])
            return hold
        written = holds.set_status(self._client, hold, status)
        self._next_progress[hold.uid] = time.monotonic() + _PROGRESS_SECONDS
        if written.metadata.resource_version != hold.metadata.resource_version:  # An older schema may drop the news.
            self._replaced[hold.uid].add(hold.metadata.resource_version)
        return written
