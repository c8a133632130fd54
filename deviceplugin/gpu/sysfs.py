"""Writing to the kernel's files, where the write itself does the work and can fail or block."""

import os
from collections.abc import Callable

from deviceplugin.host.view import HostView

Writer = Callable[[str, str], None]

_writers: dict[str, Writer] = {}


def attach(kernel_root: str, writer: Writer) -> None:
    """Routes this process's writes under `kernel_root` to `writer`, for a folder with no kernel behind it.

    `writer` takes the kernel's path and the text, and raises OSError as the kernel would.
    """
    _writers[os.path.realpath(kernel_root)] = writer


def write(view: HostView, path: str, text: str) -> None:
    """Writes through the kernel root, not the host root, because in a pod only the first is writable."""
    try:
        if writer := _writers.get(view.kernel.folder):
            writer(path, text)
        else:
            write_file(view.kernel.local(path), text)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from error


def write_file(path: str, text: str) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_TRUNC), "wb", buffering=0) as file:
        file.write(f"{text}\n".encode())
