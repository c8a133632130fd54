"""Where `top` gets the figures of other nodes."""

import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.model.fleet import NodeView, in_counting_order
from deviceplugin.model.stats import NodeStats
from deviceplugin.model.top import Failure, Top

_MOST_AT_ONCE = 32
_NO_ANSWER_YET = "no answer yet; try it alone, with --node"

_Answer = NodeStats | Failure


class OtherNodes:
    """Asks nodes side by side. One that is slow keeps its one open request, and the others are asked again meanwhile.

    The threads are its own, because a ThreadPoolExecutor would keep the program from ending until they have.
    """

    def __init__(self, views: Callable[[], Sequence[NodeView]], ask: Callable[[NodeView], NodeStats]) -> None:
        self._views, self._ask = views, ask
        self._queue: queue.PriorityQueue[tuple[bool, int, NodeView, Future[_Answer]]] = queue.PriorityQueue()
        self._numbers = itertools.count()
        self._threads = 0
        self._open: dict[str, Future[_Answer]] = {}
        self._latest: dict[str, _Answer] = {}

    def read(self, seconds: float) -> Top:
        """A node that takes longer than `seconds` is shown with its answer to the request before."""
        views = sorted(self._views(), key=lambda view: in_counting_order(view.name))
        if not views:
            problem = "no agent has reported to this cluster"
            raise GpuplugError(problem, "check that gpuplug's pods run, and are of this release")
        self._collect()
        for view in views:
            if view.name not in self._open:
                self._start(view)
        wait(self._open.values(), seconds)
        self._collect()
        answers = [self._latest.get(view.name) or Failure(node=view.name, message=_NO_ANSWER_YET) for view in views]
        return Top(
            nodes=tuple(one for one in answers if isinstance(one, NodeStats)),
            failures=tuple(one for one in answers if isinstance(one, Failure)),
        )

    def _collect(self) -> None:
        for name in [name for name, request in self._open.items() if request.done()]:
            self._latest[name] = self._open.pop(name).result()

    def _start(self, view: NodeView) -> None:
        """A node that has failed goes last, so that many silent ones do not hold up those that answer."""
        self._open[view.name] = Future()
        has_failed = isinstance(self._latest.get(view.name), Failure)
        self._queue.put((has_failed, next(self._numbers), view, self._open[view.name]))
        if self._threads < min(len(self._open), _MOST_AT_ONCE):
            self._threads += 1
            threading.Thread(target=self._work, name="top", daemon=True).start()

    def _work(self) -> None:
        while True:
            _, _, view, request = self._queue.get()
            try:
                request.set_result(self._ask(view))
            except Exception as error:  # Whatever one node causes must cost only its own rows.
                request.set_result(Failure(node=view.name, message=describe(error)))
