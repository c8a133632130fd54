"""`fabric_probe.py KUBECONFIG POOL DEVICE...` allocates each device as the scheduler would, and prints two times.

The first lasts until its claim is ready, on a node that answers at once. The second is the floor.
"""

import json
import queue
import sys
import threading
import time

from deviceplugin.fabric.types import FAILED, READY
from deviceplugin.kube.client import Client, timestamp
from deviceplugin.model.attach import REQUESTS_ANNOTATION, STATUS_ANNOTATION
from deviceplugin.model.claims import DRIVER, Json

CLAIMS = "apis/resource.k8s.io/v1/namespaces/default/resourceclaims"
MAPS, NODES = "api/v1/namespaces/default/configmaps", "api/v1/nodes"
ANSWERS = {"expect": "expecting", "attached": "present"}
PAUSE_SECONDS = 0.3  # so that what one turn sets off does not fall on the next


def named(name: str) -> Json:
    return {"metadata": {"name": name, "namespace": "default"}}


def annotate(client: Client, key: str, value: object) -> None:
    client.patch(f"{NODES}/node", {"metadata": {"annotations": {key: json.dumps(value)}}})


def be_the_agent(client: Client) -> None:
    sent: Json = {}
    for _, node, _ in client.changes(NODES, Json, None, client.items(NODES, Json)[1], metadata_only=True):
        asked = json.loads(node["metadata"].get("annotations", {}).get(REQUESTS_ANNOTATION, "{}")).get("gpus", {})
        statuses = {uuid: {"token": one["token"], "state": ANSWERS[one["state"]]} for uuid, one in asked.items()}
        if statuses and statuses != sent:
            annotate(client, STATUS_ANNOTATION, {"version": 1, "gpus": statuses})
            sent = statuses


def report_ready_claims(client: Client, ready: "queue.Queue[str]") -> None:
    for _, claim, _ in client.changes(CLAIMS, Json, None, client.items(CLAIMS, Json)[1]):
        conditions = (c for entry in claim.get("status", {}).get("devices", ()) for c in entry["conditions"])
        if any((c["type"], c["status"]) == (READY, "True") for c in conditions):
            ready.put(claim["metadata"]["name"])


def allocate(client: Client, name: str, result: Json) -> float:
    """Returns the time just before the allocation."""
    spec = {"devices": {"requests": [{"name": "gpu", "exactly": {"deviceClassName": DRIVER}}]}}
    client.request("POST", CLAIMS, object, json=named(name) | {"spec": spec})
    binding = {"request": "gpu", "bindingConditions": [READY], "bindingFailureConditions": [FAILED]}
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node"]}]}
    allocation = {"devices": {"results": [result | binding]}, "nodeSelector": {"nodeSelectorTerms": [term]}}
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    client.patch(
        f"{CLAIMS}/{name}/status", {"status": {"allocation": allocation | {"allocationTimestamp": timestamp()}}}
    )
    return start


def write_as_an_attach_must(client: Client, name: str, result: Json) -> None:
    """The record's four phases, two requests, two statuses and the condition."""
    client.request("POST", MAPS, object, json=named(name))
    for phase in range(3):
        client.request("PUT", f"{MAPS}/{name}", object, json=named(name) | {"data": {"a": str(phase)}})
    for step in range(4):
        annotate(client, "floor", [name, step])
    ready = {"type": READY, "status": "True", "reason": "Floor", "message": "", "lastTransitionTime": timestamp()}
    client.patch(f"{CLAIMS}/{name}/status", {"status": {"devices": [result | {"conditions": [ready]}]}})


def main(kubeconfig: str, pool: str, *devices: str) -> None:
    client, ready = Client(kubeconfig), queue.Queue[str]()
    threading.Thread(target=be_the_agent, args=(client,), daemon=True).start()
    threading.Thread(target=report_ready_claims, args=(client, ready), daemon=True).start()
    for device in devices:
        times = []
        for name, driver in ((device, DRIVER), (f"floor-{device}", "floor.example.com")):
            start = allocate(client, name, result := {"driver": driver, "pool": pool, "device": device})
            if driver != DRIVER:
                write_as_an_attach_must(client, name, result)
            while ready.get(timeout=60) != name:
                continue
            times.append((time.perf_counter() - start) * 1000)
        print(*times)


if __name__ == "__main__":
    main(*sys.argv[1:])
