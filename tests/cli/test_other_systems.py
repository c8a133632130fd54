"""`kubectl gpuplug` on a laptop, which may have nothing of Linux."""

import configparser
import os
import subprocess
import sys
from pathlib import Path

import msgspec

from deviceplugin.model.gpu_node import AgentInfo, node_status
from deviceplugin.model.status import SHARED_HOLDS, GpuStatus, Status
from deviceplugin.simulation.apiserver import Store
from tests.support.apiserver import ApiServer

CHECKOUT = Path(__file__).resolve().parents[2]

# It runs each of its arguments as a command line, in one process, through the function that setup.cfg names.
WRAPPER = """
import os, signal, socket, subprocess, sys
import click, httpx2, lightkube  # They choose by the real system.

for name in ("fcntl", "pwd", "grp", "resource", "termios", "pynvml", "grpc", "inotify_simple"):
    sys.modules[name] = None
for module, names in (
    (signal, "SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGCHLD SIGKILL SIGPIPE"),
    (socket, "TCP_KEEPIDLE TCP_KEEPINTVL TCP_KEEPCNT AF_UNIX"),
    (os, "geteuid getuid statvfs chown fchown fchmod fork uname O_NONBLOCK O_DIRECTORY O_NOFOLLOW O_PATH"),
):
    for name in names.split():
        delattr(module, name)
sys.platform = "other"
sys.addaudithook(lambda event, about: event == "open" and str(about[0]).startswith("/proc") and os.abort())

import {module} as cli
for line in sys.argv[1:]:
    program, *sys.argv[1:] = line.split()
    try:
        cli.{function}() if program == "kubectl-gpuplug" else cli.main()
    except SystemExit as end:
        print(f"exit {{end.code}}", end="\\0", flush=True)
"""
EXPECTED = {
    "kubectl-gpuplug --help": ("Usage: kubectl gpuplug [OPTIONS]", 0),
    "kubectl-gpuplug drain --help": ("Usage: kubectl gpuplug drain", 0),
    "gpuplug --help": ("uncordon", 0),
    "gpuplug serve": ("serve needs Linux", 2),
    "kubectl-gpuplug reset --help": ("Usage: kubectl gpuplug reset", 0),
    "gpuplug reset 0": ("use --node NAME", 1),
    "gpuplug hold x --gpu 0": ("use --node NAME", 1),
    "gpuplug doctor": ("--node", 1),
    "gpuplug support-bundle": ("--node", 1),
    "kubectl-gpuplug doctor": ("no node is named; add --node", 2),
    "gpuplug status": ("--node", 1),
    "kubectl-gpuplug hold x --node node --gpu GPU-0 --timeout 0.01": ("The request is taken back", 1),
    "kubectl-gpuplug cordon --node node --gpu GPU-0 --timeout 0.01": ("The cordon stays requested", 1),
    "kubectl-gpuplug uncordon --node node --gpu GPU-0": ("is uncordoned", 0),
    "kubectl-gpuplug release x --node node": ("there is no hold x", 1),
    "kubectl-gpuplug status --all-nodes": ("1 GPU", 0),
    "gpuplug top": ("--node", 1),
    "kubectl-gpuplug top --all-nodes": ("is gone", 1),
    "kubectl-gpuplug events --node node": ("no recent events", 0),
    "kubectl-gpuplug doctor --node node": ("is gone", 1),
    "kubectl-gpuplug support-bundle --node node": ("is gone", 1),
}


def test_the_remote_commands_need_nothing_of_linux(tmp_path):
    setup = configparser.ConfigParser()
    setup.read(CHECKOUT / "setup.cfg")
    scripts = dict(line.split(" = ") for line in setup["options.entry_points"]["console_scripts"].split("\n") if line)
    module, function = scripts["kubectl-gpuplug"].split(":")
    gpu = GpuStatus(id="GPU-0", index="0", name="T4", fault=None, owners={}, holds=(), pods=(), processes=())
    status = node_status(Status(version=1, gpus=(gpu,), capabilities=(SHARED_HOLDS,)), AgentInfo())
    api = ApiServer(tmp_path / "kubeconfig")
    api.objects["gpunodes"].put({"metadata": {"name": "node"}, "status": msgspec.to_builtins(status)}, create=True)
    api.objects["namespaces/default/events"] = Store()
    api.start()
    try:
        command = [sys.executable, "-c", WRAPPER.format(module=module, function=function), *EXPECTED]
        env = os.environ | {"KUBECONFIG": str(api.kubeconfig), "PYTHONUNBUFFERED": "1"}
        done = subprocess.run(
            command, cwd=CHECKOUT, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
        )
    finally:
        api.stop()
    assert done.returncode == 0, done.stdout
    for (line, (text, code)), output in zip(EXPECTED.items(), done.stdout.split("\0")[:-1], strict=True):
        assert text in output and output.endswith(f"exit {code}"), f"{line}\n{output}"
