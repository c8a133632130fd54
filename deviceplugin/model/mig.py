"""MIG layouts: what a config asks for, and the plan that gets one GPU there."""

from msgspec import Struct

from deviceplugin.model.attributes import Placement

CONFIG_LABEL = "nvidia.com/mig.config"
STATE_LABEL = "nvidia.com/mig.config.state"
STATE_ANNOTATION = "gpuplug.dev/mig-state"  # names the config that the state is of, and shows who wrote the label


class Layout(Struct, frozen=True):
    """What one GPU is to have."""

    enabled: bool
    devices: tuple[tuple[str, int], ...] = ()  # how many of each profile, such as 1g.5gb+me or 1c.3g.20gb; sorted

    def __str__(self) -> str:
        listed = ", ".join(f"{count} x {profile}" for profile, count in self.devices)
        return listed or ("MIG on, with no instance" if self.enabled else "MIG off")


class ConfigEntry(Struct, frozen=True, kw_only=True):
    """One item of a named config in mig-parted's file."""

    layout: Layout
    indexes: tuple[int, ...] | None = None  # None: all GPUs
    filters: tuple[tuple[int, int | None], ...] = ()  # the PCI device and vendor as one number, and the subsystem's


MigConfigs = dict[str, tuple[ConfigEntry, ...]]  # by name


class NewInstance(Struct, frozen=True):
    """A GPU instance to create."""

    profile: str
    placement: Placement
    compute: tuple[int, ...]  # the slices of each of its compute instances, widest first


class GpuPlan(Struct, frozen=True, kw_only=True):
    """The steps from what a GPU has to its layout, in the order of the fields."""

    gpu: str
    destroy: tuple[int, ...] = ()  # GPU instances
    mode: bool | None = None  # the MIG mode to change to; None if it stays
    extend: tuple[tuple[int, tuple[int, ...]], ...] = ()  # GPU instances that stay, with the compute instances to add
    create: tuple[NewInstance, ...] = ()

    @property
    def changes(self) -> bool:
        return self != GpuPlan(gpu=self.gpu)
