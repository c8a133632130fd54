import contextlib
import json
import os
import shutil
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pynvml
import pytest
from click.testing import CliRunner

from deviceplugin.cli import main
from deviceplugin.doctor import access
from deviceplugin.host import logs
from deviceplugin.kubelet.api import cri_pb2
from deviceplugin.kubelet.channel import address
from deviceplugin.settings.table import SETTINGS
from deviceplugin.simulation.faults import inject
from deviceplugin.simulation.kubelet import wait_for
from tests.support.agent import Rig

NVIDIA_DEFAULT = """
version = 2
[plugins."io.containerd.grpc.v1.cri".containerd]
default_runtime_name = "nvidia"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia.options]
BinaryName = "/usr/bin/nvidia-container-runtime"
"""
TOOLKIT_CONFIG = "/etc/nvidia-container-runtime/config.toml"
_TOOLKIT_PROGRAMS = ("nvidia-container-runtime", "nvidia-container-runtime-hook", "nvidia-container-cli")


class RunningRuntime:
    """Answers as containerd does over CRI. tests/e2e/test_doctor.py asks the real one."""

    def __init__(self, socket):
        self.version, self.pods = "", []
        self.load("2.1.4")
        replies = {
            "Version": lambda: cri_pb2.VersionResponse(runtime_version=self.version),
            "Status": lambda: cri_pb2.StatusResponse(info={"config": json.dumps(self.config)}),
            "ListPodSandbox": lambda: cri_pb2.ListPodSandboxResponse(items=self.pods),
        }
        methods = {
            name: grpc.unary_unary_rpc_method_handler(lambda *_, reply=reply: reply().SerializeToString())
            for name, reply in replies.items()
        }
        handler = grpc.method_handlers_generic_handler("runtime.v1.RuntimeService", methods)
        self._server = grpc.server(ThreadPoolExecutor(1), [handler])
        socket.parent.mkdir(parents=True, exist_ok=True)
        self._server.add_insecure_port(address(str(socket)))
        self._server.start()

    def load(self, version, *, cdi=True, default="runc", nvidia=None, annotations=None):
        """`nvidia` is the program of the handler of that name."""
        runtimes = {"runc": {"options": None}}
        if nvidia := nvidia or ("/usr/bin/nvidia-container-runtime" if default == "nvidia" else None):
            runtimes["nvidia"] = {"options": {"BinaryName": nvidia}, "ContainerAnnotations": annotations}
        self.version = version
        self.config = {"containerd": {"defaultRuntimeName": default, "runtimes": runtimes}}
        if cdi is not None:
            self.config |= {"enableCDI": cdi, "cdiSpecDirs": ["/etc/cdi", "/var/run/cdi"]}

    def stop(self):
        self._server.stop(None).wait()


class Result:
    def __init__(self, result):
        assert result.stdout, result.exception
        self.exit_code, self.json = result.exit_code, json.loads(result.stdout)

    def findings(self, *steps):
        return [f for step, found in self.json["steps"].items() if step in steps or not steps for f in found]

    def faults(self, *steps):
        """The warnings and failures, as 'level code'."""
        return {f"{f['level']} {f['code']}" for f in self.findings(*steps) if f["level"] in ("warning", "failure")}

    def text(self, step):
        return "\n".join(f"{f['level']}: {f['evidence']} -> {f['fix']}" for f in self.findings(step))


class Target:
    """What the doctor checks: a node, and the host's `/` with the runtime's config. The doctor runs in this process."""

    def __init__(self, node):
        self.node, self.root, self._runtime = node, node.folder, None
        (self.root / "var").mkdir(exist_ok=True)
        (self.root / "var/run").symlink_to("../run")

    def run_runtime(self, socket="/run/containerd/containerd.sock"):
        self._runtime = RunningRuntime(self.root / socket[1:])
        return self._runtime

    def close(self):
        if self._runtime:
            self._runtime.stop()

    def write(self, path, text=""):
        file = self.root / path[1:]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        return file

    def containerd(self, version, config=None, program="/usr/bin/containerd"):
        self.write(program, f"#!/bin/sh\necho containerd containerd.io v{version} 05044ec\n").chmod(0o755)
        if config is not None:
            self.write("/etc/containerd/config.toml", config)

    def toolkit(self, version="1.19.0", config="", folder="/usr/bin"):
        """NVIDIA's programs, and the driver's files where they look for them."""
        if not (self.root / "sbin/ldconfig").exists():
            for top in (path for path in self.node.host.root.iterdir() if path.name in ("usr", "etc", "dev")):
                shutil.copytree(top, self.root / top.name, symlinks=True, copy_function=os.link, dirs_exist_ok=True)
        for path in ("/sbin/ldconfig", *(f"{folder}/{name}" for name in _TOOLKIT_PROGRAMS)):
            self.write(path)
        (self.root / folder[1:] / "nvidia-ctk").unlink(missing_ok=True)
        self.write(f"{folder}/nvidia-ctk", f"#!/bin/sh\necho NVIDIA Container Toolkit CLI version {version}").chmod(
            0o755
        )
        self.write(TOOLKIT_CONFIG, config)

    def nvidia_runtime(self, toolkit="1.17.8"):
        self.containerd("1.7.27", NVIDIA_DEFAULT)
        self.toolkit(toolkit)

    def inject(self, name, *arguments):
        with self.node.host.changing() as machine:
            inject(machine, name, arguments)

    def serve(self, **env):
        self.node.kubelet.start()
        self.node.start("serve", DEVICE_LIST_STRATEGY="cdi-cri", **env)
        self.wait_for_report('"registered": true')
        wait_for(lambda: self.node.kubelet.plugin().healthy)

    def wait_for_report(self, words):
        folder = self.node.folder / "run/gpuplug/plugins"
        wait_for(lambda: any(words in json.dumps(json.loads(p.read_text())) for p in folder.glob("*.json")), words)

    def invoke(self, *arguments, **env):
        unset = {variable: None for setting in SETTINGS.values() for variable in setting.variables}
        env = unset | self.node.env | {"GPUPLUG_HOST_ROOT": str(self.root)} | env
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pynvml, "nvmlLib", None)
            patch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
            patch.setattr(logs, "configure", lambda *_: None)
            return CliRunner().invoke(main, ["doctor", *arguments], env=env, catch_exceptions=False)

    def doctor(self, **env):
        return Result(self.invoke("-o", "json", **env))


@pytest.fixture
def make_target(make_node):
    """A node on which nothing runs yet."""
    targets = []

    def make(host="t4"):
        targets.append(Target(make_node(host)))
        return targets[-1]

    yield make
    for target in targets:
        target.close()


@pytest.fixture
def target(make_target):
    return make_target()


@pytest.fixture(scope="module")
def working():
    """A sound node with a plugin and an agent, shared by a module: leave it as it was."""
    with Rig.temporary("t4") as node, contextlib.closing(Target(node)) as target:
        target.containerd("2.1.4", "version = 3")
        target.run_runtime()
        target.serve()
        node.start_agent(GPUPLUG_HOST_ROOT=str(target.root))
        node.follows_ledger()
        yield target


@pytest.fixture
def denied(working):
    """The shared node's API server denies the (verb, resource) pairs put into this set."""
    yield working.node.kubelet.api.denied
    working.node.kubelet.api.denied.clear()


@pytest.fixture
def close(monkeypatch):
    """Closes a path and all below it to the doctor, as file modes would not if the tests run as root."""
    closed = []

    def stat(path):
        if any(parent in closed for parent in Path(path).parents):
            raise PermissionError(13, "Permission denied", str(path))
        return os.stat(path)

    def may_access(path, mode, **_):
        return Path(path) not in closed

    monkeypatch.setattr(access, "os", types.SimpleNamespace(stat=stat, access=may_access))
    return lambda path: closed.append(Path(path))
