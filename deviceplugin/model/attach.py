"""The two Node annotations through which the fabric controller and a node's agent agree on each attach and detach."""

from typing import Literal

from deviceplugin.model.assignments import Record
from deviceplugin.model.atoms import Atom

REQUESTS_ANNOTATION, STATUS_ANNOTATION = "gpuplug.dev/fabric", "gpuplug.dev/fabric-echo"


class AttachRequest(Record, frozen=True):
    """What the controller asks of a node for one GPU."""

    pool: str
    device: str
    token: str
    state: Literal["expect", "attached", "release"]

    @property
    def address(self) -> str:
        return f"{self.pool}/{self.device}"


class AttachStatus(Record, frozen=True, omit_defaults=True):
    """How far the node is with the request that has the same token."""

    token: str
    state: Literal["unready", "expecting", "present", "releasing", "released"]
    why: str = ""  # what keeps the node from getting further
    unhealthy: bool = False


class AttachRequests(Record, frozen=True):
    version: Literal[1]
    gpus: dict[str, AttachRequest]  # by UUID

    def __post_init__(self) -> None:
        for uuid in self.gpus:
            if Atom.parse(uuid) != Atom(uuid):
                raise ValueError(f"{uuid!r:.80} is no GPU's UUID")


class AttachStatuses(Record, frozen=True):
    version: Literal[1]
    gpus: dict[str, AttachStatus]
