"""The types of the agent's events."""

from deviceplugin.model.enums import StrEnum


class EventType(StrEnum):
    """The types that this release emits. `Event.type` is plain text, so that a later release's events still open."""

    ALLOCATION_BOUND = "AllocationBound"
    ALLOCATION_RELEASED = "AllocationReleased"
    ALLOCATION_FAILED = "AllocationFailed"
    KUBERNETES_RELEASED = "KubernetesReleased"
    RELEASE_FORCED = "ReleaseForced"
    # The rest are alarms, which stay in the ledger and in `status` for as long as their cause lasts.
    ASSIGNMENTS_UNREADABLE = "AssignmentsUnreadable"
    KUBERNETES_RELEASES_UNREADABLE = "KubernetesReleasesUnreadable"
    KUBERNETES_RELEASE_STUCK = "KubernetesReleaseStuck"
    HOLD_RELEASE_STUCK = "HoldReleaseStuck"
    HOLD_BLOCKED = "HoldBlocked"
    HOST_PROCESS_ON_GPU = "HostProcessOnGpu"
