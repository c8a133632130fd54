"""`gpuplug serve` as a process."""

import json
import signal

import pytest

from deviceplugin.simulation.faults import inject
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.state.reports import live_reports
from tests.support.agent import settings_in


def fault(node, name, *arguments):
    with node.host.changing() as machine:
        inject(machine, name, arguments)


def logged(node, text):
    wait_for(lambda: text in node.log("serve"), f"{text!r} in the log")


def uuids(node, *positions):
    return [node.host.state.read().gpus[position].uuid for position in positions]


def offers(node, *positions):
    wait_for(lambda: node.kubelet.plugin().healthy == uuids(node, *positions), f"the GPUs {positions}")


def save(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


@pytest.fixture
def node(make_node):
    node = make_node("pcie")
    node.kubelet.start()
    return node


def test_recoveries(make_node):
    """The plugin serves again after a late kubelet, a kubelet restart, a deleted socket and a dropped stream."""
    node = make_node("pcie")
    kubelet = node.kubelet
    node.start("serve")
    logged(node, f"waiting for the kubelet: {kubelet.socket}")

    def restart():
        kubelet.stop()
        kubelet.start()

    def delete_socket():
        (kubelet.folder / kubelet.plugin().request.endpoint).unlink()

    def drop_stream():
        kubelet.plugin().close()

    names = []
    for cause in (kubelet.start, restart, delete_socket, drop_stream):
        count = kubelet.registrations
        cause()
        wait_for(lambda count=count: kubelet.registrations > count, "a new registration")
        offers(node, 0, 1, 2, 3)
        assert kubelet.plugin().allocate(uuids(node, 0)).envs
        names.append(kubelet.plugin().request.endpoint)
    assert len(set(names)) == 4
    assert [path.name for path in kubelet.folder.glob("gpuplug-*")] == names[-1:]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_stop_while_a_gpu_hangs(node, number):
    """While NVML hangs, Allocate answers, and a signal removes the socket and exits 0."""
    process = node.start("serve")
    plugin = node.kubelet.plugin()
    fault(node, "hang", "0")
    process.send_signal(signal.SIGHUP)  # starts a scan now
    wait_for(lambda: node.log("serve").count("settings:") == 2, "the reload")
    assert plugin.allocate(uuids(node, 1)).envs
    process.send_signal(number)
    assert process.wait(20) == 0
    assert list(node.kubelet.folder.glob("*.sock")) == [node.kubelet.socket]
    assert "Traceback" not in node.log("serve")


def test_reload(node):
    """A changed file applies without a new registration, a bad one changes nothing, and SIGHUP reads it again."""
    config = node.folder / "config.yaml"
    save(config, "gpuplug: {excludeDevices: [0]}\nrenameByDefault: true")
    process = node.start("serve", f"--config-file={config}")
    offers(node, 1, 2, 3)
    assert "belongs at sharing.timeSlicing.renameByDefault" in node.log("serve")
    save(config, "gpuplug: {excludeDevices: [1]}")
    offers(node, 0, 2, 3)
    save(config, "gpuplug: {excludeDevices: [first]}")
    logged(node, "keeping the last good config: exclude-devices")
    fault(node, "lose", "3")
    offers(node, 0, 2)
    config.write_text("")  # as an editor leaves it for a moment, so only the signal applies it
    process.send_signal(signal.SIGHUP)
    offers(node, 0, 1, 2)
    assert node.kubelet.registrations == 1


def test_exclusion_when_indexes_shift(node):
    """The GPU that an index excluded stays excluded when another drops out, which is listed as unhealthy."""
    node.start("serve", "--exclude-devices=1,9")
    offers(node, 0, 2, 3)
    fault(node, "remove", "0")
    offers(node, 2, 3)
    assert [device.ID for device in node.kubelet.plugin().devices] == uuids(node, 0, 2, 3)
    logged(node, "no GPU is 9")
    logged(node, "1 still means")
    (excluded,) = uuids(node, 1)
    fault(node, "remove", "1")
    wait_for(lambda: excluded in live_reports(settings_in(node.folder))[0].missing, "the plugin's scan")
    assert "is forgotten" in node.run("health", "clear", excluded).stdout
    logged(node, f"1 means {excluded}, which is no longer here")


def test_fail_on_init_error(node):
    """By default a missing driver exits 1 with the remedy, and nothing registers."""
    fault(node, "unload")
    result = node.run("serve")
    assert (result.returncode, node.kubelet.registrations) == (1, 0)
    assert "modprobe nvidia" in result.stderr


def test_late_driver_and_upgrade(node):
    """Told to keep looking, the plugin serves when the driver arrives, and again once an upgrade is complete."""
    fault(node, "unload")
    process = node.start("serve", "--fail-on-init-error=false", "--device-list-strategy=cdi-cri")
    logged(node, "no GPU found")
    assert node.kubelet.registrations == 0
    fault(node, "load")
    offers(node, 0, 1, 2, 3)
    fault(node, "upgrade", "580.20")
    logged(node, "the library is 580.20 and the kernel module 570.124.06")
    wait_for(lambda: not node.kubelet.connections["nvidia.com/gpu"].healthy, "the GPUs to be withdrawn")
    fault(node, "load")
    offers(node, 0, 1, 2, 3)
    spec = (node.cdi_dir / "k8s.device-plugin.nvidia.com-gpu.json").read_text()
    assert ("libcuda.so.580.20" in spec, "570.124.06" in spec, process.poll()) == (True, False, None)


def test_required_imex_channel(node):
    """A required IMEX channel that is missing exits 1 and names its node."""
    result = node.run("serve", "--imex-channel-ids=0", "--imex-required")
    assert (result.returncode, "/dev/nvidia-caps-imex-channels/channel0" in result.stderr) == (1, True)


@pytest.mark.parametrize("host", ["t4", "orin"])
def test_cdi_names_resolve(make_node, host):
    """Every CDI name in an answer is defined in a spec by the time the GPU is listed."""
    node = make_node(host)
    with node.host.changing() as machine:
        machine.extra_nodes = ["/dev/gdrdrv", "/dev/nvidia-caps-imex-channels/channel0"]
    node.kubelet.start()
    node.start("serve", "--device-list-strategy=cdi-cri", "--gdrcopy-enabled", "--imex-channel-ids=0")
    plugin = node.kubelet.plugin()
    specs = [json.loads(path.read_text()) for path in node.cdi_dir.glob("*.json")]
    defined = {f"{spec['kind']}={device['name']}" for spec in specs for device in spec["devices"]}
    names = {device.name for device in plugin.allocate(plugin.healthy).cdi_devices}
    assert len(names) == 3
    assert names <= defined


@pytest.mark.parametrize(("host", "shown"), [("a100", "/dev/nvidia0"), ("orin", "/dev/nvgpu/igpu0/ctrl")])
def test_demo(make_node, host, shown):
    """The demo plays discovery, registration, an allocation with its CDI edits, a recovery, and a hold that expires."""
    result = make_node("wsl").run("demo", "--simulate", host)
    assert result.returncode == 0, result.stderr
    parts = "Discovery", "registered nvidia.com/gpu", "NVIDIA_VISIBLE_DEVICES=", shown, "libcuda.so.1", "again"
    for part in (*parts, " 85% ", "HoldExpired"):
        assert part in result.stdout


def test_status_without_an_agent_shows_what_the_plugin_knows(make_node):
    """It still exits 1, since owners and pods are unknown."""
    node = make_node("t4")
    node.kubelet.start()
    node.start("serve")
    done = wait_for(lambda: (done := node.run("status")).stdout and done, "the plugin's report")
    assert (done.returncode, done.stdout) == (1, "nvidia.com/gpu: 1 healthy, 0 unhealthy\n")
    assert "no agent is running" in done.stderr


@pytest.mark.parametrize("fault", ["no CDI folder", "no driver"])
def test_a_broken_update_leaves_the_gpus_to_the_old_plugin(node, fault):
    """The new one is not ready and does not register, although a node without a driver is otherwise ready."""
    (empty := node.folder / "empty").mkdir()
    broken = {
        "no CDI folder": {"DEVICE_LIST_STRATEGY": "cdi-cri", "GPUPLUG_CDI_DIR": str(node.folder / "serve.log/cdi")},
        "no driver": {"GPUPLUG_SIMULATE": "empty", "GPUPLUG_SIMULATE_ROOT": str(empty), "FAIL_ON_INIT_ERROR": "false"},
    }
    node.start("serve")
    wait_for(lambda: [report.not_ready for report in live_reports(settings_in(node.folder))] == [None], "the old one")
    node.start("serve", **broken[fault])

    wait_for(lambda: len(live_reports(settings_in(node.folder))) == 2, "the new one's report")

    (new,) = (report for report in live_reports(settings_in(node.folder)) if report.not_ready)
    assert (new.resources, node.kubelet.registrations) == ((), 1)
    offers(node, 0, 1, 2, 3)
