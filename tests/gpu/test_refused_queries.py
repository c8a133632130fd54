"""A denied or absent query drops no device in silence, and never means that no process runs."""

import os

import pytest

from deviceplugin.cdi.generate import generate
from deviceplugin.cdi.spec import SpecError
from deviceplugin.gpu.errors import NvmlError
from deviceplugin.model.inventory import GpuProcess
from deviceplugin.model.owners import EVERYTHING
from deviceplugin.plugin.policy.offer import offer
from deviceplugin.sharing.shapes import wanted_shapes

NOT_SUPPORTED, NO_PERMISSION = "3", "4"


def test_denied_memory_of_a_mig_parent(make_rig):
    """The instances are served by the profile in their names, and the refusal is reported."""
    rig = make_rig("mig", mig_strategy="mixed")
    rig.inject("fail", "nvmlDeviceGetMemoryInfo", NO_PERMISSION)
    inventory = rig.scan()
    names = {resource.name for resource in offer(inventory, rig.settings, EVERYTHING)}
    assert names == {f"nvidia.com/{name}" for name in ("mig-3g.20gb", "mig-2g.10gb", "mig-1g.5gb", "gpu")}
    assert inventory.gpu_warnings[0] == "GPU 0: the driver refuses nvmlDeviceGetMemoryInfo (Insufficient Permissions)"


def test_instance_without_any_profile(make_rig):
    rig = make_rig("mig", mig_strategy="mixed")
    for function in ("nvmlDeviceGetAttributes", "nvmlDeviceGetName"):
        rig.inject("fail", function, NOT_SUPPORTED)
    warnings = wanted_shapes(rig.scan(), rig.settings)[1]
    assert [warning.split()[0] for warning in warnings] == [instance.uuid for instance in rig.card().mig]


@pytest.mark.parametrize(
    ("function", "code", "words"),
    [
        ("nvmlDeviceGetGpuInstanceId", NOT_SUPPORTED, "does not identify its MIG device 2"),
        ("nvmlDeviceGetMigDeviceHandleByIndex", NO_PERMISSION, "refuses nvmlDeviceGetMigDeviceHandleByIndex"),
        ("nvmlDeviceGetMigMode", NO_PERMISSION, "refuses nvmlDeviceGetMigMode"),
    ],
)
def test_instances_that_cannot_be_read(make_rig, function, code, words):
    rig = make_rig("mig")
    assert rig.scan().gpu_warnings == []
    rig.inject("fail", function, code)
    assert words in "\n".join(rig.scan().gpu_warnings)


def test_fabric_without_a_probe(make_rig):
    """ "Completed, not supported" is a warning and no fault."""
    rig = make_rig("t4")
    with rig.host.changing() as machine:
        machine.gpus[0].fabric = "unprobed"
    (gpu,) = rig.scan().gpus
    assert (gpu.health.fabric_problem, gpu.clique, len(gpu.warnings)) == (None, None, 1)


@pytest.mark.parametrize(
    ("kind", "code"),
    [("Compute", NOT_SUPPORTED), ("Compute", "13"), ("Compute", NO_PERMISSION), ("Graphics", NO_PERMISSION)],
)
def test_process_list_that_is_not_given(make_rig, kind, code):
    rig = make_rig("t4")
    gpu_id = rig.scan().gpus[0].id
    rig.inject("fail", f"nvmlDeviceGet{kind}RunningProcesses", code)
    with pytest.raises(NvmlError):
        rig.discovery.nvml.processes(gpu_id)


def test_gpu_without_graphics_still_lists_its_compute_processes(make_rig):
    rig = make_rig("t4")
    gpu_id = rig.scan().gpus[0].id
    rig.inject("use", "0", str(os.getpid()))
    rig.inject("unsupport", "0", "nvmlDeviceGetGraphicsRunningProcesses")
    assert rig.discovery.nvml.processes(gpu_id) == (GpuProcess(os.getpid()),)


def test_thor_with_mig_on_is_refused_with_the_reason(make_rig):
    rig = make_rig("thor-dgpu")
    with rig.host.changing() as machine:
        del machine.gpus[1]
        machine.gpus[0].compute_capability, machine.gpus[0].mig = (10, 0), []
    inventory = rig.scan()
    assert "MIG is on" in offer(inventory, rig.settings, EVERYTHING)[0].devices["tegra"].fault
    with pytest.raises(SpecError, match="tegra is left out: MIG is on"):
        generate(rig.view(), inventory, rig.settings, "nvidia.com/gpu")
