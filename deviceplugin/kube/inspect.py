"""Reading any object, in the shape that the caller wants. Only GET."""

from typing import TypeVar
from urllib.parse import quote

from deviceplugin.kube.client import ApiError, Client
from deviceplugin.kube.resources import GROUP

T = TypeVar("T")

_CORE = ("pods", "nodes", "events")


class Reader:
    """Reads the objects that `gpuplug explain` needs."""

    def __init__(self, client: Client) -> None:
        self._client = client

    def one(self, resource: str, kind: type[T], name: str, namespace: str = "") -> T | None:
        try:
            return self._client.request("GET", f"{_path(resource, namespace)}/{quote(name, safe='')}", kind)
        except ApiError as error:
            # A server that lacks the whole API answers 404 too, but does not name the object.
            if error.code == 404 and error.name == name:
                return None
            raise

    def all(self, resource: str, kind: type[T], namespace: str = "", fields: str = "") -> tuple[T, ...]:
        selector = {"fieldSelector": fields} if fields else None
        return tuple(self._client.items(_path(resource, namespace), kind, selector)[0])


def _path(resource: str, namespace: str) -> str:
    scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
    return f"{'api/v1' if resource in _CORE else GROUP}{scope}/{resource}"
