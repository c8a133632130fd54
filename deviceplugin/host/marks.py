"""Reads a hold's marks from a process, and sets the one that `borrow` gives. model/workload.py says what they mean."""

import contextlib
import itertools
import os
import re
import resource
from collections.abc import Iterator

from deviceplugin.host.processes import read
from deviceplugin.model.assignments import BIND_VARIABLE
from deviceplugin.model.workload import BIND_DIGITS, GRANTS_FOLDER, bind_mark, is_bind, name_marks, root_mark

# Linux has not enforced the limit on file locks since 2.4. Every descendant inherits it, whatever it does to its
# environment, its title or its session, and /proc shows it.
_RLIMIT_LOCKS = 10
_LIMIT_BASE = 1 << 60
_LIMIT = re.compile(rb"^Max file locks +(\d{19}) ", re.MULTILINE)
_LONGEST_VALUE = 16 << 10
_MOST_GRANTS = 256

# Bystanders outlive the job that started them, and never compute. A process that they start is judged by itself.
_PODMAN_PAUSE = ("catatonit", "podman pause")
_MULTIPLEXERS = ("tmux", "tmux: server", "tmux: client", "screen", "SCREEN")
_AGENTS = ("ssh-agent", "gpg-agent", "dirmngr", "keyboxd", "dbus-daemon")
_BYSTANDERS = frozenset([*_PODMAN_PAUSE, *_MULTIPLEXERS, *_AGENTS])
_SHELLS = frozenset(["ash", "bash", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh"])
_PROMPT_OPTIONS = frozenset([b"-i", b"-l", b"-il", b"-li", b"--login", b"--norc", b"--noprofile"])


def mark_descendants(bind: str) -> None:
    """Marks this process, and all that it starts. Where an administrator has set that limit, it stays."""
    if resource.getrlimit(_RLIMIT_LOCKS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(_RLIMIT_LOCKS, (_LIMIT_BASE + int(bind, 16), resource.RLIM_INFINITY))


def from_limit(folder: str) -> Iterator[str]:
    """The mark that `mark_descendants` has set. `folder` is the process's, in /proc."""
    if found := _LIMIT.search(read(f"{folder}/limits")):
        yield bind_mark(f"{int(found[1]) - _LIMIT_BASE:0{BIND_DIGITS}x}")


def from_grants(folder: str) -> Iterator[str]:
    """The marks that a hold's CDI spec has mounted into the process's container."""
    path = f"{folder}/root{GRANTS_FOLDER}"
    # A container chooses what is there, so nothing about it may fail our reading of the host.
    with contextlib.suppress(OSError), os.scandir(path) as entries:
        names = (entry.name for entry in itertools.islice(entries, _MOST_GRANTS))
        yield from map(bind_mark, filter(is_bind, names))


def from_variables(folder: str, *, by_name_too: bool) -> Iterator[str]:
    """The marks in the environment. `by_name_too` also accepts a hold's name, for a process that lacks its bind."""
    environ = b"\0" + read(f"{folder}/environ")
    if b"\0GPUPLUG_" not in environ:
        return
    if is_bind(bind := _value(environ, BIND_VARIABLE)):
        yield bind_mark(bind)
    elif by_name_too and (name := _value(environ, "GPUPLUG_ALLOCATION_ID")[:64]):
        devices = ",".join(_value(environ, f"{kind}_VISIBLE_DEVICES") for kind in ("NVIDIA", "CUDA")).split(",")
        yield from name_marks(name, filter(None, devices))
        names_other_gpus = any(device.startswith(("GPU-", "MIG-")) for device in devices)
        if not names_other_gpus and re.search(rb"^Uid:\s0\s", read(f"{folder}/status"), re.MULTILINE):
            yield root_mark(name)


def _value(environ: bytes, name: str) -> str:
    value = environ.partition(f"\0{name}=".encode())[2][:_LONGEST_VALUE]
    return value.partition(b"\0")[0].decode(errors="replace")


def is_bystander(folder: str, command: str) -> bool:
    """Whether the process can use a GPU only by starting another one: a helper daemon, or a shell at its prompt."""
    if command not in _SHELLS:
        return command in _BYSTANDERS
    if not _PROMPT_OPTIONS.issuperset(read(f"{folder}/cmdline").split(b"\0")[1:-1]):
        return False
    try:
        return os.readlink(f"{folder}/fd/0").startswith(("/dev/pts/", "/dev/tty"))
    except FileNotFoundError:
        return False
