"""Decides which writes turn the published ResourceSlices into the desired ones."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from deviceplugin.model.claims import DRIVER, Json
from deviceplugin.parsing.quantities import parse_size

DIGEST = "gpuplug.dev/digest"
_MAX_PREFIX = 160

Pools = Mapping[str, Mapping[str, Json]]  # by pool, the body of each ResourceSlice by the ending of its name


class SliceState(Struct, frozen=True):
    """A ResourceSlice as it is published, or as it is to be written."""

    name: str
    version: str | None  # None: it does not exist yet
    digest: str  # of the body that we sent
    spec: Json


_ByName = Mapping[str, SliceState]


def slice_name(pool: str, ending: str) -> str:
    if len(pool) > _MAX_PREFIX:
        pool = f"{pool[:_MAX_PREFIX].rstrip('.-')}-{_digest(pool)}"
    return f"{pool}-{DRIVER}-{ending}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def is_kept(sent: object, found: object) -> bool:
    """Whether all that was sent is there. The API server adds defaults and respells quantities."""
    if isinstance(sent, dict):
        return isinstance(found, dict) and all(is_kept(value, found.get(key)) for key, value in sent.items())
    if isinstance(sent, list):
        return isinstance(found, list) and len(sent) == len(found) and all(map(is_kept, sent, found))
    if sent == found:
        return True
    try:
        return isinstance(sent, str) and isinstance(found, str) and parse_size(sent) == parse_size(found)
    except ValueError:
        return False


def differences(pools: Pools, published: Iterable[SliceState]) -> tuple[list[str], list[SliceState]]:
    """The ResourceSlices to delete, and then those to write: a device that moves is better missing than there twice."""
    have = {one.name: one for one in published}
    desired = {slice_name(pool, ending) for pool, bodies in pools.items() for ending in bodies}
    writes = []
    for pool, bodies in pools.items():
        own = [one.spec["pool"] for one in have.values() if one.spec.get("pool", {}).get("name") == pool]
        newest = max((one.get("generation", 0) for one in own), default=0)
        stale = [write for write in _writes(pool, bodies, newest, have) if not _is_done(write, have.get(write.name))]
        # Only the newest generation counts, so the scheduler never combines slices of two layouts.
        if len(stale) > 1 or any(write.version is None for write in stale):
            stale = list(_writes(pool, bodies, newest + 1, have))
        writes += stale
    return sorted(have.keys() - desired), writes


def _writes(pool: str, bodies: Mapping[str, Json], generation: int, have: _ByName) -> Iterator[SliceState]:
    common = {"driver": DRIVER, "pool": {"name": pool, "generation": generation, "resourceSliceCount": len(bodies)}}
    for ending, body in bodies.items():
        name = slice_name(pool, ending)
        yield SliceState(name, have[name].version if name in have else None, _digest(body), common | body)


def _is_done(write: SliceState, found: SliceState | None) -> bool:
    """The digest notices what we no longer send, such as a taint, and the comparison what others changed."""
    return found is not None and found.digest == write.digest and is_kept(write.spec, found.spec)
