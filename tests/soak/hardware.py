"""The simulated hardware's truth, read as plain JSON.

The soak knows a GPU by its slot, from 0 to 7 in the order of the PCI bus. UUIDs, minors and indexes all change.
"""

import json
import re
from typing import NamedTuple

SLOTS = range(8)
# Each kind of node that is one GPU's alone, with the number that the simulation gives it on the GPU of minor 0.
_FIRST_NUMBERS = {"nvidia": 0, "dri/card": 1, "dri/renderD": 128}
_NODE = re.compile(rf"/dev/({'|'.join(_FIRST_NUMBERS)})(\d+)$")


class Card(NamedTuple):
    uuid: str
    minor: int
    present: bool


class Hardware:
    def __init__(self, root):
        self._path = root / "simulation.json"

    def cards(self):
        """By slot."""
        gpus = sorted(json.loads(self._path.read_bytes())["gpus"], key=lambda gpu: gpu["pci"])
        return [Card(gpu["uuid"], gpu["minor"], gpu["condition"] != "gone") for gpu in gpus]

    def uuid(self, slot):
        return self.cards()[slot].uuid


def behind_nodes(cards, paths):
    """The slots that the device nodes open."""
    minors = {int(match[2]) - _FIRST_NUMBERS[match[1]] for match in map(_NODE.search, paths) if match}
    return frozenset(slot for slot, card in enumerate(cards) if card.minor in minors)


def behind_uuids(cards, uuids):
    return frozenset(slot for slot, card in enumerate(cards) if card.uuid in uuids)
