"""Answers this node's GPUReports.

The doctor and the bundle run as child processes, so that neither a hung driver nor their memory stays with the agent.
Nothing of an object reaches the child but the choice between two fixed command lines.
"""

import contextlib
import logging
import queue
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import msgspec

from deviceplugin.agent.cluster.worker import Worker
from deviceplugin.agent.status_file import read_status
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.host.logs import ChangeLog
from deviceplugin.kube import gpu_reports
from deviceplugin.kube.client import ApiError, Client, Metadata
from deviceplugin.kube.watch import NodeCollection, Watch
from deviceplugin.model.assignments import Record
from deviceplugin.model.claims import Json
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.gpu_report import ANSWER_SECONDS, MAX_DATA_BYTES, ReportStatus
from deviceplugin.parsing.redaction import map_text, redacted
from deviceplugin.parsing.text import one_line, output_text

log = logging.getLogger(__name__)

_KEEP_SECONDS = 600  # long after any command has given up
_KILL_SECONDS = 5


class _Progress(Record, frozen=True):
    phase: str = ""


class _Request(Record, frozen=True):
    """What the agent keeps of a GPUReport, which is all but the answer."""

    metadata: Metadata
    spec: Json = {}
    status: _Progress = _Progress()

    @property
    def uid(self) -> str:
        return self.metadata.uid

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def node_name(self) -> object:
        return self.spec.get("nodeName")

    @property
    def type(self) -> str:
        return str(self.spec.get("type"))


def answer(program: Sequence[str], env: dict[str, str], status_file: Path, report_type: str) -> ReportStatus:
    """`program` is the command line that starts gpuplug."""
    try:
        if report_type == "Doctor":
            data = _diagnosis(_run([*program, "doctor", "--output=json"], env))
        elif report_type == "SupportBundle":
            data = _archive(_run([*program, "support-bundle", "--file=-", f"--max-size={MAX_DATA_BYTES}"], env))
        elif report_type == "Status":
            data = _status(status_file)
        else:
            raise GpuplugError(f"this release has no report of the type {report_type!r:.80}")
        if len(data) > MAX_DATA_BYTES:
            raise GpuplugError(f"the answer has {len(data)} bytes, too many for an object", "run this on the node")
    except (GpuplugError, OSError) as error:
        return ReportStatus(phase="Failed", message=one_line(describe(error)))
    return ReportStatus(phase="Succeeded", data=data)


def _status(path: Path) -> bytes:
    if (status := read_status(path)) is None:
        raise GpuplugError("it is still starting", "try again")
    return _redacted_json(msgspec.json.encode(status))


def _redacted_json(data: bytes) -> bytes:
    return msgspec.json.encode(map_text(msgspec.json.decode(data), redacted))


def _run(command: list[str], env: dict[str, str]) -> subprocess.CompletedProcess[bytes]:
    """`subprocess.run` would wait for ever for a child that is stuck in the driver, where no signal ends it."""
    child = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        output, errors = child.communicate(timeout=ANSWER_SECONDS)
    except subprocess.TimeoutExpired:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.communicate(timeout=_KILL_SECONDS)
        raise GpuplugError(f"its command has not ended in {ANSWER_SECONDS:g} s", "run this on the node") from None
    return subprocess.CompletedProcess(command, child.returncode, output, errors)


def _diagnosis(done: subprocess.CompletedProcess[bytes]) -> bytes:
    """The doctor exits 1 for a broken step too, so only its output tells whether it has worked."""
    try:
        return _redacted_json(done.stdout)
    except msgspec.DecodeError:
        raise _failure(done) from None


def _archive(done: subprocess.CompletedProcess[bytes]) -> bytes:
    if done.returncode:
        raise _failure(done)
    return done.stdout


def _failure(done: subprocess.CompletedProcess[bytes]) -> GpuplugError:
    last_line = redacted(output_text(done.stderr)).rpartition("\n")[2]
    return GpuplugError(f"its command exits {done.returncode}: {last_line or 'it prints no reason'}")


class ReportServer(Worker):
    """The worker's thread talks to the API server, and another makes the answers, one at a time."""

    def __init__(self, client: Client, node: str, make_answer: Callable[[str], ReportStatus]) -> None:
        problem_log = ChangeLog(log)
        super().__init__("reports", lambda: problem_log.log(problem.message for problem in self.problems))
        self._client = client
        self._make_answer = make_answer
        self._first_seen: dict[str, float] = {}  # by UID, on our own clock, which the API server's need not match
        self._started: set[str] = set()
        self._answers: dict[str, ReportStatus] = {}  # those that are yet to be written
        self._waiting: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        reports = NodeCollection(client, gpu_reports.PATH, _Request, node)
        self._watch = Watch(reports.all, reports.changes, self.wake, optional=lambda: True)
        threading.Thread(target=self._make_answers, name="report", daemon=True).start()

    def _make_answers(self) -> None:
        while True:
            request = self._waiting.get()
            if request.uid in self._started:  # else its command has given up
                log.info("answering the GPUReport %s", request.name)
                self._answers[request.uid] = self._make_answer(request.type)
                self.wake()

    def work(self) -> None:
        if isinstance(requests := self._watch.objects, Unknown):
            return
        now = time.monotonic()
        self._first_seen = {uid: self._first_seen.get(uid, now) for uid in requests}
        self._started.intersection_update(requests)
        for uid in set(self._answers) - requests.keys():
            del self._answers[uid]
        for uid, request in requests.items():
            if now < (end := self._first_seen[uid] + _KEEP_SECONDS):
                self.again_at(end)
                self.attempt(uid, f"answer the GPUReport {request.name}", partial(self._advance, request))
            else:
                delete = partial(gpu_reports.delete_report, self._client, request.name, uid)
                self.attempt(uid, f"delete the GPUReport {request.name}", delete)

    def _advance(self, request: _Request) -> None:
        if request.uid in self._answers:
            self._write_answer(request)
        elif request.uid in self._started:
            return
        elif not request.status.phase and request.type == "Status":  # It takes no time, so it waits for no other.
            self._write(request, self._make_answer(request.type))
            self._started.add(request.uid)
        elif not request.status.phase:
            self._write(request, ReportStatus(phase="Running"))
            self._started.add(request.uid)
            self._waiting.put(request)
        elif request.status.phase == "Running":
            # It is not run again, since it may be what has ended the agent.
            self._write(request, ReportStatus(phase="Failed", message="it has restarted meanwhile; try again"))
            self._started.add(request.uid)

    def _write_answer(self, request: _Request) -> None:
        status = self._answers[request.uid]
        try:
            self._write(request, status)
        except ApiError as error:
            # A cluster can have a lower limit on an object's size. Each server has its own status for that.
            if not (status.data and error.code in (400, 413, 422, 500)):
                raise
            message = one_line(f"its answer of {len(status.data)} bytes was refused: {error}")
            self._write(request, ReportStatus(phase="Failed", message=message))
        del self._answers[request.uid]

    def _write(self, request: _Request, status: ReportStatus) -> None:
        gpu_reports.write_status(self._client, request.name, request.uid, status)
