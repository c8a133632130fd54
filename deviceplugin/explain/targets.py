"""Finds the pod that speaks for a Job, a Deployment or a claim."""

from deviceplugin.errors import GpuplugError
from deviceplugin.explain.core import ClaimEntry, Pod, PodSpec, condition
from deviceplugin.explain.placement import meets
from deviceplugin.kube.client import Client, FullMetadata
from deviceplugin.kube.lookup import list_objects, read_object
from deviceplugin.model.claims import Json


def find_pod(client: Client, namespace: str, kind: str, name: str) -> Pod | None:
    """Of several pods, the one that has come least far. A claim that no pod uses gets a stand-in without a name."""
    if kind == "pod":
        return read_object(client, "pods", Pod, name, namespace)
    if kind == "claim":
        pods = [pod for pod in list_objects(client, "pods", Pod, namespace) if not pod.ended]
        users = (pod for pod in pods if any(entry.claim == name for entry in pod.claim_entries))
        spec = PodSpec(resource_claims=(ClaimEntry(name, name),), tolerations=({"operator": "Exists"},))
        return min(users, key=_progress, default=Pod(FullMetadata(), spec))
    if not (workload := read_object(client, f"{kind}s", Json, name, namespace)):
        raise GpuplugError(f"there is no {kind} {name} in the namespace {namespace}", "check its name and -n")
    selector = workload["spec"]["selector"]
    labels = ",".join(f"{key}={value}" for key, value in selector.get("matchLabels", {}).items())
    pods = list_objects(client, "pods", Pod, namespace, labelSelector=labels)
    pods = [pod for pod in pods if all(meets(one, pod.metadata.labels) for one in selector.get("matchExpressions", ()))]
    if not pods:
        messages = [one["message"] for one in workload.get("status", {}).get("conditions", ()) if "message" in one]
        if workload["spec"].get("replicas") == 0:  # Its conditions then say that all is well.
            messages = ["it is scaled to 0"]
        problem = "; ".join((f"{kind} {namespace}/{name} has no pod", *messages))
        raise GpuplugError(problem, f"see why with `kubectl describe {kind} {name} -n {namespace}`")
    return min(pods, key=_progress)


def _progress(pod: Pod) -> tuple[bool, ...]:
    is_ready = condition(pod.status.conditions, "Ready").status == "True"
    return pod.status.phase == "Succeeded", pod.ended, bool(pod.spec.node_name), is_ready
