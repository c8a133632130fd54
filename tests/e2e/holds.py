"""A plugin and an agent on the real node, and pods that testify to which GPUs they had and when."""

import json
import time
from typing import NamedTuple

from deviceplugin.kubelet.checkpoint import FILE_NAME
from tests.e2e.cluster import BUSYBOX, PLUGIN_DIR, RESOURCE, wait_for, whole_lines

GPUS = 8
STATE = "/var/lib/gpuplug"
WITNESS = "/run/witness"
RULES = [
    {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
    {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get"]},
    {"apiGroups": [""], "resources": ["pods/eviction", "events"], "verbs": ["create"]},
]
# As process 1 of its container it ignores SIGTERM, so an evicted pod uses all of its grace period.
_HEARTBEAT = """
beat() { gpus=; for n in /dev/nvidia[0-9]*; do [ -c $n ] && gpus="$gpus ${n#/dev/nvidia}"; done
         echo $EPOCHREALTIME $gpus >>$0; }
until [ -e $0.quit ]; do beat; sleep 0.1; done
beat
"""


class Beat(NamedTuple):
    time: float
    gpus: frozenset[int]  # on the simulated A100 host, the N of /dev/nvidiaN is the index


def container(name, gpus):
    return {
        "name": name,
        "image": BUSYBOX,
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", _HEARTBEAT, f"{WITNESS}/{name}"],
        "resources": {"limits": {RESOURCE: gpus}} if gpus else {},
        "volumeMounts": [{"name": "witness", "mountPath": WITNESS}],
    }


def pod(name, gpus=1, **spec):
    defaults = {
        "containers": [container(name, gpus)],
        "volumes": [{"name": "witness", "hostPath": {"path": WITNESS}}],
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 3,  # longer than the agent takes to confirm that a GPU is free
        "automountServiceAccountToken": False,
    }
    metadata = {"name": name, "labels": {"name": name}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": defaults | spec}


class Host:
    def __init__(self, node, *agent_flags, env=None, simulated="a100", rules=RULES):
        self.node, self._env, self.simulated = node, env, simulated
        node.sh(f"rm -rf {WITNESS}; mkdir {WITNESS}")
        self._witness, self._state = node.path(WITNESS), node.path(STATE)
        self._status = node.path("/run/gpuplug/status.json")
        self._checkpoint = node.path(f"{PLUGIN_DIR}/{FILE_NAME}")
        self.kubeconfig = node.audited_kubeconfig(rules)
        self._flags = ["--simulate", simulated, "--labels", "none", "--kubeconfig", self.kubeconfig, *agent_flags]
        self.plugin = node.start("serve", "--simulate", simulated, "--device-list-strategy", "cdi-cri", env=env)
        self._before_agent()
        self.start_agent()
        self.uuids = [gpu["id"] for gpu in self.status()["gpus"]]

    # gpuplug

    def _before_agent(self):
        self.node.wait_allocatable(GPUS)

    def start_agent(self):
        self._status.unlink(missing_ok=True)  # a killed agent's
        self.agent = self.node.start("agent", *self._flags, env=self._env)
        wait_for("the agent to know the GPUs", lambda: self.status().get("gpus"))

    def status(self):
        assert self.agent.running, self.agent.log
        return json.loads(self._status.read_text()) if self._status.exists() else {}

    def events(self, kind, since, gpu):
        events = map(json.loads, whole_lines(self._state / "events.jsonl"))
        return [e for e in events if e["type"] == kind and e["time"] >= since and self.uuids[gpu] in e["atoms"]]

    def hold(self, name, gpu, *flags):
        """The command, which ends when the hold is bound."""
        return self.node.start("hold", name, "--gpu", gpu, *flags)

    def blockers(self, gpu):
        releases = [release for release in self.status()["releases"] if self.uuids[gpu] in release["atoms"]]
        return [f"{b['reason']}: {b['message']}" for release in releases for b in release["waitingFor"]]

    def wait_blocked(self, gpu, text):
        wait_for(f"GPU {gpu} to wait for {text!r}", lambda: any(text in blocker for blocker in self.blockers(gpu)))

    def fault(self, *arguments):
        self.node.gpuplug("simulate", "fault", *arguments, "--simulate", self.simulated)

    # The kubelet

    def checkpoint(self):
        return json.loads(self._checkpoint.read_text())["Data"]

    def advertised(self):
        return {self.uuids.index(uuid) for uuid in self.checkpoint()["RegisteredDevices"].get(RESOURCE) or ()}

    def registered_since(self, when):
        return self._checkpoint.stat().st_mtime > when and self.advertised()

    def recorded_pods(self):
        return {entry["PodUID"] for entry in self.checkpoint()["PodDeviceEntries"] or ()}

    # Witnesses

    def create(self, manifest):
        """Returns the UID."""
        return self.node.create(manifest)["metadata"]["uid"]

    def run_pod(self, name, gpus=1, **spec):
        """Returns the GPUs that it sees."""
        self.create(pod(name, gpus, **spec))
        return self.wait_beat(name)

    def beats(self, name):
        rows = map(str.split, whole_lines(self._witness / name))
        return [Beat(float(when), frozenset(map(int, gpus))) for when, *gpus in rows]

    def wait_beat(self, name, count=1):
        """Waits for new signs of life from a container, and returns the GPUs that it sees."""
        now = time.time()
        wait_for(f"{name} to show that it runs", lambda: sum(beat.time > now for beat in self.beats(name)) >= count)
        return sorted(self.beats(name)[-1].gpus)

    def quit(self, name):
        (self._witness / f"{name}.quit").touch()

    def witnesses(self):
        return [path.name for path in self._witness.iterdir() if not path.suffix]

    def users(self, gpu, start, end=float("inf")):
        """The containers that ran with the GPU between two times."""
        return {n for n in self.witnesses() if any(gpu in b.gpus and start <= b.time < end for b in self.beats(n))}
