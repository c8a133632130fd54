"""The shipped manifest on a real kubelet and containerd, with cgroup v2 and the systemd cgroup driver.

The control plane runs outside the guest, and already has the manifest. The pods' own heartbeats and the kernel's
cgroups, not the agent, say whether a GPU was free.
"""

import contextlib
import json
import os
import signal
import ssl
import urllib.error
import urllib.request
from pathlib import Path

from checks import run_checks, sh, status, wait

from deviceplugin.simulation.tree import MAJOR

API = "https://10.96.0.1"
PODS = "/api/v1/namespaces/default/pods"
DAEMON_SET = "/apis/apps/v1/namespaces/kube-system/daemonsets/gpuplug"
RESOURCE, GPUS = "nvidia.com/gpu", 4
WITNESS = Path("/run/witness")
CGROUPS = Path("/sys/fs/cgroup")
# A simulated node has no driver behind it, so an open that is let through ends in ENXIO.
ALLOWED = "No such device or address"
# Each line tells what came of opening the node of each GPU, given or not. As process 1, the shell ignores SIGTERM.
HEARTBEAT = """
for minor in 0 1 2 3; do mknod /dev/gpu$minor c $1 $minor; done
while :; do
    { for minor in 0 1 2 3; do true </dev/gpu$minor; done; } 2>/dev/shm/errors
    echo $(cat /dev/shm/errors) >>$0
    sleep 2
done
"""
MINORS = (2, 3, 0, 1)  # by index, on the simulated host
REPORT = """
journalctl --no-pager -o cat -n 25 -u kubelet; journalctl --no-pager -o cat -n 8 -u containerd
tail -n 15 /var/log/pods/*/*/*.log /run/witness/*; gpuplug status
"""

TLS = ssl.create_default_context(cafile="/etc/kubernetes/tls.crt")
TOKEN = Path("/etc/kubernetes/token").read_text().strip()


def call(method, path, body=None):
    """The API server's answer, or None if there is no such object."""
    content_type = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": content_type}
    request = urllib.request.Request(API + path, body and json.dumps(body).encode(), headers, method=method)
    try:
        with urllib.request.urlopen(request, context=TLS) as response:
            return json.load(response)
    except urllib.error.HTTPError as error:
        assert error.code == 404, f"{method} {path}: {error.read()}"
        return None


def node_status():
    return (call("GET", "/api/v1/nodes/node") or {}).get("status", {})


def wait_allocatable(count):
    wait(lambda: node_status()["allocatable"].get(RESOURCE) == str(count))


class Pod:
    def __init__(self, name, gpus):
        self.name, self.path = name, f"{PODS}/{name}"
        container = {
            "name": "main",
            "image": "localhost/busybox:1",
            "command": ["sh", "-c", HEARTBEAT, str(WITNESS / name), str(MAJOR)],
            "resources": {"limits": {RESOURCE: gpus}},
            "volumeMounts": [{"name": "witness", "mountPath": str(WITNESS)}],
        }
        spec = {
            "containers": [container],
            "volumes": [{"name": "witness", "hostPath": {"path": str(WITNESS)}}],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": False,
        }
        uid = call("POST", PODS, {"metadata": {"name": name}, "spec": spec})["metadata"]["uid"]
        # Only the systemd cgroup driver names it so.
        parent = CGROUPS / "kubepods.slice/kubepods-besteffort.slice"
        self.cgroup = parent / f"kubepods-besteffort-pod{uid.replace('-', '_')}.slice"
        wait(self.beats)

    def beats(self):
        path = WITNESS / self.name
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def gpus(self, after_beats=2):
        """Waits for new signs of life, and returns the indexes of the GPUs that the device cgroup lets it open."""
        before = len(self.beats())
        wait(lambda: len(self.beats()) >= before + after_beats)
        return [index for index, minor in enumerate(MINORS) if f"/dev/gpu{minor}: {ALLOWED}" in self.beats()[-1]]

    def pids(self):
        found = set()
        for path in self.cgroup.glob("cri-containerd-*.scope/cgroup.procs"):
            with contextlib.suppress(OSError):  # the container has ended
                found |= set(map(int, path.read_text().split()))
        return found

    def is_evicted(self):
        conditions = call("GET", self.path)["status"]["conditions"]
        return any(condition.get("reason") == "EvictionByEvictionAPI" for condition in conditions)

    def delete(self):
        call("DELETE", self.path)
        wait(lambda: not call("GET", self.path))

    @contextlib.contextmanager
    def frozen_shim(self):
        """Nobody can end the pod's processes inside the block."""
        oldest = min(self.pids())
        shim = int(Path(f"/proc/{oldest}/stat").read_text().rpartition(")")[2].split()[1])
        assert Path(f"/proc/{shim}/comm").read_text().startswith("containerd-shim")
        os.kill(shim, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(shim, signal.SIGCONT)


def hold_state():
    return next((hold["state"] for hold in status()["assignments"]), None)


def awaited_pids():
    blockers = (blocker for release in status()["releases"] for blocker in release["waitingFor"])
    return {pid for blocker in blockers if "of the ended pod" in blocker["message"] for pid in blocker["pids"]}


def agent_cgroup_namespaces():
    found = set()
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (folder / "cmdline").read_bytes().endswith(b"gpuplug\0agent\0"):
                found.add(os.readlink(folder / "ns/cgroup"))
    return found


def hand_over(name):
    """The pod's object is removed while its processes live on, so that only their cgroup ties them to the GPU."""
    pod = Pod(name, 1)
    (gpu,) = pod.gpus()
    wait(lambda: status()["gpus"][gpu]["pods"])
    with pod.frozen_shim():
        sh(f"gpuplug hold job --gpu {gpu} --memory 64Mi --no-wait")
        wait(pod.is_evicted)
        call("DELETE", f"{pod.path}?gracePeriodSeconds=0")
        wait(lambda: awaited_pids() & pod.pids())
        assert pod.gpus(after_beats=4) == [gpu]
        assert hold_state() == "waiting", status()
    wait(lambda: hold_state() == "bound")
    assert not pod.pids()
    limit = CGROUPS / "gpuplug.slice/gpuplug-alloc.slice/gpuplug-alloc-job.slice/memory.max"
    assert int(limit.read_text()) == 64 << 20
    wait_allocatable(GPUS - 1)

    sh("gpuplug release job")
    wait_allocatable(GPUS)
    wait(lambda: not limit.exists())


def the_node_registers():
    sh("""set -e
        modprobe --all overlay bridge veth virtio_pci virtio_net
        ip link add cni0 address 52:54:00:00:00:01 type bridge
        ip link set eth0 master cni0 up
        ip address add 10.96.0.15/16 dev cni0
        ip link set cni0 up
        systemctl start kubelet""")
    info = wait(node_status)["nodeInfo"]
    print(
        f"kubelet {info['kubeletVersion']}, {info['containerRuntimeVersion']}, {sh('runc --version').splitlines()[0]}"
    )


def the_shipped_pod_offers_the_gpus():
    wait_allocatable(GPUS)
    wait(lambda: status().get("gpus"))
    assert "devices.limits" in status()["capabilities"], status()


def a_hold_waits_for_the_processes_of_the_pod_that_it_evicts():
    hand_over("first")


def a_pod_gets_the_gpu_back_and_keeps_it_through_a_daemon_reload():
    pod = Pod("successor", GPUS)
    assert pod.gpus() == list(range(GPUS))
    sh("systemctl daemon-reload")
    assert pod.gpus() == list(range(GPUS))
    pod.delete()


def the_same_from_a_private_cgroup_namespace():
    """containerd leaves a privileged container in the host's namespace, and Docker does not."""
    hosts = os.readlink("/proc/1/ns/cgroup")
    agent = {"name": "agent", "securityContext": {"privileged": False, "capabilities": {"add": ["ALL"]}}}
    call("PATCH", DAEMON_SET, {"spec": {"template": {"spec": {"containers": [agent]}}}})
    wait(lambda: (namespaces := agent_cgroup_namespaces()) and hosts not in namespaces)
    wait(lambda: call("GET", DAEMON_SET)["status"]["numberReady"] and status().get("gpus"))
    hand_over("second")


CHECKS = (
    the_node_registers,
    the_shipped_pod_offers_the_gpus,
    a_hold_waits_for_the_processes_of_the_pod_that_it_evicts,
    a_pod_gets_the_gpu_back_and_keeps_it_through_a_daemon_reload,
    the_same_from_a_private_cgroup_namespace,
)

if __name__ == "__main__":
    run_checks(CHECKS, REPORT, needed=CHECKS)
