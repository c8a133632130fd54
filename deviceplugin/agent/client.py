"""Asking the agent for a hold, through its files alone."""

import contextlib
import functools
import json
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from deviceplugin.agent.assignments import MAX_DROP_INS, drop_ins
from deviceplugin.agent.caller import ancestry
from deviceplugin.agent.planner.reasons import PODS, WORKLOAD
from deviceplugin.agent.status_file import full_folder, read_status
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.host import files
from deviceplugin.host.live import LiveFile
from deviceplugin.model.assignments import IF_BUSY, Assignment, text_problem
from deviceplugin.model.atoms import atom
from deviceplugin.model.limits import Limits, parse_limits
from deviceplugin.model.status import AssignmentStatus, Blocker, Status
from deviceplugin.parsing.text import MAX_LINE, shortened
from deviceplugin.settings.kinds import SECONDS
from deviceplugin.state.paths import Paths

_POLL_SECONDS = 0.05
_PATIENCE_SECONDS = 2  # the steps of every hand-over take less, and are no news


class InterruptedWaitError(GpuplugError):
    pass


def _seconds(_context: click.Context, _parameter: click.Parameter, text: str | None) -> float | None:
    try:
        return None if text is None else float(SECONDS.parse(text))
    except ValueError:
        raise BadInputError(f"--timeout is {text!r}", f"allowed: {SECONDS.allowed}") from None


timeout_option = click.option("--timeout", metavar="SECONDS", callback=_seconds, help="Stop waiting after this long.")


def request_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option("--gpu", "gpus", multiple=True, required=True, help="An index, a UUID or an atom. Repeatable."),
        click.option(
            "--if-busy",
            type=click.Choice(IF_BUSY),
            default="evict",
            show_default=True,
            help="What to do about pods on the GPU.",
        ),
        click.option("--env", multiple=True, metavar="NAME=VALUE", help="Add a line to the hold's env file."),
        click.option("--reservation", default="", help="Passed through to the spec, the env file and events."),
        click.option("--cpus", metavar="LIST", help="The CPUs that the hold's slice may use, as in 0-7."),
        click.option("--cpu-millis", metavar="N", help="Its CPU quota; 1000 is one CPU."),
        click.option("--memory", metavar="SIZE", help="Its memory limit, as in 64Gi."),
        click.option("--mems", metavar="LIST", help="The NUMA nodes that its memory may come from."),
        click.option("--hugepages", multiple=True, metavar="SIZE=COUNT", help="Its huge pages, as in 1Gi=8."),
        timeout_option,
    )

    @functools.wraps(command)
    def with_limits(
        *, cpus: str, cpu_millis: str, memory: str, mems: str, hugepages: Sequence[str], **rest: Any
    ) -> None:
        pairs = [pair.partition("=")[::2] for text in hugepages for pair in text.split(",")]
        if len(pages := dict(pairs)) < len(pairs) or not all(pages.values()):
            raise BadInputError(f"--hugepages is {','.join(hugepages)!r:.80}", "write SIZE=COUNT once for each size")
        fields = {"cpus": cpus, "cpuMillis": cpu_millis, "memory": memory, "mems": mems, "hugepages": pages}
        try:
            limits = parse_limits(fields)
        except ValueError as error:
            raise BadInputError(str(error)) from None
        command(limits=limits, **rest)

    decorated: Callable[..., None] = with_limits
    for option in reversed(options):
        decorated = option(decorated)
    return decorated


def borrow_file(paths: Paths, request: Assignment) -> LiveFile:
    """Closed to others, who could prolong the hold by locking it."""
    return LiveFile(paths.borrows / f"{request.id}.yaml", 0o600, _agent_user(paths))


def write_hold_file(paths: Paths, path: Path, text: bytes, *, private: bool) -> None:
    """A file with the values of variables has to be private, since they may be secrets."""
    if not private:
        files.write_if_changed(path, text)
        return
    owner = _agent_user(paths)
    with files.replacing(path, text, 0o600) as temporary:
        if owner is not None:
            os.chown(temporary, owner, -1, follow_symlinks=False)


def _agent_user(paths: Paths) -> int | None:
    """Who has to own a file that is closed to others, so that an agent that is not root can read it."""
    if os.geteuid() != 0:
        return None
    try:
        return paths.status.stat().st_uid
    except FileNotFoundError:  # the agent has stopped since, and a request is being taken back
        return paths.agent_lock.stat().st_uid


def agent_status(paths: Paths) -> Status | None:
    return read_status(paths.status)


def require_agent(paths: Paths) -> Status:
    status = agent_status(paths)
    if status is None:
        absent = f"no agent is running (nothing holds {paths.status}); start `gpuplug agent` on this node"
        raise GpuplugError(full_folder(paths.status) or absent)
    return status


def new_request(
    allocation_id: str,
    atoms: tuple[str, ...],
    if_busy: str,
    env: Sequence[str],
    reservation: str,
    force: bool = False,
    limits: Limits | None = None,
) -> Assignment:
    for pair in (pair for pair in env if "=" not in pair):
        raise BadInputError(f"--env is {pair!r}", "write NAME=VALUE")
    variables = dict(pair.split("=", 1) for pair in env)
    # A generation of its own tells the agent's answer to this request from an earlier one's.
    request = Assignment(
        id=allocation_id,
        devices=atoms,
        binding="hold",
        reservation=reservation,
        if_busy=if_busy,
        env=variables,
        force=force,
        limits=limits,
        generation=str(time.time_ns()),
    )
    if problem := text_problem(request):
        raise BadInputError(problem)
    return request


def file_text(request: Assignment) -> bytes:
    entry: dict[str, Any] = {"id": request.id, "binding": request.binding, "devices": request.devices}
    entry |= {"ifBusy": request.if_busy, "reservation": request.reservation, "env": request.env, "force": request.force}
    if request.limits:
        entry["limits"] = msgspec.to_builtins(request.limits) | {"hugepages": dict(request.limits.hugepages)}
    # A JSON value is YAML too, and its quoting keeps every text a text.
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in entry.items() if value]
    # YAML takes some characters only as escapes, and does not take JSON's escapes for the astral ones.
    body = "\n    ".join("".join(c if c.isprintable() else f"\\U{ord(c):08x}" for c in line) for line in lines)
    return f"version: v1\ngeneration: {request.generation}\nassignments:\n  - {body}\n".encode()


def check_file_is_its_own(allocation_id: str, status: Status, path: Path) -> None:
    """Writing or removing one hold's file must not end another hold."""
    others = [a for a in status.assignments if a.id != allocation_id and a.state != "refused"]
    if sharing := [a.id for a in others if a.source == str(path)]:
        raise GpuplugError(f"{path} also has {', '.join(sharing)}, so gpuplug leaves it alone", "edit it yourself")


def check_id_is_free(request: Assignment, status: Status, path: Path) -> None:
    check_file_is_its_own(request.id, status, path)
    orphans = [a.id for a in status.assignments if Path(a.source).parent == path.parent and a.state != "refused"]
    if orphans and not path.parent.exists():
        raise GpuplugError(
            f"{path.parent} is missing, and making it would release {', '.join(orphans)}",
            "restore it, or make it empty",
        )
    if not path.exists() and len(drop_ins(path.parent)) >= MAX_DROP_INS:
        raise GpuplugError(f"{path.parent} has {MAX_DROP_INS} files, and the agent reads no more", "release some")
    for other in (a for a in status.assignments if a.id == request.id):
        if other.source != str(path):
            raise GpuplugError(f"the id {request.id} is already used in {other.source}", "choose another")
        if other.state != "refused" and set(other.atoms) != set(request.devices):
            raise GpuplugError(f"{request.id} already holds {', '.join(other.atoms)}", "release it first")


def overlapping(atoms: Sequence[str], others: Sequence[str]) -> bool:
    return any(atom(a).overlaps(atom(b)) for a in atoms for b in others)


def printable(text: str) -> str:
    """A refused assignment's text is whatever somebody wrote, and must not drive the terminal."""
    return "".join(c if c.isprintable() else " " for c in shortened(text, MAX_LINE))


def describe_blocker(blocker: Blocker) -> str:
    if blocker.until is None:
        return blocker.message
    return f"{blocker.message}, {max(blocker.until - time.time(), 0):.0f} s of grace left"


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Turns the signals that end a wait into an error, so that the request can be taken back."""

    def interrupt(number: int, _frame: object) -> None:
        for other in numbers:  # a second Ctrl-C must not cut the taking back short
            signal.signal(other, signal.SIG_IGN)
        raise InterruptedWaitError(f"interrupted by {signal.Signals(number).name}")

    numbers = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def follow(paths: Paths, timeout: float | None, waiting_for: Callable[[Status], Sequence[Blocker] | None]) -> None:
    """Shows what is waited for, each thing once, until `waiting_for` gives None."""
    end = None if timeout is None else time.monotonic() + timeout
    shown: set[str] = set()
    since: dict[str, float] = {}
    while True:
        status = agent_status(paths)
        blockers = [_no_agent(paths)] if status is None else waiting_for(status)
        if blockers is None:
            return
        now = time.monotonic()
        since = {blocker.message: since.get(blocker.message, now) for blocker in blockers}
        for blocker in blockers:
            is_news = blocker.reason in (PODS, WORKLOAD) or now - since[blocker.message] >= _PATIENCE_SECONDS
            if is_news and blocker.message not in shown:
                shown.add(blocker.message)
                click.echo(f"waiting: {printable(describe_blocker(blocker))}", err=True)
        if end is not None and now > end:
            why = "; ".join(map(describe_blocker, blockers)) or "the agent has not answered"
            raise InterruptedWaitError(f"timed out after {timeout:g} s: {why}")
        time.sleep(_POLL_SECONDS)


def _no_agent(paths: Paths) -> Blocker:
    return Blocker("NoAgent", full_folder(paths.status) or "the agent has stopped; waiting for it to come back")


def wait_until_bound(paths: Paths, path: Path, request: Assignment, timeout: float | None) -> None:
    callers = set(ancestry(os.getpid()))

    def answer(status: Status) -> AssignmentStatus | None:
        return next((a for a in status.assignments if (a.id, a.generation) == (request.id, request.generation)), None)

    def waiting_for(status: Status) -> Sequence[Blocker] | None:
        found = answer(status)
        if not path.exists():
            raise GpuplugError(f"{request.id} was released while it waited")
        if found and found.state == "refused":
            raise GpuplugError(f"{request.id} is refused ({found.reason}): {found.message}")
        if found and found.state == "bound" and not found.waiting_for:  # else its files are still the old ones
            return None
        for blocker in (b for b in (found.waiting_for if found else ()) if callers & set(b.pids)):
            raise GpuplugError(
                f"{request.id} would wait for this command itself: {blocker.message}. Start it from a shell that "
                "is not that hold's, or use `gpuplug release --force` with that hold's id"
            )
        return (found and found.waiting_for) or [Blocker("Problem", problem) for problem in status.problems]

    follow(paths, timeout, waiting_for)
