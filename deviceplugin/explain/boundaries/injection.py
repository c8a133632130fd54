"""Injection: the container runtime resolves the CDI ids, and applies their edits."""

import re
from collections.abc import Iterator

from deviceplugin.explain.core import ContainerStatus, StateDetail
from deviceplugin.explain.facts import PodFacts
from deviceplugin.explain.report import Finding, broken, ok, unknown, waiting

_CANNOT_START = ("CreateContainerError", "RunContainerError", "StartError", "ContainerCannotRun")
_ABOUT_GPUS = re.compile(r"\bCDI\b|/dev/(nvidia|vfio)|lib(cuda|nv)|nvidia-(ctk|cdi-hook|container|smi)")


def check(facts: PodFacts) -> Iterator[Finding]:
    if not (facts.node and facts.pod.statuses):
        return
    users = {one.name for one in facts.pod.containers if one.resources.claims or one.gpu_limits}
    if not users:
        yield ok("no container asks for a device, so the runtime has nothing to inject")
    yield from (_started(facts, status) for status in facts.pod.statuses if status.name in users)


def _started(facts: PodFacts, status: ContainerStatus) -> Finding:
    name, state = f"container {status.name}", status.state
    caveat = f"a runtime that ignores the GPU starts it too; if it has none, run `gpuplug doctor` on node {facts.node}"
    if state.running:
        return ok(f"the runtime has started {name}", caveat)
    attempt = state.terminated or state.waiting or StateDetail()
    if attempt.reason == "CrashLoopBackOff":  # The cause is in the attempt before the back-off.
        attempt = status.last_state.terminated or attempt
    message = ": ".join(filter(None, (attempt.reason, attempt.message)))
    if attempt.reason in _CANNOT_START and _ABOUT_GPUS.search(attempt.message):
        return broken(f"{name}: {message}", next=_remedy(facts, attempt.message))
    if attempt.reason in _CANNOT_START:
        return unknown(f"{name} fails to start, for a reason that names no GPU: {message}", next="mend what it names")
    if attempt.started_at:
        return ok(f"the runtime started {name}, which has since ended ({attempt.reason})", caveat)
    if facts.pod.ended:
        return unknown(f"{name} is not known to have started: {message}")
    return waiting(f"{name} has not started: {message}")


def _remedy(facts: PodFacts, message: str) -> str:
    doctor = f"run `gpuplug doctor` on node {facts.node}"
    if "unresolvable CDI devices" in message:
        return f"the runtime has no valid CDI spec with that id: {doctor}, and check that both use one CDI folder"
    return f"a device node, file or hook of the driver is missing or fails: {doctor}"
