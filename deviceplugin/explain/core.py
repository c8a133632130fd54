"""The fields of the core API that an explanation needs: pods, nodes and events.

What only one function walks, such as a node selector, stays JSON.
"""

from collections import Counter
from datetime import datetime, timezone

from msgspec import convert, field

from deviceplugin.kube.client import FullMetadata, Metadata
from deviceplugin.model.assignments import Record
from deviceplugin.model.claims import Json, without_subrequest
from deviceplugin.parsing.quantities import amount
from deviceplugin.parsing.versions import kubernetes_version

LONG_AGO = datetime.fromtimestamp(0, timezone.utc)
# Every DeviceClass can also be requested as an extended resource with this prefix.
CLASS_RESOURCE = "deviceclass.resource.kubernetes.io/"


class Condition(Record, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""


def condition(conditions: tuple[Condition, ...], name: str) -> Condition:
    return next((one for one in conditions if one.type == name), Condition(name, ""))


class Taint(Record, frozen=True):
    key: str
    effect: str
    value: str = ""

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.value else ''}{self.value}:{self.effect}"


class NodeSpec(Record, frozen=True):
    taints: tuple[Taint, ...] = ()


class NodeStatus(Record, frozen=True):
    capacity: dict[str, str] = {}
    allocatable: dict[str, str] = {}
    conditions: tuple[Condition, ...] = ()
    node_info: Json = {}


class Node(Record, frozen=True):
    metadata: FullMetadata
    spec: NodeSpec = NodeSpec()
    status: NodeStatus = NodeStatus()

    def allocatable(self, resource: str) -> int:
        return int(amount(self.status.allocatable.get(resource, "0")))

    @property
    def is_on_134(self) -> bool:
        """Kubernetes 1.34 is the first with DRA, and differs from all later ones."""
        return kubernetes_version(self.status.node_info.get("kubeletVersion", "")) == (1, 34)


class ClaimReference(Record, frozen=True):
    name: str
    request: str = ""


class Resources(Record, frozen=True):
    limits: dict[str, str] = {}
    claims: tuple[ClaimReference, ...] = ()


class Container(Record, frozen=True):
    name: str
    resources: Resources = Resources()
    restart_policy: str = ""

    @property
    def gpu_limits(self) -> dict[str, int]:
        counts = {name: int(amount(text)) for name, text in self.resources.limits.items()}
        return {name: n for name, n in counts.items() if n and name.startswith(("nvidia.com/", CLASS_RESOURCE))}


class ClaimEntry(Record, frozen=True):
    """A claim as the pod names it. One from a template has no `claim` until it is made."""

    name: str  # in spec.resourceClaims; empty for the claim for extended resources
    claim: str | None = field(default=None, name="resourceClaimName")
    template: str | None = field(default=None, name="resourceClaimTemplateName")


class PodSpec(Record, frozen=True, kw_only=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resource_claims: tuple[ClaimEntry, ...] = ()
    node_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: Json = {}
    tolerations: tuple[Json, ...] = ()
    scheduling_gates: tuple[Metadata, ...] = ()
    restart_policy: str = ""


class StateDetail(Record, frozen=True):
    reason: str = ""
    message: str = ""
    started_at: datetime | None = None
    finished_at: datetime | None = None


class ContainerState(Record, frozen=True):
    waiting: StateDetail | None = None
    running: StateDetail | None = None
    terminated: StateDetail | None = None


class ContainerStatus(Record, frozen=True):
    name: str
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()
    allocated_resources_status: tuple[Json, ...] = ()


class PodStatus(Record, frozen=True, kw_only=True):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[ClaimEntry, ...] = ()
    extended_resource_claim_status: Json = {}  # of the claim that the scheduler makes for extended resources


class Pod(Record, frozen=True):
    metadata: FullMetadata
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def containers(self) -> tuple[Container, ...]:
        return self.spec.init_containers + self.spec.containers

    @property
    def statuses(self) -> tuple[ContainerStatus, ...]:
        return self.status.init_container_statuses + self.status.container_statuses

    @property
    def ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def scheduler_message(self) -> str:
        """Why the scheduler last found no node, without its attempt at preemption."""
        scheduled = condition(self.status.conditions, "PodScheduled")
        refused = scheduled.status == "False" and not self.spec.node_name
        return scheduled.message.partition(" preemption: ")[0].rstrip(",") if refused else ""

    @property
    def claim_entries(self) -> tuple[ClaimEntry, ...]:
        made = {status.name: status.claim for status in self.status.resource_claim_statuses}
        own = tuple(ClaimEntry(e.name, e.claim or made.get(e.name), e.template) for e in self.spec.resource_claims)
        extended = self.status.extended_resource_claim_status.get("resourceClaimName")
        return (*own, ClaimEntry("", extended)) if extended else own

    @property
    def extended_resources(self) -> dict[str, int]:
        """The totals, as the scheduler adds them up: later containers reuse a plain init container's devices."""
        lasting, peak = Counter[str](), Counter[str]()
        for container in self.containers:
            peak |= lasting + Counter(container.gpu_limits)
            if container in self.spec.containers or container.restart_policy == "Always":
                lasting.update(container.gpu_limits)
        return dict(sorted(peak.items()))

    def containers_using(self, entry: ClaimEntry, request: str) -> tuple[str, ...]:
        main = without_subrequest(request)
        if not entry.name:
            mappings = self.status.extended_resource_claim_status.get("requestMappings", ())
            return tuple(one["containerName"] for one in mappings if one["requestName"] == main)
        references = {ClaimReference(entry.name), ClaimReference(entry.name, main)}
        return tuple(one.name for one in self.containers if references.intersection(one.resources.claims))


class Event(Record, frozen=True):
    involved_object: Metadata = Metadata()
    reason: str = ""
    message: str = ""
    last_timestamp: datetime | None = None  # The kubelet sets this field, and the scheduler the next two.
    event_time: datetime | None = None
    series: Json = {}

    @property
    def time(self) -> datetime:
        last_observed: datetime | None = convert(self.series.get("lastObservedTime"), datetime | None)
        return last_observed or self.last_timestamp or self.event_time or LONG_AGO

    def __str__(self) -> str:
        return f"event {self.reason} at {self.time:%Y-%m-%dT%H:%M:%SZ}: {self.message}"
