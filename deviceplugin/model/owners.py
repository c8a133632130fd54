"""The owners that a GPU can have, and a kubelet plugin's view of the ledger."""

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.model.atoms import Atom
from deviceplugin.model.attach import AttachRequest
from deviceplugin.model.enums import StrEnum


class Owner(StrEnum):
    """Who has a GPU. An assignment's `binding` names one of the first three."""

    KUBERNETES = "kubernetes"  # the device plugin
    DRA = "dra"
    HOLD = "hold"
    NOBODY = "none"


KUBELET_PLUGINS = (Owner.KUBERNETES, Owner.DRA)  # the owners that offer GPUs to pods
BINDINGS = (Owner.HOLD, *KUBELET_PLUGINS)


class Owners(Struct, frozen=True):
    """What one kubelet plugin may do with each unit."""

    offered: frozenset[Atom] = frozenset()
    leaving: frozenset[Atom] = frozenset()
    elsewhere: frozenset[Atom] = frozenset()  # the units of other owners
    everything: bool = False  # There is no ledger, so every unit may be offered.
    fabric: frozenset[tuple[str, AttachRequest]] = frozenset()  # by UUID, GPUs that are never in the node's own pool
    unplugging: frozenset[tuple[str, str | None]] = frozenset()  # those that are free to go, with their PCI address
    partitioned: frozenset[str] = frozenset()  # the GPUs whose MIG layout the agent makes again when it is lost
    repartitioning: frozenset[str] = frozenset()  # those that do not have their layout yet
    in_maintenance: bool = False  # a reset, a MIG layout or a driver swap is under way

    @property
    def fabric_gpus(self) -> frozenset[str]:
        return frozenset(uuid for uuid, _ in self.fabric)

    def may_offer(self, atom: Atom) -> bool:
        return self._all_in(atom, self.offered)

    def may_inject(self, atom: Atom) -> bool:
        """Also true while the atom is leaving, so that an admitted pod can still start and finish."""
        return self._all_in(atom, self.offered | self.leaving)

    def is_elsewhere(self, atom: Atom) -> bool:
        """Whether another owner has any part of it."""
        return not units_of(atom, self.offered | self.leaving | self.elsewhere).isdisjoint(self.elsewhere)

    def held_back_by(self, other: "Owners") -> "Owners":
        """The same view, but no unit is nearer to being offered than `other` has it."""
        elsewhere = self.elsewhere | other.elsewhere
        leaving = (self.leaving | other.leaving) - elsewhere
        return replace(self, offered=self.offered - leaving - elsewhere, leaving=leaving, elsewhere=elsewhere)

    def _all_in(self, atom: Atom, allowed: frozenset[Atom]) -> bool:
        return self.everything or units_of(atom, self.offered | self.leaving | self.elsewhere) <= allowed


EVERYTHING = Owners(everything=True)
NOTHING = Owners()


def units_of(atom: Atom, listed: frozenset[Atom]) -> frozenset[Atom]:
    """The units that an atom lies on. A GPU's own entry stands for every instance that has none."""
    if atom.gi is not None:
        return frozenset({atom.unit if atom.unit in listed else Atom(atom.gpu)})
    return frozenset({Atom(atom.gpu), *(unit for unit in listed if unit.gpu == atom.gpu)})
