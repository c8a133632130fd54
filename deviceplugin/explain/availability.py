"""Finds why a device that matches a request cannot be allocated to it."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

from deviceplugin.explain.pools import PublishedDevice, PublishedPool
from deviceplugin.explain.report import listed
from deviceplugin.explain.resource import Amount, Claim, ExactRequest, Taint, Toleration, qualified
from deviceplugin.kube.resources import DeviceKey, DeviceResult
from deviceplugin.parsing.quantities import amount, spell

_Counter = tuple[str, str, str]  # driver, pool, set/name

_TAINTED = "see why with `gpuplug status` on the device's node, or tolerate the taint in the request"
_TAKEN = "wait for one of those claims to be freed, or end its pods"
_TOO_SMALL = "ask for an amount that the device offers"


class Unavailable(NamedTuple):
    reason: str
    remedy: str


class DeviceUsage:
    """The devices, capacity and shared counters that the cluster's claims have taken."""

    def __init__(self, pools: Iterable[PublishedPool], claims: Iterable[Claim]) -> None:
        self._allocations: dict[DeviceKey, list[tuple[Claim, DeviceResult]]] = {}
        self._left: dict[_Counter, Fraction] = {}
        self._consumers: dict[_Counter, list[PublishedDevice]] = {}
        for claim in claims:
            for result in claim.results:
                if not result.admin_access:
                    self._allocations.setdefault(result.key, []).append((claim, result))
        for pool in pools:
            for counters in (counters for one in pool.slices for counters in one.shared_counters):
                for name, total in counters.counters.items():
                    self._left[pool.driver, pool.name, f"{counters.name}/{name}"] = amount(total.value)
            for taken in (device for device in pool.devices if device.key in self._allocations):
                for counter, used in _consumption(taken):
                    self._left[counter] = self._left.get(counter, Fraction(0)) - used
                    self._consumers.setdefault(counter, []).append(taken)

    def available(self, devices: Iterable[PublishedDevice], request: ExactRequest) -> list[PublishedDevice]:
        return [found for found in devices if not self.why_unavailable(found, request)]

    def why_unavailable(self, found: PublishedDevice, request: ExactRequest) -> Unavailable | None:
        for taint in found.device.taints:
            if taint.effect in ("NoSchedule", "NoExecute") and not any(_covers(t, taint) for t in request.tolerations):
                value = f"={taint.value}" if taint.value else ""
                return Unavailable(f"{found} has the taint {taint.key}{value}:{taint.effect}", _TAINTED)
        if request.admin_access:
            return None
        if shortage := self._capacity_shortage(found, request):
            return shortage
        if found.key not in self._allocations:  # A shared device consumes its counters only once.
            return self._counter_shortage(found)
        if found.device.allow_multiple_allocations:
            return None
        return Unavailable(f"{found} is allocated to {self._claims_on(found)}", _TAKEN)

    def _capacity_shortage(self, found: PublishedDevice, request: ExactRequest) -> Unavailable | None:
        driver = found.slice.driver
        offered = {qualified(name, driver): one for name, one in found.device.capacity.items()}
        asked = {qualified(name, driver): amount(text) for name, text in request.capacity.requests.items()}
        for name, wanted in asked.items():
            if name not in offered or wanted > amount(offered[name].value):
                has = offered[name].value if name in offered else "no"
                return Unavailable(f"{found} has {has} {name}, and the request asks for {spell(wanted)}", _TOO_SMALL)
        if not found.device.allow_multiple_allocations:
            return None
        shares = [one for _, result in self._allocations.get(found.key, ()) for one in result.consumed_capacity.items()]
        for name, capacity in offered.items():
            left = amount(capacity.value) - sum(amount(text) for key, text in shares if qualified(key, driver) == name)
            if (needed := _share(capacity, asked.get(name))) is None:
                reason = f"{found} has a request policy that does not allow {spell(asked[name])} of {name}"
                return Unavailable(reason, _TOO_SMALL)
            if needed > left:
                state = f"{spell(left)} of {capacity.value} {name} left, and the request needs {spell(needed)}"
                return Unavailable(f"{found} has {state}; the rest is consumed by {self._claims_on(found)}", _TAKEN)
        return None

    def _counter_shortage(self, found: PublishedDevice) -> Unavailable | None:
        for counter, needed in _consumption(found):
            if counter in self._consumers and needed > self._left[counter]:
                users = listed(f"{one.device.name} of {self._claims_on(one)}" for one in self._consumers[counter])
                reason = f"{found} needs the shared counter {counter[-1]}, which is used up by {users}"
                return Unavailable(reason, _TAKEN)
        return None

    def _claims_on(self, found: PublishedDevice) -> str:
        return listed(_with_pods(claim) for claim, _ in self._allocations.get(found.key, ()))


def _with_pods(claim: Claim) -> str:
    pods = listed(consumer.name for consumer in claim.status.reserved_for if consumer.is_pod)
    groups = [f"{one.resource}/{one.name}" for one in claim.status.reserved_for if not one.is_pod]
    consumers = listed([f"pod {pods}", *groups] if pods else groups)
    return f"claim {claim.name} ({consumers})" if consumers else f"claim {claim.name}"


def _consumption(found: PublishedDevice) -> Iterator[tuple[_Counter, Fraction]]:
    for consumed in found.device.consumes_counters:
        for name, used in consumed.counters.items():
            yield (found.slice.driver, found.slice.pool.name, f"{consumed.counter_set}/{name}"), amount(used.value)


def _covers(toleration: Toleration, taint: Taint) -> bool:
    same_value = toleration.operator == "Exists" or toleration.value == taint.value
    return same_value and toleration.key in ("", taint.key) and toleration.effect in ("", taint.effect)


def _share(capacity: Amount, asked: Fraction | None) -> Fraction | None:
    """What a request consumes once the device's policy has rounded it up, or None if the policy refuses it."""
    policy = capacity.request_policy
    if asked is None:
        return amount(policy.default or capacity.value)
    if policy.valid_values:
        return min((value for value in map(amount, policy.valid_values) if value >= asked), default=None)
    if not (allowed := policy.valid_range):
        return asked
    least, step = amount(allowed.min), amount(allowed.step or "0")
    share = max(asked, least)
    if step:
        share = least + math.ceil((share - least) / step) * step
    return None if allowed.max and share > amount(allowed.max) else share
