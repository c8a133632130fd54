"""The GPUs that discovery found, in the same form for every platform."""

import re
from typing import Literal

from msgspec import Struct

from deviceplugin.model.attributes import GpuAttributes

Platform = Literal["nvml", "tegra", "wsl"]
Links = tuple[tuple[str, str, int], ...]  # for each pair of GPUs, their IDs and a score of how well they are connected

NVLINK_SCORE = 100  # of each NVLink between two GPUs; any path through PCIe scores less
TEGRA = "tegra"
WSL = "all"
CONTROL_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")
IMEX_NODE = "/dev/nvidia-caps-imex-channels/channel0"
# The optional CDI classes, in the order in which Allocate's responses name them, with their nodes.
CLASS_NODES = {
    "imex-channel": (IMEX_NODE,),
    "gdrcopy": ("/dev/gdrdrv",),
    "gds": ("/dev/nvidia-fs*",),
    "mofed": ("/dev/infiniband/uverbs*", "/dev/infiniband/rdma_cm"),
}
PCI_ADDRESS = re.compile(r"([0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]", re.IGNORECASE)


class MigInstance(Struct, frozen=True, kw_only=True):
    """A MIG compute instance, which is what a container can get. `gi` is the GPU instance that holds it."""

    uuid: str
    index: str
    gi: int
    ci: int
    profile: str = ""
    capability_nodes: tuple[str, ...] = ()
    attributes: tuple[tuple[str, int], ...] = ()  # named as in node labels


class HealthReadings(Struct, frozen=True):
    """What a probe reads of a GPU's health. `health/policy.py` judges it."""

    uncorrected_ecc: int | None = None
    remapping_failed: bool = False
    recovery_action: int | None = None
    fabric_problem: str | None = None


class Gpu(Struct, frozen=True, kw_only=True):
    """One GPU. A field is None where the driver does not report it."""

    id: str  # the UUID; TEGRA or WSL for those platforms' single device
    index: str
    name: str | None = None
    uuid: str | None = None
    minor: int | None = None
    pci: str | None = None
    numa: int | None = None
    memory_bytes: int | None = None
    compute_capability: tuple[int, int] | None = None
    mig_enabled: bool = False
    instances: tuple[MigInstance, ...] = ()
    fault: str | None = None  # the driver does not answer for it now
    health: HealthReadings = HealthReadings()
    mig_capable: bool = False
    virtual: bool = False
    pci_class: str | None = None
    clique: str | None = None
    attributes: GpuAttributes = GpuAttributes()  # empty unless they were asked for
    passed_through: bool = False  # bound to VFIO, so the driver rightly does not answer for it
    timed_out: bool = False  # the fault is a call that hangs, not an error
    reset_required: bool = False  # the fault is that the driver answers nothing else
    lost: bool = False  # the fault is that it has fallen off the bus, so nothing can be running on it
    warnings: tuple[str, ...] = ()  # queries that the driver refuses; the GPU may still be used
    missing: bool = False  # listed only because it was here before
    remembered: bool = False  # missing since before this process started

    @property
    def responds(self) -> bool:
        return self.fault is None and not self.passed_through

    @property
    def keeps_mig_mode(self) -> bool:
        """Ampere stores the MIG mode, and takes a new one only at a reset. Later GPUs lose theirs at a reboot."""
        return self.compute_capability is not None and self.compute_capability < (9, 0)

    @property
    def node(self) -> str | None:
        if self.id == WSL:
            return "/dev/dxg"
        return None if self.minor is None else f"/dev/nvidia{self.minor}"


class Toolkit(Struct, frozen=True):
    """NVIDIA's container toolkit, where the host has it."""

    hook_path: str  # as the host sees it
    version: tuple[int, ...] | None


class Inventory(Struct, frozen=True, kw_only=True, cache_hash=True):
    """A node's GPUs, with the driver and the toolkit around them."""

    platform: Platform
    gpus: tuple[Gpu, ...]
    driver_version: str | None = None
    cuda_version: str | None = None
    control_nodes: tuple[str, ...] = ()  # those of CONTROL_NODES that exist
    classes: frozenset[str] = frozenset()  # those of CLASS_NODES that have a node
    toolkit: Toolkit | None = None
    warnings: tuple[str, ...] = ()
    links: Links = ()
    machine: str = ""
    boot_id: str = ""
    dev_root: str = ""  # the host folder that holds the nodes' `dev/`

    @property
    def gpu_warnings(self) -> list[str]:
        return [f"GPU {gpu.index}: {warning}" for gpu in self.gpus if gpu.responds for warning in gpu.warnings]

    def gpu(self, gpu_id: str) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.id == gpu_id), None)


class GpuProcess(Struct, frozen=True):
    """A process that works on a GPU, which is more than having its node open."""

    pid: int
    compute: bool = True
    gi: int | None = None
    ci: int | None = None


def pci_address(bus_id: str) -> str:
    """The kernel's spelling of a PCI address: `0000:3b:00.0`."""
    *domain, bus, slot = bus_id.lower().split(":")
    return f"{int(domain[0], 16) if domain else 0:04x}:{bus}:{slot}"
