"""A node with NVIDIA's real user-space driver and no toolkit. Only the GPU and its kernel module are simulated."""

import json
import platform
import shlex
import sys
from pathlib import Path

import pytest

from tests.e2e.cluster import HERE, installed, wait_for

IS_X86 = platform.machine() == "x86_64"
x86_only = pytest.mark.skipif(not IS_X86, reason="the driver's files are for x86-64")

VERSIONS = ("550", "535", "470")
LIBRARIES = "usr/lib/x86_64-linux-gnu"
TOP = HERE.parents[1]
HARDWARE = "/var/lib/gpuplug/hardware"  # every container of gpuplug's pod has this folder
GPU = "GPU-92276658-1e27-41c0-8a6a-63ec24ede6a4"
UVM_MAJOR, CAPS_MAJOR = 508, 509


def driver_root(version):
    return installed(f"driver-{version}", "install-driver.sh", version, last="installed") / "root"


def software():
    return installed("software", "install-software.sh", last="installed")


def library(version, name):
    """The file behind one of the driver's libraries, such as libcuda.so.1."""
    (link,) = (driver_root(version) / LIBRARIES).glob(f"nvidia/*/{name}")
    return link.resolve()


def full_version(version):
    return library(version, "libcuda.so.1").name.removeprefix("libcuda.so.")


def kernel_files():
    """What nvidia-modprobe reads of loaded modules. With these it loads nothing, and only makes nodes."""
    devices = f"Character devices:\n195 nvidia-frontend\n{UVM_MAJOR} nvidia-uvm\n{CAPS_MAJOR} nvidia-caps\n\n"
    return {
        "proc/devices": f"{devices}Block devices:\n",
        "proc/modules": "nvidia_uvm 1 0 - Live 0x0\nnvidia 1 1 nvidia_uvm, Live 0x0\n",
        "sys/module/nvidia/initstate": "live\n",
        "sys/module/nvidia_uvm/initstate": "live\n",
    }


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


class DriverHost:
    def __init__(self, node, folder, version="550"):
        self.node, self.folder, self.version = node, folder, full_version(version)
        self._driver, self._deployed = driver_root(version), False
        card = {"uuid": GPU, "name": "Tesla T4", "memoryMib": 15360, "minor": 0, "pci": "0000:00:04.0"}
        (folder / "gpu.json").write_text(json.dumps({"description": "A T4", "driver": self.version, "gpus": [card]}))
        node.gpuplug("simulate", "create", "--simulate", folder / "gpu.json", "--simulate-root", HARDWARE)
        write_files(folder, kernel_files())
        node.run("mount", "--bind", folder / "proc/devices", "/proc/devices")
        node.run("mount", "--bind", folder / "sys/module", "/sys/module")
        load_checkout(folder / "image", [sys.executable, str(HERE / "hardware.py"), HARDWARE], node)

    def install_packages(self):
        """As apt would, with Debian's alternatives."""
        self.node.run("cp", "-a", self._driver / "usr", self._driver / "etc", "/")

    def mount_driver(self, path):
        self.node.run("mkdir", "-p", path)
        self.node.run("mount", "--bind", self._driver, path)

    def nodes(self):
        return set(self.node.sh("find /dev -name 'nvidia*' -type c").split())

    def deploy(self, manifest):
        """On a host that has just booted, where nothing has made a device node."""
        self.node.sh("rm -rf /dev/nvidia* /dev/char /run/cdi/*; mkdir /dev/char")
        self._deployed = True
        self.node.kubectl("apply", "-f", "-", stdin=manifest)
        self.node.kubectl("-n", "kube-system", "rollout", "status", "daemonset", "--timeout=100s")

    def undeploy(self):
        self.node.kubectl("delete", "pods", "--all")
        if self._deployed:
            self._deployed = False
            self.stop_pod()
            self.node.wait_allocatable(0)

    def stop_pod(self):
        """The rest of the manifest stays, since kubectl would take ten seconds to see it all go."""
        self.node.kubectl("-n", "kube-system", "delete", "daemonsets", "--all", "--cascade=foreground")

    def pod(self):
        def find():
            return json.loads(self.node.kubectl("-n", "kube-system", "get", "pods", "-o", "json"))["items"]

        (pod,) = wait_for("gpuplug's pod", find)
        return pod

    def exec(self, container, *command, **options):
        name = self.pod()["metadata"]["name"]
        return self.node.kubectl("-n", "kube-system", "exec", name, "-c", container, "--", *command, **options)

    def log(self, container="plugin"):
        return self.node.kubectl("-n", "kube-system", "logs", self.pod()["metadata"]["name"], "-c", container)

    def report(self):
        logs = ("logs", "--selector=app.kubernetes.io/name=gpuplug", "--all-containers", "--prefix", "--tail=40")
        events = self.node.kubectl("-n", "kube-system", "get", "events", check=False)
        return "\n".join([self.node.kubectl("-n", "kube-system", *logs, check=False), events, self.node.report()])


def load_checkout(root, command, *nodes):
    """Makes the image gpuplug:local, in which `gpuplug` is that command.

    It borrows the system and Python from the pod's mount of the host, since no image can be built here.
    """
    (root / "entry").mkdir(parents=True)
    program = root / "entry/gpuplug"
    program.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    program.chmod(0o755)
    borrowed = []
    for path in sorted(map(Path, {"/usr", "/bin", "/sbin", "/lib", "/lib64", TOP, sys.prefix, sys.base_prefix})):
        if not any(map(path.is_relative_to, borrowed)):
            borrowed.append(path)
            link = root / path.relative_to("/")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(f"/host{path.resolve()}")
    for node in nodes:
        node.load_image(root, "gpuplug:local", ["PATH=/entry:/usr/bin"])
