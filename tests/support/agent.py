"""A simulated node with a running agent, and the commands run in this process, which saves their start-up."""

import json

from click.testing import CliRunner

from deviceplugin.cli import main
from deviceplugin.host.files import write_if_changed
from deviceplugin.model.ledger import Ledger
from deviceplugin.settings.table import SETTINGS, Settings
from deviceplugin.simulation.faults import inject
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.state import stored
from deviceplugin.state.ledger_client import live_offers
from deviceplugin.state.paths import Paths
from tests.support.node import Node


def settings_in(folder, **others):
    places = {"state_dir": "state", "run_dir": "run/gpuplug", "config_dir": "etc/gpuplug", "cdi_static_dir": "etc/cdi"}
    return Settings(**{key: str(folder / place) for key, place in places.items()}, **others)


class Rig(Node):
    def __init__(self, folder, host):
        super().__init__(folder, host)
        self.paths = Paths(settings_in(folder))
        self.gpus = [gpu.uuid for gpu in self.host.state.read().gpus]
        self.agent = None

    def start_alone(self, **env):
        self.agent = self.start("agent", "--no-kubernetes", **env)
        wait_for(lambda: self.status().gpus, "the agent")
        return self

    def follows_ledger(self):
        """Waits for the node's one kubelet plugin, which acknowledges a ledger only once it has published by it."""

        def follows():  # A running agent may write another ledger meanwhile.
            ledger = stored.load(self.paths.ledger, Ledger)
            return [offer.sequence for offer in live_offers(self.paths)] == [ledger.sequence]

        wait_for(follows, "the plugin to follow")

    def kill_agent(self):
        self.agent.kill()
        self.agent.wait()

    def cli(self, *arguments, code=0):
        unset = {variable: None for setting in SETTINGS.values() for variable in setting.variables}
        if arguments[0] in ("hold", "release") and "--timeout" not in arguments:
            arguments = (*arguments, "--timeout", "30")  # a failure, not a hang
        result = CliRunner().invoke(main, arguments, env=unset | self.env, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result

    def fault(self, name, *arguments):
        with self.host.changing() as machine:
            inject(machine, name, arguments)

    def assign(self, *assignments, path=None, **top):
        write_if_changed(path or self.paths.assignments, json.dumps({"assignments": assignments, **top}).encode())

    def assignment(self, allocation_id, state):
        def find():
            return next((a for a in self.status().assignments if (a.id, a.state) == (allocation_id, state)), None)

        return wait_for(find, f"{allocation_id} to be {state}")

    def problem(self, text):
        wait_for(lambda: any(text in problem for problem in self.status().problems), f"the problem {text!r}")

    def events(self, allocation_id=None):
        found = map(json.loads, self.cli("events", "-o", "json").stdout.splitlines())
        return [event for event in found if allocation_id in (None, event.get("allocation"))]

    def event_types(self, allocation_id):
        return [event["type"] for event in self.events(allocation_id)]

    def spec(self, allocation_id):
        return json.loads(self.paths.spec(allocation_id).read_bytes())

    def variables(self, allocation_id):
        return dict(line.split("=", 1) for line in self.paths.env_file(allocation_id).read_text("utf-8").splitlines())

    def offers(self, *positions):
        wanted = [self.gpus[position] for position in positions]
        wait_for(lambda: self.kubelet.plugin().healthy == wanted, f"the GPUs {positions}")

    def settle(self):
        def idle():
            status = self.status()
            return status.gpus and not (status.assignments or status.releases or status.problems)

        wait_for(idle, "every hold to end")

    def clear(self):
        """Leaves a shared node as it was found."""
        for pod in list(self.kubelet.pods.values()):
            self.kubelet.delete_pod(pod)
        for process in self.kubelet.proc.root.glob("[0-9]*"):
            self.kubelet.proc.end(int(process.name))
        self.paths.holds.mkdir(parents=True, exist_ok=True)
        for path in self.paths.holds.iterdir():
            path.unlink()
        self.assign()
        self.settle()
