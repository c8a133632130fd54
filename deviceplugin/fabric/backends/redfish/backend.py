"""Attach and detach: read the block, decide, ask once, follow the task, and read the block again.

Where the request cannot carry the block's ETag, another client can come between our read and our request. The service
then refuses one of the two or, if it shares blocks, grants both. So an attach counts only if the node is the block's
sole holder afterwards. We honour `Reserved` but do not set it: that write would race in the same way, and since the
flag names no owner, one that a killed controller left behind could never be cleared safely.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator

from deviceplugin.fabric.backends.redfish.availability import why_not_free
from deviceplugin.fabric.backends.redfish.blocks import Blocks
from deviceplugin.fabric.backends.redfish.collection import canonical
from deviceplugin.fabric.backends.redfish.schema import Block, System
from deviceplugin.fabric.backends.redfish.session import OVERLOADED, Session, outcome_of
from deviceplugin.fabric.backends.redfish.systems import Systems
from deviceplugin.fabric.backends.redfish.transport import Deadline, Reply, retry_after
from deviceplugin.fabric.types import FabricError, FabricGpu, FabricRefusedError, RedfishConfig

_STALE = (412, 428)
_TRIES = 6
_LAG_SECONDS = 10  # between a task's end and the block showing it

# Reads the block and the system again, and returns them unless the move is done.
_Check = Callable[[], tuple[Block, System] | None]


class Redfish:
    """The back end for a Redfish composition service, in which each GPU is a resource block and each node a system."""

    def __init__(self, config: RedfishConfig, *, move_seconds: float = 300, list_seconds: float = 120) -> None:
        self._session = Session(config)
        self._systems = Systems(self._session, config.systems)
        self._blocks = Blocks(self._session, self._systems)
        self._move_seconds, self._list_seconds = move_seconds, list_seconds
        self._patching: dict[str, threading.Lock] = {}
        self._closed = threading.Event()

    def list(self) -> tuple[FabricGpu, ...]:
        deadline = Deadline("listing the fabric's GPUs", self._list_seconds, self._closed)
        gpus = self._blocks.gpus(deadline)
        self._systems.prepare(deadline)
        return gpus

    def attach(self, gpu_id: str, node: str) -> None:
        deadline = Deadline(f"attaching {gpu_id} to {node}", self._move_seconds, self._closed)
        needed = functools.partial(self._needs_attach, gpu_id, node, deadline)
        # Our own request can make the block look busy before it looks composed, which must not count as a refusal.
        self._move(needed, lambda: self._unattached(gpu_id, node, deadline), deadline, add=True)

    def detach(self, gpu_id: str, node: str) -> None:
        deadline = Deadline(f"detaching {gpu_id} from {node}", self._move_seconds, self._closed)
        needed = functools.partial(self._needs_detach, gpu_id, node, deadline)
        self._move(needed, needed, deadline, add=False)

    def close(self) -> None:
        self._closed.set()
        self._session.close()

    def _needs_attach(self, gpu_id: str, node: str, deadline: Deadline) -> tuple[Block, System] | None:
        """As `_unattached`, but it also refuses a block that is not ours to take."""
        if (pair := self._unattached(gpu_id, node, deadline)) is None:
            return None
        block, system = pair
        if (card := self._blocks.only_gpu(block, deadline)) is None:
            raise FabricRefusedError(f"the block {gpu_id} is not a single GPU", "split it in the fabric's manager")
        if not (block.etag and system.actions.add):  # The request cannot name what we saw, so the block is read last.
            block = self._settled(gpu_id, deadline) or block
        if why := why_not_free(block, card, self._session.client):
            raise FabricRefusedError(f"{gpu_id} is {why}", "see to it in the fabric's manager")
        return block, system

    def _unattached(self, gpu_id: str, node: str, deadline: Deadline) -> tuple[Block, System] | None:
        """None once the node alone has the block."""
        if (block := self._settled(gpu_id, deadline)) is None:
            raise FabricRefusedError(f"the fabric has no block {gpu_id}")
        if block.fault:
            raise FabricRefusedError(f"the fabric says that {gpu_id} is {block.fault}", "repair it there")
        system = self._systems.of(node, deadline)
        others = [holder.path for holder in block.holders if canonical(holder.path) != canonical(system.path)]
        if _holds(system, block) and not others:
            return None
        if block.state != "Unused":
            holder = others[0] if others else "another client"
            raise FabricRefusedError(f"{gpu_id} is taken by {holder}", "release it there")
        return block, system

    def _needs_detach(self, gpu_id: str, node: str, deadline: Deadline) -> tuple[Block, System] | None:
        if (block := self._settled(gpu_id, deadline)) is None or block.state == "Unused":
            return None
        system = self._systems.of(node, deadline)
        return (block, system) if _holds(system, block) else None

    def _settled(self, gpu_id: str, deadline: Deadline) -> Block | None:
        """The block, once no task is changing it. Such a task may be that of a controller which was killed."""
        while (block := self._blocks.collection.get(gpu_id, deadline)) and block.state == "Composing":
            deadline.pause()
        return block

    def _move(self, needed: _Check, pending: _Check, deadline: Deadline, *, add: bool) -> None:
        """`needed` is asked before each request, and `pending` after it."""
        for tries_left in reversed(range(_TRIES)):
            if (pair := needed()) is None:
                return
            block, system = pair
            if action := system.actions.add if add else system.actions.remove:
                # The system's ETag is left out: any other GPU's move changes it, and the decision does not rest on it.
                etag = {"ResourceBlockETag": block.etag} if block.etag else {}
                body = {"ResourceBlock": {"@odata.id": block.path}, **etag}
                first = self._session.send("POST", action.target, deadline, body)
                last = self._follow(first, deadline)
            else:
                with self._turn(system, deadline):
                    if (pair := needed()) is None:
                        return
                    first = self._patch(*pair, deadline, add=add)
                    last = self._follow(first, deadline)
            if last.status not in _STALE and first.status not in OVERLOADED:
                self._confirm(pending, first, last, deadline)
                return
            if tries_left:
                deadline.pause(retry_after(first.headers))
        raise FabricError(f"{self._session.complaint(last)}, {_TRIES} times in a row")

    @contextlib.contextmanager
    def _turn(self, system: System, deadline: Deadline) -> Iterator[None]:
        """A PATCH names blocks by position, so a system gets one at a time."""
        lock = self._patching.setdefault(canonical(system.path), threading.Lock())
        while not lock.acquire(timeout=min(deadline.left(), 1)):
            continue
        try:
            yield
        finally:
            lock.release()

    def _patch(self, block: Block, system: System, deadline: Deadline, *, add: bool) -> Reply:
        paths = _block_paths(system)
        if (canonical(block.path) in paths) == add:
            raise FabricError(f"{system.path} and {block.path} disagree on whether they are joined")
        kept: tuple[object, ...] = tuple(None if path == canonical(block.path) else {} for path in paths)
        body = {"Links": {"ResourceBlocks": (*kept, {"@odata.id": block.path}) if add else kept}}
        headers = {"If-Match": system.etag} if system.etag else {}
        return self._session.send("PATCH", system.path, deadline, body, headers)

    def _follow(self, reply: Reply, deadline: Deadline) -> Reply:
        """Polls a task, and returns its last reply. Some services answer 200 with the task while it runs."""
        task = outcome_of(reply)
        if reply.status != 202 or not (monitor := reply.headers.get("location") or task.task_monitor or task.path):
            return reply
        while (reply.status in (202, *OVERLOADED) or task.running) and not task.failed:
            deadline.pause(retry_after(reply.headers))
            reply = self._session.send("GET", monitor, deadline)
            task = outcome_of(reply)
            if reply.status in OVERLOADED and "retry-after" not in reply.headers:
                break  # it may be the task's own result, so the block's state has to decide
        return reply

    def _confirm(self, pending: _Check, first: Reply, last: Reply, deadline: Deadline) -> None:
        """Only the block's state counts: an error can hide a success, and the other way round."""
        unknown = first.status == 202 and last.status in (404, 410, *OVERLOADED)
        failed = outcome_of(last).failed or (last.status >= 300 and not unknown)
        end = time.monotonic() + _LAG_SECONDS
        while pending():
            if last.status == 403:
                raise FabricError(self._session.complaint(last), "give the account the right to compose systems")
            if failed:
                final = first.status < 500 and first.status != 408
                raise (FabricRefusedError if final else FabricError)(self._session.complaint(last))
            if time.monotonic() > end:
                raise FabricError(f"{self._session.complaint(last)}, but the block has not changed")
            deadline.pause()


def _block_paths(system: System) -> tuple[str, ...]:
    return tuple(canonical(link.path) if link else "" for link in system.links.resource_blocks or ())


def _holds(system: System, block: Block) -> bool:
    if block.holders:
        return canonical(system.path) in (canonical(holder.path) for holder in block.holders)
    return block.state != "Unused" and canonical(block.path) in _block_paths(system)
