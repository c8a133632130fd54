"""The files through which any process finds a simulated fabric, breaks it, and reads what it did."""

import os
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from deviceplugin.errors import BadInputError
from deviceplugin.fabric.types import RedfishConfig
from deviceplugin.host.files import write_if_changed

FABRIC_FAULTS = {
    "fail-attach": "Attaches fail",
    "fail-detach": "Detaches fail",
    "hang": "Tasks do not end",
    "unavailable": "Requests about the GPU answer 503",
    "no-show": "An attach succeeds, but the host gets no GPU",
    "wrong-uuid": "The host gets a GPU with another UUID",
    "break": "The GPU's health is Critical",
    "reserve": "Another client has reserved the GPU",
    "mend": "Undo all of the above; tasks that hang go on",
}


class Move(Struct, frozen=True, rename="camel"):
    """One line of the log: an attach or a detach that was asked for."""

    action: Literal["attach", "detach"]
    gpu: str
    node: str
    outcome: Literal["done", "failed", "refused"]
    started: float
    ended: float
    bound_to: str | None = None  # the card's driver and processes when a detach pulled it
    pids: tuple[int, ...] = ()


class Description(Struct, frozen=True, rename="camel"):
    """`fabric.json`: how to reach the fabric, and the UUID of each of its GPUs."""

    version: Literal[1]
    url: str
    credentials: str
    ca_file: str
    uuids: dict[str, str]


class FabricFolder:
    """A simulated fabric as other processes see it. Each injected fault is an empty file."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self._description = self.folder / "fabric.json"

    def publish(self, description: Description) -> None:
        write_if_changed(self._description, msgspec.json.encode(description))

    def _described(self) -> Description:
        try:
            return msgspec.json.decode(self._description.read_bytes(), type=Description)
        except (FileNotFoundError, msgspec.MsgspecError):
            remedy = "name the folder of `gpuplug simulate fabric`"
            raise BadInputError(f"{self.folder} holds no fabric", remedy) from None

    @property
    def config(self) -> RedfishConfig:
        described = self._described()
        return RedfishConfig(described.url, described.credentials, described.ca_file)

    @property
    def uuids(self) -> dict[str, str]:
        return self._described().uuids

    def inject(self, fault: str, gpu: str) -> None:
        if fault not in FABRIC_FAULTS:
            raise BadInputError(f"there is no fault {fault!r}", f"allowed: {', '.join(FABRIC_FAULTS)}")
        if gpu not in (known := self.uuids):
            raise BadInputError(f"the fabric has no GPU {gpu!r}", f"its {len(known)} are named gpu-0, gpu-1 and so on")
        if fault == "mend":
            for name in FABRIC_FAULTS:
                Path(self._flag(name, gpu)).unlink(missing_ok=True)
        else:
            write_if_changed(Path(self._flag(fault, gpu)), b"")

    def has(self, fault: str, gpu: str) -> bool:
        return os.access(self._flag(fault, gpu), os.F_OK)

    def _flag(self, fault: str, gpu: str) -> str:
        return f"{self.folder}/faults/{gpu}.{fault}"

    def note(self, move: Move) -> None:
        with open(self.folder / "log.jsonl", "ab", buffering=0) as log:
            log.write(msgspec.json.encode(move) + b"\n")
