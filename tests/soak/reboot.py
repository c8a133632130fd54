"""A reboot under holds, pods and claims, after which one GPU is new, one is dead, and all have other numbers."""

import time

from tests.e2e.cluster import wait_for
from tests.soak.hardware import SLOTS
from tests.soak.holds import Job, hold, release

_BIND_SECONDS = 60
_RETURN_SECONDS = 10  # for the pods of the boot before; the kubelet fails those whose GPU is not listed in time


class Reboot:
    """Begin on a node at rest. Then `boot`, fill what is offered with pods, and `clean_up`."""

    def __init__(self, stage, diary, grants, workloads, owners, random):
        self._stage, self._diary, self._grants, self._workloads, self._owners = stage, diary, grants, workloads, owners
        self._held = {workloads.new_name("hold"): gpu for gpu in random.sample(SLOTS, 2)}
        owners.change(dict.fromkeys(self._held.values()))
        for name, gpu in self._held.items():
            assert hold(stage, name, gpu, "wait", _BIND_SECONDS), f"{name} is not bound: {stage.status()}"
        # As a container with `--restart always` is, these are started again with the nodes that they were made with.
        self._old_jobs = [Job(stage, workloads, name, "container", "hold") for name in self._held]
        self._pods = [workloads.create_pod(kind, restart="Always") for kind in ("claim", "pod", "pod")]
        wait_for("the pods that live through the reboot", lambda: all(pod.first_seen for pod in self._pods))
        (_, victim), (self._kept_hold, self._kept) = self._held.items()
        self._replaced, self._dead = random.sample([victim, min(random.choice(self._pods[:2]).gpus)], 2)
        self._keeps_cdi_folder = random.random() < 0.5
        self._job = None

    def boot(self):
        """Returns the GPUs that no pod can have."""
        stage, uuid = self._stage, self._stage.hardware.uuid
        self._diary.note(f"REBOOT: GPU {self._replaced} is replaced and {self._dead} dies; holds: {self._held}")
        before = {pod.name: pod.gpus for pod in self._pods}
        for pod in self._pods:
            pod.dismissed = True
        with stage.powered_off(keep_cdi_folder=self._keeps_cdi_folder):
            wait_for("the pods to die", lambda: all(pod.ended for pod in self._pods))
            with self._grants.paused:
                for fault in (("replace", uuid(self._replaced)), ("remove", uuid(self._dead)), ("renumber",)):
                    stage.command("simulate", "fault", *fault)
                if self._keeps_cdi_folder:
                    self._grants.expect_stale_specs()
            self._start_old_jobs()  # before any of gpuplug's processes
        self._diary.count("reboots")
        wait_for(f"{self._kept_hold} to be bound", stage.path(f"/run/gpuplug/allocations/{self._kept_hold}.env").exists)
        self._start_old_jobs()
        self._job = Job(stage, self._workloads, self._kept_hold, "container", "hold")
        assert self._job.start() and self._job.workload.gpus == {self._kept}, f"{self._job.workload}: not {self._kept}"

        self._end_old_pods(before)
        self._owners.rest(without=set(self._held.values()) - {self._replaced})
        return {self._kept, self._dead}

    def clean_up(self):
        for job in (self._job, *self._old_jobs):
            job.end()
        uuid = self._stage.hardware.uuid(self._dead)
        self._stage.command("simulate", "fault", "mend", uuid)
        wait_for(f"GPU {self._dead} to be back", lambda: self._stage.is_healthy(uuid))
        for name in self._held:
            assert release(self._stage, name, _BIND_SECONDS), f"{name} is not released: {self._stage.status()}"

    def _end_old_pods(self, before):
        """The kubelet replays a pod's answer, and has a claim prepared again, by a name that stands for a minor."""
        end = time.monotonic() + _RETURN_SECONDS
        while any(pod.ended for pod in self._pods) and time.monotonic() < end:
            # The kubelet repeats a failed Prepare after a minute, or else when the pod changes.
            self._stage.kubectl("annotate", "pod", self._pods[0].name, "--overwrite", f"retry={time.time()}")
            time.sleep(2)
        for pod in self._pods:
            if not pod.ended:
                self._diary.note(f"{pod.name} runs again, on {sorted(pod.gpus)}")
                self._diary.count(f"{pod.kind}s that came back after a reboot")
                if pod.kind == "pod" and pod.gpus != before[pod.name]:
                    self._diary.accuse(f"wrong node: {pod.name} has left GPU {sorted(before[pod.name])}")
            self._workloads.dismiss_pod(pod)

    def _start_old_jobs(self):
        for job, gpu in zip(self._old_jobs, self._held.values(), strict=True):
            if not job.workload.pid and job.start() and job.workload.gpus != {gpu}:
                self._diary.accuse(
                    f"wrong node: {job.workload.name} had GPU {gpu}, and starts on {sorted(job.workload.gpus)}"
                )
