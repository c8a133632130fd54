"""What the runner gives every daemon, tried on each as a process."""

import json
import signal
import subprocess
import sys

import pytest

from deviceplugin.host.files import write_if_changed
from deviceplugin.simulation.kubelet import wait_for
from tests.daemon.test_telemetry import Endpoint
from tests.fabric.rig import FabricRig

RESTART = "the settings have changed; restarting in place"


@pytest.fixture
def rig():
    with FabricRig.temporary("t4", gpus=1) as rig:
        rig.kubelet.start()
        yield rig


@pytest.mark.parametrize("command", ["serve", "agent", "dra", "mps", "fabric"])
def test_probes_reload_and_stop(rig, command):
    """A daemon answers its probes, takes a changed config, outlasts a bad one and SIGHUP, and stops cleanly."""
    config, endpoint = rig.folder / "config.yaml", Endpoint()
    config.write_text("version: v1\n")
    variable = "GPUPLUG_MPS_METRICS_ADDRESS" if command == "mps" else "GPUPLUG_METRICS_ADDRESS"
    process = rig.start(command, CONFIG_FILE=str(config), **{variable: endpoint.address})

    def wait_until_ready():
        if command == "dra":
            rig.register()
        endpoint.wait_until_ready()

    wait_until_ready()
    assert (endpoint.get("/healthz"), endpoint.value("ready")) == ((200, "ok\n"), 1)

    loads = rig.log(command).count("settings: ")
    process.send_signal(signal.SIGHUP)
    wait_for(lambda: rig.log(command).count("settings: ") > loads, "the reload")

    config.write_text("version: [")
    wait_for(lambda: "keeping the last good config" in rig.log(command), "the refusal")
    assert endpoint.get("/readyz") == (200, "ok\n")
    assert RESTART not in rig.log(command)

    config.write_text("gpuplug: {logFormat: json}")
    wait_for(lambda: '"message": "settings: ' in rig.log(command), "the new config")
    if restarts := command not in ("serve", "mps"):
        wait_for(lambda: '"message": "settings: ' in rig.log(command).partition(RESTART)[2], "the restart")
    wait_until_ready()

    process.terminate()
    assert process.wait(20) == 0
    assert rig.log(command).count(RESTART) == restarts


def test_mps_leaves_the_plugins_address_alone(rig):
    """The two share a config file and variables, so `mps` must not listen where the plugin does."""
    plugin, mps = Endpoint(), Endpoint()
    rig.start("mps", **plugin.env, GPUPLUG_MPS_METRICS_ADDRESS=mps.address)
    mps.wait_until_ready()
    assert plugin.get("/healthz") == (None, "")


@pytest.mark.parametrize(
    ("command", "text", "reason"),
    [
        ("agent", "stateDir: /elsewhere", "restart every gpuplug process"),
        ("serve", "runDir: /elsewhere", "restart every gpuplug process"),
        ("dra", "consumableShares: unlimited", "ConsumableShares"),
    ],
)
def test_a_reload_refuses_what_would_end_a_daemon_or_part_it_from_the_others(rig, command, text, reason):
    """The daemon goes on with its last good settings, and says why."""
    config = rig.folder / "config.yaml"
    folders = {"stateDir": rig.env.pop("GPUPLUG_STATE_DIR"), "runDir": rig.env.pop("GPUPLUG_RUN_DIR")}
    config.write_text(json.dumps({"gpuplug": folders}))
    process = rig.start(command, CONFIG_FILE=str(config))
    wait_for(lambda: "settings: " in rig.log(command), "the start")
    key, value = text.replace("/elsewhere", str(rig.folder / "elsewhere")).split(": ")
    write_if_changed(config, json.dumps({"gpuplug": folders | {key: value}}).encode())
    wait_for(lambda: reason in rig.log(command).partition("keeping the last good config")[2], "the refusal")
    assert process.poll() is None
    assert RESTART not in rig.log(command)


STOPPED_WHILE_CLOSING = """
import os, signal
from deviceplugin.daemon.reconciler import Reconciler
from deviceplugin.daemon.reload import Reloader
from deviceplugin.daemon.runner import Runner
from deviceplugin.errors import DriverReplacedError
from deviceplugin.settings.table import Settings

class Daemon(Reconciler):
    metrics = None
    def reconcile(self):
        raise DriverReplacedError("a new driver")
    def close(self, *, stopping):
        os.kill(os.getpid(), signal.SIGTERM)

Runner(Reloader(Settings), lambda *_: Daemon(), "").run()
"""


def test_a_stop_signal_wins_over_a_re_exec():
    """Otherwise the new process would run on until the kubelet killed it."""
    done = subprocess.run([sys.executable, "-c", STOPPED_WHILE_CLOSING], capture_output=True, timeout=20, check=False)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_second_agent_is_ready_while_it_stands_by_and_takes_over(rig):
    """But one that cannot reach the API server is not, so that a broken update leaves the old pod alone."""
    old, endpoint, kubeconfig = rig.start("agent"), Endpoint(), rig.folder / "late.kubeconfig"
    wait_for(lambda: rig.status().gpus, "the first agent")
    write_if_changed(rig.folder / "configs/default", b"version: v1\n")  # which the old agent does not have
    env = {"GPUPLUG_METRICS_ADDRESS": endpoint.address, "CONFIG_FILE_SRCDIR": str(rig.folder / "configs")}
    new = rig.start("agent", "--stand-by", KUBECONFIG=str(kubeconfig), FALLBACK_STRATEGIES="named", **env)
    wait_for(lambda: "cannot take over: no way to the API server" in rig.log("agent"), "the reason")
    assert endpoint.get("/readyz")[0] == 503

    kubeconfig.symlink_to(rig.env["KUBECONFIG"])
    endpoint.wait_until_ready()
    assert "standing by, because another agent is running" in rig.log("agent")
    assert (rig.folder / "state/config-choice.json").exists()  # The new plugin may not start without it.

    old.kill()
    old.wait()
    assert json.loads(rig.cli("status", "-o", "json").stdout)["version"] == 1
    assert new.poll() is None and endpoint.get("/healthz") == (200, "ok\n")
