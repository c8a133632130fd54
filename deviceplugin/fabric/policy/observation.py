"""All that the controller knows of one GPU, for one decision."""

from typing import Literal

from msgspec import Struct

from deviceplugin.fabric.policy.pools import ListedGpu
from deviceplugin.fabric.types import AllocatedDevice, Attachment
from deviceplugin.model.attach import AttachStatus


class Timeouts(Struct, frozen=True):
    """In seconds."""

    idle: float  # from the last claim to the detach
    attach: float  # from an allocation to its failure
    retry: float  # from a failure to offering the GPU again


class Outcome(Struct, frozen=True):
    """How a call to the fabric has gone so far."""

    state: Literal["running", "done", "refused", "failed"]
    why: str = ""
    at: float = 0  # when it failed


class Observation(Struct, frozen=True, kw_only=True):
    """One GPU at one moment: its record, the fabric's view, its claims, and its node's status."""

    now: float
    timeouts: Timeouts
    leading_since: float
    fresh_token: str
    record: Attachment | None = None
    listed: ListedGpu | None = None
    listed_at: float | None = None  # when the list was asked for; None: the fabric has not answered yet
    allocated: tuple[AllocatedDevice, ...] = ()
    # From the record's node or, without a record, from the node at which the fabric lists the GPU.
    node_status: AttachStatus | None = None
    outcome: Outcome | None = None  # of the call that the record's phase makes

    @property
    def status(self) -> AttachStatus | None:
        """The node's status, if it is about this record's attach."""
        return self.record.own_status(self.node_status) if self.record else None

    @property
    def listed_state(self) -> str | None:
        return self.listed.gpu.state if self.listed else None

    @property
    def call_error(self) -> str:
        return self.outcome.why if self.outcome else ""

    @property
    def claimant(self) -> AllocatedDevice | None:
        """The one allocation that decides where the GPU goes. A watch can show its predecessor for a moment longer."""
        candidates = (device for device in self.allocated if not (device.admin or device.failed))
        return max(candidates, key=lambda device: device.allocated_at or 0, default=None)
