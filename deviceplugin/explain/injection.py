"""Injection: the container runtime resolves the CDI ids, and applies their edits."""

import re
from collections.abc import Iterator

from deviceplugin.explain import requests as demand
from deviceplugin.explain.case import Case
from deviceplugin.explain.core import ContainerStatus, StateDetail
from deviceplugin.explain.report import Finding, broken, ok, unknown, waiting

_CANNOT_START = ("CreateContainerError", "RunContainerError", "StartError", "ContainerCannotRun")
_ABOUT_GPUS = re.compile(r"\bCDI\b|/dev/(nvidia|vfio)|lib(cuda|nv)|nvidia-(ctk|cdi-hook|container|smi)")


def check(case: Case) -> Iterator[Finding]:
    if not (case.node and case.pod.statuses):
        return
    users = {one.name for one in case.pod.containers if one.resources.claims or demand.limits(one)}
    if not users:
        yield ok("no container asks for a device, so the runtime has nothing to inject")
    yield from (_started(case, status) for status in case.pod.statuses if status.name in users)


def _started(case: Case, status: ContainerStatus) -> Finding:
    name, state = f"container {status.name}", status.state
    if state.running:
        return ok(f"the runtime has started {name}", _unseen(case))
    now = state.terminated or state.waiting or StateDetail()
    # During a back-off the last attempt tells.
    attempt = status.last_state.terminated if now.reason == "CrashLoopBackOff" and status.last_state.terminated else now
    said = ": ".join(filter(None, (attempt.reason, attempt.message)))
    if attempt.reason in _CANNOT_START and _ABOUT_GPUS.search(attempt.message):
        return broken(f"{name}: {said}", next=_remedy(case, attempt.message))
    if attempt.reason in _CANNOT_START:
        return unknown(f"{name} fails to start, for a reason that names no GPU: {said}", next="mend what it names")
    if attempt.started_at:
        return ok(f"the runtime started {name}, which has since ended ({attempt.reason})", _unseen(case))
    if case.pod.ended:
        return unknown(f"{name} is not known to have started: {said}")
    return waiting(f"{name} has not started: {said}")


def _unseen(case: Case) -> str:
    return f"a runtime that ignores the GPU starts it too; if it has none, run `gpuplug doctor` on node {case.node}"


def _remedy(case: Case, message: str) -> str:
    doctor = f"run `gpuplug doctor` on node {case.node}"
    if "unresolvable CDI devices" in message:
        return f"the runtime has no valid CDI spec with that id: {doctor}, and check that both use one CDI folder"
    return f"a device node, file or hook of the driver is missing or fails: {doctor}"
