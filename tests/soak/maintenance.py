"""MIG layouts, resets, repairs and driver swaps, as an administrator asks for them on a node that keeps failing."""

import itertools
import shlex
import time

from tests.e2e.cluster import GPUPLUG, PATIENCE, wait_for
from tests.soak.stage import MIG_CONFIGS, NO_MIG
from tests.soak.workloads import PROFILE

_NODE = "/api/v1/nodes/node"
_DAEMONS = "agent", "serve", "dra"
_START_SECONDS = 10  # for a pod on a new instance; a node under these faults need not start anything
_TRY_SECONDS = 20


class Maintenance:
    """Each action goes on until the hardware shows that it has been done, and leaves the GPUs as it found them."""

    def __init__(self, stage, diary, witness, workloads):
        self._stage, self._diary, self._witness, self._workloads = stage, diary, witness, workloads
        self._numbers, self._configs = itertools.count(1), {}
        self.in_a_storm = {
            "change the MIG layout": self._split,
            "reset a GPU": self._reset,
            "repair a GPU": self._repair,
        }

    def _split(self, gpu):
        """Turns MIG on and off again, the second time under a pod that has one of the instances."""
        hardware = self._stage.hardware
        with self._witness.warrant(gpu):
            entry = {"devices": [hardware.cards()[gpu].index], "mig-enabled": True, "mig-devices": {PROFILE: 2}}
            killer = self._kill_agent_when("the mode changes", lambda: hardware.cards()[gpu].instances is not None)
            self._apply(entry, lambda: len(hardware.cards()[gpu].instances or ()) == 2)
            killer.join()
            pod, end = self._workloads.create_pod("instance"), time.monotonic() + _START_SECONDS
            wait_for(f"{pod.name} or its time to end", lambda: pod.pid or time.monotonic() > end)
            self._apply(NO_MIG, lambda: hardware.cards()[gpu].instances is None)
            self._workloads.dismiss_pod(pod)

    def _apply(self, entry, is_done):
        """The agent tries a failed layout again after 5 minutes, or at once under another name."""

        def has_ended():
            shown = self._stage.status().get("mig") or {}
            return is_done() or (shown.get("config"), shown.get("state")) == (name, "failed")

        for _ in range(5):
            name = f"layout-{next(self._numbers)}"
            self._configs[name] = [entry]
            self._stage.save(MIG_CONFIGS, {"version": "v1", "mig-configs": self._configs})
            self._diary.note(f"the MIG config is {name}: {entry}")
            self._stage.insist("PATCH", _NODE, {"metadata": {"labels": {"nvidia.com/mig.config": name}}})
            wait_for(f"the MIG config {name}", has_ended)
            if is_done():
                self._diary.count("MIG layouts")
                return
            self._diary.note(f"{name} has failed: {self._stage.status().get('mig')}")
        raise AssertionError(f"no MIG config could be applied: {self._stage.status()}")

    def _reset(self, gpu):
        def is_reset():
            done = self._stage.command("reset", self._stage.hardware.uuid(gpu), "--timeout", _TRY_SECONDS, check=False)
            self._diary.note(f"the reset of GPU {gpu} exits {done.returncode}: {done.stderr[-200:]!r}")
            assert "Traceback" not in done.stderr, done.stderr
            return done.returncode == 0

        with self._witness.warrant(gpu):
            wait_for(f"a reset of GPU {gpu}", is_reset, pause=1)
        self._diary.count("resets by command")

    def _repair(self, gpu):
        hardware, began = self._stage.hardware, time.time()
        uuid = hardware.uuid(gpu)
        with self._witness.warrant(gpu):
            self._stage.command("simulate", "fault", "recovery", uuid, 1)
            self._kill_agent_when(f"GPU {gpu} is repaired", lambda: not hardware.cards()[gpu].needs_reset).join()
            wait_for(f"GPU {gpu} to leave its repair", lambda: not self._has_hold("gpuplug.repair."))
        wait_for(f"an event of the repair of GPU {gpu}", lambda: self._stage.events("RepairStarted", uuid, began))
        self._diary.count("repairs")

    def swap_the_driver(self, gpus, random):
        """It evicts every pod. One daemon is killed meanwhile, and half of the time the command too."""
        stage, version = self._stage, f"580.{next(self._numbers)}.06"
        faults = "rmmod", f"upgrade {version}", "load"
        script = " && ".join(f"{shlex.quote(str(GPUPLUG))} simulate fault {fault}" for fault in faults)
        victim, is_killed = random.choice(_DAEMONS), random.random() < 0.5
        self._diary.note(f"SWAP to driver {version}; {victim} is killed{', and the command' if is_killed else ''}")
        warrants = [self._witness.warrant(gpu) for gpu in gpus]
        command = stage.start("maintain", "--timeout", PATIENCE, "--", "sh", "-c", script)
        wait_for("the swap to begin", lambda: self._has_hold("maintain-") or not command.running)
        killer = self._kill_soon(victim, random)
        wait_for("the module to go", lambda: stage.hardware.driver() in (None, version) or not command.running)
        if is_killed:
            command.kill()
        assert command.wait() == 0 or is_killed, command.log
        killer.join()
        wait_for(f"driver {version} to show", lambda: stage.status().get("driverVersion") == version)
        for warrant in warrants:
            warrant.withdraw()
        self._diary.count("driver swaps")

    def _kill_agent_when(self, what, has_happened):
        """That is in the middle of its job, or before the ledger has the outcome."""

        def kill():
            wait_for(f"the moment when {what}", has_happened, pause=0.01)
            self._diary.note(f"the agent is killed as {what}")
            self._stage.kill_daemon("agent")

        return self._diary.beside(kill)

    def _kill_soon(self, daemon, random):
        delay = random.uniform(0, 5)

        def kill():
            time.sleep(delay)
            self._diary.note(f"{daemon} is killed during maintenance")
            self._stage.kill_daemon(daemon)

        return self._diary.beside(kill)

    def _has_hold(self, prefix):
        assignments = wait_for("the agent's status", self._stage.status)["assignments"]
        return any(assignment["id"].startswith(prefix) for assignment in assignments)
