"""Host admission: whether a hold's memory and huge pages fit beside the other holds'."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from deviceplugin.model.limits import HostMemory, Limits, indexes
from deviceplugin.parsing.quantities import size_text


class ReservedMemory:
    """The memory and the huge pages that the limits of some holds add up to."""

    def __init__(self, limits: Iterable[Limits | None] = ()) -> None:
        self.memory = 0
        self.pages: dict[str | None, Counter[int]] = defaultdict(Counter)  # by `mems`, then by size
        for one in limits:
            self.add(one)

    def add(self, limits: Limits | None, times: int = 1) -> None:
        if limits:
            self.memory += times * (limits.memory or 0)
            for size, count in limits.hugepages:
                self.pages[limits.mems][size] += times * count


def growth(wanted: Limits, had: Limits | None) -> Limits:
    """The wanted limits without those that do not grow, so that a hold can still shrink on a host that is too small."""
    had = had or Limits()
    pages = dict(had.hugepages) if had.mems == wanted.mems else {}
    return replace(
        wanted,
        memory=wanted.memory if (wanted.memory or 0) > (had.memory or 0) else None,
        hugepages=tuple((size, count) for size, count in wanted.hugepages if count > pages.get(size, 0)),
    )


def shortages(wanted: Limits, others: ReservedMemory, host: HostMemory, reserve: int) -> Iterator[str]:
    """What the host lacks for the wanted limits. `reserve` is the memory that no hold may have."""
    for name, asked, present in (("cpus", wanted.cpus, host.cpus), ("mems", wanted.mems, host.mems)):
        if asked and present and not indexes(asked) <= indexes(present):
            yield f"{name}: {asked} needed, the host has {present}"
    if wanted.memory:
        normal = host.total - sum(size * count for size, count in host.hugepages.items())
        left = max(normal - reserve - others.memory, 0)
        if wanted.memory > left:
            needed, rest = size_text(wanted.memory), size_text(left)
            if needed == rest:  # Rounding hides the difference.
                needed, rest = f"{wanted.memory} bytes", str(left)
            yield (
                f"memory: {needed} needed, {rest} left ({size_text(normal)} of normal "
                f"memory, less a reserve of {size_text(reserve)} and {size_text(others.memory)} for other holds)"
            )
    for size, count in wanted.hugepages:
        pools = {"on the host": (host.hugepages.get(size, 0), list(others.pages.values()))}
        if wanted.mems:
            nodes = indexes(wanted.mems)
            # A hold without `mems` can take its pages anywhere, so it counts only against the whole host.
            near = [pages for mems, pages in others.pages.items() if mems and indexes(mems) & nodes]
            on_nodes = sum(host.node_hugepages.get(node, {}).get(size, 0) for node in nodes)
            pools = {f"on NUMA node {wanted.mems}": (on_nodes, near), **pools}
        for where, (pool, users) in pools.items():
            left = max(pool - sum(pages[size] for pages in users), 0)
            if count > left:
                yield f"huge pages of {size_text(size)}: {count} needed, {left} left {where}"
