"""Why a move waits, as `status` and events name it."""

from collections.abc import Sequence

from deviceplugin.model.status import Blocker

NOT_ACKNOWLEDGED = "PluginNotAcknowledged"
PODS, CLAIMS, WORKLOAD = "PodsHoldDevices", "ClaimsHoldDevices", "WorkloadRunning"
CHECKPOINT, POD_RESOURCES, API = "CheckpointUnreadable", "PodResourcesUnreadable", "ApiServerUnreachable"
PROCESSES, NVML, CLAIMS_FILE = "ProcessesUnreadable", "NvmlUnreadable", "ClaimsFileUnreadable"
UNREADABLE = (CHECKPOINT, POD_RESOURCES, API, PROCESSES, NVML, CLAIMS_FILE)

_MOST_NAMED = 8


def summary(blockers: Sequence[Blocker]) -> str:
    """For an event, which must stay small however many processes there are."""
    named = "; ".join(blocker.message for blocker in blockers[:_MOST_NAMED])
    return f"{named}; and {len(blockers) - _MOST_NAMED} more" if len(blockers) > _MOST_NAMED else named
