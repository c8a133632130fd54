"""Running the driver's own programs from the driver root, where no NVIDIA runtime has put them in reach."""

import os
import posixpath
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from csvdiscovery import Root
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.host.files import make_folder
from deviceplugin.host.layouts import PROGRAM_FOLDERS, SYSTEM_PATH
from deviceplugin.host.library import NVML_LIBRARY, find_library
from deviceplugin.host.view import HostView
from deviceplugin.parsing.text import output_text

_MAX_OUTPUT = 16 << 20  # `nvidia-smi -q -x` lists every clock of every GPU


class ProgramHungError(GpuplugError):
    """A program has not ended in time, and was killed."""


def find_program(view: HostView, name: str) -> str:
    """Where this process finds one of the driver's programs."""
    roots: list[Root] = [view.driver]
    if find_library(view.driver, NVML_LIBRARY) is None:  # then NVIDIA's runtime has put the driver in our container
        roots.append(Root("/"))
    for root in roots:
        if real := program_in(root, name):
            return root.local(real)
    raise GpuplugError(f"{name} is not under {view.driver.folder}", "install the driver's utilities")


def program_in(root: Root, name: str) -> str | None:
    """The real path of a program in the root's usual folders."""
    return next(filter(None, (root.resolve(f"{folder}/{name}") for folder in PROGRAM_FOLDERS)), None)


def inside(root: Root, program: str) -> list[str]:
    """The command that runs a program of the root with that root as its `/`."""
    if root.folder == "/":
        return [program]
    return [shutil.which("chroot", path=":".join(SYSTEM_PATH)) or "chroot", root.folder, program]


def _is_whole_system(root: Root) -> bool:
    """Whether programs can run inside it. GKE's driver root, for one, has only the driver's files."""
    return any(root.glob(f"{folder}/ld-linux*") for folder in ("/lib64", "/lib"))


def run_program(
    view: HostView,
    run_dir: str,
    command: Sequence[str],
    env: Mapping[str, str],
    stdin: str = "",
    seconds: float = 10,
    *,
    in_driver_root: bool = False,
    pass_fds: Sequence[int] = (),
) -> str:
    """`in_driver_root` is for a program that has to see the sockets of the driver's daemons."""
    variables = {"PATH": ":".join(SYSTEM_PATH), **env}
    if in_driver_root and _is_whole_system(view.driver) and (program := program_in(view.driver, command[0])):
        argv = [*inside(view.driver, program), *command[1:]]
    else:
        argv = [find_program(view, command[0]), *command[1:]]
        if view.driver.folder != "/":
            variables["LD_LIBRARY_PATH"] = _driver_libraries(view, Path(run_dir, "libraries"))
    # The output goes to no pipe, because a daemon that keeps it open would make us wait.
    # Nor does it go to a file in the run folder, because closing that would wake whoever watches the folder.
    with _nameless_file() as output:
        try:
            done = subprocess.run(
                argv,
                input=stdin.encode(),
                stdout=output,
                stderr=output,
                env=variables,
                timeout=seconds,
                check=False,
                pass_fds=pass_fds,
                start_new_session=True,  # Otherwise a terminal's Ctrl-C would end it in the middle of a reset.
            )
        except subprocess.TimeoutExpired:
            raise ProgramHungError(f"{command[0]} has not answered after {seconds:g} s") from None
        except OSError as error:
            raise GpuplugError(f"{command[0]} did not run: {describe(error)}") from error
        output.seek(0)
        text = output_text(output.read(_MAX_OUTPUT))
    if done.returncode:
        raise GpuplugError(f"{' '.join(command)} exited {done.returncode}: {text:.2000}")
    return text


def _nameless_file() -> IO[bytes]:
    """A Python that is built for an old glibc, as conda's is, has no memfd_create."""
    return open(os.memfd_create("output"), "w+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def _driver_libraries(view: HostView, folder: Path) -> str:
    """A folder with the driver's libraries alone: the host's libc would not fit our own loader."""
    make_folder(folder)
    if (cuda := find_library(view.driver, "libcuda.so.1")) is None:
        return str(folder)
    for pattern in ("libcuda*.so*", "libnv*.so*"):
        for path in view.driver.glob(posixpath.join(posixpath.dirname(cuda), pattern)):
            link, target = folder / posixpath.basename(path), view.driver.local(view.driver.resolve(path) or path)
            if not link.is_symlink() or os.readlink(link) != target:
                link.unlink(missing_ok=True)
                link.symlink_to(target)
    return str(folder)
