"""What cannot be examined is never taken for absent."""

import contextlib
import errno
import multiprocessing
import os
import resource
from concurrent.futures import ProcessPoolExecutor

import pytest

from csvdiscovery import Root, discover
from deviceplugin.agent.assignments import read_desired_state
from deviceplugin.gpu import pci
from deviceplugin.host.view import HostView
from deviceplugin.model.evidence import Unknown
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.tree import Regular, Symlink, lay_out
from deviceplugin.state.ledger_client import live_offers
from deviceplugin.state.paths import Paths
from tests.support.agent import settings_in

ADDRESS = "0000:01:00.0"
QUESTIONS = {
    "a folder": lambda view: view.driver.glob("/usr/lib64/libcuda*"),
    "a file": lambda view: view.driver.read("/usr/lib64/libcuda.so.1"),
    "the lists": lambda view: discover(view.driver, "/lists").found,
    "a value in sysfs": lambda view: view.kernel_text(f"{pci.DEVICES}/{ADDRESS}/vendor"),
    "the bus": pci.gpus_on_bus,
}


@pytest.fixture
def view(tmp_path):
    device = f"{pci.DEVICES}/{ADDRESS}"
    files = {"/usr/lib64/libcuda.so.1": b"x", "/lists/l4t.csv": b"lib, /usr/lib64/libcuda.so.1"}
    files |= {f"{device}/vendor": b"0x10de", f"{device}/class": b"0x030200"}
    lay_out(tmp_path, {path: Regular(data) for path, data in files.items()} | {f"{device}/driver": Symlink("vfio-pci")})
    return view_of(str(tmp_path))


def view_of(folder):
    return HostView(Settings(host_root=folder, kernel_root=folder, container_driver_root=folder, driver_root="/"))


@contextlib.contextmanager
def no_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@contextlib.contextmanager
def failing(call, number, ending):
    real = getattr(os, call)

    def fail(path, **options):
        if str(path).endswith(ending):
            raise OSError(number, os.strerror(number), str(path))
        return real(path, **options)

    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(os, call, fail)
        yield


def ask_without_descriptors_and_again(folder):
    for name, question in QUESTIONS.items():
        view = view_of(folder)
        with pytest.raises(OSError, match="cannot be examined: Too many open files"), no_descriptors():
            question(view)
            raise AssertionError(f"{name} has an answer")
        assert question(view), name


@pytest.mark.usefixtures("view")
def test_without_descriptors_there_is_no_answer_and_none_is_remembered(tmp_path):
    """In a process of its own, because the limit would also break the threads that other tests have left."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(ask_without_descriptors_and_again, str(tmp_path)).result()


@pytest.mark.parametrize("number", [errno.EIO, errno.ENOMEM])
def test_a_failing_disk_hides_no_library(view, number):
    with pytest.raises(OSError, match=os.strerror(number)), failing("lstat", number, "libcuda.so.1"):
        view.driver.is_file("/usr/lib64/libcuda.so.1")
    assert view.driver.is_file("/usr/lib64/libcuda.so.1")


@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES])
def test_a_gpu_whose_driver_cannot_be_read_is_not_unbound(view, number):
    with pytest.raises(OSError, match=os.strerror(number)), failing("readlink", number, "driver"):
        pci.driver_of(view, ADDRESS)


def test_a_root_that_cannot_be_checked_counts_as_changed(tmp_path):
    root = Root(tmp_path)
    with failing("lstat", errno.EIO, "/"):
        assert root.changed()


def test_a_search_goes_past_a_closed_folder_and_names_it(view, tmp_path):
    assert view.denied() is None
    with failing("listdir", errno.EACCES, "lib64"):
        assert view.driver.glob("/*/l*") == ["/lists/l4t.csv", "/usr/lib64"]
        assert view.driver.glob("/usr/lib64/*") == []
    assert f"{tmp_path}/usr/lib64 cannot be examined: Permission denied" in view.denied()


def test_assignments_in_a_closed_folder_are_not_missing(tmp_path):
    paths = Paths(settings_in(tmp_path))
    with failing("lstat", errno.EACCES, "assignments.yaml"), failing("stat", errno.EACCES, "assignments.yaml"):
        assert "Permission denied" in read_desired_state(paths).unreadable[str(paths.assignments)]


def test_offers_that_cannot_be_listed_are_unknown(tmp_path):
    """No offer would mean that no plugin has to acknowledge a move."""
    paths = Paths(settings_in(tmp_path))
    paths.offers.mkdir(parents=True)
    with failing("listdir", errno.EACCES, "offers"), failing("scandir", errno.EACCES, "offers"):
        assert isinstance(live_offers(paths), Unknown)
