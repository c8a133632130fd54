"""Leader election by a Lease."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from urllib.parse import quote

from deviceplugin.kube.client import ApiError, Client, timestamp
from deviceplugin.kube.resources import Metadata
from deviceplugin.model.assignments import Record
from deviceplugin.model.claims import Json

log = logging.getLogger(__name__)

_SAFE_SHARE = 2 / 3  # of the lease, for which its holder acts


class _Lease(Record, frozen=True):
    metadata: Metadata
    spec: Json = {}


def _folder(namespace: str) -> str:
    return f"apis/coordination.k8s.io/v1/namespaces/{quote(namespace, safe='')}/leases"


def lease_exists(client: Client, namespace: str, name: str) -> bool:
    return client.find(f"{_folder(namespace)}/{name}", _Lease) is not None


class Election:
    """Only our own clock is trusted: a lease has ended once we have seen it unchanged for its duration."""

    def __init__(
        self, client: Client, namespace: str, name: str, identity: str, seconds: float, on_change: Callable[[], None]
    ) -> None:
        self.standing = "waiting for the Lease"
        self.problem: str | None = None
        self._client, self._name, self._identity, self._seconds = client, name, identity, max(round(seconds), 1)
        self._namespace = namespace
        self._folder = _folder(namespace)
        self._on_change = on_change
        self._seen: tuple[_Lease | None, float] = None, 0
        self._leads_until = 0.0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="lease", daemon=True)
        self._thread.start()

    @property
    def leads(self) -> bool:
        return time.monotonic() < self._leads_until

    def resign(self) -> None:
        """So that the next leader need not wait."""
        self._stopped.set()
        self._thread.join()
        if self.leads and (lease := self._seen[0]):
            self._leads_until = 0
            with contextlib.suppress(ApiError):
                self._write(lease, lease.spec | {"holderIdentity": ""})

    def _run(self) -> None:
        while True:
            before = self.leads, self.standing, self.problem
            try:
                self._try()
                self.problem = None
            except ApiError as error:
                self.problem = (
                    None if error.code == 409 else f"cannot use the Lease {self._namespace}/{self._name}: {error}"
                )
                if error.code in (404, 409):
                    self._leads_until = 0
            if (self.leads, self.standing, self.problem) != before:
                self._on_change()
            if self._stopped.wait(self._seconds / 5):
                return

    def _try(self) -> None:
        began = time.monotonic()
        lease = self._client.find(f"{self._folder}/{self._name}", _Lease)
        if lease != self._seen[0]:
            self._seen = lease, time.monotonic()
        spec = lease.spec if lease else {}
        holder = spec.get("holderIdentity") or None
        if holder not in (None, self._identity) and began - self._seen[1] < spec.get(
            "leaseDurationSeconds", self._seconds
        ):
            self._leads_until, self.standing = 0, f"{holder} leads"
            return
        now = timestamp(exact=True)
        if holder != self._identity:
            spec = {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        spec = spec | {"holderIdentity": self._identity, "leaseDurationSeconds": self._seconds, "renewTime": now}
        self._seen = self._write(lease, spec), began
        self._leads_until, self.standing = began + self._seconds * _SAFE_SHARE, "this controller leads"

    def _write(self, old: _Lease | None, spec: Json) -> _Lease:
        metadata = {"name": self._name, "namespace": self._namespace}
        if old is None:
            return self._client.request("POST", self._folder, _Lease, json={"metadata": metadata, "spec": spec})
        body = {"metadata": metadata | {"resourceVersion": old.metadata.resource_version}, "spec": spec}
        return self._client.request("PUT", f"{self._folder}/{self._name}", _Lease, json=body)
