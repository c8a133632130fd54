"""The fields of the core API that an explanation needs: pods, nodes and events."""

from datetime import datetime, timezone

from msgspec import field

from deviceplugin.kube.client import FullMetadata, Metadata
from deviceplugin.model.assignments import Record
from deviceplugin.parsing.quantities import amount

LONG_AGO = datetime.fromtimestamp(0, timezone.utc)


class Condition(Record, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""


def condition(conditions: tuple[Condition, ...], name: str) -> Condition:
    return next((one for one in conditions if one.type == name), Condition(name, ""))


class NodeStatus(Record, frozen=True):
    capacity: dict[str, str] = {}
    allocatable: dict[str, str] = {}
    conditions: tuple[Condition, ...] = ()


class Node(Record, frozen=True):
    metadata: FullMetadata
    status: NodeStatus = NodeStatus()

    def allocatable(self, resource: str) -> int:
        return int(amount(self.status.allocatable.get(resource, "0")))


class Requirement(Record, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()


class Term(Record, frozen=True):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class NodeSelector(Record, frozen=True):
    node_selector_terms: tuple[Term, ...] | None = None


class NodeAffinity(Record, frozen=True, rename={"required": "requiredDuringSchedulingIgnoredDuringExecution"}):
    required: NodeSelector | None = None


class Affinity(Record, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()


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


class ClaimEntry(Record, frozen=True):
    """A claim as the pod names it. One from a template has no `claim` until it is made."""

    name: str  # in spec.resourceClaims; empty for the claim that the scheduler makes for extended resources
    claim: str | None = field(default=None, name="resourceClaimName")
    template: str | None = field(default=None, name="resourceClaimTemplateName")


class PodSpec(Record, frozen=True, kw_only=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    resource_claims: tuple[ClaimEntry, ...] = ()
    node_name: str = ""
    node_selector: dict[str, str] = {}
    affinity: Affinity = Affinity()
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


class RequestMapping(Record, frozen=True):
    container_name: str
    resource_name: str
    request_name: str


class ExtendedClaim(Record, frozen=True):
    """The claim that the scheduler makes when DRA serves an extended resource."""

    resource_claim_name: str = ""
    request_mappings: tuple[RequestMapping, ...] = ()


class PodStatus(Record, frozen=True, kw_only=True):
    phase: str = "Pending"
    reason: str = ""
    message: str = ""
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    resource_claim_statuses: tuple[ClaimEntry, ...] = ()
    extended_resource_claim_status: ExtendedClaim = ExtendedClaim()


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


class Series(Record, frozen=True):
    last_observed_time: datetime | None = None


class Event(Record, frozen=True):
    involved_object: Metadata = Metadata()
    reason: str = ""
    message: str = ""
    last_timestamp: datetime | None = None  # The kubelet sets this field, and the scheduler the next two.
    event_time: datetime | None = None
    series: Series | None = None

    @property
    def time(self) -> datetime:
        last_observed = self.series.last_observed_time if self.series else None
        return last_observed or self.last_timestamp or self.event_time or LONG_AGO

    def __str__(self) -> str:
        return f"event {self.reason} at {self.time:%Y-%m-%dT%H:%M:%SZ}: {self.message}"
