"""The store of a command on the node. A request is an assignments file, and the answer is in `status.json`."""

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from deviceplugin.agent import client, dry_run_files
from deviceplugin.agent.assignments import parse_assignments
from deviceplugin.agent.planner.reasons import PROCESSES, WORKLOAD
from deviceplugin.agent.status_file import full_folder, read_status
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.holds.requests import check_source, request_behind, same_gpus, shown_hold
from deviceplugin.holds.waiting import NO_AGENT, Deadline, follow, problems_of, releasing, wait_until
from deviceplugin.host import files
from deviceplugin.host.live import LiveFile
from deviceplugin.host.processes import stat_fields
from deviceplugin.model.assignments import OWN_SOURCE, Assignment, ReleaseRequest
from deviceplugin.model.objects import is_from_object
from deviceplugin.model.status import SHARED_HOLDS, AssignmentStatus, Blocker, Status
from deviceplugin.parsing.documents import MAX_BYTES
from deviceplugin.parsing.files import read_file
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths

_REMAINING_SECONDS = 1.5  # It is so short that the end of a borrow shows no routine step.


class FileStore:
    """A `HoldStore`. It also does what only a command on the node can: borrow, and force a release."""

    gone = ""
    poll_seconds = 0.05
    status_command = "`gpuplug status`"

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self.status = client.require_agent(paths)
        self._entries: dict[str, Path] = {}  # the file of each request that this command waits for
        self._replaced: dict[str, tuple[bytes, int] | None] = {}  # what it had before, and its mode

    @property
    def user(self) -> str:
        """Only root's SUDO_USER counts, since anybody can set a variable."""
        import pwd  # Windows has none, and loads this module too.

        if os.geteuid() == 0 and (caller := os.environ.get("SUDO_USER")):
            return caller
        try:
            return pwd.getpwuid(os.geteuid()).pw_name
        except KeyError:
            return f"uid {os.geteuid()}"

    def source(self, hold_id: str) -> str:
        return str(client.hold_file(self._paths, self.status, hold_id))

    def read(self, hold_id: str) -> Assignment | None:
        source = self.source(hold_id)
        try:
            found, _ = parse_assignments(read_file(self._paths.etc().target(Path(source)), MAX_BYTES), source)
        except (FileNotFoundError, NotADirectoryError, BadInputError):
            return None
        except PermissionError:  # A file with variables is closed to others, who may still try a dry run.
            found = [request_behind(shown) for shown in self.status.assignments if shown.source == source]
        ended = {(one.id, one.generation) for one in self.status.ended}
        return next((a for a in found if a.id == hold_id and (a.id, a.generation) not in ended), None)

    def remedy_for(self, hold_id: str, source: str) -> str:
        if is_from_object(source):
            return f"change it with --node {self.status.node}"
        if source == OWN_SOURCE:
            return "the agent ends it when its work is done, or is no longer asked for"
        if Path(source).parent == self._paths.borrows:
            return "it ends with its command"
        return "gpuplug never edits that file; change or remove it there"

    def check(self, request: Assignment) -> None:
        path = Path(self.source(request.id))
        client.check_file_can_be_written(request, self.status, path, self._paths.etc().entry(path))

    def write(self, request: Assignment) -> None:
        source, etc = Path(self.source(request.id)), self._paths.etc()
        target, earlier = etc.target(source), None
        if target.exists():
            is_public = target.stat().st_mode & stat.S_IROTH
            earlier = read_file(target, MAX_BYTES), client.PUBLIC if is_public else client.PRIVATE
        self._replaced[request.id], self._entries[request.id] = earlier, etc.entry(source)
        try:
            client.write_hold_file(self._paths, etc.entry(source), *_file_of(request))
        except OSError as error:
            if error.errno == errno.EROFS and source.parent != self._paths.state_holds:
                raise GpuplugError(f"{source.parent} is read-only", "use --hold-store state") from error
            raise

    def is_stored(self, request: Assignment) -> bool:
        return request.id in self._entries and files.has_content(self._entries[request.id], *_file_of(request))

    def take_back(self, request: Assignment) -> bool:
        if not self.is_stored(request):
            return False
        path = self._entries[request.id]
        if earlier := self._replaced[request.id]:
            client.write_hold_file(self._paths, path, *earlier)
        else:
            files.remove(path)
        return True

    def _latest_status(self) -> Status | None:
        return read_status(self._paths.status)

    def answer(self, request: Assignment) -> AssignmentStatus | Sequence[Blocker]:
        if (status := self._latest_status()) is None:
            return [self._no_agent()]
        if any((ended.id, ended.generation) == (request.id, request.generation) for ended in status.ended):
            raise GpuplugError(f"{request.id} has expired already")
        if request.id in self._entries:
            exists = self._entries[request.id].exists()
        else:  # It is a cordon that was there already.
            exists = status.stale or client.is_assigned(status, request.id)
        if not exists:
            raise GpuplugError(f"{request.id} was released while it waited")
        found = next((shown for shown in status.assignments if self._answers(shown, request)), None)
        if found is None:
            return problems_of(status)
        if found.state == "waiting" and not found.waiting_for:
            return replace(found, waiting_for=tuple(problems_of(status)))
        return found

    def _answers(self, shown: AssignmentStatus, request: Assignment) -> bool:
        """Somebody may change a hold while it waits. What is stored then stands for the request."""
        if shown.id != request.id or shown.generation == request.generation:
            return shown.id == request.id
        if request.id not in self._entries:
            return shown.state != "refused"
        latest = self.read(request.id) if shown.state != "refused" else None
        return latest is not None and latest.generation == shown.generation and same_gpus(latest, request)

    def end(self, hold_id: str) -> bool:
        sources = client.sources_of(self.status, hold_id)
        in_force = shown_hold(self.status, hold_id)  # A refused object can have the id of a file's hold.
        if is_from_object(in_force.source) if in_force else any(map(is_from_object, sources)):
            self._announce_release(hold_id)  # This alone ends it, so it needs no API server.
            return True
        if not (in_force and in_force.source == self.source(hold_id)):
            check_source(self, hold_id)
        announcement = self._announce_release(hold_id)
        try:
            return client.end_hold(self._paths, self.status, hold_id) or bool(sources)
        except (GpuplugError, OSError):
            if announcement:
                files.remove(announcement)
            raise

    def _announce_release(self, hold_id: str) -> Path | None:
        """Tells the agent who ends the hold. The first entry of an id is the one in force, before a refused edit."""
        shown = next((a for a in self.status.assignments if a.id == hold_id), None)
        if shown is None or not (SHARED_HOLDS in self.status.capabilities or is_from_object(shown.source)):
            return None
        path = self._paths.release_requests / f"{hold_id}.json"
        if not os.path.lexists(path.parent):
            files.make_folder(path.parent)
            if (owner := client.agent_user(self._paths)) is not None:  # The agent removes the request.
                os.chown(path.parent, owner, -1, follow_symlinks=False)
        files.write_if_changed(path, stored.encode(ReleaseRequest(1, hold_id, shown.generation, self.user)))
        return path

    def leaving(self, hold_id: str) -> Sequence[Blocker] | None:
        if (status := self._latest_status()) is None:
            return [self._no_agent()]
        if status.stale or client.is_assigned(status, hold_id):
            return problems_of(status)
        return client.release_blockers(status, hold_id)

    def is_caller(self, blocker: Blocker, hold_id: str = "") -> bool:
        # In a container, our PIDs are not the agent's.
        has_variable = bool(hold_id) and os.environ.get("GPUPLUG_ALLOCATION_ID") == hold_id
        return has_variable or not self._callers.isdisjoint(blocker.pids)

    def try_evictions(self, pods: Sequence[str], seconds: float) -> dict[str, dry_run_files.EvictionRefusal]:
        try:
            return dry_run_files.try_evictions(self._paths, pods, seconds)
        except PermissionError:
            raise GpuplugError("only root may ask the agent", "use sudo") from None

    @contextlib.contextmanager
    def borrowing(self, request: Assignment, timeout: float | None) -> Iterator[tuple[LiveFile, AssignmentStatus]]:
        """Waits for a hold that lasts as long as the block. Its file is closed to others, who could keep the lock."""
        file = LiveFile(self._paths.borrows / f"{request.id}.yaml", client.PRIVATE, client.agent_user(self._paths))
        self._entries[request.id] = file.path
        try:
            with client.interruptible():
                file.write(client.assignments_text(request))
                bound = wait_until(self, request, Deadline(timeout))
            yield file, bound
        finally:
            file.remove()  # The agent still waits for any process that has the hold's marks.

    def remaining_workload(self, hold_id: str) -> list[Blocker]:
        """The processes that keep the GPUs of a borrow that has just ended. It waits only briefly for the agent."""
        remaining: list[Blocker] = []

        def waiting_for() -> Sequence[Blocker] | None:
            blockers = self.leaving(hold_id)
            remaining.extend(blocker for blocker in blockers or () if blocker.reason in (WORKLOAD, PROCESSES))
            return None if remaining or blockers is None else []

        with contextlib.suppress(GpuplugError), client.interruptible():
            follow(waiting_for, Deadline(_REMAINING_SECONDS), self.poll_seconds)
        return remaining

    def force_release(self, hold_id: str, timeout: float | None, *, earlier_only: bool) -> None:
        """Lets an ended hold's GPUs move on. `earlier_only` ignores a present hold of that name."""

        def waiting_for() -> Sequence[Blocker] | None:
            if (status := self._latest_status()) is None:
                return [self._no_agent()]
            is_bound = not earlier_only and client.is_assigned(status, hold_id)
            if status.stale or is_bound or hold_id in status.late_holds:
                return problems_of(status)
            return client.release_blockers(status, hold_id)

        request = LiveFile(self._paths.forced / f"{hold_id}.force")
        try:
            with releasing(self):
                request.write(b"")
                follow(waiting_for, Deadline(timeout), self.poll_seconds)
        finally:
            request.remove()

    def _no_agent(self) -> Blocker:
        return Blocker(
            NO_AGENT, full_folder(self._paths.status) or "the agent has stopped; waiting for it to come back"
        )

    @functools.cached_property
    def _callers(self) -> set[int]:
        """This process, its parent, and so on, for as far as they can be read."""
        pids = [os.getpid()]
        with contextlib.suppress(OSError):
            while parent := int(stat_fields(f"/proc/{pids[-1]}")[1]):
                pids.append(parent)
        return set(pids)


def _file_of(request: Assignment) -> tuple[bytes, int]:
    """The text and the mode. The values of variables may be secrets."""
    return client.assignments_text(request), client.PRIVATE if request.env else client.PUBLIC
