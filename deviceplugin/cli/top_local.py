"""Where `top` gets the figures of this machine: from its agent, or without one from the driver."""

import contextlib
import http.client
import socket
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path

from msgspec.structs import replace

from deviceplugin.agent.status_file import read_status
from deviceplugin.cli.wiring import discovery_for
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.model.stats import STATS_ROUTE, NodeStats
from deviceplugin.model.top import MAX_ANSWER_BYTES, Top, decode_stats, for_display
from deviceplugin.parsing.text import one_line, output_text
from deviceplugin.settings.table import Settings
from deviceplugin.state.paths import Paths

_ANSWER_SECONDS = 8
_SEE_LOG = "see its log, or run `gpuplug doctor`"
_NO_AGENT = "no agent runs here, so pods, holds and idle times are unknown"
_LATE_AGENT = "an agent has started; run this again to see pods, holds and idle times"


class ThisNode:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._paths = settings, Paths(settings)
        self._has_seen_agent = False
        self._read_driver: Callable[[], NodeStats] | None = None

    def read(self) -> Top:
        status = read_status(self._paths.status)
        if self._read_driver:  # It must go on being called, since only then does it close NVML for a reset.
            warning = _LATE_AGENT if status else _NO_AGENT
            return Top(nodes=(for_display(self._read_driver(), None),), warnings=(warning,))
        if (answer := _ask(self._paths.stats_socket)) is not None:
            self._has_seen_agent = True
            stats = decode_stats(answer)
            return Top(nodes=(for_display(replace(stats, node=stats.node or self._settings.own_node), status),))
        if status is not None:
            problem = f"the agent serves no figures at {self._paths.stats_socket}"
            raise GpuplugError(problem, "upgrade it if it is of an earlier release, or else see its log")
        if self._has_seen_agent:  # It is likely to come back.
            raise GpuplugError("the agent has stopped")
        from deviceplugin.agent.stats import standalone

        self._read_driver = standalone.reader(self._settings, discovery_for(self._settings))
        return self.read()


def _ask(path: Path) -> bytes | None:
    """None if nothing listens."""
    with contextlib.closing(http.client.HTTPConnection("agent")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(_ANSWER_SECONDS)
        try:
            connection.sock.connect(str(path))
            connection.request("GET", STATS_ROUTE)
            with connection.getresponse() as response:
                answer = response.read(MAX_ANSWER_BYTES + 1)
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        except PermissionError as error:
            raise GpuplugError(f"{path}: {describe(error)}", "run this as root (sudo)") from error
        except (OSError, http.client.HTTPException) as error:
            problem = f"the agent does not answer at {path}: {one_line(describe(error), 200)}"
            raise GpuplugError(problem, _SEE_LOG) from error
    if response.status != HTTPStatus.OK:
        raise GpuplugError(f"the agent answers {response.status}: {one_line(output_text(answer), 200)}", _SEE_LOG)
    if len(answer) > MAX_ANSWER_BYTES:
        raise GpuplugError(f"the agent's answer is longer than {MAX_ANSWER_BYTES:,} bytes", _SEE_LOG)
    return answer
