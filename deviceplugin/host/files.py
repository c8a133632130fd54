"""Writing, listing and removing files, so that none is ever seen half-written."""

import contextlib
import fnmatch
import os
from collections.abc import Iterator
from pathlib import Path

from deviceplugin.parsing.files import read_file

FileIdentity = tuple[int, int, int]


def identity(path: str | Path) -> FileIdentity | None:
    """Differs when the file is replaced or changed. Inodes alone are reused too soon."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


def folders_to_watch(file: str | Path) -> list[str]:
    """An edit through a link shows only in its target's folder, and a new link only in its own."""
    return [os.path.dirname(path) for path in (os.path.abspath(file), os.path.realpath(file))]


def list_folder(folder: Path, pattern: str) -> list[Path]:
    """The entries that match, sorted. Unlike `Path.glob`, it does not take a folder that it cannot read for empty."""
    try:
        return [folder / name for name in sorted(fnmatch.filter(os.listdir(folder), pattern))]
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_read_only(folder: Path) -> bool:
    """Whether the folder is, or would be made, on a read-only mount."""
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    return bool(os.statvfs(nearest).f_flag & os.ST_RDONLY)


def make_folder(folder: Path) -> None:
    """Makes a folder, and its parents, that everybody can enter whatever the umask."""
    if not folder.is_dir():
        make_folder(folder.parent)
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            folder.chmod(0o755)


@contextlib.contextmanager
def replacing(path: Path, data: bytes, mode: int, *, durable: bool = True) -> Iterator[Path]:
    """Writes `data` under a name that readers ignore, yields that name, then renames it to `path`."""
    make_folder(path.parent)
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            os.fchmod(file.fileno(), mode)
            file.write(data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        yield temporary
        os.replace(temporary, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    if durable:
        sync_folder(path.parent)


def is_temporary(path: str) -> bool:
    return os.path.basename(path).startswith(".") and path.endswith(".tmp")


def has_content(path: Path, data: bytes, mode: int = 0o644) -> bool:
    try:
        status = path.stat()
        return (status.st_size, status.st_mode & 0o777) == (len(data), mode) and read_file(path, len(data)) == data
    except OSError:
        return False


def write_if_changed(path: Path, data: bytes, mode: int = 0o644, *, durable: bool = True) -> bool:
    """Returns whether it wrote."""
    if has_content(path, data, mode):
        return False
    with replacing(path, data, mode, durable=durable):
        return True


def remove(path: Path) -> bool:
    """Returns whether the file existed."""
    try:
        path.unlink()
    except FileNotFoundError:
        return False
    sync_folder(path.parent)
    return True


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
