"""Says of each GPU of a node whether it is healthy, and in one word what it is used for."""

from collections.abc import Iterable, Iterator
from typing import Literal

from deviceplugin.model.atoms import atom
from deviceplugin.model.enums import StrEnum
from deviceplugin.model.inventory import TEGRA, WSL
from deviceplugin.model.ledger import EventType
from deviceplugin.model.owners import Owner
from deviceplugin.model.status import GpuStatus, Status

Health = Literal["healthy", "unhealthy", "unknown"]
UNANSWERED = "Unanswered"  # the reason of the blocker that a reader gives to a GPUHold without a status


class Use(StrEnum):
    """The first that applies to any part of a GPU is the whole GPU's."""

    CORDONED = "cordoned"
    HELD = "held"  # A hold has it, waits for it, or is still leaving it.
    PODS = "pods"
    EXCLUDED = "excluded"
    BUSY = "busy"  # A process of the host computes on it, or it is on its way to another owner.
    UNHEALTHY = "unhealthy"
    UNKNOWN = "unknown"
    FREE = "free"  # It is healthy, and nothing has it or waits for it.


def health_of(gpu: GpuStatus, status: Status) -> Health:
    """Of a stale status only the bad news counts."""
    if gpu.fault or gpu.missing or any(instance.fault for instance in gpu.instances):
        return "unhealthy"
    return "unknown" if status.stale or gpu.health_unknown else "healthy"


def faults(status: Status) -> Iterator[str]:
    for gpu in status.gpus:
        if gpu.fault:
            name = f"{gpu.index} ({gpu.id})" if gpu.missing else gpu.index  # Its index may be another's by now.
            yield f"GPU {name} is unhealthy: {gpu.fault}"
        else:
            yield from (f"instance {part.index} is unhealthy: {part.fault}" for part in gpu.instances if part.fault)


def gpu_uses(status: Status) -> list[Use]:
    """One for each of `status.gpus`."""
    holds = [a for a in status.assignments if a.binding == Owner.HOLD and a.state != "refused"]
    cordoned = _gpus(name for hold in holds if hold.cordon for name in hold.atoms)
    held = _gpus(name for hold in holds for name in hold.atoms)
    moving = _gpus(name for release in status.releases for name in release.atoms)
    safe_mode = any(problem.kind == EventType.KUBERNETES_RELEASES_UNREADABLE for problem in status.problem_details)

    def use(gpu: GpuStatus) -> Use:
        if gpu.id in cordoned:
            return Use.CORDONED
        if gpu.id in held or gpu.holds or Owner.HOLD in gpu.owners.values():
            return Use.HELD
        if gpu.pods:
            return Use.PODS
        if gpu.excluded:
            return Use.EXCLUDED
        if gpu.id in moving or gpu.late_processes or any(pid not in gpu.graphics_only for pid in gpu.processes or ()):
            return Use.BUSY
        if (health := health_of(gpu, status)) == "unhealthy":
            return Use.UNHEALTHY
        unlisted = gpu.processes is None and gpu.id not in (TEGRA, WSL)  # These may have no list.
        if health == "unknown" or safe_mode or gpu.pods is None or unlisted or not gpu.owners:
            return Use.UNKNOWN
        return Use.FREE

    return [use(gpu) for gpu in status.gpus]


def _gpus(names: Iterable[str]) -> set[str]:
    return {atom(name).gpu for name in names}
