"""Read-only questions that only the doctor asks."""

from deviceplugin.kube.api import Api
from deviceplugin.model.claims import Json

_REVIEWS = "apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


class Inspector(Api):
    """Asks the API server what the agent may do, and which pods could reach every GPU."""

    def missing_rights(self, *, watches_node: bool = False, patches_node: bool = False) -> list[str]:
        needed = ["list pods", "watch pods", "get nodes", "create pods/eviction", "create events"]
        if watches_node:
            needed += ["list nodes", "watch nodes"]
        if patches_node:
            needed.append("patch nodes")
        return [right for right in needed if not self._is_allowed(*right.split())]

    def _is_allowed(self, verb: str, target: str) -> bool:
        resource, _, subresource = target.partition("/")
        namespace = "default" if resource == "events" else ""  # where the Events of a Node go
        asked = {"verb": verb, "resource": resource, "subresource": subresource, "namespace": namespace}
        review = self.client.request("POST", _REVIEWS, Json, json={"spec": {"resourceAttributes": asked}})
        return bool(review.get("status", {}).get("allowed"))

    def privileged_pods(self) -> list[str]:
        pods = self.client.request("GET", "api/v1/pods", Json, params=self._own_pods).get("items") or ()
        return [
            f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"
            for pod in pods
            if pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")
            and any(c.get("securityContext", {}).get("privileged") for c in pod.get("spec", {}).get("containers", ()))
        ]
