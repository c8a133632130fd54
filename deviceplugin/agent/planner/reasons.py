"""The reasons for which a move waits, as `status` and events name them."""

from collections.abc import Sequence

from deviceplugin.model.status import Blocker

NOT_ACKNOWLEDGED = "PluginNotAcknowledged"
PODS = "PodsHoldDevices"
CLAIMS = "ClaimsHoldDevices"
WORKLOAD = "WorkloadRunning"
REMOVING_FILES = "RemovingFiles"
DRA_UNAVAILABLE = "DraUnavailable"
QUEUED = "Queued"
NOT_IDLE = "NotIdle"
MAINTENANCE = "MaintenanceRunning"

CHECKPOINT = "CheckpointUnreadable"
POD_RESOURCES = "PodResourcesUnreadable"
API = "ApiServerUnreachable"
PROCESSES = "ProcessesUnreadable"
NVML = "NvmlUnreadable"
CLAIMS_FILE = "ClaimsFileUnreadable"
UNREADABLE = (CHECKPOINT, POD_RESOURCES, API, PROCESSES, NVML, CLAIMS_FILE)  # one for each source of evidence

CONFIRMING = Blocker("Confirming", "it looks free; confirming")
CHECKING = Blocker("Checking", "looking for what would block a reset")
JOURNAL_FULL = Blocker("JournalFull", "the journal is full of events that --events-url has not acknowledged")
NO_DRIVER = Blocker("DriverUnavailable", "the driver does not answer, so its devices cannot be checked")
SAFE_MODE = Blocker(
    "ReleasesFileUnreadable",
    "releasing.json was unreadable, so every GPU counts as claimed until no pod holds one that Kubernetes "
    "does not own, or releasing.unreadable is removed",
)

_MOST_NAMED = 8


def summary(blockers: Sequence[Blocker]) -> str:
    """The blockers as one message for an event, which must stay small however many processes there are."""
    named = "; ".join(blocker.message for blocker in blockers[:_MOST_NAMED])
    return f"{named}; and {len(blockers) - _MOST_NAMED} more" if len(blockers) > _MOST_NAMED else named
