"""Why a device that matches a request cannot be allocated to it."""

import math
from collections.abc import Iterable, Iterator
from fractions import Fraction

from deviceplugin.explain.report import listed
from deviceplugin.explain.resource import (
    Amount,
    Claim,
    DeviceKey,
    ExactRequest,
    Result,
    Taint,
    Toleration,
    qualified,
)
from deviceplugin.explain.supply import Published, PublishedPool
from deviceplugin.parsing.quantities import amount, spell

_Counter = tuple[str, str, str, str]  # driver, pool, set, name

_TAINTED = "see why with `gpuplug status` on the device's node, or tolerate the taint in the request"
_TAKEN = "wait for one of those claims to be freed, or end its pods"
_TOO_SMALL = "ask for an amount that the device offers"


class Usage:
    """What the cluster's claims have taken."""

    def __init__(self, pools: Iterable[PublishedPool], claims: Iterable[Claim]) -> None:
        self._takers: dict[DeviceKey, list[tuple[Claim, Result]]] = {}
        self._left: dict[_Counter, Fraction] = {}
        self._consumers: dict[_Counter, list[Published]] = {}
        for claim in claims:
            for result in (result for result in claim.results if not result.admin_access):
                self._takers.setdefault(result.key, []).append((claim, result))
        for pool in pools:
            for counters in (counters for one in pool.slices for counters in one.shared_counters):
                for name, total in counters.counters.items():
                    self._left[pool.driver, pool.name, counters.name, name] = amount(total.value)
            for taken in (device for device in pool.devices if device.key in self._takers):
                for counter, used in _consumption(taken):
                    self._left[counter] = self._left.get(counter, Fraction(0)) - used
                    self._consumers.setdefault(counter, []).append(taken)

    def obstacle(self, found: Published, request: ExactRequest) -> tuple[str, str] | None:
        """The fact and the next step."""
        return next(self._obstacles(found, request), None)

    def _obstacles(self, found: Published, request: ExactRequest) -> Iterator[tuple[str, str]]:
        for taint in found.device.taints:
            if taint.effect in ("NoSchedule", "NoExecute") and not any(_covers(t, taint) for t in request.tolerations):
                yield f"{found} has the taint {taint.key}{taint.value and '='}{taint.value}:{taint.effect}", _TAINTED
        if request.admin_access:
            return
        yield from self._lack_of_capacity(found, request)
        if found.key not in self._takers:  # a shared device pays its counters once
            yield from self._lack_of_counters(found)
        elif not found.device.allow_multiple_allocations:
            yield f"{found} is allocated to {self._claims_on(found)}", _TAKEN

    def _lack_of_capacity(self, found: Published, request: ExactRequest) -> Iterator[tuple[str, str]]:
        driver, shared = found.slice.driver, found.device.allow_multiple_allocations
        offered = {qualified(name, driver): one for name, one in found.device.capacity.items()}
        asked = {qualified(name, driver): amount(text) for name, text in request.capacity.requests.items()}
        for name, wanted in asked.items():
            if name not in offered or wanted > amount(offered[name].value):
                has = offered[name].value if name in offered else "no"
                yield f"{found} has {has} {name}, and the request asks for {spell(wanted)}", _TOO_SMALL
        for name, capacity in offered.items() if shared else ():
            shares = (
                share for _, result in self._takers.get(found.key, ()) for share in result.consumed_capacity.items()
            )
            left = amount(capacity.value) - sum(amount(text) for key, text in shares if qualified(key, driver) == name)
            if (needed := _share(capacity, asked.get(name))) is None:
                yield f"{found} has a request policy that does not allow {spell(asked[name])} of {name}", _TOO_SMALL
            elif needed > left:
                state = f"{spell(left)} of {capacity.value} {name} left, and the request needs {spell(needed)}"
                yield f"{found} has {state}; the rest is consumed by {self._claims_on(found)}", _TAKEN

    def _lack_of_counters(self, found: Published) -> Iterator[tuple[str, str]]:
        for counter, needed in _consumption(found):
            if counter in self._consumers and needed > self._left[counter]:
                rivals = listed(f"{one.device.name} of {self._claims_on(one)}" for one in self._consumers[counter])
                yield (
                    f"{found} needs the shared counter {counter[2]}/{counter[3]}, which is used up by {rivals}",
                    _TAKEN,
                )

    def _claims_on(self, found: Published) -> str:
        return listed(_with_pods(claim) for claim, _ in self._takers.get(found.key, ()))


def _with_pods(claim: Claim) -> str:
    pods = listed(consumer.name for consumer in claim.status.reserved_for)
    return f"claim {claim.name} (pod {pods})" if pods else f"claim {claim.name}"


def _consumption(found: Published) -> Iterator[tuple[_Counter, Fraction]]:
    for consumed in found.device.consumes_counters:
        for name, used in consumed.counters.items():
            yield (found.slice.driver, found.slice.pool.name, consumed.counter_set, name), amount(used.value)


def _covers(toleration: Toleration, taint: Taint) -> bool:
    same_value = toleration.operator == "Exists" or toleration.value == taint.value
    return same_value and toleration.key in ("", taint.key) and toleration.effect in ("", taint.effect)


def _share(capacity: Amount, asked: Fraction | None) -> Fraction | None:
    """What a request consumes once the device's policy has rounded it up, or None if the policy refuses it."""
    policy = capacity.request_policy
    if asked is None:
        return amount((policy and policy.default) or capacity.value)
    if policy and policy.valid_values:
        return min((value for value in map(amount, policy.valid_values) if value >= asked), default=None)
    if not (policy and (allowed := policy.valid_range)):
        return asked
    least, step = amount(allowed.min), amount(allowed.step or "0")
    share = max(asked, least)
    if step:
        share = least + math.ceil((share - least) / step) * step
    return None if allowed.max and share > amount(allowed.max) else share
