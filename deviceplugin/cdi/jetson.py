"""What a container needs on a Jetson: all that the CSV lists name."""

import re

import csvdiscovery
from deviceplugin.cdi.discrete import control_nodes, drm_nodes, own_nodes
from deviceplugin.cdi.lookup import file_at, links_from, node_at, nodes_at, with_library_links
from deviceplugin.cdi.requirements import HostRequirements, Requirements, ToolkitHook, ancestors, has_cuda, merged
from deviceplugin.cdi.spec import SpecError
from deviceplugin.gpu.tegra import GPU_NODES, RELEASE_FILE
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import TEGRA, Inventory
from deviceplugin.settings.table import Settings

_NUMBERED_NODE = re.compile(r"/dev/nvidia\d+")


def jetson_requirements(view: HostView, inventory: Inventory, settings: Settings) -> HostRequirements:
    lists = csvdiscovery.discover(view.driver, settings.csv_dir, view.dev)
    nodes = frozenset(filter(None, (node_at(view.dev, f.path) for f in lists.found if f.kind == "dev")))
    if not any(node.path in GPU_NODES for node in nodes):
        raise SpecError(
            f"no CSV list in {view.driver.host_path(settings.csv_dir)} names a GPU node of this board",
            "\n  ".join(["install JetPack's lists, or set --csv-dir", *map(str, lists.problems)]),
        )
    common = merged([_files(view, lists), file_at(view.driver, RELEASE_FILE), Requirements(hooks=_compat(inventory))])

    discrete = [gpu for gpu in inventory.gpus if gpu.id != TEGRA]
    if "disable-multiple-csv-devices" in settings.cdi_feature_flags:
        discrete = []
    nodes -= merged(drm_nodes(view, gpu) for gpu in discrete).nodes  # The lists' wildcards match their DRM nodes too.
    devices, unavailable = {}, {}
    for gpu in discrete:
        shared = Requirements(nodes=frozenset(node for node in nodes if not _NUMBERED_NODE.fullmatch(node.path)))
        try:
            devices[gpu.id] = merged([own_nodes(view, gpu), control_nodes(view), shared])
        except SpecError as error:
            unavailable[gpu.id] = str(error)
    if discrete:  # A discrete GPU takes a minor number, so the integrated GPU's second node moves up.
        theirs = {gpu.node for gpu in discrete}
        nodes = frozenset(n for n in nodes | nodes_at(view.dev, "/dev/nvidia2").nodes if n.path not in theirs)
    devices = {TEGRA: Requirements(nodes=nodes), **devices}
    return HostRequirements(common, devices, unavailable, _warnings(lists, common))


def _files(view: HostView, lists: csvdiscovery.Discovery) -> Requirements:
    listed = [found for found in lists.found if found.kind != "dev"]
    populated = {folder for found in listed for folder in ancestors(found.real_path)}
    # Mounts are `nodev`, so a folder over a listed node would make that node useless.
    over_nodes = {folder for found in lists.found if found.kind == "dev" for folder in ancestors(found.path)}
    parts = []
    for found in listed:
        tree = view.dev if found.path.startswith("/dev/") else view.driver
        parts.append(links_from(tree, found.path))
        # A linked folder whose files are listed one by one stays writable, for the links in it.
        if found.real_path not in over_nodes and (found.kind == "dir" or found.real_path not in populated):
            parts.append(file_at(tree, found.path))
    return with_library_links(view.driver, merged(parts))


def _compat(inventory: Inventory) -> tuple[ToolkitHook, ...]:
    if inventory.cuda_version is None:
        return ()
    arguments = [f"--host-cuda-version={inventory.cuda_version}"]
    if "Orin" in (inventory.gpus[0].name or ""):
        arguments.append("--cuda-compat-container-root=/usr/local/cuda/compat_orin")
    return (ToolkitHook("enable-cuda-compat", tuple(arguments)),)


def _warnings(lists: csvdiscovery.Discovery, common: Requirements) -> tuple[str, ...]:
    warnings = [str(problem) for problem in lists.problems]
    if lists.missing:
        examples = ", ".join(entry.pattern for entry in lists.missing[:3])
        warnings.append(f"CSV entries missing on this board and left out: {len(lists.missing)}, such as {examples}")
    if not has_cuda(common):
        warnings.append("the CSV lists name no libcuda that exists, so containers get no CUDA; check drivers.csv")
    return tuple(warnings)
