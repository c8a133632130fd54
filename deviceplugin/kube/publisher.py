"""Keeps ResourceSlices as they are desired, for the DRA driver and the fabric controller."""

from collections.abc import Callable

from deviceplugin.kube.client import ApiError
from deviceplugin.kube.pools import DIGEST, Pools, SliceState, differences
from deviceplugin.kube.resources import ResourceSlice, ResourceSlices
from deviceplugin.kube.watch import Watch
from deviceplugin.model.claims import Json
from deviceplugin.model.evidence import Unknown


class Publisher:
    """Watches one writer's ResourceSlices, so that it makes no request while they are right."""

    def __init__(self, slices: ResourceSlices, on_change: Callable[[], None]) -> None:
        self._slices, self._on_change = slices, on_change
        self._connection = 0  # rises each time the watch starts, as after a restart of the API server
        self.published_on: int | None = None  # the connection of the last complete write
        self._last_match: object = None
        self._watch = Watch(self._list, slices.changes, on_change)

    def sync(self, desired: Callable[[], Pools], probe: Callable[[], None], metadata: Callable[[], Json]) -> None:
        """Once this returns, the published slices are the desired ones.

        A feature gate of the cluster can be turned off at any time. So `probe` runs before each write and after each
        reconnection, and may change what `desired` returns.
        """
        connection = self._connection
        if connection == self.published_on and self._is_current(desired()):
            return
        probe()
        common = metadata()
        # The list is read again, because the watch may not show our last writes yet.
        obsolete, writes = differences(desired(), map(_state, self._slices.all()[0].values()))
        for name in obsolete:
            self._slices.delete(name)
        for write in writes:
            own = {"name": write.name, "annotations": {DIGEST: write.digest}}
            self._slices.write(common | own, write.spec, write.version)
        self.published_on = connection

    def check(self) -> None:
        """Raises if the slices cannot be read. It makes no request."""
        if self._watch.tried.is_set() and isinstance(watched := self._watch.objects, Unknown):
            raise ApiError(watched.why, code=watched.http_status)

    def _list(self) -> tuple[dict[str, ResourceSlice], str]:
        found = self._slices.all()
        self._connection += 1
        self._on_change()
        return found

    def _is_current(self, pools: Pools) -> bool:
        watched = self._watch.objects
        if (pools, watched) != self._last_match:
            if isinstance(watched, Unknown) or any(differences(pools, map(_state, watched.values()))):
                return False
            self._last_match = pools, watched
        return True


def _state(found: ResourceSlice) -> SliceState:
    metadata = found.metadata
    return SliceState(metadata.name, metadata.resource_version, metadata.annotations.get(DIGEST, ""), found.spec)
