"""The fabric controller's reconciler: stand by, and lead once elected."""

import os
import platform

from deviceplugin.daemon.reconciler import Reconciler, Registry, Result
from deviceplugin.daemon.wake import Waker
from deviceplugin.errors import GpuplugError
from deviceplugin.fabric.leader import Leader
from deviceplugin.fabric.records import LEASE
from deviceplugin.fabric.types import Backend, FabricConfig, FabricReport
from deviceplugin.kube.client import Client
from deviceplugin.kube.lease import Election
from deviceplugin.settings.table import Settings

_STANDBY_SECONDS = 30


class Controller(Reconciler):
    """Takes part in the election, and runs the Leader while it holds the Lease."""

    min_interval = 0.01

    def __init__(self, settings: Settings, waker: Waker, config: FabricConfig, backend: Backend) -> None:
        self.report = FabricReport(problems=("starting",))
        self._settings, self._waker, self._config, self._backend = settings, waker, config, backend
        self._client = Client(settings.kubeconfig)
        identity = f"{platform.node()}-{os.urandom(4).hex()}"
        namespace, seconds = settings.fabric_namespace, settings.fabric_lease
        self._election = Election(self._client, namespace, LEASE, identity, seconds, waker.wake)
        self._leader: Leader | None = None

    def metrics(self) -> Registry:
        from deviceplugin.fabric.metrics import fabric_registry

        return fabric_registry(lambda: self.report)

    def close(self, *, stopping: bool) -> None:
        self._election.resign()
        self._backend.close()

    def reconcile(self) -> Result:
        election = self._election
        if self._leader and not election.leads:  # Only an exit ends the calls that its threads have begun.
            raise GpuplugError(f"no longer the leader: {election.problem or election.state}")
        if self._leader is None and election.leads:
            self._leader = Leader(
                self._settings, self._config, self._backend, self._client, lambda: election.leads, self._waker.wake
            )
        if self._leader:
            due = self._leader.reconcile()
            self.report = self._leader.report
        else:
            due = _STANDBY_SECONDS
            self.report = FabricReport(problems=(election.problem,) if election.problem else ())
        return Result(
            requeue_after=due,
            notes=(election.state,),
            warnings=(*self.report.problems, *self.report.warnings),
            not_ready="; ".join(self.report.problems) or None,
        )
