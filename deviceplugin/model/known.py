"""What is kept on disk about which GPUs a node has, and which of them an exclusion means."""

from typing import Any, Literal, TypeVar

from msgspec import Struct, field

from deviceplugin.model.assignments import Record
from deviceplugin.model.atoms import atom
from deviceplugin.model.inventory import Gpu, MigInstance, Platform

S = TypeVar("S", bound=Struct)


def _copied(source: Struct, kind: type[S], **changes: Any) -> S:
    """A `kind` with every field that `source` has too. So a field of `Gpu` is stored once `KnownGpu` names it."""
    shared = {name: getattr(source, name) for name in kind.__struct_fields__ if name in source.__struct_fields__}
    return kind(**shared | changes)


class KnownInstance(Record, frozen=True):
    """Enough of a MIG instance to list it while its GPU is missing."""

    uuid: str
    index: str
    gi: int
    ci: int
    profile: str = ""
    attributes: tuple[tuple[str, int], ...] = ()

    def __post_init__(self) -> None:
        atom(f"GPU-0/gi{self.gi}/ci{self.ci}")  # raises for numbers that no atom can have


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
        return _copied(gpu, cls, instances=tuple(_copied(one, KnownInstance) for one in gpu.instances), binding=binding)

    def recalled(self, binding: str | None) -> Gpu:
        """The GPU as a remembered one. `binding` is the one that its PCI address has now."""
        instances = tuple(_copied(one, MigInstance) for one in self.instances)
        minor = self.minor if binding and binding == self.binding else None
        return _copied(self, Gpu, instances=instances, minor=minor, mig_capable=self.mig_enabled, remembered=True)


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
