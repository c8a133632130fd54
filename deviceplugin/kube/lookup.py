"""Reads objects of Kubernetes' own kinds, by the names that kubectl has for them."""

from typing import TypeVar
from urllib.parse import quote

from deviceplugin.kube.client import ApiError, Client

T = TypeVar("T")

_GROUPS = {"pods": "api", "nodes": "api", "events": "api", "jobs": "apis/batch", "deployments": "apis/apps"}


def path_of(resource: str, namespace: str = "", name: str = "") -> str:
    """A resource that is in no other group is DRA's."""
    scope = f"/namespaces/{quote(namespace, safe='')}" if namespace else ""
    collection = f"{_GROUPS.get(resource, 'apis/resource.k8s.io')}/v1{scope}/{resource}"
    return f"{collection}/{quote(name, safe='')}" if name else collection


def read_object(client: Client, resource: str, kind: type[T], name: str, namespace: str = "") -> T | None:
    try:
        return client.request("GET", path_of(resource, namespace, name), kind)
    except ApiError as error:
        # A server that lacks the whole API answers 404 too, but does not name the object.
        if error.code == 404 and error.name == name:
            return None
        raise


def list_objects(client: Client, resource: str, kind: type[T], namespace: str = "", **selectors: str) -> list[T]:
    return client.items(path_of(resource, namespace), kind, selectors)[0]
