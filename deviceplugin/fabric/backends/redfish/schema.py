"""The parts of Redfish's resources that we read. Most properties may be absent or null."""

from msgspec import Raw, Struct, field


class _Pascal(Struct, frozen=True, rename="pascal"):
    pass


class Link(_Pascal, frozen=True):
    path: str = field(name="@odata.id")


class Resource(_Pascal, frozen=True, kw_only=True):
    id: str
    path: str = field(name="@odata.id")
    etag: str | None = field(name="@odata.etag", default=None)


class Page(_Pascal, frozen=True):
    members: list[Raw]
    next_link: str | None = field(name="Members@odata.nextLink", default=None)


class _RootLinks(_Pascal, frozen=True):
    sessions: Link | None = None


class _Expand(_Pascal, frozen=True):
    no_links: bool | None = None


class _Features(_Pascal, frozen=True):
    expand_query: _Expand = _Expand()


class Root(_Pascal, frozen=True):
    systems: Link | None = None
    composition_service: Link | None = None
    links: _RootLinks = _RootLinks()
    protocol_features_supported: _Features = _Features()


class Composition(_Pascal, frozen=True):
    resource_blocks: Link


class _Status(_Pascal, frozen=True):
    state: str | None = None
    health: str | None = None
    health_rollup: str | None = None  # with that of its parts

    @property
    def is_critical(self) -> bool:
        return "Critical" in (self.health, self.health_rollup)


class _CompositionStatus(_Pascal, frozen=True):
    composition_state: str | None = None
    reserved: bool | None = None
    number_of_compositions: int | None = None


class _BlockLinks(_Pascal, frozen=True):
    computer_systems: tuple[Link, ...] | None = None
    consuming_resource_blocks: tuple[Link, ...] | None = None
    zones: tuple[Link, ...] | None = None


class Block(Resource, frozen=True, kw_only=True):
    composition_status: _CompositionStatus
    status: _Status | None = None
    client: str | None = None
    pool: str | None = None
    links: _BlockLinks = _BlockLinks()
    processors: tuple[Link, ...] | None = None
    memory: tuple[Link, ...] | None = None
    storage: tuple[Link, ...] | None = None
    simple_storage: tuple[Link, ...] | None = None
    drives: tuple[Link, ...] | None = None
    ethernet_interfaces: tuple[Link, ...] | None = None
    network_interfaces: tuple[Link, ...] | None = None
    computer_systems: tuple[Link, ...] | None = None

    @property
    def state(self) -> str | None:
        return self.composition_status.composition_state

    @property
    def holders(self) -> tuple[Link, ...]:
        return () if self.state == "Unused" else self.links.computer_systems or ()

    @property
    def holds_more_than_a_processor(self) -> bool:
        disks = self.storage or self.simple_storage or self.drives
        network = self.ethernet_interfaces or self.network_interfaces
        return bool(len(self.processors or ()) > 1 or self.memory or self.computer_systems or disks or network)

    @property
    def fault(self) -> str | None:
        status = self.status or _Status()
        if status.is_critical:
            return "in critical health"
        if status.state in ("Absent", "Disabled", "UnavailableOffline"):
            return status.state
        return self.state if self.state in ("Failed", "Unavailable") else None


class _MemorySummary(_Pascal, frozen=True):
    mib: int | None = field(name="TotalMemorySizeMiB", default=None)


class _ProcessorMemory(_Pascal, frozen=True):
    mib: int | None = field(name="CapacityMiB", default=None)
    memory_type: str | None = None


class Processor(_Pascal, frozen=True):
    processor_type: str | None = None
    status: _Status | None = None
    model: str | None = None
    uuid: str | None = field(name="UUID", default=None)
    serial_number: str | None = None
    memory_summary: _MemorySummary | None = None
    processor_memory: tuple[_ProcessorMemory | None, ...] | None = None

    @property
    def memory(self) -> int | None:
        parts = (part for part in self.processor_memory or () if part and "Cache" not in (part.memory_type or ""))
        mib = (self.memory_summary or _MemorySummary()).mib or sum(part.mib or 0 for part in parts)
        return mib << 20 if mib > 0 else None


class _Action(Struct, frozen=True):
    target: str


class _Actions(Struct, frozen=True):
    add: _Action | None = field(name="#ComputerSystem.AddResourceBlock", default=None)
    remove: _Action | None = field(name="#ComputerSystem.RemoveResourceBlock", default=None)


class _SystemLinks(_Pascal, frozen=True):
    resource_blocks: tuple[Link | None, ...] | None = None


class System(Resource, frozen=True, kw_only=True):
    name: str | None = None
    host_name: str | None = None
    actions: _Actions = _Actions()
    links: _SystemLinks = _SystemLinks()


class _Message(_Pascal, frozen=True):
    message: str | None = None
    message_id: str | None = None


class _Error(Struct, frozen=True):
    message: str | None = None
    details: tuple[_Message, ...] = field(name="@Message.ExtendedInfo", default=())


class Outcome(_Pascal, frozen=True):
    """The body of a reply to a change: a task, an error, or neither."""

    path: str | None = field(name="@odata.id", default=None)
    task_state: str | None = None
    task_status: str | None = None
    task_monitor: str | None = None
    messages: tuple[_Message, ...] | None = None
    error: _Error = field(name="error", default=_Error())

    @property
    def failed(self) -> bool:
        return self.task_state in ("Exception", "Killed", "Cancelled") or self.task_status == "Critical"

    @property
    def running(self) -> bool:
        return self.task_state not in (None, "Completed", "Exception", "Killed", "Cancelled")

    @property
    def text(self) -> str:
        messages = (one.message or one.message_id for one in self.error.details or self.messages or ())
        return "; ".join(filter(None, messages)) or self.error.message or ""
