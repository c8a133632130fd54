"""Which processes work on each GPU, also where NVML does not list them.

From driver 545, NVML leaves out the processes outside its caller's PID namespace. Older drivers list them, by PIDs that
mean other processes, or none, in there. Either way such a process gets the PID `HIDDEN`.

Before Thor, a Jetson's NVML lists nothing, and nvmap's clients (gpu/tegra_clients.py) take the place of its list. A
Jetson that has shown neither list gets no entry, so that `/proc` alone decides, and the status has that as a blind
spot. Once it has shown one, a list that is gone is `Unknown`.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from deviceplugin.agent.privileged.operations import PrivilegedOperations
from deviceplugin.gpu import queries, tegra
from deviceplugin.gpu.errors import ABSENT, NvmlError
from deviceplugin.gpu.nvml import Nvml
from deviceplugin.gpu.scanner import Scan
from deviceplugin.gpu.tegra_nvmap import ClientList, NoList
from deviceplugin.host.processes import is_nested, shows_whole_machine
from deviceplugin.model.evidence import HIDDEN, GpuProcesses, Unknown
from deviceplugin.model.inventory import TEGRA, WSL, Gpu, GpuProcess

_HIDES_FROM_DRIVER = 545


class GpuProcessReader:
    """Asks NVML for each GPU's processes, and makes up for what it hides or cannot list."""

    def __init__(self, nvml: Nvml, privileged: PrivilegedOperations, proc_root: str) -> None:
        self._nvml, self._privileged = nvml, privileged
        self._had_hidden: dict[str, bool] = {}  # whether each GPU had a hidden process when NVML last listed it
        self._nested = is_nested(proc_root)
        self._sees_outside = self._nested and shows_whole_machine(proc_root)
        self._tegra_had_list = False
        self._tegra_blind_spot: str | None = None

    def read(self, scan: Scan) -> GpuProcesses:
        gpus = [gpu for gpu in (scan.inventory.gpus if scan.inventory else ()) if gpu.id not in (TEGRA, WSL)]
        hides = self._nested and _driver_branch(scan) >= _HIDES_FROM_DRIVER
        query = queries.processes_and_hidden if hides else queries.processes
        results = self._nvml.processes_of_each((gpu.id for gpu in gpus), query)
        found: GpuProcesses = {}
        for gpu in gpus:
            result = results[gpu.id]
            if isinstance(result, NvmlError):
                found[gpu.id] = self._after_error(result, gpu, scan)
                continue
            if hides:
                result = self._without_desktop(result, gpu, scan)
            elif self._nested:
                result = tuple(replace(process, pid=HIDDEN) for process in result)
            found[gpu.id] = result
            self._had_hidden[gpu.id] = any(process.compute and process.pid == HIDDEN for process in result)
        if jetson := scan.inventory.gpu(TEGRA) if scan.inventory else None:
            found |= self._on_jetson(jetson, scan)
        return found

    def blind_spots(self, scan: Scan, gpu_processes: GpuProcesses) -> Iterator[str]:
        """What the agent cannot see from where it runs, for the status."""
        if self._nested and not self._sees_outside:
            yield (
                "processes outside the agent's PID namespace: one shows only while it has a context on a GPU, so a "
                "hold's job that has not opened its GPU yet is missed; run `make lab` again, or mount the host's "
                "/proc and name it with --proc-root"
            )
        for gpu in scan.inventory.gpus if scan.inventory else ():
            result = gpu_processes.get(gpu.id)
            if gpu.id == TEGRA and self._tegra_blind_spot:
                yield self._tegra_blind_spot
            elif result is None:
                yield f"the contexts on GPU {gpu.index}, which this platform does not list; only a hold's marks count"
            elif isinstance(result, Unknown):
                yield f"the contexts on GPU {gpu.index}, so it changes owner only by force: {result.why}"

    def _on_jetson(self, gpu: Gpu, scan: Scan) -> GpuProcesses:
        self._tegra_blind_spot = None
        listed = self._on_thor(gpu, scan) if tegra.has_server_driver(gpu) else self._from_nvmap(scan)
        if not isinstance(listed, NoList):
            self._tegra_had_list |= not isinstance(listed, Unknown)
            return {gpu.id: listed}
        if self._tegra_had_list:
            return {gpu.id: Unknown(f"the list of the GPU's processes is gone: {listed.why}")}
        self._tegra_blind_spot = f"the contexts on GPU {gpu.index}, so only a hold's marks count: {listed.why}"
        return {}

    def _from_nvmap(self, scan: Scan) -> tuple[GpuProcess, ...] | NoList | Unknown:
        listed = self._privileged.tegra_clients(scan)
        if not isinstance(listed, ClientList):
            return listed
        return tuple(GpuProcess(client.pid, client.compute) for client in listed.clients)

    def _on_thor(self, gpu: Gpu, scan: Scan) -> tuple[GpuProcess, ...] | NoList | Unknown:
        """Its memory is the board's, so memory in use is no sign of a process that NVML hides."""
        assert gpu.uuid is not None
        listed = self._nvml.processes_of_each([gpu.uuid])[gpu.uuid]
        if isinstance(listed, NvmlError):
            why = f"NVML cannot list the processes of {gpu.id}: {listed}"
            return NoList(why) if listed.code in ABSENT else Unknown(why)
        if not self._nested or any(process.compute for process in listed):
            return listed
        if not self._sees_outside:
            self._tegra_blind_spot = f"the contexts on GPU {gpu.index} of processes outside the agent's PID namespace"
            return listed
        return listed if self._privileged.openers(scan, gpu.id) == () else (*listed, GpuProcess(HIDDEN))

    def _after_error(self, error: NvmlError, gpu: Gpu, scan: Scan) -> tuple[GpuProcess, ...] | Unknown:
        if gpu.missing and gpu.node is None and scan.inventory and not scan.inventory.warnings:
            return ()  # A working driver does not have the GPU, so nothing runs on it.
        if not (error.gpu_broken and gpu.node):
            return Unknown(f"NVML cannot list the processes of {gpu.id}: {error}")
        if self._had_hidden.get(gpu.id) and not self._sees_outside:
            return Unknown(f"{gpu.id} broke while a process outside the agent's PID namespace may have been using it")
        # A broken GPU is what people most want to take, and no process can use it without an open device node.
        pids = self._privileged.openers(scan, gpu.id)
        if isinstance(pids, Unknown):
            return pids
        return tuple(GpuProcess(HIDDEN if self._sees_outside else pid) for pid in pids)

    def _without_desktop(self, on_gpu: tuple[GpuProcess, ...], gpu: Gpu, scan: Scan) -> tuple[GpuProcess, ...]:
        """Memory in use does not say who has it. The host's /proc shows whether that can be a CUDA program."""
        listed = tuple(process for process in on_gpu if process.pid != HIDDEN)
        if listed != on_gpu and self._sees_outside and self._privileged.openers(scan, gpu.id) == ():
            return listed
        return on_gpu


def _driver_branch(scan: Scan) -> int:
    version = scan.inventory.driver_version if scan.inventory else None
    branch = (version or "").partition(".")[0]
    return int(branch) if branch.isdecimal() else _HIDES_FROM_DRIVER
