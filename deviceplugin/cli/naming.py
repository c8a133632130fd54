"""Finds the GPU that a word on the command line names."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.holds.store import HoldStore
from deviceplugin.model.atoms import Atom
from deviceplugin.model.status import Status

_INDEX = re.compile(r"([0-9]{1,9})(:[0-9]+)?")


def indexes_of(status: Status) -> dict[str, str]:
    """The index of each GPU that the agent knows."""
    if not status.gpus:
        raise GpuplugError("\n".join(["the agent knows no GPU yet", *status.problems]))
    return {gpu.id: gpu.index for gpu in status.gpus}


def find_atoms(words: Sequence[str], status: Status) -> tuple[str, ...]:
    """Indexes change, so a request stores UUIDs."""
    indexes = indexes_of(status)
    known = {name.lower(): gpu.id for gpu in status.gpus for name in (gpu.index, gpu.id)}
    known |= {name.lower(): i.atom for gpu in status.gpus for i in gpu.instances for name in (i.index, i.uuid)}
    atoms = []
    for word in (word.strip() for text in words for word in text.split(",")):
        head, slash, rest = word.partition("/")
        _refuse_shifted(head, indexes)
        parsed = Atom.parse(known.get(head.lower(), head) + slash + rest)
        if parsed is None:
            listed = ", ".join(indexes.values())
            raise BadInputError(f"--gpu is {word!r}", f"allowed: an index ({listed}), a UUID or an atom like 0/slot1")
        atoms.append(str(parsed))
    return tuple(dict.fromkeys(atoms))


def atoms_in(store: HoldStore, words: Sequence[str]) -> tuple[str, ...]:
    """The indexes that a gone agent has left may have changed since, so then only UUIDs count."""
    if not store.gone:
        return find_atoms(words, store.status)
    atoms = [Atom.parse(word) for text in words for word in text.split(",")]
    if None in atoms:
        raise GpuplugError(f"{store.gone}, so its indexes may be wrong", "start it, or name each GPU by its UUID")
    return tuple(dict.fromkeys(map(str, atoms)))


def whole_gpus_in(store: HoldStore, words: Sequence[str]) -> dict[str, str]:
    """Each GPU's ID, with what to call it in a message."""
    found = atoms_in(store, words)
    if part := next((name for name in found if "/" in name), None):
        raise BadInputError(f"{part} is only a part of a GPU", "name the whole GPU, or use `gpuplug hold`")
    indexes = {} if store.gone else {gpu.id: gpu.index for gpu in store.status.gpus}
    return {gpu_id: f"GPU {indexes[gpu_id]} ({gpu_id})" if gpu_id in indexes else gpu_id for gpu_id in found}


def find_gpu(word: str, *views: Mapping[str, str]) -> str:
    """Each view has one process's indexes, by GPU. One may have noticed a loss that another has not yet."""
    indexes: dict[str, str] = {}
    for view in views:
        _refuse_shifted(word.strip(), view)
        indexes |= view
    for gpu_id, index in indexes.items():
        if word.strip().lower() in (gpu_id.lower(), index):
            return gpu_id
    allowed = ", ".join(dict.fromkeys(indexes.values()))
    raise BadInputError(f"GPU is {word!r}", f"allowed: the index ({allowed}) or UUID of one whole GPU")


def _refuse_shifted(word: str, indexes: Mapping[str, str]) -> None:
    """A GPU that has vanished keeps its index, and the driver moves each later GPU down by one, so two share one."""
    shared = [int(index) for index, count in Counter(indexes.values()).items() if count > 1 and index.isdecimal()]
    if shared and (asked := _INDEX.fullmatch(word)) and int(asked[1]) >= min(shared):
        raise BadInputError(
            f"a GPU has vanished, so the indexes from {min(shared)} on have shifted, and {word} may not be the one "
            "you mean",
            "name the GPU by its UUID, which `gpuplug status` shows",
        )
