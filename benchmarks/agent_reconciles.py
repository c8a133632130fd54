"""One reconcile of the agent over many holds, each of one slot, on a simulated host without a kubelet."""

import json
from pathlib import Path

from benchmarks.inputs import Job
from deviceplugin.agent.act import Actor
from deviceplugin.agent.events.signing import Signer
from deviceplugin.agent.events.writer import JournalWriter
from deviceplugin.agent.jobs import Jobs
from deviceplugin.agent.observe import Observer
from deviceplugin.agent.planner.actions import Plan
from deviceplugin.agent.planner.observation import Observation, Timers
from deviceplugin.agent.planner.plan import plan
from deviceplugin.agent.planner.report import report
from deviceplugin.agent.privileged.operations import LocalOperations, SliceCache
from deviceplugin.cli.wiring import discovery_for, slices_for
from deviceplugin.gpu.scanner import Scan
from deviceplugin.host.files import write_if_changed
from deviceplugin.host.view import HostView
from deviceplugin.model.evidence import Unknown
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.host import SimulatedHost
from deviceplugin.simulation.proc import SimulatedProc
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths


class _Agent:
    """The agent's parts, without its loop and threads."""

    def __init__(self, folder: Path, size: int) -> None:
        places = ("state_dir", "run_dir", "config_dir", "cdi_static_dir", "cdi_dir", "simulate_root", "proc_root")
        settings = Settings(simulate="a100", no_kubernetes=True, **{name: str(folder / name) for name in places})
        SimulatedProc(Path(settings.proc_root))
        settings = SimulatedHost.of(settings).apply(settings)
        discovery, view, slices = discovery_for(settings), HostView(settings), slices_for(settings)
        self._size, self._paths = size, Paths(settings)
        self._scan = Scan(settings=settings, view=view, inventory=discovery.scan(view, settings))
        privileged = LocalOperations(settings, self._paths, slices)
        signer = Signer(self._paths.node_key, "node", "boot")
        journal_writer = JournalWriter(self._paths, signer, settings.journal_size, delivering=False)
        slice_cache = SliceCache(slices, privileged)
        self._observer = Observer(settings, discovery.nvml, privileged, slice_cache, journal_writer, None)
        jobs = Jobs(settings, discovery.nvml, None, lambda: None)  # No job starts, so it needs no scanner.
        self._actor = Actor(self._paths, privileged, slice_cache, journal_writer, jobs, None)

    def assign(self, name: str = "job", **changes: object) -> None:
        gpus = self._scan.inventory.gpus
        slots = (f"{gpus[n % len(gpus)].id}/slot{n}" for n in range(self._size))
        listed = [{"id": f"{name}{n}", "devices": [slot], **changes} for n, slot in enumerate(slots)]
        write_if_changed(self._paths.assignments, json.dumps({"assignments": listed}).encode())

    def decide(self) -> tuple[Observation, Plan]:
        observed = self._observer.observe(self._scan, Timers(), {}, Unknown("there is no Node"))
        decided = plan(observed)
        stored.encode(decided.ledger)
        stored.encode(report(observed, decided, {}, [], str))
        return observed, decided

    def settle(self) -> None:
        while self._actor.act(self.decide()[1], self._scan):
            pass

    def job(self, state: str, *, terminating: int = 0, refusals: int = 0) -> Job:
        ledger = self.decide()[1].ledger
        states = [allocation.state for allocation in ledger.allocations.values()]
        if (states, len(ledger.terminating), len(ledger.refusals)) != ([state] * self._size, terminating, refusals):
            raise RuntimeError(f"the reconcile is not the one to be measured: {set(states)}, {ledger.refusals!r:.500}")
        return self.decide


def _bound(folder: Path, size: int) -> _Agent:
    agent = _Agent(folder, size)
    agent.assign()
    agent.settle()
    return agent


def new_holds(folder: Path, size: int) -> Job:
    agent = _Agent(folder, size)
    agent.assign(limits={"cpus": "0-7", "memory": "64Mi"})
    return agent.job("binding")


def bound_holds(folder: Path, size: int) -> Job:
    return _bound(folder, size).job("bound")


def replaced_holds(folder: Path, size: int) -> Job:
    agent = _bound(folder, size)
    agent.assign("next")
    agent.settle()
    return agent.job("waiting", terminating=size)


def refused_edits(folder: Path, size: int) -> Job:
    agent = _bound(folder, size)
    agent.assign(devices=["GPU-0"])
    return agent.job("bound", refusals=size)
