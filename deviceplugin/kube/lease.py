"""Leader election by a Lease."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from urllib.parse import quote

from deviceplugin.kube.client import ApiError, Client, Metadata, timestamp
from deviceplugin.model.assignments import Record
from deviceplugin.model.claims import Json

log = logging.getLogger(__name__)

_SAFE_SHARE = 2 / 3  # the holder acts only for this part of the lease, so it stops before another can begin


class _Lease(Record, frozen=True):
    metadata: Metadata
    spec: Json = {}


def _collection(namespace: str) -> str:
    return f"apis/coordination.k8s.io/v1/namespaces/{quote(namespace, safe='')}/leases"


def lease_exists(client: Client, namespace: str, name: str) -> bool:
    return client.find(f"{_collection(namespace)}/{name}", _Lease) is not None


class Election:
    """Takes and renews a Lease, on a thread of its own.

    Only our own clock is trusted: another holder's lease has ended once we have seen it unchanged for its duration.
    """

    def __init__(
        self, client: Client, namespace: str, name: str, identity: str, seconds: float, on_change: Callable[[], None]
    ) -> None:
        self.state = "waiting for the Lease"
        self.problem: str | None = None
        self._client, self._namespace, self._name = client, namespace, name
        self._identity, self._on_change = identity, on_change
        self._seconds = max(round(seconds), 1)
        self._lease: _Lease | None = None
        self._lease_changed_at = self._leads_until = 0.0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="lease", daemon=True)
        self._thread.start()

    @property
    def leads(self) -> bool:
        return time.monotonic() < self._leads_until

    def resign(self) -> None:
        """Gives the Lease up, so that the next leader need not wait."""
        self._stopped.set()
        self._thread.join()
        if self.leads and self._lease:
            self._leads_until = 0
            with contextlib.suppress(ApiError):
                self._write(self._lease.spec | {"holderIdentity": ""})

    def _run(self) -> None:
        while True:
            before = self.leads, self.state, self.problem
            try:
                self._acquire_or_renew()
                self.problem = None
            except ApiError as error:
                problem = f"cannot use the Lease {self._namespace}/{self._name}: {error}"
                self.problem = None if error.code == 409 else problem  # a conflict means that another was quicker
                if error.code in (404, 409):
                    self._leads_until = 0
            if (self.leads, self.state, self.problem) != before:
                self._on_change()
            if self._stopped.wait(self._seconds / 5):
                return

    def _acquire_or_renew(self) -> None:
        began = time.monotonic()
        lease = self._client.find(f"{_collection(self._namespace)}/{self._name}", _Lease)
        if lease != self._lease:
            self._lease, self._lease_changed_at = lease, time.monotonic()
        spec = lease.spec if lease else {}
        holder = spec.get("holderIdentity") or None
        duration = spec.get("leaseDurationSeconds", self._seconds)
        if holder not in (None, self._identity) and began - self._lease_changed_at < duration:
            self._leads_until, self.state = 0, f"{holder} leads"
            return
        now = timestamp(exact=True)
        if holder != self._identity:
            spec = {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        spec = spec | {"holderIdentity": self._identity, "leaseDurationSeconds": self._seconds, "renewTime": now}
        self._lease, self._lease_changed_at = self._write(spec), began
        self._leads_until, self.state = began + self._seconds * _SAFE_SHARE, "this controller leads"

    def _write(self, spec: Json) -> _Lease:
        body = {"metadata": {"name": self._name, "namespace": self._namespace}, "spec": spec}
        version = self._lease.metadata.resource_version if self._lease else None
        return self._client.save(_collection(self._namespace), _Lease, body, version)
