"""The writes that turn the published slices into the wanted ones."""

import hashlib
import json
from collections.abc import Iterable, Mapping

from msgspec import Struct

from deviceplugin.model.claims import DRIVER, Json
from deviceplugin.parsing.quantities import parse_size

DIGEST = "gpuplug.dev/digest"
_MAX_PREFIX = 160


class Published(Struct, frozen=True):
    name: str
    version: str
    digest: str
    spec: Json


class Write(Struct, frozen=True):
    name: str
    version: str | None  # None: a new slice
    digest: str
    spec: Json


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
    try:
        return sent == found or (
            isinstance(sent, str) and isinstance(found, str) and parse_size(sent) == parse_size(found)
        )
    except ValueError:
        return False


def differences(
    pools: Mapping[str, Mapping[str, Json]], published: Iterable[Published]
) -> tuple[list[str], list[Write]]:
    """The slices to delete, and then those to write: a device that moves is better missing than there twice."""
    have = {one.name: one for one in published}
    wanted = {slice_name(pool, ending) for pool, bodies in pools.items() for ending in bodies}
    writes = []
    for pool, bodies in pools.items():
        own = {name: one for name, one in have.items() if one.spec.get("pool", {}).get("name") == pool}
        newest = max((one.spec["pool"].get("generation", 0) for one in own.values()), default=0)
        stale = [write for write in _writes(pool, bodies, newest, have) if not _is_done(write, have.get(write.name))]
        # Only the newest generation counts, so the scheduler never combines slices of two layouts.
        if len(stale) > 1 or any(write.version is None for write in stale):
            stale = _writes(pool, bodies, newest + 1, have)
        writes += stale
    return sorted(have.keys() - wanted), writes


def _writes(pool: str, bodies: Mapping[str, Json], generation: int, have: Mapping[str, Published]) -> list[Write]:
    common = {"driver": DRIVER, "pool": {"name": pool, "generation": generation, "resourceSliceCount": len(bodies)}}
    named = {slice_name(pool, ending): body for ending, body in bodies.items()}
    return [Write(n, have[n].version if n in have else None, _digest(body), common | body) for n, body in named.items()]


def _is_done(write: Write, found: Published | None) -> bool:
    """The digest notices what we no longer send, such as a taint, and the comparison what others changed."""
    return found is not None and found.digest == write.digest and is_kept(write.spec, found.spec)
