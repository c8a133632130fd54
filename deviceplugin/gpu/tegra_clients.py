"""Which of nvmap's clients compute on a Jetson's GPU, and what their PIDs are in our PID namespace.

The list does not say what a client does with its memory: the desktop, the camera daemon and every video decoder are
in it. So each is examined in /proc. One computes if it has loaded CUDA and has a channel to the GPU. Either alone says
too little, because the multimedia libraries link CUDA, and a program that only draws has channels too. A client that
cannot be examined counts as computing.

A row names the process that opened `/dev/nvmap`. Its children inherit that descriptor, work under its row, and keep the
row after it has ended. So whenever a row is not explained by its own process, all who have the node open are examined.
"""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from deviceplugin.errors import describe
from deviceplugin.gpu.tegra_nvmap import NVMAP_NODE, Client, ClientList, Clients, read_nvmap
from deviceplugin.host import processes
from deviceplugin.host.view import HostView
from deviceplugin.model.evidence import HIDDEN, Unknown

# These run for as long as the board does, and work for others, some of them with CUDA. The kernel cuts a name at 15.
_SERVICES = ("Xorg", "Xwayland", "gnome-shell", "weston", "nvargus-daemon", "nvcamera-daemon", "nvidia-cuda-mps")
# A channel or a group of channels, by any of the driver's ways to open one. A monitor has only the control node.
_CHANNEL = re.compile(r"^anon_inode:nvgpu-.*-tsg|/dev/nvhost-(tsg-)?gpu$|/dev/nvgpu/\w+/(channel|tsg)$")
_CUDA_LIBRARY = b"/libcuda.so"


class ClientReader:
    """Reads nvmap's list and examines its clients. Threads may share one."""

    def __init__(self, proc_root: str) -> None:
        self._proc_root = proc_root
        self._nested = processes.is_nested(proc_root)
        self._can_examine = not self._nested or processes.shows_whole_machine(proc_root)
        # The PID and start time of each CUDA program. Its memory map is long, and hangs while it hangs in the driver.
        self._known_cuda: set[tuple[int, int]] = set()

    def read(self, view: HostView) -> Clients:
        """The clients that are outside our PID namespace become one, with the PID `HIDDEN`."""
        listed = read_nvmap(view)
        if not isinstance(listed, ClientList):
            return listed
        services = [replace(client, compute=False) for client in listed.clients if client.name in _SERVICES]
        others = [client for client in listed.clients if client.name not in _SERVICES]
        if self._can_examine:
            try:
                others = self._examined(others, {client.pid for client in listed.clients})
            except OSError as error:
                return Unknown(f"cannot tell who has {NVMAP_NODE} open: {describe(error)}")
        return replace(listed, clients=_merged(replace(c, pid=self._own_pid(c.pid)) for c in (*services, *others)))

    def _examined(self, clients: list[Client], listed_pids: set[int]) -> list[Client]:
        cuda: set[tuple[int, int]] = set()
        verdicts = [(client, self._computes(client.pid, cuda)) for client in clients]
        found = [replace(client, compute=computes) for client, computes in verdicts if computes is not None]
        if not all(computes for _, computes in verdicts):
            unlisted = set(processes.openers(self._proc_root, [NVMAP_NODE])) - listed_pids
            found += [Client(pid=pid) for pid in unlisted if self._computes(pid, cuda)]
        self._known_cuda = cuda
        return found

    def _computes(self, pid: int, cuda: set[tuple[int, int]]) -> bool | None:
        """None if the process has ended. One that is seen to use CUDA is added to `cuda`."""
        try:
            stat = processes.stat_fields(f"{self._proc_root}/{pid}")
            if (folder := processes.living_folder(f"{self._proc_root}/{pid}", stat)) is None:
                return None
            files = processes.open_files(folder)
            if not any(file.endswith(NVMAP_NODE) for file in files):
                return True  # It is ending, for example, and its work on the GPU may not have stopped yet.
            if not any(map(_CHANNEL.search, files)):
                return False
            identity = pid, int(stat[processes.STARTED])
            if identity in self._known_cuda or _may_have_cuda(processes.read(f"{folder}/maps")):
                cuda.add(identity)
        except (FileNotFoundError, ProcessLookupError):
            return None
        except OSError:
            return True
        return identity in cuda

    def _own_pid(self, pid: int) -> int:
        if not self._nested:
            return pid
        own = processes.own_pid(self._proc_root, pid) if self._can_examine else None
        return HIDDEN if own is None else own


def _may_have_cuda(memory_map: bytes) -> bool:
    """A process that is ending loses its memory before its descriptors."""
    return not memory_map or _CUDA_LIBRARY in memory_map


def _merged(clients: Iterable[Client]) -> tuple[Client, ...]:
    by_pid: dict[int, Client] = {}
    for client in clients:
        if other := by_pid.get(client.pid):
            memory = (client.memory_bytes or 0) + (other.memory_bytes or 0)
            by_pid[client.pid] = Client(
                pid=client.pid, memory_bytes=memory or None, compute=client.compute or other.compute
            )
        else:
            by_pid[client.pid] = client
    return tuple(by_pid[pid] for pid in sorted(by_pid))
