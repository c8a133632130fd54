"""The fields of resource.k8s.io/v1 that an explanation needs: ResourceClaims and ResourceSlices.

They add to `kube/resources.py` what the daemons must not depend on: requests, selectors and typed devices.
"""

from collections.abc import Iterable

import msgspec

from deviceplugin.explain.core import Condition, Taint
from deviceplugin.kube.resources import ClaimObject, DeviceKey, DeviceResult
from deviceplugin.model.assignments import Record
from deviceplugin.model.claims import DRIVER, Json, is_placeholder


class ExactRequest(Record, frozen=True):
    device_class_name: str
    name: str = ""  # within firstAvailable
    selectors: tuple[Json, ...] = ()
    allocation_mode: str = "ExactCount"
    count: int = 1
    admin_access: bool = False
    tolerations: tuple[Json, ...] = ()
    capacity: Json = {}


class Request(Record, frozen=True):
    name: str
    exactly: ExactRequest | None = None
    first_available: tuple[ExactRequest, ...] = ()

    @property
    def options(self) -> tuple[ExactRequest, ...]:
        return (self.exactly,) if self.exactly else self.first_available


class Constraint(Record, frozen=True):
    requests: tuple[str, ...] = ()  # all, if it names none
    match_attribute: str = ""
    distinct_attribute: str = ""
    claim: str = ""  # not in the API: it tells the equal constraints of two claims apart

    @property
    def attribute(self) -> str:
        return self.match_attribute or self.distinct_attribute


class DeviceClaim(Record, frozen=True):
    requests: tuple[Request, ...] = ()
    constraints: tuple[Constraint, ...] = ()
    config: tuple[Json, ...] = ()


class ClaimSpec(Record, frozen=True):
    devices: DeviceClaim = DeviceClaim()


class Claim(ClaimObject, frozen=True):
    spec: ClaimSpec = ClaimSpec()

    def conditions_of(self, result: DeviceResult) -> tuple[Condition, ...]:
        return msgspec.convert(self.status_of(result).get("conditions") or (), tuple[Condition, ...])


class RequestPolicy(Record, frozen=True):
    default: str | None = None
    valid_values: tuple[str, ...] = ()
    valid_range: dict[str, str] = {}  # min, max and step


class Amount(Record, frozen=True):
    """The size of a capacity or of a counter."""

    value: str
    request_policy: RequestPolicy = RequestPolicy()


class Counters(Record, frozen=True):
    """A counter set with its `name`, or what a device consumes of the set `counter_set`."""

    name: str = ""
    counter_set: str = ""
    counters: dict[str, Amount] = {}


class Device(Record, frozen=True, kw_only=True):
    name: str
    attributes: dict[str, Json] = {}  # each as {type: value}
    capacity: dict[str, Amount] = {}
    consumes_counters: tuple[Counters, ...] = ()
    taints: tuple[Taint, ...] = ()
    allow_multiple_allocations: bool = False
    node_name: str = ""
    node_selector: Json | None = None


class Pool(Record, frozen=True):
    name: str
    generation: int = 0
    resource_slice_count: int = 1


class SliceSpec(Record, frozen=True):
    driver: str
    pool: Pool
    node_name: str = ""
    node_selector: Json | None = None
    devices: tuple[Device, ...] = ()
    shared_counters: tuple[Counters, ...] = ()


class Slice(Record, frozen=True):
    spec: SliceSpec


Pools = dict[tuple[str, str], list[SliceSpec]]  # by driver and name


class PublishedDevice(Record, frozen=True):
    """A device, with the ResourceSlice that publishes it."""

    slice: SliceSpec
    device: Device

    @property
    def key(self) -> DeviceKey:
        return self.slice.driver, self.slice.pool.name, self.device.name

    @property
    def node(self) -> str:
        """The device's node, or "" if several nodes can use it."""
        return self.slice.node_name or self.device.node_name

    @property
    def is_placeholder(self) -> bool:
        """The scheduler tries it like any device, but it is no GPU."""
        return self.slice.driver == DRIVER and is_placeholder(self.device.name)

    def __str__(self) -> str:
        return f"{self.device.name} in pool {self.slice.pool.name}"

    def attribute(self, name: str) -> str | None:
        attributes = self.device.attributes
        typed = attributes.get(qualified(name, self.key[0])) or attributes.get(name.removeprefix(f"{self.key[0]}/"))
        return next(map(str, (typed or {}).values()), None)


def current_pools(slices: Iterable[Slice]) -> Pools:
    """Only a pool's newest generation counts."""
    pools: Pools = {}
    for spec in sorted((one.spec for one in slices), key=lambda spec: -spec.pool.generation):
        pool = pools.setdefault((spec.driver, spec.pool.name), [])
        if not pool or pool[0].pool.generation == spec.pool.generation:
            pool.append(spec)
    return dict(sorted(pools.items()))


def expressions(selectors: tuple[Json, ...]) -> list[str]:
    return [one["cel"]["expression"] for one in selectors if "cel" in one]


def qualified(name: str, driver: str) -> str:
    """An attribute or capacity without a domain is the driver's."""
    return name if "/" in name else f"{driver}/{name}"
