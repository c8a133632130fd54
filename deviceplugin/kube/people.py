"""What a person's command asks the API server with that person's own rights."""

from http import HTTPStatus

from deviceplugin.kube.client import ApiError, Client
from deviceplugin.kube.eviction import eviction_request
from deviceplugin.model.assignments import Record


class _User(Record, frozen=True):
    username: str = ""


class _ReviewStatus(Record, frozen=True):
    user_info: _User = _User()


class _Review(Record, frozen=True):
    status: _ReviewStatus = _ReviewStatus()


def own_name(client: Client) -> str:
    """As `kubectl auth whoami` gives it. Empty where the server does not tell, as before Kubernetes 1.28."""
    version = "authentication.k8s.io/v1"
    body = {"apiVersion": version, "kind": "SelfSubjectReview"}
    try:
        return client.request(
            "POST", f"apis/{version}/selfsubjectreviews", _Review, json=body
        ).status.user_info.username
    except ApiError as error:
        if error.code not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            raise
    return ""


def try_eviction(client: Client, pod: str, seconds: float) -> None:
    """Raises as the eviction of NAMESPACE/NAME would, and changes nothing."""
    path, body = eviction_request(pod, dry_run=True)
    try:
        client.request("POST", path, object, seconds=seconds, json=body)
    except ApiError as error:
        if error.code != HTTPStatus.NOT_FOUND:
            raise
