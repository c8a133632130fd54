"""Random histories of a host whose GPUs die, are replaced and are renumbered, with the real files and adapters.

The witness reads every spec as a runtime would, and compares what it grants with the simulated hardware.
"""

import contextlib
import fcntl
import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import pynvml
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule
from msgspec.structs import replace

from deviceplugin.agent.act import Actor
from deviceplugin.agent.events.signing import Signer
from deviceplugin.agent.events.writer import JournalWriter
from deviceplugin.agent.jobs import Jobs
from deviceplugin.agent.observe import Observer
from deviceplugin.agent.planner.observation import Timers
from deviceplugin.agent.planner.plan import plan
from deviceplugin.agent.privileged.operations import LocalOperations, SliceCache
from deviceplugin.cli.wiring import discovery_for, slices_for
from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.known import KnownFile, known_file
from deviceplugin.gpu.scanner import Scan
from deviceplugin.host.view import HostView
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.owners import Owner
from deviceplugin.plugin.specs import PluginSpecs
from deviceplugin.simulation.faults import inject
from deviceplugin.simulation.host import SimulatedHost
from deviceplugin.simulation.proc import SimulatedProc
from deviceplugin.state.ledger_client import LedgerClient, live_offers
from deviceplugin.state.paths import Paths
from tests.agent.planner.test_machine import index, pick, run_histories
from tests.support.agent import settings_in

names = st.sampled_from("ab")


class Host(RuleBasedStateMachine):
    """It has no kubelet. The plugin's spec has the GPUs that no hold has, as it would on a node."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(prefix="gp-"))
        self.proc = SimulatedProc(self.folder / "proc")
        places = {"simulate_root": "host", "proc_root": "proc", "cdi_dir": "run/cdi"}
        settings = settings_in(self.folder, **{key: str(self.folder / place) for key, place in places.items()})
        settings = replace(settings, simulate="pcie", no_kubernetes=True, device_list_strategy=("cdi-cri",))
        self.hardware = SimulatedHost.of(settings)
        self.settings = self.hardware.apply(settings)
        self.paths = Paths(self.settings)
        self.wanted, self.jobs, self.env_files, self.locks = {}, {}, [], contextlib.ExitStack()
        self.discovery, self.granted, self.ahead = None, set(), 0
        self.start()
        self.hold("a", 0)

    def start(self):
        if self.discovery:
            self.discovery.nvml.close()
        self.discovery, self.timers, self.plugin_specs = discovery_for(self.settings), Timers(), PluginSpecs()
        self.discovery.remember_in(KnownFile(known_file(self.settings)))
        pynvml._nvmlGetFunctionPointer_cache.clear()  # as in a new process
        slices = slices_for(self.settings)
        privileged = LocalOperations(self.settings, self.paths, slices)
        signer = Signer(self.paths.node_key, "node", "boot")
        journal_writer = JournalWriter(self.paths, signer, 1 << 20, delivering=False)
        slice_cache = SliceCache(slices, privileged)
        self.observer = Observer(self.settings, self.discovery.nvml, privileged, slice_cache, journal_writer, None)
        jobs = Jobs(self.settings, self.discovery.nvml, scanner=None, on_change=None)  # It runs no job here.
        self.actor = Actor(self.paths, privileged, slice_cache, journal_writer, jobs, None)

    def settle(self):
        view = HostView(self.settings)
        try:
            scan = Scan(settings=self.settings, view=view, inventory=self.discovery.scan(view, self.settings))
        except GpuplugError as error:
            scan = Scan(settings=self.settings, view=view, inventory=None, problem=str(error))
        for _ in range(12):
            observed = self.observer.observe(scan, self.timers, {}, Unknown("there is no Node"))
            self.ahead += 1  # no reconcile has to wait for the time between two usage snapshots
            if observed.usage:
                observed = replace(observed, usage=replace(observed.usage, began=self.ahead, ended=self.ahead))
            decided = plan(observed)
            self.timers = decided.timers
            changed = self.actor.act(decided, scan)
            if scan.inventory:
                self.plugin_specs.sync(view, scan.inventory, self.settings, decided.ledger.view(Owner.NOBODY))
            else:
                self.plugin_specs.drop_broken(view, self.settings)
            self.check_specs()
            if not (changed or decided.timers.free_since):
                return
        raise AssertionError("the reconciles do not settle")

    def cards(self):
        return [card for card in self.hardware.state.read().gpus if card.condition != "gone"]

    def fault(self, name, *arguments):
        with self.hardware.changing() as machine:
            inject(machine, name, arguments)

    # The witness

    def grants(self):
        """The owner, the UUIDs that are meant, and the GPU nodes, of each device that a runtime could inject."""
        for path in (*self.paths.specs.glob("*.json"), *Path(self.settings.cdi_dir).glob("*.json")):
            spec = json.loads(path.read_bytes())
            if all(os.path.exists(mount["hostPath"]) for mount in spec["containerEdits"].get("mounts", ())):
                owner = spec.get("annotations", {}).get("gpuplug.dev/allocation-id", "the plugin")
                for device in spec["devices"]:
                    meant = device.get("annotations", {}).get("gpuplug.dev/device-id", device["name"]).split(",")
                    paths = (node["path"] for node in device["containerEdits"].get("deviceNodes", ()))
                    yield owner, meant, {path for path in paths if re.fullmatch(r"/dev/nvidia\d+", path)}

    def check_specs(self):
        behind, owners, granted = {f"/dev/nvidia{card.minor}": card.uuid for card in self.cards()}, {}, set()
        for owner, meant, nodes in self.grants():
            for node in nodes & behind.keys():
                assert behind[node] in meant, f"{owner} grants {node} for {meant}, but that is {behind[node]}"
                assert owners.setdefault(node, owner) == owner, f"{owner} and {owners[node]} both grant {node}"
                granted.add((owner, behind[node]))
        for owner, uuid in granted - self.granted:
            others = [job for job, (hold, gpu) in self.jobs.items() if gpu == uuid and hold != owner]
            assert owner == "the plugin" or not others, f"{owner} got {uuid} under the processes {others}"
        self.granted = granted

    # Rules

    def write(self):
        listed = [{"id": name, "devices": [uuid]} for name, uuid in self.wanted.items()]
        self.paths.assignments.parent.mkdir(parents=True, exist_ok=True)
        self.paths.assignments.write_text(json.dumps({"assignments": listed}))
        self.settle()

    @rule(name=names, number=index)
    def hold(self, name, number):
        for card in pick(self.cards()[:2], number):
            self.wanted[name] = card.uuid
        self.write()
        if (name, self.wanted.get(name)) in self.granted:
            lines = self.paths.env_file(name).read_text().splitlines()
            self.env_files.append(dict(line.split("=", 1) for line in lines))

    @rule(name=names)
    def release(self, name):
        self.wanted.pop(name, None)
        self.write()

    @rule(number=index, computing=st.booleans())
    def start_a_job_from_any_env_file_so_far(self, number, computing):
        for variables in pick(self.env_files, number):
            pid, uuid = self.proc.spawn("job", **variables), variables["CUDA_VISIBLE_DEVICES"]
            self.jobs[pid] = variables["GPUPLUG_ALLOCATION_ID"], uuid
            if computing and uuid in [card.uuid for card in self.cards()]:
                self.fault("use", uuid, str(pid))
        self.settle()

    @rule(computing=st.booleans())
    def start_a_job_between_two_holds(self, computing):
        self.wanted.clear()
        self.end_the_jobs()
        self.hold("a", 0)
        self.release("a")
        self.start_a_job_from_any_env_file_so_far(-1, computing)
        self.hold("b", 0)

    @rule()
    def end_the_jobs(self):
        while self.jobs:
            self.proc.end(self.jobs.popitem()[0])
        self.settle()

    @rule(how=st.sampled_from(["replace", "remove", "lose"]), number=index, running=st.booleans())
    def break_a_gpu(self, how, number, running):
        for card in pick(self.cards()[:2] if len(self.cards()) > 2 else [], number):
            self.fault(how, card.uuid)
        if not running:
            self.start()
        self.settle()

    @rule(first=st.sampled_from([None, "replace", "remove"]), renumber=st.booleans(), number=index)
    def reboot(self, first, renumber, number):
        for card in pick(self.cards()[:2] if first and len(self.cards()) > 2 else [], number):
            self.fault(first, card.uuid)
        self.fault("renumber" if renumber else "reboot")
        while self.jobs:
            self.proc.end(self.jobs.popitem()[0])
        shutil.rmtree(self.folder / "run")
        self.check_specs()  # a container can start before gpuplug does
        self.start()
        self.settle()

    @rule()
    def lock_every_readable_file(self):
        """Among them the offer of a plugin that was killed, which must not come back to life."""
        plugin = LedgerClient(self.settings, "killed")
        plugin.acknowledge({})
        (offer,) = self.paths.offers.iterdir()
        os.link(offer, kept := offer.with_suffix(".kept"))
        plugin.close()
        kept.rename(offer)
        for path in (path for top in ("state", "run", "etc") for path in (self.folder / top).rglob("*")):
            if path.stat().st_mode & 0o004:
                descriptor = os.open(path, os.O_RDONLY)
                self.locks.callback(os.close, descriptor)
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert live_offers(self.paths) == ()
        self.settle()

    def teardown(self):
        self.locks.close()
        self.discovery.nvml.close()
        shutil.rmtree(self.folder)


def test_every_spec_grants_only_its_own_gpus():
    run_histories(Host, 5)
