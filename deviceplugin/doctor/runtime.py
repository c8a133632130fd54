"""Checks that the container runtime acts on the plugin's Allocate responses, which the messages call its "answers".

A response reaches a container in one of two ways. The runtime reads CDI names itself, if it has CDI on. Only NVIDIA's
runtime reads the variable or the mounts, and `toolkit_rules.py` models what it does with them. As the default handler,
NVIDIA's runtime can also stop a container that does not need it.

The running config decides, and the config files are judged as well, to warn of what a restart would break.
"""

import fnmatch
import os
from collections.abc import Iterator

from msgspec.structs import replace

from deviceplugin.doctor import toolkit_rules
from deviceplugin.doctor.facts import NodeFacts
from deviceplugin.doctor.finding import Finding, failure, ok, unchecked, warning
from deviceplugin.doctor.running_runtime import FoundRuntime
from deviceplugin.doctor.runtime_config import CDI_SINCE, Handler, Runtime, dotted, program_version
from deviceplugin.doctor.specs import defined_devices
from deviceplugin.doctor.toolkit_config import ACCEPTS_MOUNTS, ACCEPTS_VARIABLE, read_nvidia_runtime
from deviceplugin.host.layouts import PROGRAM_FOLDERS
from deviceplugin.kubelet.evidence import checkpoint_view
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.owners import EVERYTHING
from deviceplugin.plugin.policy.answer import CDI_VENDOR
from deviceplugin.plugin.policy.offer import offer
from deviceplugin.settings.table import DEFAULT_ANNOTATION_PREFIX

_CRI_FIELD_SINCE = (1, 7, 2)
_KUBELET_PASSES_CDI_SINCE = (1, 29)


def check_runtime(facts: NodeFacts) -> Iterator[Finding]:
    found = facts.found_runtime
    if not isinstance(found, FoundRuntime):
        yield unchecked(str(found))
        return
    runtime = found.runtime
    if not facts.plugin.instance:
        evidence = f"no plugin says how it answers, so whether {runtime.name} acts on that is unknown"
        yield unchecked(evidence, "run this in the plugin's pod")
    else:
        yield from _check_now_and_after_restart(facts, found)
    if found.invalid_file:
        evidence = f"{runtime.name} runs, and would not start again: {found.invalid_file}"
        yield warning("broken-at-restart", evidence, "correct that file before the next restart")
    if runtime.nvidia and runtime.nvidia_is_default:
        yield from _default_gives_gpus(facts, runtime.nvidia)
    if runtime.nvidia and runtime.systemd_cgroups:
        yield from _lost_at_reload(facts, runtime)


def _check_now_and_after_restart(facts: NodeFacts, found: FoundRuntime) -> Iterator[Finding]:
    runtime = found.runtime
    now = list(_judge(facts, runtime))
    if found.unconfirmed:
        yield unchecked(f"the running {runtime.name}: {found.unconfirmed}")
        for finding in now:
            by_files = f"by the files alone, {finding.evidence}"
            yield unchecked(by_files) if finding.level == "ok" else replace(finding, evidence=by_files)
        return
    later = list(_judge(facts, found.after_restart)) if found.after_restart else now
    if _failures(now) and not _failures(later):
        fix = f"restart {runtime.name}: {runtime.file} is right, and was edited since it started"
        now = [replace(finding, fix=fix) if finding.level == "failure" else finding for finding in now]
    yield from now
    if not _failures(now):
        for finding in _failures(later):
            evidence = f"{runtime.name} does not run with what {runtime.file} says; once it does, {finding.evidence}"
            yield warning("broken-at-restart", evidence, finding.fix)


def _failures(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.level == "failure"]


def _judge(facts: NodeFacts, runtime: Runtime) -> Iterator[Finding]:
    """Whether an ordinary pod gets its GPU: one that is not privileged, and names no runtime class."""
    answers = f"the plugin answers with {','.join(facts.plugin.list_strategies)}"
    by_runtime = not {"envvar", "volume-mounts"}.isdisjoint(facts.plugin.list_strategies)
    by_cdi = _reads_cdi(facts, runtime)
    outcome = _toolkit_outcome(facts, runtime.nvidia, by_cdi=by_cdi) if runtime.nvidia else None
    default = outcome if runtime.nvidia_is_default else None
    if default and default.stops:
        yield default.finding
    elif by_cdi:
        yield from _by_cdi(facts, runtime)
    elif default and default.finding.level == "ok":
        yield ok(f"{answers}, NVIDIA's runtime is the default, and {default.finding.evidence}")
    elif default and by_runtime:
        yield default.finding
    elif facts.uses_cdi and runtime.cdi is None:
        evidence = f"{runtime.file} does not set enable_cdi, and containerd's version is unknown"
        yield unchecked(evidence, f"before containerd 2.0: {runtime.enable_cdi_fix}")
    elif by_runtime and runtime.nvidia and outcome:
        yield _runtime_class(facts, runtime, runtime.nvidia)
        if outcome.finding.level != "ok":
            yield outcome.finding
    elif facts.uses_cdi:
        yield _cdi_off(facts, runtime)
    else:
        evidence = f"{answers}, which only NVIDIA's runtime reads, and {runtime.name} has none"
        fix = f"{_use_cdi_fix(facts, runtime)}; or {_make_default_fix(facts, runtime)}"
        yield failure("envvar-without-nvidia-runtime", evidence, fix)


def _reads_cdi(facts: NodeFacts, runtime: Runtime) -> bool:
    strategies = facts.plugin.list_strategies
    by_field = "cdi-cri" in strategies and (runtime.version is None or runtime.version >= _CRI_FIELD_SINCE)
    return bool(runtime.cdi) and (by_field or _annotation_prefix(facts).startswith(DEFAULT_ANNOTATION_PREFIX))


def _annotation_prefix(facts: NodeFacts) -> str:
    """Empty if the plugin's responses have no annotation."""
    if "cdi-annotations" not in facts.plugin.list_strategies:
        return ""
    return facts.settings.cdi_annotation_prefix or DEFAULT_ANNOTATION_PREFIX


def _by_cdi(facts: NodeFacts, runtime: Runtime) -> Iterator[Finding]:
    def plain(folder: str) -> str:
        return os.path.normpath(folder).removeprefix("/var")  # /var/run is a link to /run.

    ours, strategies = facts.settings.cdi_dir, facts.plugin.list_strategies
    if plain(ours) not in map(plain, runtime.cdi_folders) and not facts.is_read_by(runtime, ours):
        evidence = f"{runtime.name} reads CDI specs in {', '.join(runtime.cdi_folders)}, and not in {ours}"
        yield failure("cdi-off", evidence, f"add it to cdi_spec_dirs in {runtime.file}, and restart {runtime.name}")
    elif "cdi-annotations" not in strategies and (kubelet := _old_kubelet(facts)):
        evidence = f"kubelet {kubelet} drops the answers of cdi-cri, unless its gate DevicePluginCDIDevices is on"
        yield unchecked(evidence, "set DEVICE_LIST_STRATEGY=cdi-annotations")
    else:
        yield ok(f"the plugin answers with {','.join(strategies)}, and {runtime.name} has CDI on")


def _old_kubelet(facts: NodeFacts) -> str | None:
    version = program_version(facts.view.host, tuple(f"{folder}/kubelet" for folder in PROGRAM_FOLDERS))
    return dotted(version) if version and version < _KUBELET_PASSES_CDI_SINCE else None


def _toolkit_outcome(facts: NodeFacts, handler: Handler, *, by_cdi: bool) -> toolkit_rules.Outcome:
    plugin, inventory = facts.plugin, facts.inventory
    nvidia = read_nvidia_runtime(facts.view.host, handler)
    settings = replace(facts.settings, device_id_strategy=plugin.id_strategy)
    resources = offer(inventory, settings, EVERYTHING) if inventory else ()
    devices = [device for resource in resources for device in resource.devices.values() if not device.fault]
    prefix = _annotation_prefix(facts)
    passed_on = any(fnmatch.fnmatchcase(f"{prefix}nvidia-device-plugin_", pattern) for pattern in handler.annotations)
    request = toolkit_rules.Request(
        platform=inventory.platform if inventory else None,
        names=tuple(device.runtime_name for device in devices),
        variable=not by_cdi and not {"envvar", "volume-mounts"}.isdisjoint(plugin.list_strategies),
        mounts="volume-mounts" in plugin.list_strategies,
        annotation=prefix if passed_on else "",
        cdi_names=tuple(f"{CDI_VENDOR}/gpu={device.cdi_name}" for device in devices),
        passes_nodes=plugin.pass_device_specs,
        defined=defined_devices(facts, nvidia.config.runtime.modes.cdi.spec_dirs),
    )
    return toolkit_rules.outcome(nvidia, request)


def _runtime_class(facts: NodeFacts, runtime: Runtime, handler: Handler) -> Finding:
    """Some clusters give every GPU pod a runtime class. The pods that run show whether this is one."""
    handlers = {handler.name for handler in runtime.nvidia_handlers}
    pods = facts.running_pods or ()
    checkpoint = checkpoint_view(facts.settings.plugin_dir)
    with_class = {pod.uid for pod in pods if pod.handler in handlers}
    by_design = False
    if with_class and not isinstance(checkpoint, Unknown):
        with_gpu = {grant.pod for grant in checkpoint.grants}
        by_design = all(pod.uid in with_class for pod in pods if pod.uid in with_gpu)
    return (warning if by_design else failure)(
        "runtime-class-needed",
        f"NVIDIA's runtime is not the default of {runtime.name}, so a pod without its runtime class gets no GPU",
        f"{_make_default_fix(facts, runtime)}; or give GPU pods runtimeClassName: {handler.name}, "
        "as in manifests/examples/runtime-class.yaml",
    )


def _cdi_off(facts: NodeFacts, runtime: Runtime) -> Finding:
    needed = CDI_SINCE if "cdi-annotations" in facts.plugin.list_strategies else _CRI_FIELD_SINCE
    if runtime.version and runtime.version < needed:
        evidence = f"containerd {dotted(runtime.version)} is too old for the plugin's CDI answers"
        return failure("cdi-off", evidence, "upgrade containerd to 1.7.2 or later")
    if runtime.cdi:
        evidence = f"{runtime.name} reads only annotations that start with {DEFAULT_ANNOTATION_PREFIX}"
        return failure("cdi-off", evidence, "unset CDI_ANNOTATION_PREFIX")
    evidence = f"CDI is off in {runtime.name}, so pods start without their GPU"
    return failure("cdi-off", evidence, runtime.enable_cdi_fix)


def _use_cdi_fix(facts: NodeFacts, runtime: Runtime) -> str:
    """Lists every step that is still needed, since pods get no GPU until all are done."""
    folder = facts.settings.cdi_dir
    steps = ["set DEVICE_LIST_STRATEGY=cdi-cri"]
    if not facts.is_read_by(runtime, folder):
        steps.append(f"mount the host's {folder} at {folder} in the plugin's container")
    if runtime.version and runtime.version < _CRI_FIELD_SINCE:
        steps.append("upgrade containerd to 1.7.2 or later")
    if not runtime.cdi:
        steps.append(runtime.enable_cdi_fix)
    return ", and ".join(steps)


def _make_default_fix(facts: NodeFacts, runtime: Runtime) -> str:
    if facts.view.host.is_folder("/kind"):
        return "run `scripts/enable-gpu-in-kind.sh --runtime nvidia`"
    install = "" if runtime.nvidia else "install NVIDIA's container toolkit, "
    if runtime.name != "CRI-O" and not runtime.file.startswith("/etc/containerd/"):
        # A distribution rewrites its containerd's file at each start.
        return f"{install}make nvidia the default runtime in the distribution's own settings"
    flag = "crio" if runtime.name == "CRI-O" else "containerd"
    return f"{install}run `nvidia-ctk runtime configure --runtime={flag} --set-as-default` and restart {runtime.name}"


def _default_gives_gpus(facts: NodeFacts, handler: Handler) -> Iterator[Finding]:
    nvidia = read_nvidia_runtime(facts.view.host, handler)
    if toolkit_rules.obeys_variable(nvidia, facts.inventory.platform if facts.inventory else None):
        yield warning(
            "default-runtime-gives-gpus",
            "NVIDIA's runtime is the default, so a pod that asks for no GPU gets all of them if its image sets "
            "NVIDIA_VISIBLE_DEVICES=all; such a pod also gets round a hold",
            f"make runc the default and use cdi-cri; or use volume-mounts, with {ACCEPTS_VARIABLE} = false and "
            f"{ACCEPTS_MOUNTS} = true in {nvidia.file}, which on a Jetson needs toolkit 1.18",
        )


def _lost_at_reload(facts: NodeFacts, runtime: Runtime) -> Iterator[Finding]:
    effect = "so with systemd cgroups, `systemctl daemon-reload` takes the GPU from running pods"
    dev = facts.view.dev
    node = dev.stat("/dev/nvidiactl")
    if not _reads_cdi(facts, runtime) and not facts.plugin.pass_device_specs:
        yield warning("lost-at-daemon-reload", f"the runtime is not told of the nodes, {effect}", "use cdi-cri")
    elif node and not dev.resolve(f"/dev/char/{os.major(node.st_rdev)}:{os.minor(node.st_rdev)}"):
        fix = "run `nvidia-ctk system create-dev-char-symlinks --create-all`"
        yield warning("lost-at-daemon-reload", f"/dev/char has no links to the nodes, {effect}", fix)
