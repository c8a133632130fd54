"""Commands as forks of fork_server.py. Importing the libraries anew would be most of what a test's process costs."""

import contextlib
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

from deviceplugin.model.assignments import BIND_VARIABLE, OWN_VARIABLES

# Python and the libraries read such variables when they start, which in a fork is too late.
_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "TZ", "GRPC_")
# The agent looks for a hold's marks in /proc/PID/environ, which in a fork shows the server's variables.
_MARKS = (*OWN_VARIABLES, BIND_VARIABLE)


def _inherited(env):
    """What a fork has from the server, where a new process would have it from the test."""
    limits = [resource.getrlimit(limit) for limit in (resource.RLIMIT_FSIZE, resource.RLIMIT_NOFILE)]
    variables = {name: value for name, value in env.items() if name.startswith(_READ_AT_START + _MARKS)}
    umask = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("Umask:")]
    return os.getcwd(), os.geteuid(), umask, limits, variables


class ForkServer:
    """It starts with the first command, since many runs have none."""

    def __init__(self):
        self._env = dict(os.environ)
        self._inherited = _inherited(self._env)
        self._requests = self._process = None

    def can_start(self, env):
        return _inherited(env) == self._inherited

    def start(self, arguments, env, stdout, stderr):
        if self._process is None:
            self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            command = [sys.executable, Path(__file__).with_name("fork_server.py"), str(theirs.fileno())]
            with theirs:
                self._process = subprocess.Popen(
                    command, env=self._env, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
                )
        reading, writing = os.pipe()
        request = json.dumps({"arguments": arguments, "env": env}, default=os.fspath).encode()
        socket.send_fds(self._requests, [request], [writing, stdout.fileno(), stderr.fileno()])
        os.close(writing)
        return Forked(arguments, os.fdopen(reading, "rb", buffering=0))

    def close(self):
        if self._process:
            self._requests.close()
            self._process.wait()


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, reports):
        self.args, self.returncode = arguments, None
        self._reports = reports
        self.pid = int(reports.readline())

    def wait(self, timeout=None):
        if self.returncode is None:
            waiting = select.poll()
            waiting.register(self._reports, select.POLLIN)
            if not waiting.poll(None if timeout is None else 1000 * timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._reports:
                self.returncode = int(self._reports.readline())
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
