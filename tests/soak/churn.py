"""The node's users. Each lane does one thing after another, with dice of its own, until it is stopped."""

import threading
import time

from tests.e2e.cluster import wait_for
from tests.soak.late import start_late

_IF_BUSY = "evict", "evict", "evict", "wait", "refuse"
_START_SECONDS = 15  # then a user gives up; a node under these faults need not start anything


class Churn:
    def __init__(self, stage, diary, witness, workloads, owners, movable, dice):
        self._stage, self._diary, self._witness = stage, diary, witness
        self._workloads, self._owners, self._movable = workloads, owners, sorted(movable)
        self._stopping = threading.Event()
        lanes = [(self._pod, kind) for kind in ("pod", "pod", "replica", "claim", "claim")]
        lanes += [(self._borrow,), (self._borrow,), (self._late,), (self._move,)]
        self._lanes = [diary.beside(self._repeat, dice(f"lane {n}"), *lane) for n, lane in enumerate(lanes)]

    def stop(self):
        self._stopping.set()
        for lane in self._lanes:
            lane.join()

    def _repeat(self, random, step, *arguments):
        while not self._stopping.wait(random.uniform(0, 1)):
            step(random, *arguments)

    def _pause(self, seconds, until):
        end = time.monotonic() + seconds
        while not until() and time.monotonic() < end and not self._stopping.wait(0.05):
            pass

    def _candidates(self, random):
        """Mostly, GPUs in use come first: an idle one cannot get two owners."""
        gpus, busy = random.sample(self._movable, len(self._movable)), [one.gpus for one in self._witness.alive()]
        return sorted(gpus, key=lambda gpu: not any(gpu in used for used in busy)) if random.random() < 0.7 else gpus

    def _pod(self, random, kind):
        count, lifetime = random.choice((1, 1, 1, 2)), random.uniform(3, 15)
        workload = self._workloads.create_pod(kind, count)
        self._pause(_START_SECONDS, lambda: workload.pid)
        if workload.pid:
            self._diary.note(f"{workload.name} runs on {sorted(workload.gpus)}")
            self._pause(lifetime, lambda: workload.ended)
        self._diary.note(f"{workload.name} is deleted")
        self._workloads.dismiss_pod(workload)

    def _borrow(self, random):
        preferred, if_busy = self._candidates(random), random.choice(_IF_BUSY)
        manner, lifetime = random.choice(("plain", "killed", "leaves a child")), random.uniform(2, 6)
        gpu = next((gpu for gpu in preferred if self._owners.is_unassigned(gpu)), preferred[0])
        workload = self._workloads.announce("borrow")
        command = self._workloads.command(workload)
        if manner == "leaves a child":
            command = "sh", "-c", '"$@" &', "sh", *command
        warrant = self._witness.warrant(gpu) if if_busy == "evict" else None
        name = self._stage.hardware.uuid(gpu)  # an agent that starts while a GPU is away has only the shifted indexes
        borrow = self._stage.start("borrow", "--gpu", name, "--if-busy", if_busy, "--timeout", 12, "--", *command)
        self._diary.note(f"{workload.name} asks for {gpu} ({if_busy}, {manner}), and logs to {borrow.log_path.name}")
        self._pause(60, lambda: workload.pid or not borrow.running)
        if not workload.pid:
            workload.dismissed = borrow.running  # the signal reaches a command that has just started
            if borrow.stop() == 0:
                wait_for(f"the child of {workload.name}", lambda: workload.pid)
        if workload.pid:
            self._diary.note(f"{workload.name} runs on {sorted(workload.gpus)}")
            if workload.gpus != {gpu}:
                self._diary.accuse(f"{workload.name} asked for GPU {gpu}, and got {sorted(workload.gpus)}")
            if manner == "killed":
                borrow.kill()
            self._stopping.wait(lifetime)
            self._workloads.dismiss_command(workload)
        self._diary.note(f"{workload.name} is over; borrow exits {borrow.wait()}")
        if warrant:
            warrant.withdraw()

    def _late(self, random):
        gpu, lifetime = random.choice(self._movable), random.uniform(4, 10)
        if self._owners.is_unassigned(gpu) and (
            job := start_late(self._stage, self._diary, self._workloads, gpu, "env file", _START_SECONDS)
        ):
            self._stopping.wait(lifetime)
            job.end()

    def _move(self, random):
        gpu, if_busy = self._candidates(random)[0], random.choice(("evict", "evict", "wait"))
        binding = random.choice(("kubernetes", "dra", "dra", None, None, "swap"))
        if binding == "swap":
            self._diary.note("the unassigned GPUs change sides")
            self._owners.swap_unassigned()
        else:
            self._diary.note(f"GPU {gpu} is assigned to {binding} ({if_busy})")
            self._owners.change({gpu: binding and (binding, if_busy)})
        self._diary.count("edits of the assignments")
        self._stopping.wait(random.uniform(2, 6))
