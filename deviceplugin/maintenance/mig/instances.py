"""Makes MIG instances: new ones, and those that a reset has destroyed."""

from collections.abc import Iterable

from deviceplugin.errors import GpuplugError
from deviceplugin.gpu import mig
from deviceplugin.gpu.nvml import Nvml
from deviceplugin.model.inventory import Gpu
from deviceplugin.model.mig import NewInstance


def instances_of(nvml: Nvml, gpu: Gpu) -> list[NewInstance]:
    """What it would take to make the GPU's present instances."""
    found = []
    for partition in mig.partitions(nvml, gpu.id):
        inside = [instance for instance in gpu.instances if instance.gi == partition.gi]
        compute = [dict(instance.attributes).get("slices.ci", 0) for instance in inside]
        if inside and all(compute):
            found.append(NewInstance(inside[0].profile, partition.placement, tuple(sorted(compute, reverse=True))))
    return found


def restore(nvml: Nvml, gpu_id: str, instances: Iterable[NewInstance]) -> None:
    """An instance whose place is taken has survived, or somebody else has made it again."""
    mig.set_mode(nvml, gpu_id, True)
    taken = {number for partition in mig.partitions(nvml, gpu_id) for number in partition.placement.slices}
    for new in instances:
        if taken.isdisjoint(new.placement.slices):
            create(nvml, gpu_id, new)


def create(nvml: Nvml, gpu_id: str, new: NewInstance) -> None:
    try:
        gi = mig.create_gpu_instance(nvml, gpu_id, new.placement)
        for slices in new.compute:
            mig.create_compute_instance(nvml, gpu_id, gi, slices)
    except GpuplugError as error:  # The driver knows a profile only by its number.
        raise GpuplugError(f"{new.profile}: {error.problem}", error.remedy) from error
