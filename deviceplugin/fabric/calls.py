"""The calls to the fabric, on threads of their own, so that a slow one delays no other GPU."""

import logging
import threading
import time
from collections.abc import Callable, Collection

from msgspec.structs import replace

from deviceplugin.errors import describe
from deviceplugin.fabric.policy.attachments import CALLS
from deviceplugin.fabric.policy.observation import Outcome
from deviceplugin.fabric.types import Attachment, Backend, FabricError, FabricGpu, FabricRefusedError

log = logging.getLogger(__name__)

_AT_ONCE = 16
_BREATH_SECONDS = 0.5
_FIRST_RETRY_SECONDS = 1
_LAST_RETRY_SECONDS = 30


class Lister:
    def __init__(self, backend: Backend, interval: float, on_change: Callable[[], None]) -> None:
        self.latest: tuple[tuple[FabricGpu, ...], float | None] = (), None  # and when it was asked for
        self.problem: str | None = None
        self._backend, self._interval, self._on_change = backend, interval, on_change
        self._moved: dict[str, tuple[float, str | None]] = {}
        self._lock, self._again = threading.Lock(), threading.Event()
        threading.Thread(target=self._run, name="lister", daemon=True).start()

    def moved(self, gpu_id: str, node: str | None) -> None:
        """What a call has just done holds against every list that was asked for before."""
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
            return replace(gpu, state="attached" if node else "free", node=node)

        self._moved = {key: move for key, move in self._moved.items() if move[0] >= (asked_at or 0)}
        self.latest = tuple(corrected(gpu) if gpu.id in self._moved else gpu for gpu in gpus), asked_at

    def _run(self) -> None:
        delay = _FIRST_RETRY_SECONDS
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
                self.problem, delay = None, _FIRST_RETRY_SECONDS
            self._on_change()
            if self.problem:
                time.sleep(min(delay, self._interval))
            elif self._again.wait(self._interval):
                time.sleep(_BREATH_SECONDS)  # many failures are answered by one list
            delay = min(delay * 2, _LAST_RETRY_SECONDS)


class Calls:
    def __init__(
        self, backend: Backend, lister: Lister, may_act: Callable[[], bool], on_change: Callable[[], None]
    ) -> None:
        self._backend, self._lister, self._may_act, self._on_change = backend, lister, may_act, on_change
        self._turns = threading.Semaphore(_AT_ONCE)
        self._outcomes: dict[tuple[str, str], Outcome] = {}
        self._retries: dict[tuple[str, str], tuple[float, float]] = {}  # when, and after what wait

    def outcome(self, record: Attachment) -> Outcome | None:
        return self._outcomes.get((record.token, record.phase))

    def make(self, records: Collection[Attachment]) -> float | None:
        """Starts the calls that the stored records ask for. Returns the seconds until one is to be tried again."""
        due = {(record.token, str(record.phase)): record for record in records if record.phase in CALLS}
        for key in list(self._outcomes.keys() - due.keys()):
            del self._outcomes[key]
            self._retries.pop(key, None)
        waits, now = [], time.monotonic()
        for key, record in due.items():
            last = self._outcomes.get(key)
            if last and last.state in ("running", "done"):
                continue
            if last and (left := self._retries[key][0] - now) > 0:
                waits.append(left)
                continue
            self._outcomes[key] = Outcome("running", last.why if last else "")
            threading.Thread(target=self._call, args=(key, record), name="fabric", daemon=True).start()
        return min(waits, default=None)

    def _call(self, key: tuple[str, str], record: Attachment) -> None:
        attaching, outcome = CALLS[record.phase] == "attach", Outcome("done")
        try:
            with self._turns:
                if not self._may_act():  # a late renewal may yet bring the lead back
                    raise FabricError("this controller's Lease has run out")
                (self._backend.attach if attaching else self._backend.detach)(record.gpu, record.node)
            self._lister.moved(record.gpu, record.node if attaching else None)
        except Exception as error:  # whatever it is, the record must not wait for a dead thread
            refused = isinstance(error, FabricRefusedError)
            outcome = Outcome("refused" if refused else "failed", describe(error), time.time())
            self._lister.refresh()
            wait = min(self._retries.get(key, (0, _FIRST_RETRY_SECONDS / 2))[1] * 2, _LAST_RETRY_SECONDS)
            self._retries[key] = time.monotonic() + wait, wait
        self._outcomes[key] = outcome
        self._on_change()
