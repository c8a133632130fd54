"""Reads how much memory the host has, how much of it is huge pages, and which CPUs and NUMA nodes exist."""

import re
from pathlib import Path

from deviceplugin.errors import describe
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.limits import HostMemory, indexes


def read_host_memory(kernel_root: str) -> HostMemory | Unknown:
    root = Path(kernel_root)
    try:
        total = re.search(r"^MemTotal:\s+(\d+) kB", (root / "proc/meminfo").read_text(), re.MULTILINE)
        if not total:
            return Unknown(f"{root / 'proc/meminfo'} has no MemTotal")
        host_wide = _pools(root / "sys/kernel/mm/hugepages")
        folders = root.glob("sys/devices/system/node/node[0-9]*")
        nodes = {int(folder.name.removeprefix("node")): _pools(folder / "hugepages") for folder in folders}
    except (OSError, ValueError) as error:
        return Unknown(describe(error))
    nodes = nodes or {0: host_wide}  # A kernel without NUMA has one NUMA node.
    mems = _index_list(root / "sys/devices/system/node/has_memory") or ",".join(map(str, sorted(nodes)))
    cpus = _index_list(root / "sys/devices/system/cpu/online")
    return HostMemory(int(total[1]) << 10, host_wide, nodes, cpus, mems)


def _index_list(path: Path) -> str | None:
    try:
        indexes(text := path.read_text().strip())
    except (OSError, ValueError):
        return None
    return text


def _pools(folder: Path) -> dict[int, int]:
    """The number of huge pages, by their size in bytes."""
    pools = folder.glob("hugepages-*kB")
    return {int(pool.name[10:-2]) << 10: int((pool / "nr_hugepages").read_text()) for pool in pools}
