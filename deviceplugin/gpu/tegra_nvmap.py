"""The clients of nvmap, the driver that gives memory to a Jetson's GPU, cameras, display and video engines.

The kernel lists them in debugfs. A row appears when a process opens `/dev/nvmap`, and stays until the last copy of
that descriptor is closed. Its PID is the one in the machine's own PID namespace, whoever reads the list.
"""

import os
import re

from msgspec import Struct

from deviceplugin.errors import describe
from deviceplugin.gpu.tegra import THOR_DEVFREQ
from deviceplugin.host.processes import read
from deviceplugin.host.view import HostView
from deviceplugin.model.evidence import Unknown

NVMAP_NODE = "/dev/nvmap"
DEBUGFS = "/sys/kernel/debug"
NVMAP_FOLDER = f"{DEBUGFS}/nvmap/iovmm"

# Both have the same rows. `maps` adds an indented line for each buffer, and so costs the kernel more.
_LISTS = ("clients", "maps")
# A process chooses its name, which may have spaces, digits and line breaks. So its column is taken by width if it can.
_LINE = re.compile(
    rb"total +(?P<total>\d+)K\n"
    rb"|(?:user {15}(?P<column>(?s:.{18}))|\S+ +(?P<words>.*?)) +(?P<pid>\d+) +(?P<size>\d+)K\n"
    rb"|(?:CLIENT .*| .*)?\n"
)


class Client(Struct, frozen=True, kw_only=True):
    pid: int
    name: str = ""
    memory_bytes: int | None = None  # A buffer that several clients share is divided among them.
    compute: bool = True  # until the process has been examined


class ClientList(Struct, frozen=True):
    clients: tuple[Client, ...]  # one for each PID
    total_bytes: int


class NoList(Struct, frozen=True):
    """Nothing shows that the board has a list. One that is there and cannot be read is `Unknown` instead."""

    why: str


Clients = ClientList | NoList | Unknown


def read_nvmap(view: HostView) -> Clients:
    """The processes that have memory from nvmap. A monitor, gpuplug included, may be a client but has none."""
    if os.path.exists(view.kernel.local(THOR_DEVFREQ)):
        return NoList("CUDA takes no memory from nvmap on Thor, and NVML does not list this GPU")
    # A container's own /sys lacks debugfs, which is a separate mount. The mount of the host's root brings it along.
    paths = [root.local(f"{NVMAP_FOLDER}/{name}") for root in (view.kernel, view.host) for name in _LISTS]
    why = f"{NVMAP_FOLDER} does not exist; if the board has nvmap, mount debugfs on {DEBUGFS}"
    for path in paths:
        try:
            os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            continue
        except PermissionError:
            why = f"{DEBUGFS} is closed to this user; run the agent as root, or with a helper"
            continue
        except OSError as error:
            return Unknown(f"cannot read {describe(error)}")
        try:
            return parse_clients(read(path))
        except OSError as error:
            return Unknown(f"cannot read {path}: {error.strerror}")
        except ValueError as error:
            return Unknown(f"cannot read {path}: {error}")
    return NoList(why)


def parse_clients(data: bytes) -> ClientList:
    """Raises ValueError unless every line is understood, because a row that is skipped could be a CUDA program's."""
    names: dict[int, str] = {}
    sizes: dict[int, int] = {}
    position = 0
    while line := _LINE.match(data, position):
        position = line.end()
        if line["total"]:
            clients = (Client(pid=pid, name=names[pid], memory_bytes=size) for pid, size in sorted(sizes.items()))
            return ClientList(tuple(clients), int(line["total"]) << 10)
        pid, size = int(line["pid"] or 0), int(line["size"] or 0) << 10
        if pid and size:  # The kernel's own clients have the PID 0.
            names[pid] = (line["column"] or line["words"]).decode(errors="replace").strip()
            sizes[pid] = sizes.get(pid, 0) + size  # Older kernels have a row for each time that a process opened it.
    rest = data[position:].partition(b"\n")[0].decode(errors="replace")
    raise ValueError(f"it has the unknown line {rest!r:.80}" if rest else "it ends before its total")
