"""Checks the driver, and the files that a container needs from it."""

import os
from collections.abc import Iterator

import csvdiscovery
from deviceplugin.cdi.discrete import control_nodes
from deviceplugin.cdi.spec import SpecError
from deviceplugin.doctor.access import AS_ROOT
from deviceplugin.doctor.facts import NodeFacts
from deviceplugin.doctor.finding import Finding, failure, ok, unchecked, warning
from deviceplugin.doctor.runtime_config import Handler, local_path
from deviceplugin.doctor.toolkit_config import read_nvidia_runtime
from deviceplugin.doctor.toolkit_rules import makes_device_nodes
from deviceplugin.gpu.discovery import NoGpuError
from deviceplugin.gpu.summary import missing_libcuda, summarize
from deviceplugin.gpu.tegra import GPU_NODES

_RERUN = "run scripts/enable-gpu-in-kind.sh again; a recreated node loses what was copied into it"
_XID = "look for Xid lines in `dmesg`; reset the GPU or reboot"
_CONTROL = "/dev/nvidiactl"
_DEVICE_NODES = (*GPU_NODES, _CONTROL)
_WITHOUT_TOOLKIT = (
    "mounts alone serve CUDA, Triton and NVIDIA's CUDA images; the toolkit is needed only for the strategies envvar "
    "and volume-mounts, to prefer an image's newer cuda-compat, and for programs that read `ldconfig -p`"
)


def check_driver(facts: NodeFacts) -> Iterator[Finding]:
    found, view = facts.discovered, facts.view
    if not isinstance(found, NoGpuError):
        yield ok(f"{len(found.gpus)} GPU(s) through {found.platform}, driver {found.driver_version or 'unknown'}")
        yield from map(ok, summarize(view, found, facts.settings))
        for evidence in found.gpu_warnings:
            yield warning("gpu-unreadable", evidence, "if a query is refused, run as root, or in a privileged pod")
        report = failure if all(gpu.fault for gpu in found.gpus) else warning
        for evidence in (*found.warnings, *(f"{gpu.id}: {gpu.fault}" for gpu in found.gpus if gpu.fault)):
            yield report("gpu-unhealthy", evidence, _XID)
    elif found.cause == "mismatch":
        yield failure("driver-mismatch", str(found), "reload the nvidia kernel modules, or reboot")
    elif found.cause == "absent" and view.host.is_folder("/kind") and any(map(view.dev.resolve, _DEVICE_NODES)):
        yield failure("kind-node-not-set-up", "this kind node has GPU device nodes, but no driver files", _RERUN)
    elif found.cause == "forbidden" or (found.cause == "broken" and _may_not_open(facts)):
        if os.geteuid() == 0:
            yield failure("privileges", str(found), "run the container with privileged: true")
        else:
            yield unchecked(f"the GPUs are closed to this user: {found}", AS_ROOT)
    elif found.cause == "broken" and view.kernel_text("/proc/driver/nvidia/version"):
        yield failure("gpu-unhealthy", str(found), _XID)
    else:
        yield failure("no-driver", str(found), "install NVIDIA's driver, and check it with `nvidia-smi`")


def _may_not_open(facts: NodeFacts) -> bool:
    """When a device cgroup denies access, NVML reports an absent driver or an unknown error, so we try it ourselves."""
    try:
        facts.open_device_node(local_path(facts.view.dev, _CONTROL))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def check_driver_files(facts: NodeFacts) -> Iterator[Finding]:
    inventory, view = facts.inventory, facts.view
    if inventory is None:
        yield unchecked("there is no driver to look at")
        return
    if missing := missing_libcuda(view, inventory, facts.settings):
        if view.driver.denied:
            yield unchecked(f"{missing}, or it is closed to this user", AS_ROOT)
        elif view.host.is_folder("/kind"):
            yield failure("kind-node-not-set-up", missing, _RERUN)
        elif inventory.platform == "tegra":
            yield failure("no-driver", missing, "install JetPack's driver and its lists, or set --csv-dir")
        else:
            yield failure("no-driver", missing, "install the driver's compute libraries")
    elif not view.driver_visible:
        yield unchecked("the driver's files are not in this container", "mount the host's /, and set --host-root")
    elif inventory.toolkit is None or not facts.settings.allows_hooks:
        yield ok(_WITHOUT_TOOLKIT)
    if inventory.platform == "tegra":
        yield from _jetson_lists(facts)
    elif inventory.platform == "nvml":
        try:
            control_nodes(view)
        except SpecError as error:
            # NVIDIA's runtime can create the nodes for the first container. A CDI spec needs them before that.
            handler = _injecting_handler(facts)
            report = warning if handler and makes_device_nodes(read_nvidia_runtime(view.host, handler)) else failure
            yield report("missing-device-node", error.problem, error.remedy)


def _injecting_handler(facts: NodeFacts) -> Handler | None:
    """The handler of NVIDIA's runtime, unless pods get their GPU through CDI."""
    return facts.runtime.nvidia if facts.runtime and not facts.uses_cdi else None


def _jetson_lists(facts: NodeFacts) -> Iterator[Finding]:
    lists = csvdiscovery.discover(facts.view.driver, facts.settings.csv_dir, facts.view.dev)
    for problem in lists.problems:
        yield warning("csv-line", str(problem), "correct or remove that line")
    files = [f.path for f in lists.found if f.kind == "sym" and not facts.view.driver.hops(f.path)]
    if files:
        # Only NVIDIA's runtime makes a link where such a file is mounted, and only for libraries.
        breaks = _injecting_handler(facts) and any(".so" in os.path.basename(path) for path in files)
        yield (failure if breaks else warning)(
            "sym-is-not-a-link",
            f"{len(files)} `sym` entries are no links, such as {files[0]}; NVIDIA's runtime can fail containers "
            "with 'device or resource busy'",
            "remove them and copy them again as links (cp -a), or run scripts/enable-gpu-in-kind.sh again",
        )
