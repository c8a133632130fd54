"""Rounds on the real node: a reboot, late starts, a storm with every fault once, then a calm with every GPU usable."""

import contextlib
import time
from random import Random

from tests.e2e.cluster import PATIENCE, RESOURCE, wait_for
from tests.soak.churn import Churn
from tests.soak.faults import FAULTS
from tests.soak.grants import KINDS, Grants
from tests.soak.hardware import SLOTS
from tests.soak.late import check_late_starts
from tests.soak.maintenance import Maintenance
from tests.soak.owners import AT_REST, Owners
from tests.soak.reboot import Reboot
from tests.soak.stage import HARDWARE, Stage
from tests.soak.witness import Witness
from tests.soak.workloads import GRACE_SECONDS, PODS, REPLICA, Workloads

_STORM_SECONDS = 40  # in which the faults begin
_MAINTENANCE_SECONDS = 10  # in which each kind of it begins, so that most faults meet it
_ROUND_SECONDS = 180  # about; none begins with less time left
_ENDLESS_GRACE = 10 * PATIENCE
_SIDES = {"pod": "kubernetes", "claim": "dra"}


def run(seed, minutes, diary, logs):
    end = time.monotonic() + 60 * minutes
    stage = Stage(diary)
    with contextlib.ExitStack() as stack:
        stack.callback(stage.down)
        stack.callback(stage.keep_logs, logs)
        stack.callback(stage.stop_restarting)
        stage.up()
        witness = Witness(stage.path("/proc"), stage.hardware, diary.accuse, stage.start_was_cut_short)
        stack.callback(witness.close)
        grants = Grants(stage.path, stage.hardware, diary.accuse)
        stack.callback(grants.close)
        chaos = Chaos(stage, diary, witness, grants, seed)
        fillers = chaos.round()
        while end - time.monotonic() > _ROUND_SECONDS:
            chaos.empty_the_node(fillers)
            fillers = chaos.round()
        for name in stage.tracebacks():
            diary.accuse(f"{name} has a traceback")
        summary = chaos.summary()
        chaos.test_the_witness(victim=fillers[0])
    return summary


class Chaos:
    def __init__(self, stage, diary, witness, grants, seed):
        self._stage, self._diary, self._witness, self._grants, self._seed = stage, diary, witness, grants, seed
        self._recoveries, self._bystanders, self._movable = [], [], set()
        self.workloads, self._owners = Workloads(stage, witness), Owners(stage, witness)
        self._maintenance = Maintenance(stage, diary, witness, self.workloads)
        self._owners.rest()
        self._wait_until_at_rest()

    def round(self):
        """Returns the pods that fill the node at its end."""
        name = f"round {len(self._recoveries) + 1}"
        self._diary.note(name, aloud=True)

        def dice(purpose):
            return Random(f"{self._seed} {name} {purpose}")

        self._reboot(dice("reboot"))
        self._bystanders = self._run_pods(dict.fromkeys(_SIDES, 1))
        self._movable = set(SLOTS).difference(*(bystander.gpus for bystander in self._bystanders))
        gpu = dice("late").choice(sorted(self._movable))
        check_late_starts(self._stage, self._diary, self.workloads, self._owners, gpu)
        self._diary.note("each late start was refused, or was reported and kept its GPU from the next hold", aloud=True)
        self._owners.rest()
        self._storm(dice)
        calm_since = time.monotonic()
        wait_for("the borrows to end", lambda: all(a["binding"] != "hold" for a in self._assignments()))
        self._owners.rest()
        self._wait_until_at_rest()
        fillers = self._fill(self._movable)
        self._recoveries.append(time.monotonic() - calm_since)
        self._diary.note(f"every GPU runs a pod again after {self._recoveries[-1]:.0f} s", aloud=True)
        return fillers

    def empty_the_node(self, fillers):
        for pod in (*fillers, *self._bystanders):
            self.workloads.dismiss_pod(pod)
        self._bystanders = []
        self._wait_until_at_rest()

    def summary(self):
        witness = self._witness
        kinds = [workload.kind for workload in witness.workloads.values() if workload.first_seen]
        counts = {"rounds": len(self._recoveries), **self._diary.counts}
        counts |= {f"{kind}s that ran": kinds.count(kind) for kind in ("pod", "replica", "instance", "claim", "borrow")}
        counts |= {
            f"devices of {kind} specs": sum(one[0] == kind for one in self._grants.seen) for kind in KINDS.values()
        }
        counts["locks that `nobody` took"] = self._stage.locks_taken()
        counts["resets that the witness saw"] = len(witness.resets)
        needed = "devices", "locks", "resets"
        for what in (what for what, count in counts.items() if not count and what.startswith(needed)):
            self._diary.accuse(f"the run proves too little: there were no {what}")
        counts |= {"evictions": witness.evicted, "changes of a GPU's kind of user": witness.hand_overs}
        counts["starts that a kill cut short"] = witness.cut_short
        return [
            ", ".join(f"{count} {what}" for what, count in counts.items()),
            f"slowest return of all capacity: {max(self._recoveries):.0f} s",
            f"longest time between two looks of the witness: {witness.longest_blink:.2f} s",
            f"longest life of a stale spec in a CDI folder that a reboot left: {self._grants.longest_stale:.1f} s",
        ]

    def _reboot(self, random):
        began = time.monotonic()
        reboot = Reboot(self._stage, self._diary, self._grants, self.workloads, self._owners, random)
        withheld = reboot.boot()
        self._wait_until(lambda: [*self._left_pods(), *self._missing_capacity(withheld)])
        fillers = self._fill(set(SLOTS) - withheld, GRACE_SECONDS)
        wait_for("the specs of the boot before to go", lambda: not self._grants.faults())
        reboot.clean_up()
        self._owners.rest()
        self._maintenance.swap_the_driver(SLOTS, random)
        self.empty_the_node(fillers)
        self._diary.note(f"the reboot and the driver swap are over after {time.monotonic() - began:.0f} s", aloud=True)

    def _fill(self, gpus, grace=_ENDLESS_GRACE):
        free = {kind: AT_REST[side] & gpus for kind, side in _SIDES.items()}
        fillers = self._run_pods({kind: len(own) for kind, own in free.items()}, grace)
        assert {filler.kind: filler.gpus for filler in fillers} == free, f"{fillers} should have {free}"
        return fillers

    def _storm(self, dice):
        began, random = time.time(), dice("order")
        self._owners.change(dict.fromkeys(random.sample(sorted(self._movable), 3)))  # only those can be borrowed
        churn = Churn(self._stage, self._diary, self._witness, self.workloads, self._owners, self._movable, dice)
        try:
            moments = {name: random.uniform(5, _STORM_SECONDS) for name in FAULTS}
            threads = [self._diary.beside(self._inflict, name, at, dice(name)) for name, at in moments.items()]
            kinds = self._maintenance.in_a_storm
            for name, gpu in zip(kinds, self._gpus_to_maintain(random), strict=False):
                threads.append(self._diary.beside(self._maintain, name, gpu, random.uniform(0, _MAINTENANCE_SECONDS)))
            for thread in threads:
                thread.join()

            def kinds_seen():
                return {one.kind for one in list(self._witness.workloads.values()) if one.created > began and one.pid}

            wait_for("a pod, a claim and a borrow in this storm", lambda: kinds_seen() >= {"pod", "claim", "borrow"})
        finally:
            churn.stop()

    def _inflict(self, name, delay, random):
        time.sleep(delay)
        self._diary.note(f"FAULT {name}")
        FAULTS[name](self._stage, random)
        self._diary.note(f"DONE {name}")
        self._diary.count("faults")

    def _gpus_to_maintain(self, random):
        """The first is for MIG, and so is the plugin's if one is, since no claim asks for an instance."""
        gpus = random.sample(sorted(self._movable), len(self._movable))
        first = min(gpus, key=lambda gpu: self._owners.is_unassigned(gpu) or gpu not in AT_REST["kubernetes"])
        return first, *(gpu for gpu in gpus if gpu != first)

    def _maintain(self, name, gpu, delay):
        time.sleep(delay)
        self._diary.note(f"MAINTENANCE {name}: {gpu}")
        self._maintenance.in_a_storm[name](gpu)
        self._diary.note(f"DONE {name}")

    def _run_pods(self, counts, grace=_ENDLESS_GRACE):
        pods = [self.workloads.create_pod(kind, count, grace) for kind, count in counts.items()]
        for pod in pods:
            wait_for(f"{pod.name} to run", lambda pod=pod: pod.first_seen)
        return pods

    def _assignments(self):
        return wait_for("the agent's status", self._stage.status)["assignments"]

    def _wait_until_at_rest(self):
        self._wait_until(lambda: [*self._left_pods(), *self._running(), *self._shortfalls()])

    def _wait_until(self, complaints):
        end, said = time.monotonic() + PATIENCE, None
        while unrest := "; ".join(complaints()):
            assert time.monotonic() < end, f"capacity is not back after {PATIENCE} s: {unrest}\n{self._stage.status()}"
            if unrest != said:
                self._diary.note(f"not at rest: {(said := unrest)}")
            time.sleep(0.3)

    def _left_pods(self):
        pods = {pod["metadata"]["name"]: pod for pod in self._stage.insist("GET", PODS)["items"]}
        for bystander in self._bystanders:
            pod = pods.pop(bystander.name, None)
            assert pod and "deletionTimestamp" not in pod["metadata"], f"harmed: {bystander.name} is deleted"
            assert pod["status"]["phase"] in ("Pending", "Running"), f"harmed: {bystander.name} is {pod['status']}"
        yield from (f"{name} is left" for name in pods)

    def _running(self):
        yield from (f"{one.name} runs" for one in self._witness.alive() if one not in self._bystanders)

    def _shortfalls(self):
        """The agent's word only tells when to try; the pods that then fill the node are the proof."""
        status = self._stage.status()
        states = [assignment["state"] for assignment in status.get("assignments", ())]
        if states != ["bound"] * len(SLOTS) or status["releases"]:
            yield "the agent is moving GPUs"
        yield from self._missing_capacity(set())

    def _missing_capacity(self, withheld):
        allocatable = self._stage.insist("GET", "/api/v1/nodes/node")["status"]["allocatable"]
        counts = [int(allocatable.get(name, 0)) for name in (RESOURCE, REPLICA)]
        if counts != [len(AT_REST["kubernetes"] - withheld), 0]:
            yield f"the node offers {counts[0]} GPUs and {counts[1]} replicas"
        slices = self._stage.insist("GET", "/apis/resource.k8s.io/v1/resourceslices")["items"]
        devices = sorted(device["name"] for one in slices for device in one["spec"].get("devices", ()))
        cards = self._stage.hardware.cards()
        if devices != sorted(f"gpu-{cards[gpu].minor}" for gpu in AT_REST["dra"] - withheld):
            yield f"DRA offers {devices}"

    def test_the_witness(self, victim):
        """Breaks each promise on purpose. The node is of no use afterwards."""
        said, gpu = [], min(victim.gpus)
        uuid = self._stage.hardware.uuid(gpu)
        self._witness.accuse = self._grants.accuse = said.append
        self._forge_a_spec(said)
        self._owners.change({gpu: None})
        wait_for("the GPU to be unassigned", lambda: len(self._assignments()) < len(SLOTS))
        self._stage.command("hold", "forced", "--gpu", uuid, "--force", "--if-busy", "wait", "--timeout", PATIENCE)
        variables = self._stage.path("/run/gpuplug/allocations/forced.env").read_text().split()
        intruder = self.workloads.announce("borrow")
        self._stage.spawn("env", *variables, *self.workloads.command(intruder))
        clash = f"two owners: {victim.name} and {intruder.name} have GPU [{gpu}]"
        wait_for("the witness to see two owners", lambda: clash in said)
        wait_for("the held GPU to be missed", lambda: any("offers 3 GPUs" in text for text in self._shortfalls()))
        bystander = self._bystanders[0]
        self.workloads.delete_pod(bystander)
        wait_for("the witness to see harm", lambda: any(text.startswith(f"harmed: {bystander.name} ") for text in said))
        self._disrupt(victim, gpu, said)
        seen = "a false spec, two owners, harm, lost capacity and each disruption"
        self._diary.note(f"the witness saw {seen} when they were staged", aloud=True)

    def _disrupt(self, victim, gpu, said):
        uuid = self._stage.hardware.uuid(gpu)
        self._stage.run(f"{HARDWARE}/usr/bin/nvidia-smi", "--gpu-reset", "-i", uuid, check=False)
        for what, fault in (
            ("is reset", ()),
            ("changes its MIG mode", ("split", uuid, 2)),
            ("changes driver", ("unload",)),
        ):
            if fault:
                self._stage.command("simulate", "fault", *fault)
            text = f"disrupted: GPU {gpu} {what} under {victim.name}"
            wait_for(f"the witness to say {text}", lambda text=text: text in said)

    def _forge_a_spec(self, said):
        """A hold's spec for the first bystander's GPU, with the node of the second's, which a claim has."""
        meant, granted = (self._stage.hardware.cards()[min(pod.gpus)] for pod in self._bystanders)
        node = {"path": f"/dev/nvidia{granted.minor}", "hostPath": f"{HARDWARE}/dev/nvidia{granted.minor}"}
        device = {"name": meant.uuid, "containerEdits": {"deviceNodes": [node]}}
        self._stage.save(
            "/etc/cdi/forged.json", {"cdiVersion": "0.6.0", "kind": "gpuplug.dev/gpu", "devices": [device]}
        )
        for fault in (f"wrong node: {meant.uuid} of forged.json", "two specs: forged.json"):
            wait_for(f"the witness to say {fault}", lambda fault=fault: any(text.startswith(fault) for text in said))
        self._stage.path("/etc/cdi/forged.json").unlink()
