"""The fields of resource.k8s.io/v1 that an explanation needs: ResourceClaims, DeviceClasses and ResourceSlices.

They add to `kube/resources.py` what the daemons must not depend on: requests, selectors and typed devices.
"""

from typing import Any

import msgspec

from deviceplugin.explain.core import Condition, NodeSelector
from deviceplugin.kube.client import Metadata
from deviceplugin.kube.resources import ClaimObject, DeviceResult
from deviceplugin.model.assignments import Record


class Cel(Record, frozen=True):
    expression: str = ""


class Selector(Record, frozen=True):
    cel: Cel = Cel()


class ClassSpec(Record, frozen=True):
    selectors: tuple[Selector, ...] = ()
    extended_resource_name: str = ""


class DeviceClass(Record, frozen=True):
    metadata: Metadata
    spec: ClassSpec = ClassSpec()


class Toleration(Record, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class CapacityRequests(Record, frozen=True):
    requests: dict[str, str] = {}


class ExactRequest(Record, frozen=True, kw_only=True):
    device_class_name: str
    name: str = ""  # within firstAvailable
    selectors: tuple[Selector, ...] = ()
    allocation_mode: str = "ExactCount"
    count: int = 1
    admin_access: bool = False
    tolerations: tuple[Toleration, ...] = ()
    capacity: CapacityRequests = CapacityRequests()


class Request(Record, frozen=True):
    name: str
    exactly: ExactRequest | None = None
    first_available: tuple[ExactRequest, ...] = ()

    @property
    def options(self) -> tuple[ExactRequest, ...]:
        return (self.exactly,) if self.exactly else self.first_available

    def label(self, option: ExactRequest, claim: str) -> str:
        name = f"{self.name}/{option.name}" if option.name else self.name
        return f"request {name} of claim {claim}"


class Constraint(Record, frozen=True):
    match_attribute: str = ""
    distinct_attribute: str = ""


class DeviceClaim(Record, frozen=True):
    requests: tuple[Request, ...] | None = None
    constraints: tuple[Constraint, ...] = ()


class ClaimSpec(Record, frozen=True):
    devices: DeviceClaim = DeviceClaim()


class Claim(ClaimObject, frozen=True):
    spec: ClaimSpec = ClaimSpec()

    @property
    def requests(self) -> tuple[Request, ...]:
        return self.spec.devices.requests or ()

    def conditions_of(self, result: DeviceResult) -> tuple[Condition, ...]:
        return msgspec.convert(self.status_of(result).get("conditions") or (), tuple[Condition, ...])


class ValidRange(Record, frozen=True):
    min: str = "0"
    max: str | None = None
    step: str | None = None


class RequestPolicy(Record, frozen=True):
    default: str | None = None
    valid_values: tuple[str, ...] = ()
    valid_range: ValidRange | None = None


class Amount(Record, frozen=True):
    """The size of a capacity or of a counter."""

    value: str
    request_policy: RequestPolicy = RequestPolicy()


class CounterSet(Record, frozen=True):
    name: str
    counters: dict[str, Amount] = {}


class Consumption(Record, frozen=True):
    counter_set: str
    counters: dict[str, Amount] = {}


class Taint(Record, frozen=True):
    key: str
    effect: str
    value: str = ""


class Device(Record, frozen=True, kw_only=True):
    name: str
    attributes: dict[str, dict[str, Any]] = {}  # each as {type: value}
    capacity: dict[str, Amount] = {}
    consumes_counters: tuple[Consumption, ...] = ()
    taints: tuple[Taint, ...] = ()
    allow_multiple_allocations: bool = False
    node_name: str = ""
    node_selector: NodeSelector | None = None


class Pool(Record, frozen=True):
    name: str
    generation: int = 0
    resource_slice_count: int = 1


class SliceSpec(Record, frozen=True):
    driver: str
    pool: Pool
    node_name: str = ""
    node_selector: NodeSelector | None = None
    devices: tuple[Device, ...] = ()
    shared_counters: tuple[CounterSet, ...] = ()


class Slice(Record, frozen=True):
    spec: SliceSpec


def qualified(name: str, driver: str) -> str:
    """An attribute or capacity without a domain is the driver's."""
    return name if "/" in name else f"{driver}/{name}"
