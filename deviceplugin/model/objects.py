"""The cluster's objects: a GPUHold says what is wanted, and a GPUNode what is. The chart has their schemas."""

from typing import Literal

from msgspec import Struct

from deviceplugin.model.assignments import Assignment, Record
from deviceplugin.model.status import Blocker

GROUP = "gpuplug.dev"
API_VERSION = f"{GROUP}/v1alpha1"
FINALIZER = f"{GROUP}/release"  # keeps a GPUHold until its workload has left
OBJECTS = "gpuhold"  # The source of an assignment from a GPUHold is `gpuhold/NAME`.

# Annotations of a GPUHold. Admission checks that whoever sets a user there is that user.
CHANGED_BY = f"{GROUP}/changed-by"
CHANGED_GENERATION = f"{GROUP}/changed-generation"  # the one that CHANGED_BY made; a later edit may be anybody's
RELEASED_BY = f"{GROUP}/released-by"

Phase = Literal["Waiting", "Bound", "Refused", "Releasing", "Succeeded", "Failed"]
FINISHED = ("Succeeded", "Failed")  # the phases of a hold whose action has ended


def source_of(name: str) -> str:
    return f"{OBJECTS}/{name}"


def is_from_object(source: str) -> bool:
    return source.startswith(f"{OBJECTS}/")


class Condition(Record, frozen=True, kw_only=True):
    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str = ""
    last_transition_time: str = ""


class HoldSpec(Record, frozen=True, kw_only=True, omit_defaults=True):
    """It has no `force` and no `env`: either would let whoever may write an object harm the node's other users."""

    node_name: str
    devices: tuple[str, ...] = ()
    count: int = 0
    if_busy: str = "evict"
    queue: bool = False
    cordon: bool = False
    expires_after: str = ""
    reason: str = ""
    requested_by: str = ""
    reservation: str = ""
    limits: dict[str, str | int | dict[str, str | int]] = {}  # as in an assignments file
    action: str = ""


class HoldStatus(Record, frozen=True, kw_only=True, omit_defaults=True):
    """Its conditions are `Accepted`, `Bound`, `Expiring` for a hold with an end, and `Complete` after an action."""

    phase: Phase | None = None  # None until the agent has answered
    observed_generation: int = 0
    devices: tuple[str, ...] = ()
    bound_at: str = ""
    expires_at: str = ""
    queue_position: int = 0
    waiting_for: tuple[Blocker, ...] = ()
    env_file: str = ""
    conditions: tuple[Condition, ...] = ()


class HoldObject(Struct, frozen=True, kw_only=True):
    """A GPUHold of this node, as the planner sees it. Of its status, only the end of an action counts."""

    uid: str
    name: str
    generation: int
    assignment: Assignment | None  # None if the spec cannot be understood
    problem: str = ""  # why not
    deleting: bool = False
    finished: bool = False
    released_by: str = ""


class HoldOutcome(Struct, frozen=True):
    """What the agent should do to a GPUHold. The conditions have no transition time yet."""

    status: HoldStatus
    # `keep` needs the finalizer, `delete` is for a hold that has ended on the node, and `let go` drops the finalizer.
    action: Literal["keep", "delete", "let go"] = "keep"
