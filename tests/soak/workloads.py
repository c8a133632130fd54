"""Pods and borrowed commands that do nothing but have GPUs until they are told to go."""

import itertools

from tests.e2e.cluster import BUSYBOX, RESOURCE
from tests.soak.witness import LABEL

PODS = "/api/v1/namespaces/default/pods"
REPLICA = f"{RESOURCE}.shared"
PROFILE = "3g.20gb"
_RESOURCES = {"pod": RESOURCE, "replica": REPLICA, "instance": f"nvidia.com/mig-{PROFILE}"}
# As process 1 it ignores SIGTERM, so an evicted pod keeps its GPU for longer than the agent takes to confirm.
IDLE, GRACE_SECONDS = ("sleep", "2147483"), 3
_TEMPLATES = "/apis/resource.k8s.io/v1/namespaces/default/resourceclaimtemplates"
_MOST_CLAIMED = 4


class Workloads:
    def __init__(self, stage, witness):
        self._stage, self._witness, self._numbers = stage, witness, itertools.count(1)
        for count in range(1, _MOST_CLAIMED + 1):
            request = {"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com", "count": count}}
            spec = {"spec": {"devices": {"requests": [request]}}}
            stage.insist("POST", _TEMPLATES, {"metadata": {"name": f"gpus-{count}"}, "spec": spec})

    def new_name(self, kind):
        return f"{kind}-{next(self._numbers)}"

    def announce(self, kind):
        return self._witness.expect(self.new_name(kind), kind)

    def create_pod(self, kind, count=1, grace=GRACE_SECONDS, restart="Never"):
        workload = self.announce(kind)
        container = {"name": "main", "image": BUSYBOX, "imagePullPolicy": "Never", "command": IDLE}
        container["env"] = [{"name": LABEL, "value": workload.name}]
        spec = {"containers": [container], "restartPolicy": restart, "terminationGracePeriodSeconds": grace}
        spec["automountServiceAccountToken"] = False
        if kind == "claim":
            spec["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": f"gpus-{count}"}]
            container["resources"] = {"claims": [{"name": "gpu"}]}
        else:
            container["resources"] = {"limits": {_RESOURCES[kind]: count}}
        self._stage.insist("POST", PODS, {"metadata": {"name": workload.name}, "spec": spec}, also=[409])
        return workload

    def delete_pod(self, workload):
        self._stage.insist("DELETE", f"{PODS}/{workload.name}", {"gracePeriodSeconds": 1}, also=[404])

    def dismiss_pod(self, workload):
        workload.dismissed = True
        self.delete_pod(workload)

    def dismiss_command(self, workload):
        workload.dismissed = True
        if workload.pid and not workload.ended:
            self._stage.run("kill", "-KILL", workload.pid, check=False)

    def command(self, workload):
        return "env", f"{LABEL}={workload.name}", *IDLE
