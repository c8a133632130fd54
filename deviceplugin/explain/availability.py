"""Finds why a device that matches a request cannot be allocated to it."""

import math
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from typing import NamedTuple

from deviceplugin.explain.placement import untolerated
from deviceplugin.explain.report import listed
from deviceplugin.explain.resource import Amount, Claim, ExactRequest, Pools, PublishedDevice, qualified
from deviceplugin.kube.resources import DeviceKey
from deviceplugin.parsing.quantities import amount, spell

_Supply = tuple[str, ...]  # a whole device, one capacity of a shared device, or a pool's counter
_TAKEN = "wait for one of those claims to be freed, or end its pods"


class Unavailable(NamedTuple):
    reason: str
    remedy: str
    offered: Fraction = Fraction(0)  # of a capacity that is too small


class _Use(NamedTuple):
    amount: Fraction
    device: str
    claim: str


class DeviceUsage(NamedTuple):
    """What claims have taken. An `idle` cluster is the best that waiting can bring, so its taints are gone too."""

    pools: Pools
    uses: ChainMap[_Supply, tuple[_Use, ...]]  # The search records its choices in child maps.
    idle: bool = False

    def why_unavailable(self, found: PublishedDevice, request: ExactRequest) -> Unavailable | None:
        if not self.idle and (taint := untolerated(found.device.taints, request.tolerations)):
            step = f"mend the fault that `gpuplug status --node {found.node or 'NODE'}` shows"
            other = ", or tolerate the taint in the request" if taint.effect == "NoSchedule" else ""
            return Unavailable(f"{found} has the taint {taint}", step + other)
        if (misfit := _misfit(found, request)) or request.admin_access:
            return misfit
        for supply, needed, total in self._needs(found, request.capacity.get("requests", {})):
            uses = self.uses.get(supply, ())
            if uses and needed > (left := total - sum(use.amount for use in uses)):
                users = listed(use.claim + (f" on {use.device}" if supply[2] != found.key[2] else "") for use in uses)
                if supply == found.key:
                    return Unavailable(f"{found} is allocated to {users}", _TAKEN)
                state = f"{spell(needed)} of {supply[-1]}, and {spell(left)} of {spell(total)} is left"
                return Unavailable(f"{found} needs {state}; the rest is consumed by {users}", _TAKEN)
        return None

    def record(self, found: PublishedDevice, asked: dict[str, str], claim: str) -> None:
        for supply, needed, _ in self._needs(found, asked):
            self.uses[supply] = *self.uses.get(supply, ()), _Use(needed, found.device.name, claim)

    def _needs(self, found: PublishedDevice, asked: dict[str, str]) -> Iterator[tuple[_Supply, Fraction, Fraction]]:
        """How much the device would take of each supply, and how much there is in all."""
        if not found.device.allow_multiple_allocations:
            yield found.key, Fraction(1), Fraction(1)
        else:
            for name, capacity in found.device.capacity.items():
                share = _share(capacity, asked.get(name) or asked.get(qualified(name, found.slice.driver)))
                yield (*found.key, name), share or Fraction(0), amount(capacity.value)
        for consumed in found.device.consumes_counters:
            sets = (one for spec in self.pools[found.key[:2]] for one in spec.shared_counters)
            totals = next((one.counters for one in sets if one.name == consumed.counter_set), {})
            for name in (name for name in consumed.counters if name in totals):
                supply = *found.key[:2], f"the shared counter {consumed.counter_set}/{name}"
                # A shared device consumes its counters only once.
                if all(use.device != found.device.name for use in self.uses.get(supply, ())):
                    yield supply, amount(consumed.counters[name].value), amount(totals[name].value)


def usage_by(claims: Iterable[Claim], pools: Pools, published: Mapping[DeviceKey, PublishedDevice]) -> DeviceUsage:
    usage = DeviceUsage(pools, ChainMap())
    for claim in claims:
        users = listed(f"{'pod ' if one.is_pod else f'{one.resource}/'}{one.name}" for one in claim.status.reserved_for)
        for result in (one for one in claim.results if one.key in published and not one.admin_access):
            usage.record(published[result.key], result.consumed_capacity, f"claim {claim.name} ({users or 'no pod'})")
    return usage


def _misfit(found: PublishedDevice, request: ExactRequest) -> Unavailable | None:
    offered = {qualified(name, found.slice.driver): one for name, one in found.device.capacity.items()}
    for name, asked in request.capacity.get("requests", {}).items():
        if not (capacity := offered.get(qualified(name, found.slice.driver))):
            step = f"take {name} out of capacity.requests, or ask for {listed(found.device.capacity) or 'no capacity'}"
            other = "; or run `gpuplug dra` with --consumable-shares N" if name.endswith("shares") else ""
            return Unavailable(f"{found} has no capacity {name}", step + other)
        policy = capacity.request_policy
        limits = capacity.value, policy.valid_range.get("max"), *policy.valid_values[-1:]
        most, share = min(amount(limit) for limit in limits if limit), _share(capacity, asked)
        if share is None or share > most:
            reason = f"{found} gives at most {spell(most)} of {name}, and the request asks for {asked}"
            return Unavailable(reason, f"ask for at most {spell(most)} of {name}", most)
    return None


def _share(capacity: Amount, asked: str | None) -> Fraction | None:
    """What a request consumes once the device's policy has rounded it up, or None if it has no such value."""
    policy = capacity.request_policy
    if asked is None:
        return amount(policy.default or capacity.value)
    if policy.valid_values:
        return min((value for value in map(amount, policy.valid_values) if value >= amount(asked)), default=None)
    least, step = amount(policy.valid_range.get("min", "0")), amount(policy.valid_range.get("step", "0"))
    share = max(amount(asked), least)
    return least + math.ceil((share - least) / step) * step if step else share
