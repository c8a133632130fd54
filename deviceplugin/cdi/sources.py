"""Chooses where a host's requirements come from: a spec of NVIDIA's toolkit, or our own discovery."""

from msgspec.structs import replace

from deviceplugin.cdi.discrete import discrete_requirements
from deviceplugin.cdi.jetson import jetson_requirements
from deviceplugin.cdi.lookup import file_at, nodes_at
from deviceplugin.cdi.requirements import HostRequirements, Requirements, merged
from deviceplugin.cdi.spec import SpecError
from deviceplugin.cdi.vendor import VENDOR_KIND, vendor_requirements
from deviceplugin.cdi.wsl import wsl_requirements
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import CLASS_NODES, Inventory
from deviceplugin.settings.table import Settings

_DISCOVERERS = {"nvml": discrete_requirements, "tegra": jetson_requirements, "wsl": wsl_requirements}
_CLASS_FILES = {"gds": ("/run/udev", "/etc/cufile.json")}


def find_requirements(view: HostView, inventory: Inventory, settings: Settings) -> HostRequirements:
    if not view.driver_visible:
        raise SpecError(
            f"the driver root {settings.driver_root} cannot be seen", f"mount it at {settings.container_driver_root}"
        )
    vendor, warnings = vendor_requirements(view, inventory, settings)
    if vendor is None and settings.cdi_source == "vendor":
        problem = f"no usable {VENDOR_KIND} spec in {settings.cdi_static_dir} or {settings.cdi_dir}"
        raise SpecError(problem, "\n  ".join(["generate one, or use --cdi-source auto", *warnings]))
    try:
        host = vendor or _DISCOVERERS[inventory.platform](view, inventory, settings)
    except SpecError as error:
        if denied := view.denied():
            raise SpecError(f"{denied}. So far: {error.problem}", error.remedy) from error
        raise
    if denied := view.denied():
        warnings.append(f"the spec may lack files, because {denied}")
    if "enable-coherent-annotations" in settings.cdi_feature_flags:
        warnings.append("enable-coherent-annotations has no effect: gpuplug does not annotate devices; remove the flag")
    return replace(host, warnings=(*warnings, *host.warnings))


def class_requirements(view: HostView, name: str) -> Requirements:
    files = (file_at(view.driver, path, path) for path in _CLASS_FILES.get(name, ()))
    return merged([nodes_at(view.dev, *CLASS_NODES[name]), *files])
