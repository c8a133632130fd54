"""The claims' device metadata files on the host, which their CDI specs mount into containers."""

from collections.abc import Collection
from pathlib import Path

from deviceplugin.cdi.requirements import File
from deviceplugin.dra.policy.metadata import container_path, contents
from deviceplugin.host import files
from deviceplugin.model.claims import PreparedClaim, PreparedDevice


class MetadataFiles:
    """One file for each request, named `<claim UID>_<request>.json`. Call under the preparer's lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def mount(self, record: PreparedClaim, device: PreparedDevice) -> File:
        """Every device of a request has the same mount, of which the runtime keeps one."""
        request = device.main_request
        return File(container_path(record, request), str(self._path(record.uid, request)))

    def write(self, record: PreparedClaim) -> None:
        """A file that is right is left alone, because running containers have that very inode mounted."""
        for request, data in contents(record).items():
            # After a loss of power the kubelet asks for Prepare again, so there is no need to wait for the disk.
            files.write_if_changed(self._path(record.uid, request), data, durable=False)

    def remove(self, uid: str) -> None:
        for path in files.list_folder(self._folder, f"{uid}_*.json"):
            path.unlink(missing_ok=True)

    def remove_others(self, uids: Collection[str]) -> None:
        """Also removes what a kill has left half-written, whose name starts with a dot."""
        for path in files.list_folder(self._folder, "*_*.json*"):
            if path.name.partition("_")[0] not in uids:
                path.unlink(missing_ok=True)

    def _path(self, uid: str, request: str) -> Path:
        return self._folder / f"{uid}_{request}.json"
