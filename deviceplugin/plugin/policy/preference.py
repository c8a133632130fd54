"""The answer to GetPreferredAllocation. It is only advice, so it never raises: an error would fail the pod."""

import heapq
from collections.abc import Iterable
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from deviceplugin.model.inventory import TEGRA
from deviceplugin.model.partition import best_group
from deviceplugin.plugin.policy.offer import Device, Resource


class _Candidate(NamedTuple):
    """One device, as one request finds it."""

    device: Device
    ids: list[str]
    free: int  # not counting the required IDs
    required: int

    @property
    def load(self) -> int:
        return len(self.ids) - self.free


class Preference:
    """Chooses among the devices of one resource. It builds its indexes at the first request, and is thread-safe."""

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
        candidates = [
            _Candidate(device, ids, 0 if device.fault else len(free.intersection(ids)), kept.count(device.id))
            for device, ids in self._devices
        ]
        candidates = [candidate for candidate in candidates if candidate.free or candidate.required]
        if size > 1:
            candidates = self._usable_together(candidates, missing)
        if not candidates or sum(candidate.free for candidate in candidates) < missing:
            return []
        if all(candidate.device.mode == "none" and candidate.device.atom.gi is None for candidate in candidates):
            return [*chosen, *self._by_links(candidates, missing)]
        for candidate, count in zip(candidates, self._by_load(candidates, missing), strict=True):
            chosen |= dict.fromkeys(islice(filter(free.__contains__, candidate.ids), count))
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

    def _usable_together(self, candidates: list[_Candidate], missing: int) -> list[_Candidate]:
        """A container that uses MPS can have one GPU only."""
        bound = [candidate for candidate in candidates if candidate.required]
        roomy = [one for one in bound or candidates if one.device.mode == "mps" and one.free >= missing]
        if roomy and len(bound) <= 1:
            return [min(roomy, key=lambda candidate: self._load_sign * candidate.load)]
        if any(candidate.device.mode == "mps" for candidate in bound):
            return []
        return [candidate for candidate in candidates if candidate.device.mode != "mps"]

    def _by_links(self, candidates: list[_Candidate], missing: int) -> list[str]:
        gpus = [candidate.device.id for candidate in candidates]
        scores = [[row.get(gpu, 0) for gpu in gpus] for row in map(self._scores.__getitem__, gpus)]
        required = [n for n, candidate in enumerate(candidates) if candidate.required]
        group = best_group(scores, required, len(required) + missing)
        return [candidates[n].ids[0] for n in group if n not in required]

    def _by_load(self, candidates: list[_Candidate], missing: int) -> list[int]:
        """How many IDs to take of each device. `distributed` takes no second replica while a first can be had."""
        counts, sign = [0] * len(candidates), self._load_sign

        def rank(n: int) -> tuple[bool, int, int, int]:
            taken = candidates[n].required + counts[n]
            return sign > 0 and taken > 0, sign * (candidates[n].load + counts[n]), taken, n

        queue = sorted(rank(n) for n, candidate in enumerate(candidates) if candidate.free)
        for _ in range(missing):
            n = heapq.heappop(queue)[-1]
            counts[n] += 1
            if counts[n] < candidates[n].free:
                heapq.heappush(queue, rank(n))
        return counts
