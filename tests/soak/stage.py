"""The real node, with gpuplug's three processes kept running as a DaemonSet would, and its state on a small disk."""

import contextlib
import http.client
import json
import re
import shutil
import socket
import sys
import threading
import time
from pathlib import Path

from tests.e2e.cluster import DEFAULT_RUNTIME, PLUGIN_DIR, Node, wait_for, whole_lines
from tests.e2e.dra import agent_rules
from tests.e2e.lab import documents
from tests.soak.grants import FOLDERS
from tests.soak.hardware import Hardware

HOST = "a100"
HARDWARE, DISK = "/var/lib/hardware", "/var/lib/small"
CONFIG, ASSIGNMENTS = "/etc/gpuplug/config.yaml", "/etc/gpuplug/assignments.yaml"
PLAIN_CONFIG = {"version": "v1", "flags": {"migStrategy": "mixed", "plugin": {"deviceListStrategy": "cdi-cri"}}}
MIG_CONFIGS, NO_MIG = "/etc/gpuplug/mig.yaml", {"devices": "all", "mig-enabled": False}
_MAINTENANCE = ("--mig-manager", "true", "--mig-config-file", MIG_CONFIGS, "--mig-if-busy", "evict")
_MAINTENANCE += ("--auto-repair", "true", "--auto-repair-limit", 1000)  # a long run repairs each GPU often
_RESTART_SECONDS = 0.5
_LOCK_COUNT = "/run/locks-taken"
_ENV = {
    "GPUPLUG_SIMULATE": HOST,
    "GPUPLUG_SIMULATE_ROOT": HARDWARE,
    "GPUPLUG_STATE_DIR": f"{DISK}/gpuplug",
    "GPUPLUG_SCAN_INTERVAL": 1,
    "GPUPLUG_HEALTH_QUIET": 0.2,  # relapses make it up to 64 times as long
}


class Stage(Node):
    def __init__(self, diary):
        super().__init__(DEFAULT_RUNTIME)
        self.daemons = {}
        self._diary = diary
        self._spawning, self._closing = threading.Lock(), threading.Event()
        self._doomed, self._keepers = set(), []
        self._power = threading.Lock()  # whoever holds it keeps gpuplug from starting
        self._killing, self._cut_short = threading.Lock(), set()

    def up(self):
        super().up()
        # In the node's mount namespace, so it ends with the node.
        self.sh(f"mkdir -p {DISK} /etc/gpuplug; mount -t tmpfs -o size=4m tmpfs {DISK}")
        self.save(CONFIG, PLAIN_CONFIG)
        self.save(MIG_CONFIGS, {"version": "v1", "mig-configs": {"none": [NO_MIG]}})
        self.command("simulate", "fault", "reboot")  # lays the hardware out
        self.hardware = Hardware(self.path(HARDWARE))
        folders = DISK, "/run/gpuplug", "/etc/gpuplug", *FOLDERS, PLUGIN_DIR
        self._locker = self.spawn(sys.executable, Path(__file__).with_name("locker.py"), _LOCK_COUNT, *folders)
        self.apply(
            *(one for one in documents("dra.yaml") if one["kind"] in ("DeviceClass", "CustomResourceDefinition"))
        )
        rights = "--kubeconfig", self.audited_kubeconfig(agent_rules())
        lasting = self.kubectl("create", "token", "audited", "--duration", "720h").strip()
        self.kubectl(*rights, "config", "set-credentials", "admin", "--token", lasting)
        agent = "agent", "--labels", "node", *_MAINTENANCE, *rights
        for command in (("serve", "--config-file", CONFIG), agent, ("dra", *rights)):
            self._keepers.append(self._diary.beside(self._keep_running, *command))

    def stop_restarting(self):
        self._closing.set()
        for keeper in self._keepers:
            keeper.join()

    def keep_logs(self, folder):
        for log in (*self._folder.glob("*.log"), *self._state.glob("*.log")):
            shutil.copy(log, folder)

    def tracebacks(self):
        return [process.log_path.name for process in self._processes if "Traceback" in process.log]

    def locks_taken(self):
        assert self._locker.running, f"the user who locks files has ended: {self._locker.log}"
        return int(self.path(_LOCK_COUNT).read_text())

    @contextlib.contextmanager
    def stopped(self, name):
        with contextlib.ExitStack() as stack:
            with self._killing:
                stack.enter_context(super().stopped(name))
                if name in ("kubelet", "containerd"):
                    self._cut_short |= self._logged("StartContainer") - self._logged("StartContainer", " returns")
            yield

    def start_was_cut_short(self, container):
        """containerd itself ends a container that it was starting when it or the kubelet was killed."""
        with self._killing:
            return container in self._cut_short - self._logged("StopContainer")

    def _logged(self, call, outcome=""):
        """The IDs of the containers for which containerd has logged that call."""
        return set(re.findall(rf'{call} for \\"(\w+)\\"{outcome}', (self._state / "containerd.log").read_text()))

    @contextlib.contextmanager
    def powered_off(self, *, keep_cdi_folder):
        """Inside the block there is no kubelet, pod or gpuplug, and /run has lost their files. The cluster stays."""
        with self._power, self.stopped("kubelet"):
            for process in self.daemons.values():
                self._doomed.add(process)
                process.kill()
            self.run("kill", "-KILL", *self._pod_processes(), check=False)
            self.sh(f"rm -rf /run/gpuplug {'' if keep_cdi_folder else '/run/cdi/*'}")
            yield

    def _pod_processes(self):
        for folder in self.path("/proc").glob("[0-9]*"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if "/kubepods/" in (folder / "cgroup").read_text():
                    yield folder.name

    # gpuplug

    def spawn(self, *command, env=None):
        with self._spawning:
            return super().spawn(*command, env=_ENV | (env or {}))

    def command(self, *arguments, **options):
        return self.gpuplug(*arguments, env=_ENV, **options)

    def kill_daemon(self, name):
        victim = wait_for(f"{name} to run", lambda: (found := self.daemons.get(name)) and found.running and found)
        self._doomed.add(victim)
        victim.kill()

    def _keep_running(self, name, *flags):
        while not self._closing.is_set():
            with self._power:
                process = self.daemons[name] = self.start(name, *flags)
            self._diary.note(f"{name} starts, and logs to {process.log_path.name}")
            while process.running:
                if self._closing.wait(0.1):
                    return
            # By --fail-on-init-error, a plugin that starts while NVML hangs exits, and is started again.
            gave_up = name == "serve" and "The driver hangs" in process.log and "offering" not in process.log
            if process not in self._doomed and not gave_up:
                self._diary.accuse(f"{name} ended by itself: {process.log[-500:]}")
            time.sleep(_RESTART_SECONDS)

    def status(self):
        try:
            return json.loads(self.path("/run/gpuplug/status.json").read_text())
        except FileNotFoundError:
            return {}

    def is_healthy(self, uuid):
        return any(gpu["id"] == uuid and not gpu["fault"] for gpu in self.status().get("gpus", ()))

    def events(self, kind, uuid, since):
        events = map(json.loads, whole_lines(self.path(f"{_ENV['GPUPLUG_STATE_DIR']}/events.jsonl")))
        return [
            event for event in events if event["type"] == kind and event["time"] >= since and uuid in event["atoms"]
        ]

    def save(self, path, document):
        temporary = self.path(f"{path}.new")
        temporary.write_text(json.dumps(document))
        temporary.replace(self.path(path))

    # Kubernetes

    def ask(self, method, path, body=None):
        """The status and the answer. The status is 503 while the API server is away."""
        with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(30)
            try:
                connection.sock.connect(str(self._state / "api.sock"))
                kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
                connection.request(method, path, body and json.dumps(body), {"Content-Type": kind})
                response = connection.getresponse()
                return response.status, json.loads(response.read())
            except (OSError, ValueError, http.client.HTTPException):
                return 503, {}

    def insist(self, method, path, body=None, *, also=()):
        """Asks until the API server agrees, or answers with a status in `also`."""
        answers = []

        def agreed():
            answers[:] = self.ask(method, path, body)
            return answers[0] < 300 or answers[0] in also

        try:
            wait_for(f"{method} {path}", agreed, pause=0.3)
        except AssertionError as error:
            raise AssertionError(f"{error}: {answers}") from None
        return answers[1]
