"""The store of a command with `--node`. A request is a GPUHold, and the answer is in its status."""

import contextlib
import functools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from http import HTTPStatus

import click

from deviceplugin.agent import client as agent_client
from deviceplugin.agent.dry_run_files import EvictionRefusal
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.holds import specs
from deviceplugin.holds.requests import check_source, shown_hold
from deviceplugin.holds.waiting import NO_AGENT, Deadline, follow
from deviceplugin.kube import gpu_nodes, people
from deviceplugin.kube.client import MERGE_PATCH, ApiError, Client, PartialObject
from deviceplugin.kube.hold_specs import hold_object
from deviceplugin.kube.holds import PATH, GpuHold, delete_hold, find_hold, hold_path, set_finalizers
from deviceplugin.kube.watch import NodeCollection
from deviceplugin.model import objects
from deviceplugin.model.assignments import OWN_SOURCE, Assignment
from deviceplugin.model.claims import Json
from deviceplugin.model.status import AssignmentStatus, Blocker, Status
from deviceplugin.parsing.text import one_line

_OBJECT_NAME = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*"
_ATTEMPTS = 5  # A write conflicts each time that the agent has updated the object first.
_AGENT_CHECK_SECONDS = 2
_LAG_SECONDS = 6  # An agent writes its GPUNode at most once in 5 s.
_LEAVING_SECONDS = 10  # for the earlier object of a name, as after a timeout


class ObjectStore:
    """A `HoldStore`. It can be made for a node that has no agent, whose holds can still be ended."""

    poll_seconds = 0.25

    def __init__(self, client: Client, node: str) -> None:
        self._client, self._node = client, node
        self.status_command = f"`gpuplug status --node {node}`"
        with _explained():
            self._holds = {hold.metadata.name: hold for hold in self._list()}
        published, self.gone = self._read_node()
        self.status = specs.with_objects(published, self._holds.values())
        self._began = self._checked_at = time.monotonic()
        self._gone_now = self.gone  # as of `_checked_at`
        self._replaced: dict[str, Assignment | None] = {}  # what each object asked for before this command wrote it

    def _list(self) -> list[GpuHold]:
        found, _ = NodeCollection(self._client, PATH, GpuHold, self._node).all()
        return list(found.values())

    def _read_node(self) -> tuple[Status, str]:
        try:
            view = gpu_nodes.read_node(self._client, self._node)
        except ApiError as error:
            if error.code != HTTPStatus.NOT_FOUND or not self._holds:
                raise
            return Status(version=1, node=self._node, stale=True), error.problem  # Its holds outlast a Node.
        return view.status, gpu_nodes.gone_error(view).problem if view.gone else ""

    @functools.cached_property
    def user(self) -> str:
        return people.own_name(self._client)

    def source(self, hold_id: str) -> str:
        return objects.source_of(hold_id)

    def read(self, hold_id: str) -> Assignment | None:
        hold = self._holds.get(hold_id)
        return specs.request_of(hold) if hold and not specs.has_ended(hold) else None

    def remedy_for(self, hold_id: str, source: str) -> str:
        if source == OWN_SOURCE:
            return f"the agent of {self._node} has made it for its own work on the GPU, and ends it by itself"
        return f"that is a file on {self._node}, so only a command or an edit on that node can change it"

    def check(self, request: Assignment) -> None:
        if not re.fullmatch(_OBJECT_NAME, request.id):
            problem = f"with --node the id names an object, which {request.id!r} cannot"
            raise BadInputError(problem, "use lower-case letters, digits and inner `-.`")
        if not self.status.gpus and self.gone:
            raise GpuplugError(self.gone, "`gpuplug status --all-nodes` lists the nodes")
        hold = self._holds.get(request.id) or self._find(request.id)
        if hold and not specs.has_ended(hold) and (problem := hold_object(hold).problem):
            raise GpuplugError(f"GPUHold {request.id}: {problem}", "mend it with `kubectl edit`, or release it")
        if (earlier := self.read(request.id)) and earlier.action:
            problem = f"{request.id} is for maintenance ({earlier.action}), and cannot be changed"
            raise GpuplugError(problem, "choose another name, or release it")

    def _find(self, hold_id: str) -> GpuHold | None:
        with _explained():
            hold = find_hold(self._client, hold_id)
        if hold and hold.node_name != self._node:
            other = one_line(str(hold.node_name))
            problem = f"the hold {hold_id} is on the node {other}, and a hold's name is cluster-wide"
            raise GpuplugError(problem, f"choose another name, or use --node {other}")
        return hold

    def write(self, request: Assignment) -> None:
        earlier = self._replaced[request.id] = self.read(request.id)
        try:
            with _explained():
                self._holds[request.id] = self._change(request, earlier) if earlier else self._create(request)
        except ApiError as error:
            if not _is_outage(error):  # It was refused, so whatever has that name is not this command's.
                del self._replaced[request.id]
            raise

    def _create(self, request: Assignment) -> GpuHold:
        if request.id in self._holds:  # It is refused or leaving, and its name has to be free first.
            self._delete(request.id)
            try:
                follow(lambda: self.leaving(request.id), Deadline(_LEAVING_SECONDS), self.poll_seconds)
            except agent_client.InterruptedWaitError as error:
                problem = f"the earlier {request.id} is still being released ({error})"
                raise GpuplugError(problem, "wait for that, or choose another name") from error
            del self._holds[request.id]
        return self._client.request("POST", PATH, GpuHold, json=self._new_object(request))

    def _new_object(self, request: Assignment) -> Json:
        spec = specs.spec_of(request, self._node)
        return {"apiVersion": objects.API_VERSION, "kind": "GPUHold", "metadata": {"name": request.id}, "spec": spec}

    def keeps_action(self, request: Assignment) -> bool:
        """Tried in a dry run. An older schema drops the field, and what is left would evict pods and hold for ever."""
        with _explained():
            tried = self._client.request(
                "POST", PATH, GpuHold, json=self._new_object(request), params={"dryRun": "All"}
            )
        return bool(tried.spec.get("action") == request.action)

    def _change(self, request: Assignment, earlier: Assignment) -> GpuHold:
        """Sends only what differs, so the rest stays as somebody wrote it."""
        known = self._holds[request.id]
        old = specs.spec_of(earlier, self._node)
        if request.limits != earlier.limits:  # The object may spell the size of a page in its own way.
            old["limits"] = known.spec.get("limits")
        changes = specs.difference(old, specs.spec_of(request, self._node))

        def patch(hold: GpuHold) -> GpuHold:
            if hold.spec != known.spec:
                raise ApiError(f"somebody has just changed {request.id}", "try again", code=HTTPStatus.GONE)
            made = str(hold.metadata.generation + 1) if self.user else None
            signature = {objects.CHANGED_BY: self.user or None, objects.CHANGED_GENERATION: made}
            return self._patch(hold, signature, changes) if changes else hold

        if (changed := self._on_latest(known, patch)) is None:
            raise ApiError(f"{request.id} has just been released", "try again", code=HTTPStatus.GONE)
        return changed

    def _patch(self, hold: GpuHold, annotations: Json, spec: Json) -> GpuHold:
        metadata = {"resourceVersion": hold.metadata.resource_version, "annotations": annotations}
        body = {"metadata": metadata, "spec": spec}
        return self._client.request("PATCH", hold_path(hold.metadata.name), GpuHold, json=body, headers=MERGE_PATCH)

    def _latest(self, known: GpuHold) -> GpuHold | None:
        """None once the object is gone, even if another has its name."""
        hold = find_hold(self._client, known.metadata.name)
        return hold if hold and hold.uid == known.uid else None

    def _on_latest(self, known: GpuHold, write: Callable[[GpuHold], GpuHold | None]) -> GpuHold | None:
        for _ in range(_ATTEMPTS):
            try:
                return write(hold) if (hold := self._latest(known)) else None
            except ApiError as error:
                if error.code not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                    raise
        raise ApiError(f"{known.metadata.name} keeps changing", "try again", code=HTTPStatus.CONFLICT)

    def is_stored(self, request: Assignment) -> bool:
        """It goes by the content, because a write that was interrupted may have arrived all the same."""
        if request.id not in self._replaced or (hold := find_hold(self._client, request.id)) is None:
            return False
        if hold.metadata.deletion_timestamp or not specs.asks_for(hold, request, self._node):
            return False
        self._holds[request.id] = hold
        return True

    def take_back(self, request: Assignment) -> bool:
        if not self.is_stored(request):
            return False
        if earlier := self._replaced[request.id]:
            self._change(earlier, request)
        else:
            self._delete(request.id)
        return True

    def _latest_status(self) -> Status | None:
        with contextlib.suppress(ApiError):
            view = gpu_nodes.read_node(self._client, self._node, check=False)
            return None if view.gone else specs.with_objects(view.status, self._list())
        return None

    def answer(self, request: Assignment) -> AssignmentStatus | Sequence[Blocker]:
        if (written := self._holds.get(request.id)) is None:
            return self._answer_to_file(request.id)
        try:
            hold = self._latest(written)
        except ApiError as error:
            return _outage(error)
        if hold is None or specs.is_leaving(hold):
            raise GpuplugError(f"{request.id} was released while it waited")
        if absence := self._absence():
            return absence
        is_answered = hold.typed_status().observed_generation >= written.metadata.generation
        return specs.answer_of(hold) if is_answered else []

    def progress(self, request: Assignment) -> objects.HoldStatus | Sequence[Blocker]:
        """As `answer`, for a hold with an action. Its outcome counts even if the agent has gone since."""
        try:
            hold = self._latest(self._holds[request.id])
        except ApiError as error:
            return _outage(error)
        if hold and specs.is_finished(hold):
            return hold.typed_status()
        if hold is None or hold.metadata.deletion_timestamp:
            problem = f"{request.id} was released before its outcome was known"
            raise GpuplugError(problem, f"`gpuplug events --node {self._node}` tells what has happened")
        return self._absence() or hold.typed_status()

    def _answer_to_file(self, hold_id: str) -> AssignmentStatus | Sequence[Blocker]:
        """For a cordon that was made on the node. It counts only once the GPUNode has had time to show its end."""
        if (status := self._latest_status()) is None or self._absence():
            return self._absence()
        if (shown := shown_hold(status, hold_id)) is None:
            raise GpuplugError(f"{hold_id} has just been released on the node", "try again")
        return shown if time.monotonic() - self._began > _LAG_SECONDS else []

    def _absence(self) -> list[Blocker]:
        """What a gone agent has left in an object is no answer."""
        if time.monotonic() - self._checked_at >= _AGENT_CHECK_SECONDS:
            with contextlib.suppress(ApiError):
                _, self._gone_now = self._read_node()
            self._checked_at = time.monotonic()
        return [Blocker(NO_AGENT, f"{self._gone_now}; waiting for it to come back")] if self._gone_now else []

    def end(self, hold_id: str) -> bool:
        if hold_id not in self._holds:
            check_source(self, hold_id)
            if re.fullmatch(_OBJECT_NAME, hold_id) and (hold := self._find(hold_id)):
                self._holds[hold_id] = hold
            else:
                return False
        with _explained():
            self._delete(hold_id)
        return True

    def _delete(self, hold_id: str) -> None:
        def delete(hold: GpuHold) -> None:
            if hold.metadata.deletion_timestamp is None:
                if self.user:
                    hold = self._patch(hold, {objects.RELEASED_BY: self.user}, {})
                delete_hold(self._client, hold)

        def let_go(hold: GpuHold) -> None:
            others = tuple(name for name in hold.metadata.finalizers if name != objects.FINALIZER)
            set_finalizers(self._client, hold, others)

        self._on_latest(self._holds[hold_id], delete)
        if self.gone and self._is_node_deleted():
            self._on_latest(self._holds[hold_id], let_go)
            click.echo(f"the Node {self._node} does not exist, so {hold_id} is removed without its agent", err=True)

    def _is_node_deleted(self) -> bool:
        try:
            return self._client.find(f"api/v1/nodes/{self._node}", PartialObject) is None
        except ApiError as error:
            if error.code != HTTPStatus.FORBIDDEN:
                raise
        return False

    def leaving(self, hold_id: str) -> Sequence[Blocker] | None:
        if hold_id not in self._holds:  # It came from a file that is gone already.
            status = self._latest_status()
            return self._absence() if status is None else agent_client.release_blockers(status, hold_id)
        try:
            hold = self._latest(self._holds[hold_id])
        except ApiError as error:
            return _outage(error)
        if hold is None:
            return None
        shown = hold.typed_status()
        return self._absence() or (shown.waiting_for if shown.phase == "Releasing" else [])

    def is_caller(self, blocker: Blocker, hold_id: str = "") -> bool:
        return False

    def try_evictions(self, pods: Sequence[str], seconds: float) -> dict[str, EvictionRefusal]:
        """With the caller's own rights, since an agent takes dry runs only on its node."""
        refusals = {}
        for pod in pods:
            try:
                people.try_eviction(self._client, pod, seconds)
            except ApiError as error:
                if error.code == HTTPStatus.FORBIDDEN:
                    raise GpuplugError(f"you may not try the eviction of {pod}", "that needs pods/eviction") from error
                if error.code is None:
                    raise
                refusals[pod] = EvictionRefusal.of(str(error))
        return refusals


def _is_outage(error: ApiError) -> bool:
    return error.code is None or error.code == HTTPStatus.TOO_MANY_REQUESTS or error.code >= 500


def _outage(error: ApiError) -> list[Blocker]:
    """A wait goes on through an outage, as it does through a restart of the agent."""
    if not _is_outage(error):
        raise gpu_nodes.explained(error) from error
    return [Blocker("ApiServerUnreachable", one_line(error.problem))]


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.code == HTTPStatus.FORBIDDEN:
            remedy = "holding needs the ClusterRole gpuplug-operator, which an admin can bind to you"
            raise ApiError(one_line(error.problem), remedy, code=error.code) from error
        raise gpu_nodes.explained(error) from error
