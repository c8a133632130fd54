"""The assignments file, which moves GPUs between the plugin and DRA."""

from tests.soak.stage import ASSIGNMENTS

AT_REST = {"kubernetes": frozenset(range(4)), "dra": frozenset(range(4, 8))}
_KINDS = {"kubernetes": ("pod", "replica"), "dra": ("claim",)}


class Owners:
    def __init__(self, stage, witness):
        self._stage, self._witness = stage, witness
        self._unassigned, self._entries, self._warrants, self._generation = "kubernetes", {}, {}, 0

    def rest(self, without=frozenset()):
        self._unassigned = "kubernetes"
        self.change({gpu: (binding, "wait") for binding, gpus in AT_REST.items() for gpu in gpus - without})

    def unassign(self, gpu, unassigned):
        self._unassigned = unassigned
        self.change({gpu: None})

    def is_unassigned(self, gpu):
        return gpu not in self._entries

    def swap_unassigned(self):
        self._unassigned = "dra" if self._unassigned == "kubernetes" else "kubernetes"
        self.change({})

    def change(self, entries):
        """By GPU: its binding and `ifBusy`, or None to leave it unassigned."""
        outdated = [self._warrants.pop(gpu) for gpu in entries if gpu in self._warrants]
        for gpu, entry in entries.items():
            if entry is None:  # the end of an assignment ends its pods
                self._warrants[gpu] = self._witness.warrant(gpu)
            elif entry[1] == "evict":
                self._warrants[gpu] = self._witness.warrant(gpu, spared=_KINDS[entry[0]])
        self._entries = {gpu: entry for gpu, entry in (self._entries | entries).items() if entry}
        self._generation += 1
        cards = self._stage.hardware.cards()
        assignments = [
            {"id": f"{binding}-{gpu}", "binding": binding, "devices": [cards[gpu].uuid], "ifBusy": if_busy}
            for gpu, (binding, if_busy) in sorted(self._entries.items())
        ]
        top = {"version": "v1", "generation": self._generation, "unassigned": self._unassigned}
        self._stage.save(ASSIGNMENTS, top | {"assignments": assignments})
        for warrant in outdated:
            warrant.withdraw()
