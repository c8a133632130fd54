"""What only DRA and MIG layouts need to know of a GPU. Nothing else asks the driver for it."""

from msgspec import Struct


class Placement(Struct, frozen=True):
    """Where a GPU instance lies, in memory slices."""

    profile: int  # NVML's id of the GPU instance profile
    start: int
    size: int

    @property
    def slices(self) -> frozenset[int]:
        return frozenset(range(self.start, self.start + self.size))


class MigProfile(Struct, frozen=True):
    """A kind of GPU instance that a GPU can have, and where it can lie."""

    id: int
    name: str  # 1g.5gb, 1g.5gb+me
    # memory (in bytes), multiprocessors, copyEngines, decoders, encoders, jpegEngines, ofaEngines
    capacities: tuple[tuple[str, int], ...]
    placements: tuple[Placement, ...]
    most: int | None = None  # how many a GPU can have


class Partition(Struct, frozen=True):
    """A GPU instance that exists."""

    gi: int
    placement: Placement
    uuids: tuple[str, ...] = ()  # of its compute instances


class GpuAttributes(Struct, frozen=True, kw_only=True):
    """What a ResourceSlice publishes of a GPU, and what a MIG plan needs, beyond the fields of `Gpu`."""

    brand: str | None = None
    architecture: str | None = None
    addressing_mode: str | None = None
    pcie_root: str | None = None  # pci0000:64
    pci_device_id: str | None = None  # 0x20b0
    pci_subsystem: int | None = None  # its device and its vendor, as one number
    bus_index: int | None = None  # its rank among the NVIDIA GPUs on the PCI bus, whatever their driver
    iommu: bool = False  # it is in an IOMMU group
    iommufd: bool = False  # the host has /dev/iommu
    profiles: tuple[MigProfile, ...] = ()
    partitions: tuple[Partition, ...] = ()
    mig_pending: bool = False  # the next reset changes the MIG mode
    in_vm: bool = False  # this host is a virtual machine, to which the GPU is passed through
