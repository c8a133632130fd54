"""The list of a simulated host's MPS daemons, by their pipe folders. A daemon runs while its file `control` exists."""

import contextlib
import fcntl
from pathlib import Path

_LIST = ".mps"


def running_daemons(root: Path) -> list[str]:
    try:
        pipes = (root / _LIST).read_text().splitlines()
    except FileNotFoundError:
        return []
    return [pipe for pipe in pipes if Path(pipe, "control").exists()]


def note_daemon(root: Path, pipe: Path) -> None:
    """A caller that may only read the host's folder stays off the list."""
    with contextlib.suppress(OSError), open(root / _LIST, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        pipes = sorted({*running_daemons(root), str(pipe.absolute())})
        file.truncate(0)
        file.writelines(f"{one}\n" for one in pipes)
