"""A spec for a host without Kubernetes, with the names that the toolkit would give."""

import os
from pathlib import Path

from deviceplugin.cdi.folders import SUFFIXES, conflicts, installed_paths, read_spec, spec_paths, static_folder
from deviceplugin.cdi.render import NO_RUNTIME_INJECTION, Rendered, Style, render
from deviceplugin.cdi.requirements import Requirements, merged
from deviceplugin.cdi.sources import class_requirements, find_requirements
from deviceplugin.cdi.spec import Spec, SpecError, class_device
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import CLASS_NODES, Inventory
from deviceplugin.settings.table import Settings

_CLASS_REMEDIES = {
    "imex-channel": "create IMEX channel 0",
    "gdrcopy": "load the kernel module gdrdrv",
    "gds": "load the kernel module nvidia_fs",
    "mofed": "load the kernel modules ib_uverbs and rdma_ucm",
}


def generate(view: HostView, inventory: Inventory, settings: Settings, kind: str) -> Rendered:
    style = Style.choose(settings, inventory.toolkit)
    if kind.rpartition("/")[2] in CLASS_NODES:
        return class_spec(view, kind, style)
    host = find_requirements(view, inventory, settings)
    devices: dict[str, Requirements] = {}
    for gpu in (gpu for gpu in inventory.gpus if not gpu.fault):
        for part in gpu.instances if gpu.mig_enabled else (gpu,):
            key = gpu.id if part is gpu else str(part.uuid)
            if key in host.devices:
                devices |= dict.fromkeys(filter(None, (part.index, part.uuid, key)), host.devices[key])
    skipped = [f"{key} is left out: {reason}" for key, reason in host.unavailable.items()]
    skipped += [f"{gpu.id} is left out: {gpu.fault}" for gpu in inventory.gpus if gpu.fault]
    empty = (gpu.id for gpu in inventory.gpus if gpu.mig_enabled and not gpu.instances)
    skipped += [
        f"{key} is left out: MIG is on and it has no instance; create one with `nvidia-smi mig`" for key in empty
    ]
    if not devices:
        raise SpecError("\n  ".join(["no GPU can be given to a container", *skipped]))
    devices["all"] = merged(devices.values())
    rendered = render(kind, host.common, devices, style, (NO_RUNTIME_INJECTION,))
    warnings = (*inventory.warnings, *inventory.gpu_warnings, *host.warnings, *skipped, *rendered.warnings)
    return Rendered(rendered.spec, warnings)


def class_spec(view: HostView, kind: str, style: Style) -> Rendered:
    name = kind.rpartition("/")[2]
    requirements = class_requirements(view, name)
    if not requirements.nodes:
        raise SpecError(f"nothing matches {' or '.join(CLASS_NODES[name])}", _CLASS_REMEDIES[name])
    return render(kind, Requirements(), {class_device(name): requirements}, style, ())


def check_target(spec: Spec, target: Path, settings: Settings) -> None:
    """Refuses to replace somebody else's file, or to define a name a second time."""
    if target.exists() and target.stat().st_size:
        existing = read_spec(target).spec
        remedy = "remove it, or choose another --output"
        if not (existing and existing.is_ours):
            raise SpecError(f"{target} was not written by gpuplug and is left alone", remedy)
        if existing.kind != spec.kind:  # such as the plugin's spec, or a hold's
            raise SpecError(f"{target} defines {existing.kind} and is left alone", remedy)
    if target.suffix not in SUFFIXES:
        return
    cdi_folders = map(os.path.realpath, (Path(settings.cdi_dir), static_folder(settings)))
    installed = os.path.realpath(target.parent) in cdi_folders
    if found := conflicts(spec, target, installed_paths(settings) if installed else spec_paths(target.parent)):
        problem = f"{found[0]}, and runtimes cannot use a name defined twice"
        raise SpecError(problem, "remove it, or choose another --kind")


def clash_warnings(spec: Spec, settings: Settings) -> list[str]:
    """For a spec that is not being installed yet: the toolkit's names that it would repeat."""
    theirs = [path for path in installed_paths(settings) if (other := read_spec(path).spec) and not other.is_ours]
    return [
        f"{conflict}; remove that file before you install this spec, or choose another --kind"
        for conflict in conflicts(spec, Path(os.devnull), theirs)
    ]
