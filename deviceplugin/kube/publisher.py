"""Keeps ResourceSlices as they are wanted, without a request while they are."""

from collections.abc import Callable, Iterable, Mapping

from deviceplugin.kube.pools import DIGEST, Published, differences
from deviceplugin.kube.resources import ResourceSlices, Slice
from deviceplugin.kube.watch import Watch
from deviceplugin.model.claims import Json
from deviceplugin.model.evidence import Unknown

Pools = Mapping[str, Mapping[str, Json]]


def _published(slices: Iterable[Slice]) -> list[Published]:
    return [
        Published(s.metadata.name, s.metadata.resource_version, s.metadata.annotations.get(DIGEST, ""), s.spec)
        for s in slices
    ]


class Publisher:
    def __init__(self, slices: ResourceSlices, on_change: Callable[[], None]) -> None:
        self.connections = 0  # rises when the watch starts anew, as after a restart of the API server
        self._slices, self._on_change = slices, on_change
        self._agreed: object = None
        self._watch = Watch(self._list, slices.changes, on_change)

    def _list(self) -> tuple[dict[str, Slice], str]:
        found = self._slices.all()
        self.connections += 1
        self._on_change()
        return found

    def is_current(self, pools: Pools) -> bool:
        watched = self._watch.objects
        if (pools, watched) != self._agreed:
            if isinstance(watched, Unknown) or any(differences(pools, _published(watched.values()))):
                return False
            self._agreed = pools, watched
        return True

    def publish(self, pools: Pools, common: Json) -> None:
        """Decides on a fresh list, since the watch may not show our last writes yet. `common` is metadata."""
        obsolete, writes = differences(pools, _published(self._slices.all()[0].values()))
        for name in obsolete:
            self._slices.delete(name)
        for write in writes:
            metadata = common | {"name": write.name, "annotations": {DIGEST: write.digest}}
            self._slices.write(metadata | ({"resourceVersion": write.version} if write.version else {}), write.spec)
