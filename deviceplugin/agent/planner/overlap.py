"""Finds what may overlap some atoms, without comparing them with each of a thousand slots."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from deviceplugin.model.atoms import Atom

T = TypeVar("T")


class OverlapIndex(Generic[T]):
    """Items that each lie on some atoms, indexed by GPU and by slot."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._on_gpu: dict[str, list[int]] = defaultdict(list)
        self._on_slot: dict[tuple[str, int | None], list[int]] = defaultdict(list)  # None for any other atom

    def add(self, atoms: Iterable[Atom], item: T) -> None:
        for held in atoms:
            self._on_gpu[held.gpu].append(len(self._items))
            self._on_slot[held.gpu, held.slot].append(len(self._items))
        self._items.append(item)

    def near(self, atoms: Iterable[Atom]) -> Iterator[T]:
        """The items on the atoms' GPUs, in the order in which they were added. A slot is not near other slots."""
        lists = []
        for gpu, slot in {(held.gpu, held.slot) for held in atoms}:
            lists += [self._on_gpu[gpu]] if slot is None else [self._on_slot[gpu, slot], self._on_slot[gpu, None]]
        return (self._items[number] for number, _ in itertools.groupby(heapq.merge(*lists)))
