"""Checks the CDI specs, as the runtime will read them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from deviceplugin.cdi.folders import conflicts, read_spec, spec_paths
from deviceplugin.cdi.spec import Spec, SpecError, allows, validate
from deviceplugin.doctor.access import AS_ROOT, ClosedError, is_closed
from deviceplugin.doctor.facts import NodeFacts
from deviceplugin.doctor.finding import Finding, failure, ok, unchecked, warning
from deviceplugin.doctor.runtime_config import dotted, local_path
from deviceplugin.parsing.documents import parse_document
from deviceplugin.plugin.policy.answer import CDI_VENDOR
from deviceplugin.state.paths import HOLD_KIND

# The fields that each object of a spec may have, by the key that holds the object. A runtime refuses any other.
_FIELDS = {
    "spec": ("cdiVersion", "kind", "annotations", "containerEdits", "devices"),
    "devices": ("name", "annotations", "containerEdits"),
    "containerEdits": ("env", "deviceNodes", "mounts", "hooks", "additionalGids", "intelRdt", "netDevices"),
    "deviceNodes": ("path", "hostPath", "type", "major", "minor", "fileMode", "permissions", "uid", "gid"),
    "mounts": ("hostPath", "containerPath", "options", "type"),
    "hooks": ("hookName", "path", "args", "env", "timeout"),
}
_READS_0_7_SINCE = (1, 7, 16)
_PLUGIN_SPEC = f"{CDI_VENDOR}-gpu.json"


def check_specs(facts: NodeFacts) -> Iterator[Finding]:
    settings = facts.settings
    static, dynamic = (_as_runtime_sees(facts, folder) for folder in (settings.cdi_static_dir, settings.cdi_dir))
    if settings.host_etc:
        static = str(facts.paths.specs)
    for folder in (dynamic, static):
        if is_closed(folder):
            raise ClosedError(folder)
    paths, ours = spec_paths(static, dynamic), spec_paths(dynamic)
    pods_use_specs = facts.uses_cdi and not (facts.runtime and facts.runtime.cdi is False)
    offers_some = any(resource.healthy for resource in facts.plugin.resources)
    unmounted = dynamic != settings.cdi_dir
    if pods_use_specs and (offers_some or unmounted) and not any(path.name == _PLUGIN_SPEC for path in paths):
        fix = f"mount the host's {settings.cdi_dir} at {settings.cdi_dir} in the plugin's container"
        yield failure("spec-missing", f"{_PLUGIN_SPEC} is in no CDI folder of the host", fix)
    elif pods_use_specs and facts.runtime is None:
        yield unchecked(f"whether the runtime reads {settings.cdi_dir}: {facts.found_runtime}")
    for path in paths:
        file = read_spec(path)
        kind = file.spec.kind if file.spec else ""
        if not any(word in f"{path.name} {kind}" for word in ("nvidia", "gpuplug")):
            continue
        if is_closed(path):
            yield unchecked(f"{path} is closed to this user", AS_ROOT)
            continue
        # A bad spec is a failure only if our own Allocate responses or holds name it.
        in_use = kind == HOLD_KIND or (pods_use_specs and path in ours and CDI_VENDOR in f"{path.name} {kind}")
        problems = list(_problems(facts, path, file.spec)) if file.spec else [("spec-rejected", str(file.problem))]
        for code, evidence in problems:
            fix = "remove or regenerate it; gpuplug repairs its own while it runs"
            yield (failure if in_use else warning)(code, evidence, fix)
        if not problems:
            yield ok(f"{path} is sound")


def _as_runtime_sees(facts: NodeFacts, folder: str) -> str:
    """The host's folder of that name. If our container lacks the mount, its own folder is not the runtime's."""
    if facts.runtime is None or facts.view.host.folder == "/" or facts.is_read_by(facts.runtime, folder):
        return folder
    return local_path(facts.view.host, folder)


def defined_devices(facts: NodeFacts, folders: tuple[str, ...]) -> frozenset[str]:
    """The names that a runtime can inject from these folders of the host."""
    names: set[str] = set()
    for path in spec_paths(*(local_path(facts.view.host, folder) for folder in folders)):
        if is_closed(path):
            raise ClosedError(path)
        if (spec := read_spec(path).spec) and not any(_problems(facts, path, spec)):
            names |= {f"{spec.kind}={device.name}" for device in spec.devices}
    return frozenset(names)


def _problems(facts: NodeFacts, path: Path, spec: Spec) -> Iterator[tuple[str, str]]:
    """Yields the code and the evidence of each problem."""
    try:
        validate(spec)
    except SpecError as error:
        yield "spec-rejected", f"{path}: {error}"
        return
    if fields := list(_unknown_fields(parse_document(path.read_bytes(), str(path)), "spec")):
        yield "spec-rejected", f"{path} has the unknown field {fields[0]}, for which runtimes drop the whole file"
    version = facts.runtime.version if facts.runtime else None
    if version and version < _READS_0_7_SINCE and not allows("0.6.0", spec.cdi_version):
        reader = f"containerd {dotted(version)}"
        yield "spec-rejected", f"{path} is CDI {spec.cdi_version}, which {reader} cannot read (--cdi-max-version)"
    if missing := [p for edits in spec.all_edits for p in edits.host_paths() if not facts.view.has_host_path(p)]:
        yield "spec-stale", f"{path} names {len(set(missing))} paths that do not exist, such as {missing[0]}"
    loaded = facts.inventory.driver_version if facts.inventory and facts.inventory.platform == "nvml" else None
    cuda = [m.host_path for edits in spec.all_edits for m in edits.mounts if "/libcuda.so." in m.host_path]
    if loaded and cuda and not missing and not any(name.endswith(f".so.{loaded}") for name in cuda):
        yield "spec-stale", f"{path} names {cuda[0]}, and driver {loaded} is loaded"
    for conflict in conflicts(spec, path, spec_paths(path.parent)):
        yield "spec-conflict", f"{path}: {conflict}, so runtimes drop it from both"


def _unknown_fields(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _unknown_fields(item, key)
    elif isinstance(value, dict) and key in _FIELDS:
        for field, inner in value.items():
            yield from _unknown_fields(inner, field) if field in _FIELDS[key] else [field]
