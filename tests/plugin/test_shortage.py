"""A plugin that cannot look does not conclude that the driver is gone."""

import errno
import os
import resource
import threading

import pytest

from deviceplugin.gpu import scanner
from deviceplugin.gpu.discovery import Discovery, NoGpuError
from deviceplugin.host.view import HostView
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.kubelet import wait_for


def test_the_gpus_stay_offered_while_descriptors_are_used_up(make_node):
    node = make_node("pcie")
    node.kubelet.start()
    plugin = node.start("serve", DEVICE_LIST_STRATEGY="cdi-cri")
    wait_for(lambda: "offering 4 x" in node.log("serve") and len(node.kubelet.plugin().healthy) == 4, "the GPUs")
    wait_for(lambda: any("inotify" in os.readlink(f) for f in os.scandir(f"/proc/{plugin.pid}/fd")), "its watches")
    before = resource.prlimit(plugin.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(plugin.pid, resource.RLIMIT_NOFILE, (3, before[1]))
    wait_for(lambda: "cannot look for GPUs" in node.log("serve"), "the warning")
    (node.cdi_dir / "unrelated").touch()
    wait_for(lambda: "Too many open files; nothing more" in node.log("serve"), "a reconcile")
    assert len(node.kubelet.plugin().healthy) == 4 and plugin.poll() is None
    assert "no GPU found" not in node.log("serve") and "not advertised" not in node.log("serve")


def no_library(path):
    raise OSError(f"{path}: cannot open shared object file")


def settings_for(root):
    return Settings(**dict.fromkeys(("host_root", "kernel_root", "container_driver_root", "run_dir"), str(root)))


def test_a_lasting_failure_to_look_becomes_the_scans_problem(tmp_path, monkeypatch, start_scanner):
    monkeypatch.setattr(scanner, "_KEEP_SCAN_SECONDS", 0)
    changed, real = threading.Event(), os.listdir
    running = start_scanner(Discovery(no_library), settings_for(tmp_path), changed.set)
    assert changed.wait(20) and running.latest.no_driver

    def failing(path):
        if str(path).startswith(str(tmp_path)):
            raise OSError(errno.EIO, "Input/output error")
        return real(path)

    monkeypatch.setattr(os, "listdir", failing)
    running.probe()
    wait_for(lambda: not running.latest.no_driver, "the failure")
    assert running.latest.problem.startswith("cannot look for GPUs") and "Input/output" in running.latest.problem


def test_a_closed_folder_is_named_where_no_driver_is_found(tmp_path, monkeypatch):
    real = os.lstat

    def closed(path, **options):
        if str(path) == f"{tmp_path}/usr":
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path, **options)

    monkeypatch.setattr(os, "lstat", closed)
    settings = settings_for(tmp_path)
    with pytest.raises(NoGpuError, match="usr cannot be examined: Permission denied") as caught:
        Discovery(no_library).scan(HostView(settings), settings)
    assert caught.value.cause != "absent"
