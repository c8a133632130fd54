"""The test node as a Jetson, with the plugin in the two-mount pod of docs/guides/jetson.md."""

import contextlib
import json
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import yaml

from deviceplugin.simulation.host import SimulatedHost
from deviceplugin.simulation.machine import Process
from tests.e2e.cluster import GPUPLUG, HERE, RESOURCE, run, wait_for
from tests.e2e.images import ALLOWED, ONE_LIBRARY
from tests.e2e.toolkit import lay_out_toolkit

TOP = HERE.parents[1]
# A folder with NVIDIA's own nvidia-container-runtime, nvidia-ctk and nvidia-cdi-hook, to use in place of the stand-ins.
REAL_TOOLKIT = os.environ.get("NVIDIA_TOOLKIT")
CONTAINERD_CONFIG, TOOLKIT_CONFIG = "/etc/containerd/config.toml", "/etc/nvidia-container-runtime/config.toml"
CDI_FOLDER, GPU_NODE = "/var/run/cdi", "/dev/nvhost-gpu"

_HANDLERS = """
[plugins."io.containerd.grpc.v1.cri".containerd]
default_runtime_name = "{default}"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
"""
_NVIDIA_HANDLER = """
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]
runtime_type = "io.containerd.runc.v2"
options = { BinaryName = "/usr/bin/nvidia-container-runtime" }
"""
_MACHINES_PROC = "/run/machines-proc"
# No driver is behind the nodes, so they can be opened only as paths. In /proc that looks the same.
_CLIENT = """
import ctypes, os, signal, sys
for name in sys.argv[1:]:
    os.open(name, os.O_PATH) if name.startswith("/dev/") else ctypes.CDLL(name)
print("ready", flush=True)
signal.pause()
"""


class Board:
    def __init__(self, node, folder, probe_root):
        self.node, self._pods = node, 0
        self._original = self._loaded = node.path(CONTAINERD_CONFIG).read_text()
        self._plugin = None
        self.root = root = folder / "root"
        run(GPUPLUG, "simulate", "create", "--simulate", "orin", "--simulate-root", root)
        lay_out_toolkit(root, injects=True)
        if REAL_TOOLKIT:
            run("cp", *Path(REAL_TOOLKIT).glob("nvidia-*"), root / "usr/bin")
        tops = ("dev", "etc", "usr")
        found = (path for top in tops for path in (root / top).rglob("*") if path.is_symlink() or not path.is_dir())
        self._files = [f"/{path.relative_to(root)}" for path in found]
        node.run("sh", "-ec", 'tar -C "$0" -c "$@" | tar -xp --no-overwrite-dir -C /', root, *tops)
        self._probe_image = node.load_image(_with_linker_drop_ins(probe_root, folder / "cuda-probe"))
        self._plugin_image = node.load_image(_image_of_the_checkout(folder / "two-mounts"), env=["PATH=/entry"])
        classes = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
        node.apply(*({**classes, "metadata": {"name": name}, "handler": name} for name in ("runc", "nvidia")))
        self.set_toolkit("")

    def remove(self):
        self.set_toolkit("")
        self.node.delete_pods()
        self._load(self._original)
        if self.node.path(_MACHINES_PROC).exists():
            self.node.sh(f"umount --lazy {_MACHINES_PROC}; rmdir {_MACHINES_PROC}")
        self.node.run("rm", "-rf", *self._files, "/etc/nvidia-container-runtime", "/kind")

    def report(self):
        return self.node.kubectl("logs", "plugin", "--tail=20", check=False)

    # Set-up

    def set_toolkit(self, text):
        self.node.path(TOOLKIT_CONFIG).write_text(f"{text}\n")

    def containerd_config(self, default, *, cdi):
        """`default` is "runc" or "nvidia", or None for a containerd that does not know NVIDIA's runtime."""
        text = self._original.replace("enable_cdi = true", f"enable_cdi = {json.dumps(cdi)}")
        return text + _HANDLERS.format(default=default or "runc") + (_NVIDIA_HANDLER if default else "")

    def edit_containerd(self, default, *, cdi):
        self.node.path(CONTAINERD_CONFIG).write_text(self.containerd_config(default, cdi=cdi))

    def set_containerd(self, default, *, cdi):
        self._load(self.containerd_config(default, cdi=cdi))

    def _load(self, text):
        if not text == self._loaded == self.node.path(CONTAINERD_CONFIG).read_text():
            self.node.sh("rm -rf /etc/containerd/conf.d")
            self.node.path(CONTAINERD_CONFIG).write_text(text)
            self.restart_containerd()

    def restart_containerd(self):
        self._loaded = self.node.path(CONTAINERD_CONFIG).read_text()
        self.node.kill_component("containerd")
        # An exec goes through the kubelet, so it also shows that the kubelet has found containerd again.
        check = (
            ("kubectl", "exec", "plugin", "--", "/bin/true") if self.node.get("pod", "plugin") else ("ctr", "version")
        )
        wait_for("containerd", lambda: self.node.run(*check, check=False).returncode == 0)

    def set_plugin(self, strategy=None, *, cdi_mount=False):
        if self._plugin == (strategy, cdi_mount):
            return
        self._plugin = strategy, cdi_mount
        self.node.delete_pods(fieldSelector="metadata.name=plugin")
        self.node.sh(f"rm -f {CDI_FOLDER}/*")
        spec = yaml.safe_load(
            re.search(r"```yaml\n(.*?)```", (TOP / "docs/guides/jetson.md").read_text(), re.DOTALL)[1]
        )
        (container,) = spec["containers"]
        container |= {"image": self._plugin_image, "imagePullPolicy": "Never", "command": ["gpuplug", "serve"]}
        if strategy:
            container["env"].append({"name": "DEVICE_LIST_STRATEGY", "value": strategy})
        if not REAL_TOOLKIT:  # the stand-in's hooks do nothing
            container["env"].append({"name": "GPUPLUG_CDI_HOOKS", "value": "none"})
        if cdi_mount:
            container["volumeMounts"].append({"name": "cdi", "mountPath": CDI_FOLDER})
            spec["volumes"].append({"name": "cdi", "hostPath": {"path": CDI_FOLDER}})
        # With runc, the doctor can be run even while NVIDIA's runtime starts nothing.
        spec |= {"runtimeClassName": "runc", "automountServiceAccountToken": False, "terminationGracePeriodSeconds": 5}
        self.node.wait_allocatable(0)
        self.node.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "plugin"}, "spec": spec})
        self.node.wait_running("plugin")
        offered = wait_for("the plugin's offer", lambda: re.search(r"offering (\d) x", self.plugin_log()))
        self.node.wait_allocatable(int(offered[1]))

    def plugin_log(self):
        return self.node.kubectl("logs", "plugin")

    def run_commands_of(self, finding):
        """Those that its fix gives in backticks, as they are printed."""
        commands = re.findall(r"`(nvidia-ctk [^`]+)`", finding["fix"])
        assert commands, finding
        for command in commands:
            self.node.run(*shlex.split(command))

    def mount_machines_proc(self):
        """As `make lab` does for a kind node. Returns where the node has it."""
        mount = "mount", "--mkdir", "--no-mtab", "--types", "proc", "proc", _MACHINES_PROC
        run("nsenter", f"--mount={self.node.path('/proc/1/ns/mnt')}", *mount)
        return _MACHINES_PROC

    # nvmap's clients. The board's sysfs and debugfs are under `root`.

    def start_client(self, *, cuda, channel, mib):
        """A process of the node that has opened and loaded what such a program has."""
        uses = ["/dev/nvmap", "/dev/nvhost-ctrl-gpu"]
        if cuda:
            uses.append("/usr/lib/aarch64-linux-gnu/nvidia/libcuda.so.1")
        if channel:
            uses.append(GPU_NODE)
        token = os.urandom(8).hex()
        process = self.node.spawn(sys.executable, "-S", "-c", f"{_CLIENT}# {token}", *uses)
        wait_for("the client", lambda: "ready" in process.log)
        self._add_client(rf"\A{re.escape(sys.executable)}\0.*{token}", memory_mib=mib)
        return process

    def add_pod_client(self, uid, *, percent, mib):
        self._add_client(r"\Ash\0-c", pod=uid, memory_mib=mib, utilization=percent)

    def _add_client(self, command, pod="", **figures):
        """nvmap numbers a process as the machine does, and not as the node."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                matches = re.search(command, (folder / "cmdline").read_text(errors="replace"), re.DOTALL)
                if matches and pod in (folder / "cgroup").read_text():
                    found.append(int(folder.name))
        (pid,) = found
        with SimulatedHost("orin", self.root).changing() as machine:
            machine.gpus[0].processes.append(Process(pid, **figures))

    # The two sides

    def doctor(self):
        """In the plugin's container."""
        done = self.node.run("kubectl", "exec", "plugin", "--", "gpuplug", "doctor", "-o", "json", check=False)
        assert done.stdout, done.stderr
        return Diagnosis(json.loads(done.stdout), done.returncode)

    def pod_gets_gpu(self, **spec):
        """Whether an ordinary pod that asks for the GPU can load CUDA and open the GPU."""
        self._pods += 1
        name = f"probe-{self._pods}-{os.urandom(2).hex()}"
        container = {"name": "main", "image": self._probe_image, "imagePullPolicy": "Never"}
        container |= {"command": ["probe", GPU_NODE], "resources": {"limits": {RESOURCE: 1}}}
        spec |= {"containers": [container], "restartPolicy": "Never", "automountServiceAccountToken": False}
        spec["terminationGracePeriodSeconds"] = 1
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        self.node.kubectl("create", "-f", "-", stdin=json.dumps(pod))

        def fate():
            phase = self.node.get("pod", name)["status"]["phase"]
            reasons = {event["reason"] for event in self.node.items("event", f"involvedObject.name={name}")}
            if phase in ("Succeeded", "Failed"):
                return phase
            return "Stuck" if reasons & {"FailedScheduling", "FailedCreatePodSandBox", "Failed"} else None

        end = wait_for(f"the fate of {name}", fate)
        if end == "Stuck":
            self.node.delete_pod(name)
        if end != "Succeeded":
            return False
        found = json.loads(self.node.kubectl("logs", name))
        return found["cuda"] == ONE_LIBRARY and found["devices"] == {GPU_NODE: ALLOWED}


class Diagnosis:
    def __init__(self, report, exit_code):
        self.broken_step, self.exit_code = report["firstBrokenStep"], exit_code
        self.findings = [finding for step in report["steps"].values() for finding in step]

    def at(self, level):
        return [finding for finding in self.findings if finding["level"] == level]

    @property
    def codes(self):
        return [finding["code"] for finding in self.at("failure")]

    @property
    def says_ok(self):
        assert self.codes or not self.at("unchecked"), "a sound node is checked in full from this pod"
        assert self.exit_code == (1 if self.codes else 0)
        return not self.codes


def _with_linker_drop_ins(root, copy):
    """As every distribution's image has them. NVIDIA's hook names the driver's folders in one."""
    shutil.copytree(root, copy, symlinks=True)
    (copy / "etc/ld.so.conf").write_text("include /etc/ld.so.conf.d/*.conf\n")
    return copy


def _image_of_the_checkout(root):
    """It borrows the system and Python from the pod's mount of the host, since no image can be built here."""
    (root / "entry").mkdir(parents=True)
    program = root / "entry/gpuplug"
    program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m deviceplugin "$@"\n')
    program.chmod(0o755)
    borrowed = []
    for path in sorted(map(Path, {"/usr", "/bin", "/lib", "/lib64", TOP, sys.prefix, sys.base_prefix})):
        if not any(map(path.is_relative_to, borrowed)):
            borrowed.append(path)
            link = root / path.relative_to("/")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(f"/driver-root{path.resolve()}")
    return root
