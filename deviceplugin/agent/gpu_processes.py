"""Which processes work on each GPU, also where NVML does not tell.

From driver 545, NVML leaves out the processes outside its caller's PID namespace. Older drivers list them, by PIDs that
mean other processes, or none, in there. Either way such a context gets the PID `HIDDEN`.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from deviceplugin.agent.privileged.operations import PrivilegedOperations
from deviceplugin.gpu import queries
from deviceplugin.gpu.errors import NvmlError
from deviceplugin.gpu.nvml import Nvml
from deviceplugin.gpu.scanner import Scan
from deviceplugin.host.processes import is_nested, shows_whole_machine
from deviceplugin.model.evidence import HIDDEN, GpuProcesses, Unknown
from deviceplugin.model.inventory import TEGRA, WSL, Gpu, GpuProcess

_HIDES_FROM_DRIVER = 545


class GpuProcessReader:
    def __init__(self, nvml: Nvml, root: PrivilegedOperations, proc_root: str) -> None:
        self._nvml, self._root = nvml, root
        self._had_hidden: set[str] = set()  # by the last answer that NVML gave for each GPU
        self._nested = is_nested(proc_root)
        self._sees_outside = self._nested and shows_whole_machine(proc_root)

    def read(self, scan: Scan) -> GpuProcesses:
        gpus = [gpu for gpu in (scan.inventory.gpus if scan.inventory else ()) if gpu.id not in (TEGRA, WSL)]
        hides = self._nested and _driver_branch(scan) >= _HIDES_FROM_DRIVER
        query = queries.processes_and_hidden if hides else queries.contexts
        answers = self._nvml.processes_of_each((gpu.id for gpu in gpus), query)
        found: GpuProcesses = {}
        for gpu in gpus:
            answer = answers[gpu.id]
            if isinstance(answer, NvmlError):
                found[gpu.id] = self._despite(answer, gpu, scan)
            elif hides:
                found[gpu.id] = self._without_desktop(answer, gpu, scan)
            else:
                found[gpu.id] = tuple(replace(c, pid=HIDDEN) for c in answer) if self._nested else answer
            if not isinstance(answer, NvmlError):
                self._note_hidden(gpu.id, found[gpu.id])
        return found

    def blind_spots(self, scan: Scan, contexts: GpuProcesses) -> Iterator[str]:
        if self._nested and not self._sees_outside:
            yield (
                "processes outside the agent's PID namespace: one shows only while it has a context on a GPU, so a "
                "hold's job that has not opened its GPU yet is missed; run `make lab` again, or mount the host's "
                "/proc and name it with --proc-root"
            )
        for gpu in scan.inventory.gpus if scan.inventory else ():
            answer = contexts.get(gpu.id)
            if answer is None:
                yield f"the contexts on GPU {gpu.index}, which this platform does not list; only a hold's marks count"
            elif isinstance(answer, Unknown):
                yield f"the contexts on GPU {gpu.index}, so it changes owner only by force: {answer.why}"

    def _note_hidden(self, gpu_id: str, contexts: tuple[GpuProcess, ...] | Unknown) -> None:
        self._had_hidden.discard(gpu_id)
        if not isinstance(contexts, Unknown) and any(c.compute and c.pid == HIDDEN for c in contexts):
            self._had_hidden.add(gpu_id)

    def _despite(self, error: NvmlError, gpu: Gpu, scan: Scan) -> tuple[GpuProcess, ...] | Unknown:
        if gpu.missing and gpu.node is None and scan.inventory and not scan.inventory.warnings:
            return ()  # a sound driver does not have it, so it runs nothing
        if not (error.gpu_broken and gpu.node):
            return Unknown(f"NVML cannot list the processes of {gpu.id}: {error}")
        if gpu.id in self._had_hidden and not self._sees_outside:
            return Unknown(f"{gpu.id} broke while a process outside the agent's PID namespace may have been using it")
        # A broken GPU is what people most want to take, and no context exists without an open node.
        pids = self._root.openers(scan, gpu.id)
        if isinstance(pids, Unknown):
            return pids
        return tuple(GpuProcess(HIDDEN if self._sees_outside else pid) for pid in pids)

    def _without_desktop(self, contexts: tuple[GpuProcess, ...], gpu: Gpu, scan: Scan) -> tuple[GpuProcess, ...]:
        """Memory in use does not say who has it. The host's /proc shows whether that can be a CUDA program."""
        listed = tuple(context for context in contexts if context.pid != HIDDEN)
        if listed != contexts and self._sees_outside and self._root.openers(scan, gpu.id) == ():
            return listed
        return contexts


def _driver_branch(scan: Scan) -> int:
    branch = ((scan.inventory and scan.inventory.driver_version) or "").partition(".")[0]
    return int(branch) if branch.isdecimal() else _HIDES_FROM_DRIVER
