"""NVIDIA's real MPS control daemon, which keeps limits without a GPU, and the simulation's stand-in beside it."""

import contextlib
import tempfile
from pathlib import Path

import pytest

from deviceplugin.errors import GpuplugError
from deviceplugin.gpu.programs import run_program
from deviceplugin.host.view import HostView
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.mps_daemon import Daemon
from deviceplugin.simulation.host import SimulatedHost
from tests.e2e.cluster import wait_for
from tests.e2e.driver import driver_root, x86_only

pytestmark = x86_only

THREADS, MEMORY = "default_active_thread_percentage", "default_device_pinned_mem_limit"


class Control:
    """A daemon for the first two GPUs of a simulated host, run from a driver root."""

    def __init__(self, root, folder, gpus):
        self.gpus, self.folder = gpus, folder
        self._view = HostView(Settings(driver_root=str(root), container_driver_root=str(root)))
        self.daemon = Daemon(self._view, str(folder / "run"), str(folder / "mps/gpu"), *gpus)

    def start(self):
        self.daemon.start()
        wait_for("the daemon", self.daemon.is_running)
        return self

    def say(self, command):
        env = {"CUDA_MPS_PIPE_DIRECTORY": str(self.daemon.pipe)}
        return run_program(self._view, str(self.folder / "run"), ["nvidia-cuda-mps-control"], env, f"{command}\n")


@pytest.fixture
def make_control(tmp_path):
    """For a driver's version, or for None, which is the stand-in."""
    host = SimulatedHost("pcie", tmp_path / "host")
    with contextlib.ExitStack() as stack:

        def make(version):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # short, as a socket's path has to be
            gpus = [card.uuid for card in host.state.read().gpus[:2]]
            control = Control(driver_root(version) if version else host.root, folder, gpus)
            stack.callback(control.daemon.stop)
            return control

        yield make


@pytest.fixture(params=["550", "535"])
def real(request, make_control):
    return make_control(request.param)


@pytest.mark.parametrize(
    ("replicas", "mebibytes", "threads", "memory"), [(3, 46068, "33.0", "14G"), (48, 15360, "2.0", "320M")]
)
def test_a_replicas_limits_apply(real, replicas, mebibytes, threads, memory):
    real.start().daemon.limit(replicas, mebibytes << 20)
    assert (real.say(f"get_{THREADS}"), real.say(f"get_{MEMORY} 0")) == (threads, memory)


def test_a_claims_limits_by_uuid_apply_to_each_gpu(real):
    limits = [f"set_{MEMORY} {gpu} {size}M" for gpu, size in zip(real.gpus, (1024, 2048), strict=True)]
    real.start().daemon.apply([*limits, f"set_{THREADS} 0"])
    assert [real.say(f"get_{MEMORY} {ordinal}") for ordinal in (0, 1)] == ["1G", "2G"]
    assert real.say(f"get_{THREADS}") == "100.0"


@pytest.mark.parametrize("command", [f"set_{THREADS} 101", f"set_{MEMORY} 99 512M"])
def test_a_limit_that_is_dropped_is_an_error(real, command):
    with pytest.raises(GpuplugError, match="does not apply"):
        real.start().daemon.apply([command])


def test_the_server_starts_although_debian_keeps_it_elsewhere(real):
    """It gets as far as asking for a GPU."""
    real.start().say("start_server -uid 0")
    log = real.folder / "mps/gpu/log/server.log"
    wait_for("the server", lambda: log.exists() and "no CUDA-capable device" in log.read_text())


def test_stop_and_start_again(real):
    real.start().daemon.limit(4, None)
    real.daemon.stop()
    assert not real.daemon.is_running()
    assert real.start().say(f"get_{THREADS}") == "100.0"


def test_multi_user_is_refused_with_the_reason(real):
    with pytest.raises(GpuplugError, match="have no multiUser"):
        real.daemon.start(multi_user=True)
    assert not real.daemon.is_running()


def test_the_stand_in_answers_as_the_real_daemon(real, make_control):
    threads = [f"set_{THREADS} {value}" for value in (50, 0, 101, 1, 100)]
    sizes = ("0 512M", "0 15356M", "1 1024M", "7 2048M", "99 2048M", f"{real.gpus[1]} 4096M")
    readings = [f"get_{THREADS}", *(f"get_{MEMORY} {ordinal}" for ordinal in (0, 1, 7, 99))]
    script = [*readings, "nonsense"]
    for change in (*threads, *(f"set_{MEMORY} {size}" for size in sizes)):
        script += [change, *readings]

    def transcript(control):
        control.start()
        return [(command, control.say(command)) for command in script]

    assert transcript(make_control(None)) == transcript(real)
