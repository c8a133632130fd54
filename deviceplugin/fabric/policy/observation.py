"""All that the controller knows of one GPU, for one decision."""

from typing import Literal

from msgspec import Struct

from deviceplugin.fabric.policy.pools import Listed
from deviceplugin.fabric.types import Attachment, Demand
from deviceplugin.model.attach import AttachStatus

Call = Literal["attach", "detach"]


class Patience(Struct, frozen=True):
    idle: float  # from the last claim to the detach
    attach: float  # from an allocation to its failure
    retry: float  # from a failure to offering the GPU again


class Outcome(Struct, frozen=True):
    """Of a call to the fabric."""

    state: Literal["running", "done", "refused", "failed"]
    why: str = ""
    at: float = 0  # when it failed


class Sight(Struct, frozen=True, kw_only=True):
    now: float
    patience: Patience
    leading_since: float
    fresh_token: str
    record: Attachment | None = None
    listed: Listed | None = None
    listed_at: float | None = None  # when the list was asked for; None: the fabric has not answered yet
    demands: tuple[Demand, ...] = ()
    echo: AttachStatus | None = (
        None  # from the record's node; without a record, from the node at which the fabric lists it
    )
    outcome: Outcome | None = None  # of the call that the record's phase makes

    @property
    def answer(self) -> AttachStatus | None:
        """The echo, if it is about this attach."""
        return self.echo if self.echo and self.record and self.echo.token == self.record.token else None

    @property
    def owner(self) -> Demand | None:
        """Only this claim moves the GPU. A watch can show its predecessor for a moment longer."""
        moving = (demand for demand in self.demands if not (demand.admin or demand.failed))
        return max(moving, key=lambda demand: demand.allocated_at or 0, default=None)
