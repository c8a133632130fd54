"""Holds that `gpuplug hold` makes, and their workloads, which can start long after they were set up."""

import time

from tests.e2e.cluster import BUSYBOX, tools_for, wait_for
from tests.soak.witness import LABEL
from tests.soak.workloads import IDLE

MANNERS = "env file", "container"


class Job:
    """A workload of a hold. It has read the hold's env file, or its container has been created from the hold's spec."""

    def __init__(self, stage, workloads, hold, manner, kind):
        self._stage, self._workloads, self._manner = stage, workloads, manner
        self.workload, self._process = workloads.announce(kind), None
        # The `ctr` of containerd 1.7 does not know CDI, and that of 2 works with both.
        self._ctr, name = (tools_for("containerd2") / "bin/ctr", "--namespace", "k8s.io"), self.workload.name
        if manner == "env file":
            variables = stage.path(f"/run/gpuplug/allocations/{hold}.env").read_text().split()
            self._command = "env", *variables, *workloads.command(self.workload)
        else:
            options = "--device", f"gpuplug.dev/gpu={hold}", "--env", f"{LABEL}={name}"
            stage.run(*self._ctr, "containers", "create", *options, BUSYBOX, name, *IDLE)
            self._command = *self._ctr, "tasks", "start", "--null-io", name

    def start(self):
        """Whether it runs. A runtime can refuse a container whose hold has gone."""
        self._process = self._stage.spawn(*self._command)
        wait_for(f"{self.workload.name} to start or fail", lambda: self.workload.pid or not self._process.running)
        return bool(self.workload.pid)

    def compute(self):
        for gpu in self.workload.gpus:
            self._stage.command("simulate", "fault", "use", self._stage.hardware.uuid(gpu), self.workload.pid)
        self.workload.computes_since = time.time()

    def end(self):
        self._workloads.dismiss_command(self.workload)
        if self._process:
            self._process.wait()
        if self._manner == "container":
            self._stage.run(*self._ctr, "containers", "delete", self.workload.name, check=False)


def hold(stage, name, gpu, if_busy, seconds):
    """Whether it is bound."""
    options = "--gpu", stage.hardware.uuid(gpu), "--if-busy", if_busy, "--timeout", seconds
    return stage.command("hold", name, *options, check=False).returncode == 0


def release(stage, name, seconds):
    """Whether its workload has left. If not, the release goes on."""

    def answered():
        """Without an agent the command refuses and the hold stays, so a user tries again."""
        done = stage.command("release", name, "--timeout", seconds, check=False)
        return "no agent is running" not in done.stderr and done

    return wait_for(f"an agent to take the release of {name}", answered).returncode == 0
