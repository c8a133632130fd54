"""Taking a released GPU from its driver, on a host whose fabric reuses addresses."""

from deviceplugin.dra.unplug import Unplugger
from deviceplugin.gpu.pci import DEVICES
from deviceplugin.gpu.scanner import Scan
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import Gpu, Inventory
from deviceplugin.model.owners import Owners
from deviceplugin.settings.table import Settings

PCI = "0000:01:00.0"
RELEASED = Owners(unplugging=frozenset({("GPU-old", PCI)}))


class Slot:
    """Stands in for the hardware."""

    def __init__(self, root):
        self._settings = Settings(kernel_root=str(root), state_dir=str(root))
        self.driver = root / DEVICES.lstrip("/") / PCI / "driver"
        self.driver.parent.mkdir(parents=True)
        self._gpus = ()

    def bind(self, *named_by_nvml):
        self.driver.symlink_to("nvidia")
        self._gpus = tuple(Gpu(id=uuid, index="0", pci=PCI) for uuid in named_by_nvml)

    def unplug(self, *_):
        self.driver.unlink()
        self._gpus = ()

    def rescan(self):
        return Scan(
            settings=self._settings,
            view=HostView(self._settings),
            inventory=Inventory(platform="nvml", gpus=self._gpus),
        )


def test_a_new_gpu_at_the_old_address_keeps_its_driver_even_before_nvml_names_it(tmp_path):
    slot = Slot(tmp_path)
    unplugger = Unplugger(slot)

    def stays_bound(*named_by_nvml):
        slot.bind(*named_by_nvml)
        assert unplugger.unplug(slot.rescan(), RELEASED) == {}
        return slot.driver.is_symlink()

    assert not stays_bound()  # a broken one, which NVML never named
    assert not stays_bound("GPU-old")  # somebody has bound it again
    assert stays_bound()
