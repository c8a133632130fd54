"""The fabric controller's main loop: stand by, and lead once elected."""

import logging
import os
import platform
import time

from deviceplugin.daemon.wake import Signals, Waker
from deviceplugin.errors import GpuplugError
from deviceplugin.fabric.leader import Leader
from deviceplugin.fabric.records import LEASE
from deviceplugin.fabric.types import Backend, FabricConfig, FabricReport
from deviceplugin.host.logs import ChangeLog
from deviceplugin.kube.client import Client
from deviceplugin.kube.lease import Election
from deviceplugin.settings.table import Settings

log = logging.getLogger(__name__)

_STANDBY_SECONDS = 30
_BREATH_SECONDS = 0.01


class Controller:
    def __init__(self, settings: Settings, config: FabricConfig, backend: Backend) -> None:
        self.heartbeat = time.monotonic()
        self.report = FabricReport(problems=("starting",))
        self._settings, self._config, self._backend = settings, config, backend
        self._client = Client(settings.kubeconfig)
        self._waker = Waker()
        self._signals = Signals(self._waker)
        identity = f"{platform.node()}-{os.urandom(4).hex()}"
        self._election = Election(
            self._client, settings.fabric_namespace, LEASE, identity, settings.fabric_lease, self._waker.wake
        )
        self._facts, self._warnings = ChangeLog(log, logging.INFO), ChangeLog(log)

    def run(self) -> None:
        election, leader = self._election, None
        try:
            while not self._signals.stop:
                self.heartbeat = time.monotonic()
                if leader and not election.leads:  # only an exit ends the calls that its threads have begun
                    raise GpuplugError(f"no longer the leader: {election.problem or election.standing}")
                if leader is None and election.leads:
                    leader = Leader(
                        self._settings,
                        self._config,
                        self._backend,
                        self._client,
                        lambda: election.leads,
                        self._waker.wake,
                    )
                due = leader.one_pass() if leader else _STANDBY_SECONDS
                self.report = (
                    leader.report if leader else FabricReport(problems=tuple(filter(None, [election.problem])))
                )
                self._facts.log([election.standing])
                self._warnings.log([*self.report.problems, *self.report.warnings])
                time.sleep(_BREATH_SECONDS)
                self._waker.wait(due)
        finally:
            election.resign()
