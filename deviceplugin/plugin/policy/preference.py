"""The answer to GetPreferredAllocation. It is advice, and an error here would fail the pod."""

import heapq
from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from deviceplugin.model.inventory import TEGRA
from deviceplugin.plugin.policy.offer import Device, Resource
from deviceplugin.plugin.policy.partition import best_group


class _Stock(NamedTuple):
    """One device, as one request finds it."""

    device: Device
    ids: list[str]
    free: int  # not counting the required IDs
    required: int

    @property
    def load(self) -> int:
        return len(self.ids) - self.free


class Preference:
    """Of one resource. It indexes nothing until the first request, and threads may share it."""

    def __init__(self, resource: Resource) -> None:
        self._resource = resource

    def choose(self, available: Iterable[str], required: Iterable[str], size: int) -> list[str]:
        """The required IDs, then the best of the available, healthy ones; empty if no such set exists."""
        chosen = dict.fromkeys(required)
        if (missing := size - len(chosen)) < 0:
            return []
        free = set(available)
        free.difference_update(chosen)
        kept = [self._resource.devices[key].id for key in chosen if key in self._resource.devices]
        stocks = [
            _Stock(device, ids, 0 if device.fault else len(free.intersection(ids)), kept.count(device.id))
            for device, ids in self._devices
        ]
        stocks = [stock for stock in stocks if stock.free or stock.required]
        if size > 1:
            stocks = self._usable_together(stocks, missing)
        if not stocks or sum(stock.free for stock in stocks) < missing:
            return []
        if all(stock.device.mode == "none" and stock.device.atom.gi is None for stock in stocks):
            return [*chosen, *self._by_links(stocks, missing)]
        for stock, count in zip(stocks, self._by_load(stocks, missing), strict=True):
            chosen |= dict.fromkeys(islice(filter(free.__contains__, stock.ids), count))
        return list(chosen)

    @cached_property
    def _devices(self) -> list[tuple[Device, list[str]]]:
        found: dict[str, tuple[Device, list[str]]] = {}
        for key, device in self._resource.devices.items():
            found.setdefault(device.id, (device, []))[1].append(key)
        return list(found.values())

    @cached_property
    def _scores(self) -> dict[str, dict[str, int]]:
        scores: dict[str, dict[str, int]] = {device.id: {} for device, _ in self._devices}
        for first, second, score in self._resource.links:
            if first in scores and second in scores:
                scores[first][second] = scores[second][first] = score
        return scores

    @cached_property
    def _load_sign(self) -> int:
        """The device with the lowest product of this and its load comes first."""
        packed = self._resource.settings.shared_allocation_policy == "packed"
        return -1 if packed and all(device.id != TEGRA for device, _ in self._devices) else 1

    def _usable_together(self, stocks: list[_Stock], missing: int) -> list[_Stock]:
        """A container that uses MPS can have one GPU only."""
        bound = [stock for stock in stocks if stock.required]
        roomy = [stock for stock in bound or stocks if stock.device.mode == "mps" and stock.free >= missing]
        if roomy and len(bound) <= 1:
            return [min(roomy, key=lambda stock: self._load_sign * stock.load)]
        if any(stock.device.mode == "mps" for stock in bound):
            return []
        return [stock for stock in stocks if stock.device.mode != "mps"]

    def _by_links(self, stocks: list[_Stock], missing: int) -> list[str]:
        gpus = [stock.device.id for stock in stocks]
        scores = [[row.get(gpu, 0) for gpu in gpus] for row in map(self._scores.__getitem__, gpus)]
        required = [n for n, stock in enumerate(stocks) if stock.required]
        return [stocks[n].ids[0] for n in best_group(scores, required, len(required) + missing) if n not in required]

    def _by_load(self, stocks: list[_Stock], missing: int) -> list[int]:
        """How many IDs to take of each device. `distributed` takes no second replica while a first can be had."""
        counts, sign = [0] * len(stocks), self._load_sign

        def rank(n: int) -> tuple[bool, int, int, int]:
            taken = stocks[n].required + counts[n]
            return sign > 0 and taken > 0, sign * (stocks[n].load + counts[n]), taken, n

        queue = sorted(rank(n) for n, stock in enumerate(stocks) if stock.free)
        for _ in range(missing):
            n = heapq.heappop(queue)[-1]
            counts[n] += 1
            if counts[n] < stocks[n].free:
                heapq.heappush(queue, rank(n))
        return counts
