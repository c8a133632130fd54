"""How GPUs are cut up for Kubernetes: what is configured, and what is in force."""

from typing import Literal

from msgspec import Struct

from deviceplugin.model.assignments import Record

Mode = Literal["none", "time-slicing", "mps"]


class Replication(Struct, frozen=True):
    """One entry of `sharing.<mode>.resources`."""

    resource: str
    replicas: int
    rename: str | None = None
    devices: int | tuple[str, ...] | None = None  # the first so many, these, or all


class Sharing(Struct, frozen=True):
    """What the config file sets for sharing and for the names of resources."""

    mode: Mode = "none"
    rename_by_default: bool = False
    one_at_a_time: bool = False
    replications: tuple[Replication, ...] = ()
    gpu_names: tuple[tuple[str, str], ...] = ()  # pattern and resource
    mig_names: tuple[tuple[str, str], ...] = ()

    def shared_name(self, rule: Replication) -> str:
        return rule.rename or (f"{rule.resource}.shared" if self.rename_by_default else rule.resource)


class Share(Record, frozen=True, kw_only=True):
    """One GPU or MIG instance as the kubelet knows it."""

    atom: str
    device: str  # its ID without a replica number
    resource: str
    mode: Mode = "none"
    replicas: int = 0
    one_at_a_time: bool = False
    only: tuple[str, ...] = ()  # of a shape known just from the checkpoint: the IDs that pods hold

    @property
    def ids(self) -> tuple[str, ...]:
        return self.only or tuple(f"{self.device}::{n}" for n in range(self.replicas)) or (self.device,)


Shapes = dict[str, tuple[Share, ...]]  # by GPU


class ShapeMemory(Record, frozen=True):
    """`shapes.json`: the shapes in force, which a restart of the plugin must not change under running pods."""

    version: Literal[1]
    shapes: Shapes = {}
    ended: tuple[str, ...] = ()  # the keys of checkpoint entries that are known to be stale


class MpsRecord(Record, frozen=True):
    """What it takes to stop one GPU's daemon, and to tell whether it has to be restarted."""

    earlier_mode: int | None  # the compute mode to restore
    replicas: int
    folder: str


class MpsMemory(Record, frozen=True):
    """`mps.json`: the GPUs that may have a daemon or a changed compute mode, written before either."""

    version: Literal[1]
    gpus: dict[str, MpsRecord] = {}


class MpsStatus(Record, frozen=True):
    """The live file in which `gpuplug mps` lists its daemons."""

    version: Literal[1]
    pipes: dict[str, str] = {}  # of every GPU that is configured for MPS
    running: tuple[str, ...] = ()


def mps_folder(mps_root: str, gpu_id: str) -> str:
    return f"{mps_root.rstrip('/')}/{gpu_id}"
