"""Rolling updates of the DaemonSet in kind, and GPU pods that are created all the while."""

import contextlib
import json
from collections import Counter

from tests.e2e.cluster import RESOURCE, wait_for
from tests.e2e.lab import IMAGE, WORKER

ON_THE_WORKER = {"kubernetes.io/hostname": WORKER}


def _patch(lab, spec):
    lab.kubectl("-n", "kube-system", "patch", "daemonset/gpuplug", "--type=merge", "-p", json.dumps({"spec": spec}))


@contextlib.contextmanager
def only_on_the_worker(lab, surge=True):
    """From the first roll on. Nodes roll one after the other, so the second would only double the time."""
    shipped = lab.get("-n", "kube-system", "daemonset/gpuplug")["spec"]["updateStrategy"]
    if not surge:
        _patch(lab, {"updateStrategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}})
    try:
        yield
    finally:
        _patch(lab, {"updateStrategy": shipped, "template": {"spec": {"nodeSelector": None}}})
    lab.wait_rolled_out()


def roll(lab, number):
    """Returns the new pod's log, once it has taken over."""
    old = lab.plugin_pods()[WORKER]["metadata"]["uid"]
    template = {"metadata": {"annotations": {"roll": str(number)}}, "spec": {"nodeSelector": ON_THE_WORKER}}
    _patch(lab, {"template": template})
    lab.wait_rolled_out()
    new = lab.plugin_pods()[WORKER]
    assert new["metadata"]["uid"] != old
    assert not any(container["restartCount"] for container in new["status"]["containerStatuses"])
    return lab.plugin_log(WORKER)


@contextlib.contextmanager
def gpu_pods_without_pause(lab):
    """Yields a counter, which afterwards has how the pods ended: `Succeeded`, or the reason of a failure."""
    container = {
        "name": "main",
        "image": IMAGE,
        "command": ["sh", "-c", "ls /dev/nvidia[0-9]*"],
        "resources": {"limits": {RESOURCE: 1}},
    }
    pod = {"containers": [container], "restartPolicy": "Never", "nodeSelector": ON_THE_WORKER}
    # With a limit for each index, one pod's failure does not delay the next pod.
    indexed = {"completionMode": "Indexed", "completions": 10_000, "backoffLimitPerIndex": 0}
    job = {"parallelism": 3, "template": {"spec": pod}, **indexed}
    lab.apply([{"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "churn"}, "spec": job}])
    outcomes = Counter()

    def statuses():
        return [pod["status"] for pod in lab.pods(labelSelector="job-name=churn")]

    try:
        wait_for("the first pod", lambda: any(status["phase"] == "Succeeded" for status in statuses()))
        yield outcomes
        ended = (status for status in statuses() if status["phase"] in ("Succeeded", "Failed"))
        outcomes.update(status.get("reason") or status["phase"] for status in ended)
    finally:
        lab.kubectl("delete", "job", "churn", "--wait=false")
        lab.kubectl("delete", "--raw", "/api/v1/namespaces/default/pods?labelSelector=job-name%3Dchurn")
