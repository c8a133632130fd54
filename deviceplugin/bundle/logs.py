"""Reads the logs of gpuplug's own containers and systemd units, and no workload's.

A container's log is read from the kubelet's folder, which needs neither the API server nor a right to any pod's log.
"""

import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator

from csvdiscovery import Root
from deviceplugin.bundle.contents import Contents
from deviceplugin.errors import GpuplugError
from deviceplugin.host.view import host_root
from deviceplugin.parsing.text import output_text
from deviceplugin.settings.table import Settings

_POD_LOGS = "/var/log/pods"  # NAMESPACE_POD_UID/CONTAINER/RESTARTS.log
_CONTAINERS = ("plugin", "agent", "dra", "mps", "labels")  # The fabric controller's log can quote its back end.
_LOG_FILE = re.compile(r"\d+\.log(\.[\d-]+)?")  # The kubelet compresses all but the last one that it has rotated.
_RUNTIME_PREFIX = re.compile(rb"\S+ std(?:out|err) ([FP]) ?")  # F ends a line, and P is a part of one.
_UNITS = ("gpuplug-agent.service", "gpuplug-helper.service")
_UNIT_LINES = 10_000
_JOURNALCTL_SECONDS = 15


def add_container_logs(contents: Contents, settings: Settings) -> None:
    host = Root(host_root(settings))
    pods = _own_pods(settings)
    found = (path for container in _CONTAINERS for path in host.glob(f"{_POD_LOGS}/{pods}/{container}/*"))
    paths = [path for path in found if _LOG_FILE.fullmatch(path.rpartition("/")[2])]
    for path in paths:
        name = f"logs{path.removeprefix(_POD_LOGS)}"
        with contents.attempt(name):
            lines = contents.read_tail(name, host.local(host.resolve(path) or path))
            contents.records[name] = _messages(_as_written(lines))
    if host.denied:
        raise GpuplugError(f"{min(host.denied)} is closed to this user", "run this as root")
    if not paths:
        raise GpuplugError(f"nothing matches {host.local(_POD_LOGS)}/{pods}", "if gpuplug has a pod, add its logs")


def _own_pods(settings: Settings) -> str:
    """In a pod, those of its DaemonSet, whose names differ in five characters. A rollout leaves two for a while."""
    if settings.own_pod:
        return f"{settings.pod_namespace}_{settings.pod_name[:-5]}?????_*"
    return "*_*gpuplug*_*"


def _as_written(lines: Iterable[bytes]) -> Iterator[bytes]:
    """The lines as gpuplug wrote them, before the runtime dated them and split the long ones."""
    parts = b""
    for line in lines:
        prefix = _RUNTIME_PREFIX.match(line)
        parts += line[prefix.end() :] if prefix else line
        if not prefix or prefix[1] == b"F":
            yield parts
            parts = b""
    if parts:
        yield parts


def _messages(lines: Iterable[bytes]) -> list[str]:
    """A message goes on over the indented lines that follow it."""
    text = b"\n".join(lines).decode(errors="replace")
    return re.split(r"\n(?!  )", text) if text else []


def add_unit_logs(contents: Contents, settings: Settings) -> None:
    if settings.pod_name:
        return
    if (journalctl := shutil.which("journalctl")) is None:
        raise GpuplugError("journalctl is not installed here")
    for unit in _UNITS:
        name = f"logs/{unit}.log"
        with contents.attempt(name):
            command = [journalctl, f"--unit={unit}", f"--lines={_UNIT_LINES}", "--output=cat", "--no-pager"]
            done = subprocess.run(command, capture_output=True, timeout=_JOURNALCTL_SECONDS, check=False)
            if done.returncode or not done.stdout:
                raise GpuplugError(output_text(done.stderr) or "systemd's journal has nothing of this unit")
            lines = done.stdout.splitlines()
            contents.records[name] = _messages(lines)
            if len(lines) >= _UNIT_LINES:
                contents.omissions[name] = f"only its last {_UNIT_LINES} entries were read"
