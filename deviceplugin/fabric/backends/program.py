"""Running an operator's program within limits of time and output."""

import contextlib
import os
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Sequence

from deviceplugin.errors import describe
from deviceplugin.fabric.types import FabricError
from deviceplugin.host.backoff import wait_until

MAX_OUTPUT_BYTES = 16 << 20
_STDERR_BYTES_KEPT = 4096
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 2


def run(argv: Sequence[str], title: str, seconds: float, stop: threading.Event) -> subprocess.CompletedProcess[bytes]:
    """Keeps only the end of stderr. However the program ends, nothing of its process group is left to act later."""
    try:
        process = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
        )
    except (OSError, ValueError) as error:
        fix = "the first word of `command` must be an executable, and a script needs a #! line and Unix line ends"
        raise FabricError(f"{title} did not start: {describe(error)}", fix) from None
    with process:
        try:
            stdout, stderr = _collect(process, title, seconds, stop)
        finally:
            _end_group(process.pid)
    return subprocess.CompletedProcess(argv, process.returncode, stdout, stderr)


def _collect(
    process: subprocess.Popen[bytes], title: str, seconds: float, stop: threading.Event
) -> tuple[bytes, bytes]:
    stdout, stderr = bytearray(), bytearray()
    end = time.monotonic() + seconds
    with selectors.DefaultSelector() as pipes:
        assert process.stdout and process.stderr
        pipes.register(process.stdout, selectors.EVENT_READ, stdout)
        pipes.register(process.stderr, selectors.EVENT_READ, stderr)
        while True:
            exited = _has_exited(process.pid)  # the pipes' end would not show it, because a child may keep them open
            if exited:
                _end_group(process.pid)
            ready = pipes.select(0 if exited else _POLL_SECONDS)
            if exited and not ready:
                return bytes(stdout), bytes(stderr)
            for key, _ in ready:
                if chunk := os.read(key.fd, 1 << 16):
                    key.data.extend(chunk)
                else:
                    pipes.unregister(key.fileobj)
            del stderr[:-_STDERR_BYTES_KEPT]
            if len(stdout) > MAX_OUTPUT_BYTES:
                raise FabricError(f"{title} printed more than {MAX_OUTPUT_BYTES >> 20} MiB", "send logs to stderr")
            if stop.is_set():
                raise FabricError(f"{title} was ended, because gpuplug is stopping")
            if time.monotonic() > end:
                raise FabricError(f"{title} was ended after {seconds:g} s", "run it by hand to see what it waits for")


def _has_exited(pid: int) -> bool:
    """Does not reap the process, so that no other process can get the group's number."""
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _end_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGTERM)
        wait_until(lambda: _has_exited(leader), _GRACE_SECONDS, _POLL_SECONDS)
        os.killpg(leader, signal.SIGKILL)
