"""The simulated node, with what only tests need: disruption budgets, claims on pods, and a fuller API server."""

from deviceplugin.model.claims import DRIVER
from deviceplugin.simulation.cluster import SimulatedCluster, SimulatedPod
from deviceplugin.simulation.node import SimulatedNode
from tests.support.apiserver import ApiServer


class Pod(SimulatedPod, kw_only=True):
    protected: bool = False  # by a disruption budget
    claims: list[str] = []  # of a DRA driver


class Cluster(SimulatedCluster):
    api_type = ApiServer
    pod_type = Pod

    def evict(self, options):
        pod = self.pods.get(options["preconditions"]["uid"])
        if pod and pod.active and pod.protected:
            return 429, {"message": "a disruption budget forbids it"}
        if pod and pod.active and "dryRun" in options:
            return 201, {}
        return super().evict(options)

    def resources_of(self, pod):
        listed = super().resources_of(pod)
        for claim in pod.claims:
            dynamic = listed.containers[0].dynamic_resources.add(claim_namespace=listed.namespace, claim_name=claim)
            dynamic.claim_resources.add(driver_name=DRIVER)
        return listed


class Node(SimulatedNode):
    cluster_type = Cluster
