"""The request that evicts a pod."""

from urllib.parse import quote

from deviceplugin.model.claims import Json


def eviction_request(pod: str, *, uid: str = "", dry_run: bool = False) -> tuple[str, Json]:
    """The path and the body for NAMESPACE/NAME. A UID spares a successor of the same name.

    A dry run is refused as the eviction would be, and changes neither the pod nor its budget.
    """
    namespace, _, name = pod.partition("/")
    path = f"api/v1/namespaces/{quote(namespace, safe='')}/pods/{quote(name, safe='')}/eviction"
    options: Json = {"preconditions": {"uid": uid}} if uid else {}
    if dry_run:
        options["dryRun"] = ["All"]
        path += "?dryRun=All"  # The client pauses by path, and a refused dry run must not delay an eviction.
    metadata = {"name": name, "namespace": namespace}
    return path, {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata, "deleteOptions": options}
