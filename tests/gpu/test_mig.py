import os
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from deviceplugin.errors import GpuplugError
from deviceplugin.gpu import mig
from deviceplugin.model.attributes import Partition, Placement
from deviceplugin.simulation.driver import reset
from deviceplugin.simulation.tree import MAJOR

UPPER_HALF = Placement(9, 4, 4)


def opened(rig, position=0):
    return rig.discovery.nvml, rig.scan().gpus[position].id


def test_life_of_an_instance(make_rig):
    """An instance is made step by step, is discovered with its nodes, and leaves nothing behind."""
    rig = make_rig("h100")
    gpu = opened(rig)
    mig.set_mode(*gpu, True)
    gi = mig.create_gpu_instance(*gpu, UPPER_HALF)
    assert mig.partitions(*gpu) == (Partition(gi, UPPER_HALF),)
    mig.create_compute_instance(*gpu, gi)
    (instance,) = rig.scan().gpus[0].instances
    assert (instance.profile, mig.partitions(*gpu)[0].uuids) == ("3g.40gb", (instance.uuid,))
    files = [*instance.capability_nodes, f"/proc/driver/nvidia/capabilities/gpu0/mig/gi{gi}/ci0/access"]
    assert [(rig.root / name[1:]).exists() for name in files] == [True] * 3

    mig.destroy(*gpu, gi)
    mig.destroy(*gpu, gi)
    mig.set_mode(*gpu, False)
    mig.destroy(*gpu, gi)
    assert (mig.partitions(*gpu), rig.scan().gpus[0].mig_enabled) == ((), False)
    assert not any((rig.root / name[1:]).exists() for name in files)


def test_refusals(make_rig):
    """What the driver refuses is named with its remedy, and changes nothing."""
    rig = make_rig("mig")
    gpu = opened(rig)
    before = mig.partitions(*gpu)
    with pytest.raises(GpuplugError, match="another instance is in the way"):
        mig.create_gpu_instance(*gpu, Placement(19, 5, 1))
    with pytest.raises(GpuplugError, match="profiles and placements that it has"):
        mig.create_gpu_instance(*gpu, Placement(14, 3, 2))
    with pytest.raises(GpuplugError, match="MIG mode is on"):
        mig.create_gpu_instance(*opened(rig, 1), UPPER_HALF)
    with pytest.raises(GpuplugError, match="destroy the instances"):
        mig.set_mode(*gpu, False)
    rig.inject("use", "0", str(os.getpid()))
    with pytest.raises(GpuplugError, match=r"cannot destroy GPU instance 2 .* end the processes"):
        mig.destroy(*gpu, 2)
    assert mig.partitions(*gpu) == before


def test_mode_change_that_needs_a_reset(make_rig):
    """Before Hopper the change is refused, and the next reset does not apply it."""
    rig = make_rig("mig")
    with pytest.raises(GpuplugError, match="gpuplug reset"):
        mig.set_mode(*opened(rig, 1), True)
    with rig.host.changing() as machine:
        reset(machine.gpus[1])
    assert not rig.scan().gpus[1].mig_enabled


def test_reboot(make_rig):
    """A reboot takes the instances that were made through NVML, and leaves the host's own."""
    rig = make_rig("mig")
    gpu = opened(rig)
    before = mig.partitions(*gpu)
    mig.create_compute_instance(*gpu, mig.create_gpu_instance(*gpu, Placement(19, 3, 1)))
    rig.inject("reboot")
    assert mig.partitions(*gpu) == before


@pytest.mark.parametrize(("fault", "left"), [("stall", 3), ("stall-after", 2)])
def test_stalled_call(make_rig, fault, left):
    """A stalled call waits on its side of the change until it is resumed."""
    rig = make_rig("mig")
    gpu = opened(rig)
    rig.inject(fault, "nvmlComputeInstanceDestroy")
    with ThreadPoolExecutor() as pool:
        call = pool.submit(mig.destroy, *gpu, 9)
        try:
            while not call.done() and len(rig.card().mig) > left:
                pass
            assert not wait([call], 0.05).done
            assert len(rig.card().mig) == left
        finally:
            rig.inject("resume", "nvmlComputeInstanceDestroy")
        call.result()
    assert [partition.gi for partition in mig.partitions(*gpu)] == [2, 3]


def test_missing_nodes(make_rig):
    """A capability node that nobody has made yet is made with the driver's numbers."""
    rig = make_rig("mig")
    instance, node = rig.scan().gpus[0].instances[0], rig.root / "dev/nvidia-caps/nvidia-cap157"
    if not node.is_char_device():
        pytest.skip("making device nodes needs root")
    node.unlink()
    mig.ensure_nodes(rig.view(), instance)
    assert (node.stat().st_rdev, node.stat().st_mode & 0o777) == (os.makedev(MAJOR, 157), 0o444)
