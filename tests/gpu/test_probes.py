"""What NVML says of health and topology."""

import queue
import threading

import pytest

from deviceplugin.errors import GpuplugError
from deviceplugin.gpu import nvml, queries
from deviceplugin.gpu.discovery import Discovery, NoGpuError
from deviceplugin.gpu.gate import NvmlGate
from deviceplugin.host.layouts import TRIPLET
from deviceplugin.host.library import NVML_LIBRARY, load_library
from deviceplugin.host.view import HostView
from deviceplugin.model.health import GpuEvent
from deviceplugin.model.inventory import HealthReadings
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.elf import shared_library


@pytest.fixture
def listening(make_rig):
    """A rig with four GPUs that has not scanned yet, and a function that waits for its next event."""
    rig, events = make_rig(), queue.Queue()
    rig.discovery.nvml.listen(lambda event: event and events.put(event))
    yield rig, lambda: events.get(timeout=20)
    rig.inject("lose", "0")  # ends the wait for events
    rig.discovery.nvml.close()


def scores(inventory):
    index = {gpu.id: int(gpu.index) for gpu in inventory.gpus}
    return {(index[first], index[second]): score for first, second, score in inventory.links}


def test_vitals(make_rig):
    """Counters, remapping, the recovery action and the fabric are read again at each probe, for the right GPU."""
    rig = make_rig()
    view = HostView(rig.settings)
    rig.discovery.scan(view, rig.settings)
    for fault in (("ecc", "0"), ("fail-remap", "1"), ("recovery", "2", "4"), ("stall-fabric", "3")):
        rig.inject(*fault)
    assert [gpu.health for gpu in rig.discovery.scan(view, rig.settings).gpus] == [
        HealthReadings(1, False, 0),
        HealthReadings(0, True, 0),
        HealthReadings(0, False, 4),
        HealthReadings(0, False, 0, "it has not joined its NVLink fabric yet"),
    ]


def test_no_vitals(make_rig):
    """A GPU that supports no health query has no fault."""
    rig = make_rig("t4")
    for query in ("TotalEccErrors", "RemappedRows", "FieldValues", "GpuFabricInfoV"):
        rig.inject("unsupport", "0", f"nvmlDeviceGet{query}")
    assert [(gpu.health, gpu.fault) for gpu in rig.scan().gpus] == [(HealthReadings(), None)]


def test_jetson_nodes(make_rig):
    """A Jetson's GPU is unhealthy for as long as its device nodes are gone."""
    rig = make_rig("orin")
    rig.scan()
    rig.inject("unload")
    assert rig.scan().gpus[0].fault == "the GPU's device nodes are gone"
    rig.inject("load")
    assert rig.faulty() == []


def test_hung_gpus_share_one_deadline(make_rig, monkeypatch):
    """A GPU is asked while the calls for those before it are still within their deadline."""
    rig, everybody, identify = make_rig(), threading.Barrier(4, timeout=4), queries.identify
    monkeypatch.setattr(queries, "identify", lambda index: (everybody.wait(), identify(index))[1])
    assert len(rig.scan().gpus) == 4


def test_event_during_the_first_probe(listening, monkeypatch):
    """An event that comes while a GPU's counters are first read is not lost."""
    rig, next_event = listening
    read = queries.gpu

    def read_and_fail(handle, uuid, index, *others):
        if index == 2:
            rig.inject("instance-xid", "2", "95", "3")
        return read(handle, uuid, index, *others)

    monkeypatch.setattr(queries, "gpu", read_and_fail)
    gpus = rig.scan().gpus
    assert next_event() == GpuEvent(f"{gpus[2].id}/gi3", 95)


def test_events_around_a_lost_gpu(listening):
    """While a GPU is lost, its own last Xid and the others' events arrive, and so do its events once it is back."""
    rig, next_event = listening
    gpus = rig.scan().gpus
    rig.inject("lose", "1")
    rig.scan()
    rig.inject("xid", "1", "79")
    assert next_event() == GpuEvent(gpus[1].id, 79)
    rig.inject("ecc", "3")
    assert next_event() == GpuEvent(gpus[3].id, None)
    rig.inject("mend", "1")
    rig.scan()
    rig.inject("xid", "1", "48")
    assert next_event() == GpuEvent(gpus[1].id, 48)


def test_failed_registration(listening, caplog):
    """A GPU without events stays healthy, is named once in the log, and costs the others none of theirs."""
    rig, next_event = listening
    rig.inject("unsupport", "0", "nvmlDeviceGetSupportedEventTypes")
    gpus = rig.scan().gpus
    assert rig.faulty() == []
    assert caplog.text.count(f"{gpus[0].id} sends no events") == 1
    rig.inject("xid", "1", "13")
    assert next_event() == GpuEvent(gpus[1].id, 13)


def test_closed_is_not_broken(make_rig):
    """While NVML is closed, a question fails without calling the GPU broken, and the next scan opens it again."""
    rig = make_rig("t4")
    gpu_id = rig.scan().gpus[0].id
    rig.discovery.nvml.close()
    assert not rig.host.state.nvml_is_open()
    with pytest.raises(nvml.NvmlError, match="closed") as raised:
        rig.discovery.nvml.processes(gpu_id)
    assert not raised.value.gpu_broken
    rig.scan()
    assert rig.discovery.nvml.processes(gpu_id) == ()


def test_close_waits_for_a_question(make_rig, monkeypatch):
    """NVML is not shut down under another thread's call."""
    rig = make_rig("t4")
    gpu_id, closer = rig.scan().gpus[0].id, threading.Thread(target=rig.discovery.nvml.close)

    def close_meanwhile(_handle):
        closer.start()
        closer.join(0.1)
        return rig.host.state.nvml_is_open()

    monkeypatch.setattr(queries, "processes", close_meanwhile)
    assert rig.discovery.nvml.processes(gpu_id) is True
    closer.join()
    assert not rig.host.state.nvml_is_open()


def test_gate(tmp_path):
    """The gate shuts only once everybody has left, keeps them out meanwhile, and opens after a failure too."""
    user, resetter = NvmlGate(str(tmp_path)), NvmlGate(str(tmp_path))
    assert user.enter()
    with pytest.raises(GpuplugError, match="has not closed NVML"), resetter.closed_everywhere(0):
        pass
    assert user.enter()
    user.leave()
    with resetter.closed_everywhere(0):
        assert not user.enter()
    assert user.enter()
    user.leave()


def test_scores_through_an_nvswitch(make_rig):
    """Twelve links to an NVSwitch count like direct ones, on top of the PCIe level."""
    found = scores(make_rig("a100").scan())
    assert (len(found), found[0, 1], found[0, 2], found[0, 7]) == (28, 1250, 1220, 1210)


def test_scores_of_direct_links(make_rig):
    """Each direct link adds 100 for its own pair; one switch gives 50, one NUMA node 20, and the system 10."""
    rig = make_rig()
    with rig.host.changing() as machine:
        machine.gpus[0].nvlinks, machine.gpus[1].nvlinks, machine.gpus[2].nvlinks = [1, 1, 2], [0, 0], [0]
        machine.gpus[2].switch = machine.gpus[3].switch = "a"
    assert scores(rig.scan()) == {(0, 1): 220, (0, 2): 110, (0, 3): 10, (1, 2): 10, (1, 3): 10, (2, 3): 50}


@pytest.mark.usefixtures("make_rig")
def test_real_library_without_events(tmp_path, caplog):
    """A real shared library that lacks the event functions is still used, with a warning."""
    folder = tmp_path / f"usr/lib/{TRIPLET}"
    folder.mkdir(parents=True)
    functions = {"nvmlInitWithFlags": 0, "nvmlShutdown": 0, "nvmlDeviceGetCount_v2": 0}
    (folder / NVML_LIBRARY).write_bytes(shared_library("libnvml-eventless.so", functions))
    settings, discovery = (
        Settings(container_driver_root=str(tmp_path), kernel_root=str(tmp_path)),
        Discovery(load_library),
    )
    discovery.nvml.listen(print)
    with pytest.raises(NoGpuError, match="NVML lists no GPU"):
        discovery.scan(HostView(settings), settings)
    assert "NVML sends no events" in caplog.text
    discovery.nvml.close()
