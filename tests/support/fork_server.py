"""Imports gpuplug's libraries once, and then forks a `python -m deviceplugin` for each request of forked.py.

gpuplug's own modules are left to each command, so that their order and their late imports are still tried.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys

LIBRARIES = (
    "anyio",
    "click",
    "concurrent.futures.thread",
    "cryptography.hazmat.primitives.asymmetric.ed25519",
    "cryptography.hazmat.primitives.serialization",
    "google.protobuf.descriptor_pool",
    "google.protobuf.internal.builder",
    "grpc",
    "http.server",
    "httpcore2",
    "httpx2",
    "inotify_simple",
    "lightkube",
    "msgspec",
    "prometheus_client",
    "pynvml",
    "rich.console",
    "rich.table",
    "uuid",
    "yaml",
)
_MAX_REQUEST_BYTES = 1 << 20


def _next_request(requests):
    """Returns only in a child, with the request and its descriptors. The server ends when the tests hang up."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # which spares it the waiting
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, _MAX_REQUEST_BYTES, 3)
        if not message:
            sys.exit()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return json.loads(message), descriptors
        for descriptor in descriptors:
            os.close(descriptor)


def _fork_and_report(reports):
    """Returns only in a child. The test is not its parent, so this process tells it the pid and the exit status."""
    if pid := os.fork():
        try:
            os.write(reports, b"%d\n" % pid)
            os.write(reports, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)


def main():
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # as gpuplug does before it imports gRPC
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()
    with socket.socket(fileno=int(sys.argv[1])) as requests:
        request, (reports, stdout, stderr) = _next_request(requests)
    _fork_and_report(reports)

    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    for descriptor in (reports, stdout, stderr):
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(request["env"])
    sys.path[0] = os.getcwd()
    sys.argv[1:] = request["arguments"]
    sys.orig_argv[1:] = ["-m", "deviceplugin", *request["arguments"]]
    runpy.run_module("deviceplugin", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
