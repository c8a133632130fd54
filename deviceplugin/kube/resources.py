"""Reads ResourceClaims, and reads and writes ResourceSlices."""

import contextlib
import datetime
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from deviceplugin.kube.client import ApiError, Client, Metadata
from deviceplugin.kube.lookup import path_of
from deviceplugin.kube.pools import is_kept
from deviceplugin.kube.watch import Collection
from deviceplugin.model.assignments import Record
from deviceplugin.model.claims import DRIVER, Claim, Json, OpaqueConfig, Result
from deviceplugin.model.evidence import Pod

GROUP = "apis/resource.k8s.io/v1"


class ResourceSlice(Record, frozen=True):
    metadata: Metadata
    spec: Json = {}

    @property
    def uid(self) -> str:
        return self.metadata.uid

    @property
    def devices(self) -> list[str]:
        return [device["name"] for device in self.spec.get("devices", ())]


class _Version(Record, frozen=True):
    git_version: str = ""


def server_version(client: Client) -> str:
    """Such as v1.34.3-eks-1."""
    return client.request("GET", "version", _Version).git_version


DeviceKey = tuple[str, str, str]  # driver, pool, device


class DeviceResult(Record, frozen=True, kw_only=True):
    """A device that the scheduler has allocated to a claim, from any driver."""

    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool | None = None
    share: str | None = msgspec.field(default=None, name="shareID")
    consumed_capacity: dict[str, str] = {}
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()

    @property
    def key(self) -> DeviceKey:
        return self.driver, self.pool, self.device

    def __str__(self) -> str:
        return f"{self.device} in pool {self.pool}"


class _Opaque(Record, frozen=True):
    driver: str = ""
    parameters: Any = None


class _Config(Record, frozen=True):
    source: str = ""
    requests: tuple[str, ...] = ()
    opaque: _Opaque = _Opaque()


class _Devices(Record, frozen=True):
    results: tuple[DeviceResult, ...] = ()
    config: tuple[_Config, ...] = ()


class _Allocation(Record, frozen=True):
    devices: _Devices = _Devices()
    node_selector: Json = {}
    allocation_timestamp: datetime.datetime | None = None

    @property
    def node(self) -> str | None:
        fields = (f for term in self.node_selector.get("nodeSelectorTerms", ()) for f in term.get("matchFields", ()))
        return next((name for field in fields for name in field.get("values", ())), None)


class _Consumer(Record, frozen=True):
    """A pod, or an object that stands for several, such as a PodGroup."""

    resource: str = "pods"
    name: str = ""
    uid: str = ""

    @property
    def is_pod(self) -> bool:
        return self.resource == "pods"


class _ClaimStatus(Record, frozen=True):
    allocation: _Allocation | None = None
    reserved_for: tuple[_Consumer, ...] = ()
    devices: tuple[Json, ...] = ()  # untyped, so that a patch can send other drivers' entries back whole


class ClaimObject(Record, frozen=True):
    """The fields that we read of a ResourceClaim, for every driver."""

    metadata: Metadata
    status: _ClaimStatus = _ClaimStatus()

    @property
    def name(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    @property
    def allocation(self) -> _Allocation:
        """Empty while the claim is not allocated."""
        return self.status.allocation or _Allocation()

    @property
    def results(self) -> tuple[DeviceResult, ...]:
        return self.allocation.devices.results

    def status_of(self, result: DeviceResult) -> Json:
        """What the driver reports about an allocated device."""
        return next((entry for entry in self.status.devices if device_key(entry) == result.key), {})


def device_key(entry: Json) -> DeviceKey:
    """The device that an entry of a claim's `status.devices` is about."""
    return entry.get("driver", ""), entry.get("pool", ""), entry.get("device", "")


def _claim(found: ClaimObject, node_pods: Callable[[], list[Pod]]) -> Claim:
    pods = [consumer.uid for consumer in found.status.reserved_for if consumer.is_pod]
    if not all(consumer.is_pod for consumer in found.status.reserved_for):  # Only the members know of their group.
        pods += [pod.uid for pod in node_pods() if found.name in pod.claims and not pod.ended]
    results = (r for r in found.results if r.driver == DRIVER)
    configs = (c for c in found.allocation.devices.config if c.opaque.driver == DRIVER)
    return Claim(
        uid=found.metadata.uid,
        name=found.name,
        results=tuple(Result(r.request, r.pool, r.device, bool(r.admin_access), r.share) for r in results),
        configs=tuple(OpaqueConfig(c.source == "FromClaim", c.requests, c.opaque.parameters) for c in configs),
        pods=tuple(dict.fromkeys(pods)),
        node=found.allocation.node,
        pod_claim_name=found.metadata.annotations.get("resource.kubernetes.io/pod-claim-name"),
    )


def claim_path(name: str) -> str:
    namespace, _, own = name.partition("/")
    return path_of("resourceclaims", namespace, own)


class Claims:
    """Reads claims, by `namespace/name`, with only this driver's devices. `pods` are those of our node."""

    def __init__(self, client: Client, pods: Collection[Pod]) -> None:
        self._client, self._pods = client, pods

    def get(self, name: str) -> Claim | None:
        found = self._client.find(claim_path(name), ClaimObject)
        return _claim(found, self.node_pods) if found else None

    def node_pods(self) -> list[Pod]:
        return list(self._pods.all()[0].values())


class PodClaims:
    """The claims of a node's pods. Claims cannot be selected by node, and a list of all would grow with the cluster."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._known: dict[tuple[str, frozenset[str]], Claim] = {}  # by name, and the pods that named it

    def read(self, pods: Iterable[Pod]) -> tuple[Claim, ...]:
        """A claim is read once for the same pods, because its allocation cannot change until they have ended."""
        active = [pod for pod in pods if not pod.ended]
        users: dict[str, set[str]] = {}
        for pod in active:
            for name in pod.claims:
                users.setdefault(name, set()).add(pod.uid)
        keys = [(name, frozenset(uids)) for name, uids in sorted(users.items())]
        self._known = {key: self._known[key] for key in keys if key in self._known}
        claims = []
        for name, uids in keys:
            claim = self._known.get((name, uids))
            if claim is None and (found := self._client.find(claim_path(name), ClaimObject)):
                claim = _claim(found, lambda: active)
                if uids.issubset(claim.pods):  # else it is yet to be allocated or reserved, for a pod with `nodeName`
                    self._known[name, uids] = claim
            if claim and claim.results:
                claims.append(claim)
        return tuple(claims)


class ResourceSlices(Collection[ResourceSlice]):
    """The ResourceSlices that one selector finds: a node's, or the fabric's."""

    def __init__(self, client: Client, selector: dict[str, str]) -> None:
        super().__init__(client, f"{GROUP}/resourceslices", ResourceSlice, lambda found: found, selector=selector)

    @classmethod
    def of_node(cls, client: Client, node: str) -> "ResourceSlices":
        return cls(client, {"fieldSelector": f"spec.driver={DRIVER},spec.nodeName={node}"})

    def all(self) -> tuple[dict[str, ResourceSlice], str]:
        with _naming_a_missing_api():
            return super().all()

    def write(self, metadata: Json, spec: Json, version: str | None = None, *, dry: bool = False) -> ResourceSlice:
        body = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": metadata, "spec": spec}
        return self._client.save(self._path, ResourceSlice, body, version, params={"dryRun": "All"} if dry else {})

    def would_keep(self, body: Json) -> bool:
        """Whether a dry run keeps every field. With a feature gate off, the API server drops fields in silence."""
        spec = {"driver": DRIVER, "pool": {"name": "probe", "generation": 1, "resourceSliceCount": 1}} | body
        with _naming_a_missing_api():
            return is_kept(spec, self.write({"generateName": "gpuplug-probe-"}, spec, dry=True).spec)

    def delete(self, name: str) -> None:
        self._client.find(f"{self._path}/{name}", object, "DELETE")


@contextlib.contextmanager
def _naming_a_missing_api() -> Iterator[None]:
    """For a request to a whole collection, where 404 can mean nothing else."""
    try:
        yield
    except ApiError as error:
        if error.code == 404:
            raise ApiError("the cluster has no resource.k8s.io/v1", "DRA needs Kubernetes 1.34", code=404) from None
        raise
