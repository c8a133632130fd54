"""What the fabric controller and a node's agent say to each other, in two annotations of the Node."""

from typing import Literal

from deviceplugin.model.assignments import Record
from deviceplugin.model.atoms import Atom

REQUESTS_ANNOTATION, STATUS_ANNOTATION = "gpuplug.dev/fabric", "gpuplug.dev/fabric-echo"


class AttachRequest(Record, frozen=True):
    """The controller's word to a node."""

    pool: str
    device: str
    token: str
    state: Literal["expect", "attached", "release"]

    @property
    def address(self) -> str:
        return f"{self.pool}/{self.device}"


class AttachStatus(Record, frozen=True, omit_defaults=True):
    """The node's answer."""

    token: str
    state: Literal["unready", "expecting", "present", "releasing", "released"]
    why: str = ""  # it is not further yet
    unhealthy: bool = False


class AttachRequests(Record, frozen=True):
    version: Literal[1]
    gpus: dict[str, AttachRequest]  # by UUID

    def __post_init__(self) -> None:
        for uuid in (uuid for uuid in self.gpus if Atom.parse(uuid) != Atom(uuid)):
            raise ValueError(f"{uuid!r:.80} is no GPU's UUID")


class AttachStatuses(Record, frozen=True):
    version: Literal[1]
    gpus: dict[str, AttachStatus]
