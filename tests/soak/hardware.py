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
    index: int  # NVML's, while every GPU is present
    instances: frozenset | None  # the UUIDs of its MIG devices; None while MIG is off
    needs_reset: bool


class Hardware:
    def __init__(self, root):
        self._path = root / "simulation.json"

    def cards(self):
        """By slot."""
        gpus = enumerate(json.loads(self._path.read_bytes())["gpus"])
        return [_card(index, gpu) for index, gpu in sorted(gpus, key=lambda pair: pair[1]["pci"])]

    def driver(self):
        """The version of the kernel module, or None while there is none."""
        machine = json.loads(self._path.read_bytes())
        return machine["module"] or machine["driver"] if machine["driverLoaded"] else None

    def uuid(self, slot):
        return self.cards()[slot].uuid


def _card(index, gpu):
    instances = None if gpu["mig"] is None else frozenset(instance["uuid"] for instance in gpu["mig"])
    return Card(gpu["uuid"], gpu["minor"], gpu["condition"] != "gone", index, instances, gpu["recoveryAction"] == 1)


def disruptions(before, now):
    """By slot, what has been done between two readings of the cards that no workload would survive."""
    found = {}
    for slot, (old, new) in enumerate(zip(before, now, strict=True)):
        if (old.instances is None) != (new.instances is None):
            found[slot] = "changes its MIG mode"
        elif old.instances and not old.instances <= new.instances:
            found[slot] = "loses a MIG instance"
    return found


def behind_nodes(cards, paths):
    """The slots that the device nodes open."""
    minors = {int(match[2]) - _FIRST_NUMBERS[match[1]] for match in map(_NODE.search, paths) if match}
    return frozenset(slot for slot, card in enumerate(cards) if card.minor in minors)


def behind_uuids(cards, uuids):
    return frozenset(slot for slot, card in enumerate(cards) if card.uuid in uuids)
