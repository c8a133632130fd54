"""The simulated node, with what only tests need: disruption budgets, claims on pods, and a fuller API server."""

import subprocess
import tempfile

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
    fork_server = None  # Only pytest sets one: the benchmarks and the soak measure real processes.

    def start(self, *arguments, **env):
        if not self._can_fork(env):
            return super().start(*arguments, **env)
        with open(self.folder / f"{arguments[0]}.log", "ab") as log:
            return self._fork(arguments, env, log, log)

    def run(self, *arguments, **env):
        if not self._can_fork(env):
            return super().run(*arguments, **env)
        with tempfile.TemporaryFile("a+") as stdout, tempfile.TemporaryFile("a+") as stderr:
            code = self._fork(arguments, env, stdout, stderr).wait(60)
            stdout.seek(0)
            stderr.seek(0)
            return subprocess.CompletedProcess(arguments, code, stdout.read(), stderr.read())

    def _can_fork(self, env):
        return self.fork_server is not None and self.fork_server.can_start(self.env | env)

    def _fork(self, arguments, env, stdout, stderr):
        process = self.fork_server.start(arguments, self.env | env, stdout, stderr)
        self._processes.append(process)
        return process
