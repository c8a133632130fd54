"""Three GPUs in memory that refuse what the driver refuses, and the MIG configs for them.

A keeps its MIG mode and changes it at a reset, as Ampere does. M changes it at once and loses it at a reboot, as Hopper
does. Both have the four slices of an A30. B has no MIG. As on a real GPU, an instance's id follows from where it lies.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from deviceplugin.model.attributes import Partition
from deviceplugin.model.inventory import Gpu, MigInstance
from deviceplugin.model.mig import ConfigEntry, Layout
from tests.agent.planner.world import A, B, M
from tests.maintenance.mig.cards import A30, layout, place

SMALL, HALF, WHOLE = "1g.6gb", "2g.12gb", "4g.24gb"
PLACES = {0: (WHOLE, 0), 1: (HALF, 0), 2: (HALF, 2)} | {3 + start: (SMALL, start) for start in range(4)}  # by gi
OFF = None
# By name, the instances of each GPU that the config names.
LAYOUTS = {
    "off": {A: OFF, M: OFF},
    "halves": {A: {HALF: 2}, M: {HALF: 2}},
    "mixed": {A: {HALF: 1, SMALL: 2}, M: {HALF: 1, SMALL: 2}},
    "small": {A: {SMALL: 4}, M: {SMALL: 3}},
    "sparse": {A: {HALF: 1}, M: {SMALL: 1, HALF: 1}},
    "hopper": {A: OFF, M: {HALF: 2}},
    "one": {M: {WHOLE: 1}},
    "all-disabled": {A: OFF, M: OFF},
}
TOO_BIG = {A: {SMALL: 4}, M: {HALF: 3}}  # It fits the first GPU.
INDEXES = {A: 0, B: 1, M: 2}
CONFIGS = {
    name: tuple(
        ConfigEntry(layout=Layout(enabled=False) if counts is OFF else layout(counts), indexes=(INDEXES[gpu],))
        for gpu, counts in by_gpu.items()
    )
    for name, by_gpu in (LAYOUTS | {"too-big": TOO_BIG}).items()
    if name != "all-disabled"  # It is built in.
}


def cell_of(gpu, gi):
    return f"{gpu}/gi{gi}/ci0"


IDS = {gpu: gpu for gpu in INDEXES} | {cell_of(A, gi): f"MIG-a{gi}" for gi in PLACES}
IDS |= {cell_of(M, gi): f"MIG-{gi}" for gi in PLACES}


def fit_together(instances):
    slices = [number for gi in instances for number in place(A30, *PLACES[gi]).slices]
    return len(slices) == len(set(slices))


def profiles_of(instances):
    return dict(Counter(PLACES[gi][0] for gi in instances))


def arrangements(counts):
    """Every set of instances that is that layout."""
    chosen = itertools.combinations(PLACES, sum(counts.values()))
    return [set(instances) for instances in chosen if profiles_of(instances) == counts and fit_together(instances)]


@dataclass
class Card:
    id: str
    mig: bool = False
    pending: bool = False  # The next reset changes the mode.
    instances: dict = field(default_factory=dict)  # by gi, whether it has its compute instance
    faulty: bool = False
    keeps_failing: bool = False
    blocked: bool = False  # A program of the host has it open, so no reset works.

    def cells(self):
        return {cell_of(self.id, gi) for gi, whole in self.instances.items() if whole} if self.mig else {self.id}

    def has(self, counts):
        if counts is OFF or not self.mig:
            return counts is OFF and not self.mig
        return all(self.instances.values()) and profiles_of(self.instances) == counts

    def create(self, placement):
        gi = next(gi for gi, where in PLACES.items() if place(A30, *where) == placement)
        assert self.mig and fit_together([*self.instances, gi]), f"{self} has no room at {placement}"
        self.instances[gi] = False
        return gi

    def set_mode(self, *, on):
        assert not self.instances or on == self.mig, f"the mode of {self} changes under its instances"
        if self.id == A:
            self.pending = on != self.mig
        else:
            self.mig = on

    def reset(self):
        self.mig, self.pending, self.instances = self.mig != self.pending, False, {}
        self.faulty &= self.keeps_failing

    def reboot(self):
        self.reset()
        self.mig &= self.id == A

    def scanned(self, *, in_vm):
        index = str(INDEXES[self.id])
        if self.id == B:
            return Gpu(id=B, index=index)
        instances = tuple(
            MigInstance(uuid=IDS[cell_of(self.id, gi)], index=f"{index}:{gi}", gi=gi, ci=0, profile=PLACES[gi][0])
            for gi, whole in sorted(self.instances.items())
            if whole
        )
        partitions = tuple(Partition(gi, place(A30, *PLACES[gi])) for gi in sorted(self.instances))
        return replace(
            A30,
            id=self.id,
            index=index,
            compute_capability=(8, 0) if self.id == A else (9, 0),
            mig_enabled=self.mig,
            instances=instances,
            attributes=replace(A30.attributes, partitions=partitions, mig_pending=self.pending, in_vm=in_vm),
        )
