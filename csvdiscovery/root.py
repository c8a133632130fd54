"""A folder that stands for another machine's `/`."""

import fnmatch
import os
import posixpath
import stat
from typing import NamedTuple

from csvdiscovery.errors import CannotLookError, raise_unless_absent

_MAX_LINKS = 40  # as the kernel
# CDI's node types. Anything else at a node's path is a mistake, such as a folder left by `docker -v`.
_NODE_TYPES = (stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO)


class Hop(NamedTuple):
    """One symbolic link of a chain."""

    path: str
    target: str


def _identity(status: os.stat_result | None) -> tuple[int, ...] | None:
    return status and (status.st_ino, status.st_ctime_ns, status.st_mode, status.st_gid, status.st_rdev)


def _same_entry(old: os.stat_result | None, new: os.stat_result | None) -> bool:
    if old and new and stat.S_ISDIR(old.st_mode):  # its time moves with every file in it
        return old.st_mode == new.st_mode and old.st_uid == new.st_uid
    return _identity(old) == _identity(new)


class Root:
    """Resolves paths as a process confined to `folder` would: absolute links stay inside it.

    A Root is a snapshot. It remembers every answer, and `changed()` tells when to take a new one.

    A path that cannot be examined raises CannotLookError, and nothing is remembered of it. One that is closed to this
    user counts as missing, so that a search can go on elsewhere, and is listed in `denied`: look there before you
    conclude that something does not exist.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = os.path.realpath(folder)
        self._prefix = self.folder.rstrip("/")
        self._statuses: dict[str, os.stat_result | None] = {}
        self._names: dict[str, list[str]] = {}
        self._resolved: dict[str, str | None] = {}
        self._witnesses: set[str] = set()  # folders visited and files read: while none changes, no answer does
        self.denied: set[str] = set()  # as this process names them
        self._status("/")

    def local(self, real_path: str) -> str:
        """Where this process finds a resolved path."""
        return self._prefix + real_path

    def resolve(self, path: str) -> str | None:
        """The path without links, or None if it is missing, dangling or looping."""
        if path not in self._resolved:
            self._resolved[path] = self._walk(path)
        return self._resolved[path]

    def stat(self, path: str) -> os.stat_result | None:
        real = self.resolve(path)
        return self._status(real) if real else None

    def is_folder(self, path: str) -> bool:
        return self._type(path) == stat.S_IFDIR

    def is_file(self, path: str) -> bool:
        return self._type(path) == stat.S_IFREG

    def is_node(self, path: str) -> bool:
        return self._type(path) in _NODE_TYPES

    def hops(self, path: str) -> list[Hop]:
        """The links from `path` to what it finally names. Links to folders on the way are resolved away."""
        if not self.resolve(path):
            return []
        chain: list[Hop] = []
        here = self._in_real_folder(path)
        while (target := self._target(here)) is not None and len(chain) < _MAX_LINKS:
            written = posixpath.join(posixpath.dirname(here), target)
            following = self._in_real_folder(written)
            chain.append(Hop(here, target if posixpath.normpath(written) == following else following))
            here = following
        return chain

    def names(self, folder: str) -> list[str]:
        real = self.resolve(folder)
        if not real:
            return []
        if real not in self._names:
            self._names[real] = self._list(real)
        return self._names[real]

    def glob(self, pattern: str) -> list[str]:
        """The paths that match (`*`, `?`, `[..]`) and resolve, sorted."""
        paths = [""]
        for part in filter(None, pattern.split("/")):
            if "*" in part or "?" in part or "[" in part:
                paths = [f"{p}/{name}" for p in paths for name in fnmatch.filter(self.names(p or "/"), part)]
            else:
                paths = [f"{p}/{part}" for p in paths]
        return [path for path in paths if path and self.resolve(path)]

    def read(self, path: str, limit: int = 1 << 24) -> bytes | None:
        """Up to `limit` bytes of a regular file, or None if it is missing or closed to this user."""
        real = self.resolve(path)
        if not real or not self.is_file(real):
            return None
        self._witnesses.add(real)
        try:
            with open(self.local(real), "rb") as file:
                return file.read(limit)
        except OSError as error:
            self.note_failure(error, real)
            return None

    def note_failure(self, error: OSError, real_path: str) -> None:
        """Returns only if the path is absent, or closed to this user."""
        if isinstance(error, PermissionError):
            self.denied.add(self.local(real_path))
        else:
            raise_unless_absent(error, self.local(real_path))

    def changed(self) -> bool:
        """Whether an answer may differ now. Files that come and go beside the ones asked for do not count."""
        try:
            return self._differs()
        except CannotLookError:
            return True

    def _differs(self) -> bool:
        if all(_identity(self._lstat(p)) == _identity(self._statuses[p]) for p in tuple(self._witnesses)):
            return False
        if any(self._list(folder) != names for folder, names in self._names.copy().items()):
            return True
        return not all(_same_entry(status, self._lstat(path)) for path, status in self._statuses.copy().items())

    def _list(self, real_path: str) -> list[str]:
        try:
            return sorted(os.listdir(self.local(real_path)))
        except OSError as error:
            self.note_failure(error, real_path)
            return []

    def _walk(self, path: str) -> str | None:
        pending = path.split("/")[::-1]
        here, links = "", 0
        while pending:
            name = pending.pop()
            if name == "..":
                here = here.rpartition("/")[0]
            elif name not in ("", "."):
                candidate = f"{here}/{name}"
                if self._status(candidate) is None:
                    return None
                target = self._target(candidate)
                if target is None:
                    here = candidate
                    continue
                links += 1
                if links > _MAX_LINKS:
                    return None
                pending.extend(target.split("/")[::-1])
                if target.startswith("/"):
                    here = ""
        return here or "/"

    def _in_real_folder(self, path: str) -> str:
        folder, name = posixpath.split(path.rstrip("/"))
        return posixpath.normpath(posixpath.join(self.resolve(folder) or "/", name))

    def _type(self, path: str) -> int | None:
        status = self.stat(path)
        return stat.S_IFMT(status.st_mode) if status else None

    def _target(self, path: str) -> str | None:
        status = self._status(path)
        try:
            return os.readlink(self.local(path)) if status and stat.S_ISLNK(status.st_mode) else None
        except OSError as error:
            self.note_failure(error, path)
            return None

    def _status(self, path: str) -> os.stat_result | None:
        if path not in self._statuses:
            status = self._statuses[path] = self._lstat(path)
            if path == "/" or (status and stat.S_ISDIR(status.st_mode)):
                self._witnesses.add(path)
        return self._statuses[path]

    def _lstat(self, path: str) -> os.stat_result | None:
        try:
            return os.lstat(self.local(path))
        except OSError as error:
            self.note_failure(error, path)
            return None
        except ValueError:  # no file can have such a name
            return None
