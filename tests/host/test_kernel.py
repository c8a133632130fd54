"""A host that has run out of something, or whose names are any bytes."""

import errno
import os
import subprocess
import sys
import threading

import pytest

from deviceplugin.daemon import folder_watch
from deviceplugin.errors import GpuplugError
from deviceplugin.host.process_table import read_processes
from deviceplugin.host.processes import wait_until_unused
from deviceplugin.simulation.proc import SimulatedProc

STARVED = """
import threading
from deviceplugin.daemon.process import prepare_process
def starve():
    raise OSError(24, "Too many open files")
prepare_process()
threading.Thread(target=starve, name="scanner").start()
threading.Event().wait(20)
"""


def test_a_folder_is_polled_when_inotify_is_used_up(tmp_path, monkeypatch, caplog):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "inotify watch limit reached")

    monkeypatch.setattr("inotify_simple.INotify.add_watch", refuse)
    monkeypatch.setattr(folder_watch, "_POLL_SECONDS", 0.01)
    changed = threading.Event()
    watch = folder_watch.FolderWatch(changed.set)
    watch.follow([tmp_path])
    for text in ("made", "saved in place"):
        changed.clear()
        (tmp_path / "hold.yaml").write_text(text)
        assert changed.wait(20)
    watch.follow([])
    assert "inotify watch limit" in caplog.text


def test_a_process_ends_with_any_of_its_threads():
    done = subprocess.run([sys.executable, "-c", STARVED], capture_output=True, text=True, timeout=60, check=False)
    assert done.returncode == 1
    assert "the thread scanner has failed" in done.stderr and "Too many open files" in done.stderr


def test_a_process_name_of_any_bytes_is_harmless(tmp_path):
    pid = SimulatedProc(tmp_path).spawn("a) Z (")
    (tmp_path / f"{pid}/comm").write_bytes(b"\xff\x1b[2J\nx\n")
    (tmp_path / f"{pid}/cgroup").write_bytes(b"0::/kubepods/pod12345678-ab/\xfe\n")
    (tmp_path / f"{pid}/fd/3").symlink_to(os.fsdecode(b"/tmp/\xfd"))
    (tmp_path / f"{pid}/fd/4").symlink_to("/dev/nvidia0")
    (process,) = read_processes(str(tmp_path))
    assert (process.command, process.pod_uid) == ("\ufffd?[2J?x", "12345678-ab")
    with pytest.raises(GpuplugError) as raised:
        wait_until_unused(str(tmp_path), "/dev/nvidia0", -1)
    assert f"{pid} ({process.command})" in str(raised.value)


def test_a_node_that_was_made_again_still_counts_as_open(tmp_path):
    pid = SimulatedProc(tmp_path).spawn("exporter")
    (tmp_path / f"{pid}/fd/3").symlink_to("/dev/nvidia0 (deleted)")
    with pytest.raises(GpuplugError, match="exporter"):
        wait_until_unused(str(tmp_path), "/dev/nvidia0", -1)


def test_a_folder_that_appears_while_its_parent_is_being_watched_is_not_missed(tmp_path, monkeypatch):
    folder, nearest, changed = tmp_path / "a/b", folder_watch._nearest_existing, threading.Event()

    def look_and_fall_behind(path):
        found = nearest(path)
        if path == str(folder):
            folder.mkdir(parents=True, exist_ok=True)
        return found

    monkeypatch.setattr(folder_watch, "_nearest_existing", look_and_fall_behind)
    watch = folder_watch.FolderWatch(changed.set)
    watch.follow([folder])
    (folder / "hold.yaml").touch()
    assert changed.wait(10)
    watch.follow([])


def test_a_folder_that_is_made_again_with_its_old_inode_is_watched_again(tmp_path, monkeypatch):
    folder, changed = tmp_path / "folder", threading.Event()
    folder.mkdir()
    monkeypatch.setattr(folder_watch, "_nearest_existing", lambda path: (path, 1))
    watch = folder_watch.FolderWatch(changed.set)
    watch.follow([folder])
    folder.rmdir()
    assert changed.wait(10)
    folder.mkdir()
    watch.follow([folder])
    changed.clear()
    (folder / "hold.yaml").touch()
    assert changed.wait(10)
    watch.follow([])
