"""The names of a plugin's sockets in the kubelet's folder, and what other plugins' sockets there tell.

No name is used twice: from 1.37 the kubelet refuses a path that it still knows, and it may know one for good.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.kubelet.channel import MAX_SOCKET_PATH, address, listener_pid

_SPARE_DIGITS = 4  # room in a socket's path for its number to grow
_NUMBERS = itertools.count(1)
_NAME = re.compile(r"gpuplug-(?P<instance>[^-]+)-(?P<resource>.+)-\d+\.sock")

Peers = dict[str, bool]  # by instance, whether another gpuplug process with a socket for the resource still listens


def has_one_ended(before: Peers, now: Peers) -> bool:
    """A peer that came and was killed between two looks shows only by the socket that it has left."""
    return any(before.get(instance, True) and not now.get(instance, False) for instance in before | now)


class Sockets:
    """The sockets of one resource of one process."""

    def __init__(self, folder: Path, instance: str, resource_name: str) -> None:
        self.folder = folder
        self._instance = instance
        self._short_name = resource_name.rpartition("/")[2][:32]
        if len(bytes(self.new_path())) + _SPARE_DIGITS > MAX_SOCKET_PATH:
            raise BadInputError(f"{folder} is too long for a Unix socket", "set a shorter --kubelet-socket")

    def new_path(self) -> Path:
        return self.folder / f"gpuplug-{self._instance}-{self._short_name}-{next(_NUMBERS)}.sock"

    @contextlib.contextmanager
    def serving(self, *handlers: grpc.GenericRpcHandler) -> Iterator[Path]:
        """A gRPC server on a temporary name.

        gRPC unlinks the path that it bound, at a moment that we cannot choose. Under a real name, that could hit a
        socket that a starting kubelet is about to delete.
        """
        path = self.folder / f"gpuplug-{self._instance}-{next(_NUMBERS)}.tmp"
        workers = ThreadPoolExecutor(8)
        server = grpc.server(workers, list(handlers))
        try:
            try:
                server.add_insecure_port(address(str(path)))
            except RuntimeError as error:
                raise GpuplugError(f"cannot make a socket in {self.folder}") from error
            server.start()
            yield path
        finally:
            server.stop(0).wait(1)
            workers.shutdown(wait=False)
            path.unlink(missing_ok=True)

    def peers(self) -> Peers:
        """Raises OSError if it cannot tell."""
        found = {}
        for name in os.listdir(self.folder):  # An idle plugin does this every few seconds, and a glob would show.
            match = _NAME.fullmatch(name)
            if match and match["instance"] != self._instance and match["resource"] == self._short_name:
                found[match["instance"]] = listener_pid(str(self.folder / name)) is not None
        return found

    def clear_dead(self) -> None:
        for path in self.folder.glob("gpuplug-*"):
            is_ours = path.name.startswith(f"gpuplug-{self._instance}-")
            with contextlib.suppress(OSError):
                if not is_ours and path.is_socket() and listener_pid(str(path)) is None:
                    path.unlink()
