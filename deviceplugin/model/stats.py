"""What a node's GPUs are doing: the agent's answer at `/stats`, and a node in the output of `gpuplug top -o json`.

A figure that cannot be read is None, and never 0. Utilization is in percent of the GPU, or of the MIG GPU instance.

To add a figure, give it a field in `Figures`, read it in `gpu/figures.py`, have the simulation answer for it,
and name its metric in `agent/stats/exposition.py`.
"""

from typing import Literal

from msgspec import Struct

from deviceplugin.model.assignments import Record

STATS_ROUTE = "/stats"
ThrottleReason = Literal["power-cap", "power-brake", "thermal", "hardware-thermal", "hardware"]


class Figures(Record, frozen=True, kw_only=True, omit_defaults=True):
    """The readings of a GPU, or of a MIG GPU instance."""

    utilization: float | None = None
    memory_utilization: float | None = None  # the time in which memory was read or written
    encoder_utilization: float | None = None
    decoder_utilization: float | None = None
    engine_active: float | None = None  # from 0 to 1, like the next two
    tensor_active: float | None = None
    dram_active: float | None = None
    memory_total_bytes: int | None = None
    memory_used_bytes: int | None = None
    memory_free_bytes: int | None = None
    memory_reserved_bytes: int | None = None
    temperature_celsius: float | None = None
    memory_temperature_celsius: float | None = None
    slowdown_temperature_celsius: float | None = None  # at which the GPU throttles itself
    power_watts: float | None = None
    power_limit_watts: float | None = None
    rail_watts: dict[str, float] = {}  # a Jetson's power rails, by name; most also feed the CPU
    energy_millijoules: int | None = None  # since the driver was loaded
    sm_clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    throttled_by: tuple[str, ...] | None = None  # of ThrottleReason; plain text, so that a later release's still opens
    pcie_replays: int | None = None
    pcie_sent_bytes_per_second: int | None = None
    pcie_received_bytes_per_second: int | None = None
    nvlink_bytes_per_second: int | None = None  # over all links, in both directions
    vgpu_licensed: bool | None = None  # None unless it is a vGPU
    last_xid: int | None = None
    correctable_remapped_rows: int | None = None
    uncorrectable_remapped_rows: int | None = None
    row_remap_failed: bool | None = None

    @property
    def compute(self) -> float | None:
        """The best figure for compute use. Under MIG the driver has no utilization, but may count active cycles."""
        if self.utilization is None and self.engine_active is not None:
            return round(100 * self.engine_active, 1)
        return self.utilization


class ProcessSample(Struct, frozen=True, kw_only=True):
    """What the driver tells of one process on one GPU."""

    pid: int
    gi: int | None = None
    compute: bool = True  # else it has only a graphics context
    mps_client: bool = False
    memory_bytes: int | None = None
    utilization: float | None = None  # of the SMs, lately; 0 if the driver keeps such samples and has none of it
    active: bool | None = None  # whether any engine, also a video engine, has worked for it in the time asked for


class GpuSample(Struct, frozen=True, kw_only=True):
    """One reading of one GPU, before its processes are matched with pods and holds."""

    figures: Figures = Figures()
    instances: dict[int, Figures] = {}  # by GPU instance
    processes: tuple[ProcessSample, ...] | None = None  # one for each PID and GPU instance
    error: str | None = None  # why nothing could be read


class ProcessStats(Record, frozen=True, kw_only=True, omit_defaults=True):
    pid: int  # 0 for a process outside the agent's PID namespace
    command: str = ""
    pod: str = ""  # namespace/name, for one of `other_processes` whose pod was not given the GPU
    instance: int | None = None  # the GPU instance
    memory_bytes: int | None = None
    utilization: float | None = None


class HolderStats(Record, frozen=True, kw_only=True, omit_defaults=True):
    """What one pod or hold does on one GPU, or on one of its GPU instances."""

    kind: Literal["pod", "hold"]
    name: str
    namespace: str = ""
    containers: tuple[str, ...] = ()  # those that were given the device, as far as that is known
    claims: tuple[str, ...] = ()  # by name; they are in the pod's namespace
    requested_by: str = ""  # `top` adds it from the status, because the agent's port asks for no credentials
    instance: int | None = None
    memory_bytes: int | None = None
    utilization: float | None = None
    idle_seconds: int | None = None  # a lower bound; 0 while it works
    processes: tuple[ProcessStats, ...] = ()


class InstanceStats(Record, frozen=True, kw_only=True):
    id: int  # of the GPU instance
    profile: str  # of the GPU instance, so `3g.20gb` and never `1c.3g.20gb`
    figures: Figures = Figures()


class GpuStats(Record, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    index: str
    name: str | None = None
    uuid: str | None = None
    pci: str | None = None  # in the kernel's spelling
    minor: int | None = None
    error: str | None = None  # why it has no figures
    figures: Figures = Figures()
    instances: tuple[InstanceStats, ...] = ()
    holders: tuple[HolderStats, ...] = ()
    pods_unknown: bool = False  # then `holders` may lack pods
    other_processes: tuple[ProcessStats, ...] | None = None  # of no holder; None if the processes cannot be listed


class NodeStats(Record, frozen=True, kw_only=True):
    version: Literal[1]
    node: str
    time: float  # of the reading, in Unix time
    driver_version: str | None = None
    gpus: tuple[GpuStats, ...] = ()
    tracks_idle: bool = False  # false if no agent runs, or its idle samples are switched off
    problem: str | None = None  # why `gpus` may lack some or all
