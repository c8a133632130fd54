"""What `/metrics/gpus` says, read back by Prometheus's parsers."""

import shutil
import subprocess

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from deviceplugin.agent.stats.exposition import render
from deviceplugin.model.stats import Figures, GpuStats, HolderStats, InstanceStats, NodeStats

MIB = 1 << 20
HOSTILE = 'a"} 1\nup{b="\\n\x1b[2J\udcff é'
FIGURES = Figures(
    utilization=71,
    memory_utilization=32,
    encoder_utilization=3,
    decoder_utilization=4,
    engine_active=0.75,
    tensor_active=0.25,
    dram_active=0.125,
    memory_total_bytes=81920 * MIB,
    memory_used_bytes=1000 * MIB + 5,
    memory_free_bytes=80000 * MIB,
    memory_reserved_bytes=512 * MIB,
    temperature_celsius=61,
    memory_temperature_celsius=66,
    slowdown_temperature_celsius=89,
    power_watts=250.125,
    rail_watts={"VDD_IN": 7.5},
    energy_millijoules=123_456_789_012_345,
    sm_clock_mhz=1410,
    memory_clock_mhz=1215,
    throttled_by=("thermal",),
    pcie_replays=7,
    pcie_sent_bytes_per_second=5000,
    pcie_received_bytes_per_second=6000,
    nvlink_bytes_per_second=3_500_000,
    vgpu_licensed=True,
    last_xid=13,
    correctable_remapped_rows=2,
    uncorrectable_remapped_rows=1,
    row_remap_failed=False,
)
GPU = GpuStats(id="GPU-a", uuid="GPU-a", index="2", minor=5, name="NVIDIA H100", pci="0000:3b:00.0", figures=FIGURES)
POD = HolderStats(
    kind="pod", namespace="team-a", name="train", containers=("main",), memory_bytes=9, utilization=7, idle_seconds=0
)
HOLD = HolderStats(kind="hold", name="debug", memory_bytes=8, utilization=0, idle_seconds=90)
CARD = {"node": "gpu-7", "gpu": "GPU-a", "index": "2"}
DCGM = {
    "gpu": "2",
    "UUID": "GPU-a",
    "pci_bus_id": "00000000:3B:00.0",
    "device": "nvidia2",
    "modelName": "NVIDIA H100",
    "Hostname": "gpu-7",
    "hostname": "gpu-7",
    "DCGM_FI_DRIVER_VERSION": "570.124.06",
}


def text_of(*gpus):
    return render(NodeStats(version=1, node="gpu-7", time=0, driver_version="570.124.06", gpus=gpus)).decode()


def samples(*gpus):
    """Without the comments, from which this parser would learn to rename the counters."""
    lines = "\n".join(line for line in text_of(*gpus).split("\n") if not line.startswith("#"))
    return [sample for family in text_string_to_metric_families(lines) for sample in family.samples]


def series(name, *gpus):
    return [(sample.labels, sample.value) for sample in samples(*gpus) if sample.name == name]


def test_dcgms_series_have_its_names_units_types_and_labels():
    assert {one.name.removeprefix("DCGM_FI_"): one.value for one in samples(GPU) if one.labels == DCGM} == {
        "DEV_GPU_UTIL": 71,
        "DEV_MEM_COPY_UTIL": 32,
        "DEV_ENC_UTIL": 3,
        "DEV_DEC_UTIL": 4,
        "PROF_GR_ENGINE_ACTIVE": 0.75,
        "PROF_PIPE_TENSOR_ACTIVE": 0.25,
        "PROF_DRAM_ACTIVE": 0.125,
        "DEV_FB_USED": 1000,
        "DEV_FB_FREE": 80000,
        "DEV_FB_RESERVED": 512,
        "DEV_GPU_TEMP": 61,
        "DEV_MEMORY_TEMP": 66,
        "DEV_POWER_USAGE": 250.125,
        "DEV_TOTAL_ENERGY_CONSUMPTION": 123_456_789_012_345,
        "DEV_SM_CLOCK": 1410,
        "DEV_MEM_CLOCK": 1215,
        "DEV_PCIE_REPLAY_COUNTER": 7,
        "PROF_PCIE_TX_BYTES": 5000,
        "PROF_PCIE_RX_BYTES": 6000,
        "DEV_NVLINK_BANDWIDTH_TOTAL": 3,
        "DEV_VGPU_LICENSE_STATUS": 1,
        "DEV_CORRECTABLE_REMAPPED_ROWS": 2,
        "DEV_UNCORRECTABLE_REMAPPED_ROWS": 1,
        "DEV_ROW_REMAP_FAILURE": 0,
    }
    assert series("DCGM_FI_DEV_XID_ERRORS", GPU) == [(DCGM | {"err_code": "13"}, 13)]
    counters = {line.split()[2] for line in text_of(GPU).splitlines() if line.endswith(" counter")}
    assert {name.removeprefix("DCGM_FI_DEV_") for name in counters} == {
        "TOTAL_ENERGY_CONSUMPTION",
        "PCIE_REPLAY_COUNTER",
        "NVLINK_BANDWIDTH_TOTAL",
        "CORRECTABLE_REMAPPED_ROWS",
        "UNCORRECTABLE_REMAPPED_ROWS",
    }


def test_an_unknown_figure_has_no_series():
    hung = replace(GPU, error="no answer", figures=Figures(), holders=(HolderStats(kind="hold", name="debug"),))
    assert [(one.name, one.labels, one.value) for one in samples(hung)] == [("gpuplug_gpu_readable", CARD, 0)]
    assert text_of() == ""


def test_dcgms_series_name_the_pod_that_has_the_gpu_to_itself():
    def labels(pod):
        ((found, _),) = series("DCGM_FI_DEV_GPU_UTIL", replace(GPU, holders=(pod,)))
        return found

    named = DCGM | {"namespace": "team-a", "pod": "train"}
    assert labels(POD) == named | {"container": "main"}
    claiming = replace(POD, containers=("one", "two"), claims=("large",))
    assert labels(claiming) == named | {"dra_claim_name": "large", "dra_claim_namespace": "team-a"}


@pytest.mark.parametrize(
    "fields",
    [{"holders": (POD, replace(POD, name="other"))}, {"holders": (HOLD,)}, {"holders": (POD,), "pods_unknown": True}],
)
def test_any_other_gpu_is_counted_once_and_for_no_pod(fields):
    assert series("DCGM_FI_DEV_GPU_UTIL", replace(GPU, **fields)) == [(DCGM, 71)]


def test_each_holder_has_its_own_figures():
    pod, hold = CARD | {"pod_namespace": "team-a", "pod_name": "train"}, CARD | {"hold": "debug"}
    found = samples(replace(GPU, holders=(POD, HOLD)))
    assert {one.name: one.value for one in found if one.labels in (pod, hold)} == {
        "gpuplug_pod_gpu_memory_bytes": 9,
        "gpuplug_pod_gpu_utilization_ratio": 0.07,
        "gpuplug_pod_gpu_idle_seconds": 0,
        "gpuplug_hold_gpu_memory_bytes": 8,
        "gpuplug_hold_gpu_utilization_ratio": 0,
        "gpuplug_hold_gpu_idle_seconds": 90,
    }


def test_mig_instances_have_their_own_use_and_the_cards_sensors():
    busy = InstanceStats(id=0, profile="3g.40gb", figures=Figures(memory_used_bytes=5 * MIB, engine_active=0.5))
    gpu = replace(GPU, instances=(busy, InstanceStats(id=9, profile="1g.10gb")), holders=(replace(POD, instance=0),))
    pod = {"namespace": "team-a", "pod": "train", "container": "main"}
    first = DCGM | pod | {"GPU_I_ID": "0", "GPU_I_PROFILE": "3g.40gb"}
    second = DCGM | {"GPU_I_ID": "9", "GPU_I_PROFILE": "1g.10gb"}
    assert series("DCGM_FI_DEV_FB_USED", gpu) == [(first, 5)]
    assert series("DCGM_FI_DEV_GPU_UTIL", gpu) == []
    assert series("DCGM_FI_DEV_GPU_TEMP", gpu) == [(first, 61), (second, 61)]
    assert series("gpuplug_gpu_temperature_celsius", gpu) == [(CARD, 61)]
    assert series("gpuplug_gpu_utilization_ratio", gpu) == [(CARD | {"gpu_instance": "0"}, 0.5)]


def test_no_series_appears_twice():
    """As for a pod that has been made again under its name while the old one still ends."""
    gpu = replace(GPU, holders=(POD, POD, replace(HOLD, name="a\n"), replace(HOLD, name="a\\n")))
    found = [(sample.name, frozenset(sample.labels.items())) for sample in samples(gpu, gpu)]
    assert len(found) == len(set(found))


def test_hostile_text_stays_in_its_label():
    ((labels, _),) = series("gpuplug_hold_gpu_idle_seconds", replace(GPU, holders=(replace(HOLD, name=HOSTILE),)))
    assert labels == CARD | {"hold": r'a"} 1\nup{b="\n\x1b[2J\udcff é'}


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_objects_only_to_dcgms_own_names():
    text = text_of(replace(GPU, name=HOSTILE, holders=(replace(POD, name=HOSTILE), HOLD)))
    done = subprocess.run(["promtool", "check", "metrics"], input=text.encode(), capture_output=True, check=False)
    assert {line.partition(b"_")[0] for line in done.stderr.splitlines()} == {b"DCGM"}
