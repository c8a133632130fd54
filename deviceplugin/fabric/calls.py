"""The calls to the fabric, on threads of their own, so that a slow one delays no other GPU."""

import math
import threading
import time
from collections.abc import Callable, Collection

from msgspec.structs import replace

from deviceplugin.errors import describe
from deviceplugin.fabric.policy.attachments import CALLS
from deviceplugin.fabric.policy.observation import Outcome
from deviceplugin.fabric.types import Attachment, Backend, FabricError, FabricGpu, FabricRefusedError
from deviceplugin.host.backoff import Backoff

_AT_ONCE = 16
_MIN_INTERVAL_SECONDS = 0.5
_RETRY_SECONDS = 1, 30  # the first delay and the longest


class Lister:
    """Keeps the fabric's list of GPUs current: at each interval, and at once after a call has failed."""

    def __init__(self, backend: Backend, interval: float, on_change: Callable[[], None]) -> None:
        self.latest: tuple[tuple[FabricGpu, ...], float | None] = (), None  # with the time at which it was asked for
        self.problem: str | None = None
        self._backend, self._interval, self._on_change = backend, interval, on_change
        self._moved: dict[str, tuple[float, str | None]] = {}
        self._lock, self._again = threading.Lock(), threading.Event()
        threading.Thread(target=self._run, name="lister", daemon=True).start()

    def moved(self, gpu_id: str, node: str | None) -> None:
        """Records what a call has just done, which overrides every list that was asked for earlier."""
        with self._lock:
            self._moved[gpu_id] = time.time(), node
            self._set(*self.latest)

    def refresh(self) -> None:
        self._again.set()

    def _set(self, gpus: tuple[FabricGpu, ...], asked_at: float | None) -> None:
        def corrected(gpu: FabricGpu) -> FabricGpu:
            node = self._moved[gpu.id][1]
            if node is None and gpu.state == "failed":
                return gpu
            if node is None and gpu.restriction:
                return replace(gpu, state="busy", node=None)
            return replace(gpu, state="attached" if node else "free", node=node)

        self._moved = {key: move for key, move in self._moved.items() if move[0] >= (asked_at or 0)}
        self.latest = tuple(corrected(gpu) if gpu.id in self._moved else gpu for gpu in gpus), asked_at

    def _run(self) -> None:
        backoff = Backoff(*_RETRY_SECONDS)
        while True:
            self._again.clear()
            asked_at = time.time()
            try:
                gpus = self._backend.list()
            except Exception as error:  # a dead thread would leave the last list in force for ever
                self.problem = f"cannot list the fabric's GPUs: {describe(error)}"
            else:
                with self._lock:
                    self._set(gpus, asked_at)
                self.problem = None
                backoff.reset()
            self._on_change()
            if self.problem:
                time.sleep(min(backoff.next_delay(), self._interval))
            elif self._again.wait(self._interval):
                time.sleep(_MIN_INTERVAL_SECONDS)  # so that one list serves many failed calls


class _Call:
    """The attach or detach that one phase of one record asks for, over all its tries."""

    def __init__(self) -> None:
        self.outcome = Outcome("running")
        self.backoff = Backoff(*_RETRY_SECONDS)
        self.due_at = 0.0  # infinite while it runs, and once it is done


class Calls:
    """Makes the call of each stored record, until it has succeeded or the record has entered another phase."""

    def __init__(
        self, backend: Backend, lister: Lister, may_act: Callable[[], bool], on_change: Callable[[], None]
    ) -> None:
        self._backend, self._lister, self._may_act, self._on_change = backend, lister, may_act, on_change
        self._turns = threading.Semaphore(_AT_ONCE)
        self._calls: dict[tuple[str, str], _Call] = {}  # by token and phase

    def outcome(self, record: Attachment) -> Outcome | None:
        call = self._calls.get((record.token, record.phase))
        return call.outcome if call else None

    def make(self, records: Collection[Attachment]) -> float:
        """Starts the calls that are due. Returns the seconds until the next retry, which may be infinite."""
        needed = {(record.token, str(record.phase)): record for record in records if record.phase in CALLS}
        self._calls = {key: self._calls.get(key) or _Call() for key in needed}
        now = time.monotonic()
        for key, call in self._calls.items():
            if call.due_at <= now:
                call.outcome, call.due_at = Outcome("running", call.outcome.why), math.inf
                threading.Thread(target=self._call, args=(call, needed[key]), name="fabric", daemon=True).start()
        return min((call.due_at - now for call in self._calls.values()), default=math.inf)

    def _call(self, call: _Call, record: Attachment) -> None:
        attaching = record.phase == "attaching"
        try:
            with self._turns:
                if not self._may_act():  # a late renewal may yet bring the lead back
                    raise FabricError("this controller's Lease has run out")
                (self._backend.attach if attaching else self._backend.detach)(record.gpu, record.node)
            if attaching or not record.failure:
                self._lister.moved(record.gpu, record.node if attaching else None)
            else:  # After a refused attach a detach has nothing to do, and succeeds even if another host has the GPU.
                self._lister.refresh()
            call.outcome = Outcome("done")
        except Exception as error:  # whatever it is, the record must not wait for a dead thread
            refused = isinstance(error, FabricRefusedError)
            call.outcome = Outcome("refused" if refused else "failed", describe(error), time.time())
            self._lister.refresh()
            call.due_at = time.monotonic() + call.backoff.next_delay()  # last, because it lets the next try begin
        self._on_change()
