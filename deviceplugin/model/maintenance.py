"""What the ledger remembers of maintenance, and the jobs in which the agent changes hardware."""

from msgspec import Struct

from deviceplugin.model.assignments import Record
from deviceplugin.model.attributes import Placement
from deviceplugin.model.inventory import Gpu
from deviceplugin.model.mig import GpuPlan, Layout

# The GPU Operator pauses these before it unloads the driver. The first is meant for clients other than its own.
# Older operators lack it, and the second is `false` where gpuplug has replaced their plugin.
OPERATOR_LABELS = tuple(f"nvidia.com/gpu.deploy.{name}" for name in ("client", "device-plugin", "operator-validator"))


class LayoutFailure(Record, frozen=True, kw_only=True):
    """Why a GPU did not get a layout. It counts only during that boot."""

    layout: Layout
    message: str
    time: float
    boot_id: str
    needs_reboot: bool = False


class MigRecord(Record, frozen=True, kw_only=True):
    """The MIG config that the node's label named last. With it, a reboot needs no API server to get its layout back."""

    config: str
    state: str = "pending"  # the value of the state label
    message: str = ""  # what it waits for, why it has failed, or a warning
    placements: dict[str, tuple[Placement, ...]] = {}  # by GPU with MIG on, where its instances lay when it was done
    changing: tuple[str, ...] = ()  # the GPUs that do not have their layout yet
    failures: dict[str, LayoutFailure] = {}


class RepairRecord(Record, frozen=True):
    """The automatic repairs of one GPU."""

    times: tuple[float, ...] = ()  # when each reset of the last 24 hours began
    stopped: str = ""  # why there is no further one until the GPU's fault has ended
    with_others: bool = False  # it is stopped because many GPUs failed together, which stops every repair


class ResetJob(Struct, frozen=True):
    """A reset of the GPUs of a bound hold."""

    hold: str
    gpus: tuple[Gpu, ...]

    @property
    def holds(self) -> tuple[str, ...]:
        return (self.hold,)


class LayoutChange(Struct, frozen=True, kw_only=True):
    """The plan for one GPU, with all that it takes to carry it out."""

    gpu: Gpu  # as it was when the plan was made
    layout: Layout
    plan: GpuPlan
    peers: tuple[Gpu, ...] = ()  # those that the reset for a mode change has to include
    remembered: frozenset[Placement] = frozenset()

    @property
    def is_needed(self) -> bool:
        """A pending mode that nobody wants any more has to be withdrawn, or the next reset would apply it."""
        return self.plan.changes or self.gpu.attributes.mig_pending

    @property
    def needs_reset(self) -> bool:
        """From Hopper on, the mode changes without one. A virtual machine has to reboot instead."""
        return self.plan.mode is not None and self.gpu.keeps_mig_mode and not self.gpu.attributes.in_vm

    @property
    def atoms(self) -> tuple[str, ...]:
        """What has to be held. Free room has no owner, so new instances alone need nothing."""
        if self.plan.mode is not None:
            return (self.gpu.id, *(peer.id for peer in self.peers))
        return tuple(f"{self.gpu.id}/gi{gi}" for gi in self.plan.destroy)


class LayoutJob(Struct, frozen=True):
    """The changes whose holds are bound. They are made together, since each job closes NVML on the whole node."""

    holds: tuple[str, ...]
    changes: tuple[LayoutChange, ...]


Job = ResetJob | LayoutJob


class Failure(Struct, frozen=True):
    message: str
    needs_reboot: bool = False


class JobState(Struct, frozen=True):
    """The agent's one job, from its start until the ledger has its outcome."""

    job: Job
    done: bool = False
    failures: dict[str, Failure] = {}  # by GPU
