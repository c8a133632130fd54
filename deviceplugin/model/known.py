"""What is kept on disk about which GPUs a node has, and which of them an exclusion means."""

from typing import Literal

from msgspec import field

from deviceplugin.model.assignments import Record
from deviceplugin.model.atoms import atom
from deviceplugin.model.inventory import Gpu, MigInstance, Platform


class KnownInstance(Record, frozen=True):
    uuid: str
    index: str
    gi: int
    ci: int
    profile: str = ""
    attributes: tuple[tuple[str, int], ...] = ()

    def __post_init__(self) -> None:
        atom(f"GPU-0/gi{self.gi}/ci{self.ci}")


class KnownGpu(Record, frozen=True, kw_only=True):
    """Enough of a GPU to list it under its IDs while it is missing."""

    id: str
    index: str
    name: str | None = None
    uuid: str | None = None
    pci: str | None = None
    numa: int | None = None
    memory_bytes: int | None = None
    compute_capability: tuple[int, int] | None = None
    mig_enabled: bool = False
    instances: tuple[KnownInstance, ...] = ()
    pci_class: str | None = None
    minor: int | None = None
    binding: str | None = None  # the minor is the GPU's for as long as this binding to its kernel driver lasts

    def __post_init__(self) -> None:
        if atom(self.id).gpu != self.id:
            raise ValueError(f"{self.id!r} is no GPU")

    @classmethod
    def of(cls, gpu: Gpu, binding: str | None) -> "KnownGpu":
        return cls(
            id=gpu.id,
            index=gpu.index,
            name=gpu.name,
            uuid=gpu.uuid,
            pci=gpu.pci,
            numa=gpu.numa,
            memory_bytes=gpu.memory_bytes,
            compute_capability=gpu.compute_capability,
            mig_enabled=gpu.mig_enabled,
            instances=tuple(KnownInstance(i.uuid, i.index, i.gi, i.ci, i.profile, i.attributes) for i in gpu.instances),
            pci_class=gpu.pci_class,
            minor=gpu.minor,
            binding=binding,
        )

    def recalled(self, binding: str | None) -> Gpu:
        """`binding` is the one that the GPU's PCI address has now."""
        return Gpu(
            id=self.id,
            index=self.index,
            name=self.name,
            uuid=self.uuid,
            pci=self.pci,
            numa=self.numa,
            memory_bytes=self.memory_bytes,
            compute_capability=self.compute_capability,
            mig_enabled=self.mig_enabled,
            instances=tuple(
                MigInstance(uuid=i.uuid, index=i.index, gi=i.gi, ci=i.ci, profile=i.profile, attributes=i.attributes)
                for i in self.instances
            ),
            mig_capable=self.mig_enabled,
            pci_class=self.pci_class,
            minor=self.minor if binding and binding == self.binding else None,
            remembered=True,
        )


class KnownGpus(Record, frozen=True):
    """`gpus.json`."""

    version: Literal[1]
    platform: Platform = "nvml"
    gpus: tuple[KnownGpu, ...] = ()
    fabric: tuple[str, ...] = ()  # every GPU that a fabric has ever attached here; these are never in `gpus`


class Pin(Record, frozen=True):
    """The GPU that an excluded index means."""

    gpu: str
    pci: str | None = None
    peers: tuple[str, ...] = ()  # every GPU that was here with it, and so cannot be its replacement
    kubelet_plugins: tuple[str, ...] = field(default=(), name="frontEnds")  # those that exclude this index


class Pins(Record, frozen=True):
    """`exclusions.json`."""

    version: Literal[1]
    indexes: dict[str, Pin] = {}
