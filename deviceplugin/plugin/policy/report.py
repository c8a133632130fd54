"""Decides what the plugin reports of itself: its warnings, its labels, and whether it is ready."""

from msgspec import Struct

from deviceplugin.model.atoms import Atom
from deviceplugin.model.inventory import Inventory
from deviceplugin.model.report import ResourceReport
from deviceplugin.plugin.policy.labels import labels, unserved_labels
from deviceplugin.plugin.policy.offer import Observation, Resource
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.shapes import is_named


class Findings(Struct, frozen=True, kw_only=True):
    """The parts of the report and of the log that take a decision."""

    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...]
    problem: str | None  # why the plugin cannot serve
    labels: dict[str, str]
    faults: dict[Atom, str]
    not_offered: dict[str, str] = {}


def waiting_findings(
    inventory: Inventory | None, settings: Settings, faults: dict[Atom, str], problem: str
) -> Findings:
    """For a plugin that offers nothing, because it has no driver or cannot serve its config."""
    found = unserved_labels(inventory, settings) if inventory else {}
    warning = f"{problem}\n  Looking again until that changes."
    return Findings(warnings=(warning,), problem=problem, labels=found, faults=faults)


def serving_findings(
    observation: Observation,
    resources: tuple[Resource, ...],
    stranded: dict[str, str],
    unmet_requirements: list[str],
    spec_warnings: tuple[str, ...],
) -> Findings:
    """`stranded` has the GPUs that the ledger does not list, with the reason."""
    inventory, config, shapes = observation.inventory, observation.config, observation.shapes
    devices = [device for resource in resources for device in resource.devices.values()]
    # The kubelet's list can show a GPU as unhealthy that the faults do not name as a whole.
    faults = {d.atom: d.fault for d in devices if d.fault and d.atom.gi is None} | observation.faults
    unhealthy = {where.gpu for where in faults}
    notes = [f"GPU {gpu.index} is {gpu.id}, {gpu.name}, healthy" for gpu in inventory.gpus if gpu.id not in unhealthy]
    notes += [f"offering {len(resource.devices)} x {resource.name}" for resource in resources]
    warnings = [*config.warnings, *(f"{gpu} is not offered: {why}" for gpu, why in stranded.items())]
    warnings += [*inventory.warnings, *inventory.gpu_warnings, *unmet_requirements]
    warnings += [f"{where} is unhealthy: {why}" for where, why in faults.items()]
    warnings += [f"{gpu} keeps its old shape: {why}" for gpu, why in shapes.kept.items()]
    return Findings(
        notes=tuple(notes),
        warnings=tuple(warnings),
        problem=serving_problem(observation, spec_warnings),
        labels=labels(inventory, config.wanted, config.settings),
        faults=faults,
        not_offered=_not_offered(observation, {device.atom.gpu for device in devices}) | stranded,
    )


def serving_problem(observation: Observation, spec_warnings: tuple[str, ...]) -> str | None:
    """A rollout must not wait for GPUs that are held or broken, only for a plugin that cannot serve."""
    inventory = observation.inventory
    problems = inventory.warnings if all(gpu.fault for gpu in inventory.gpus) else ()
    if not problems and observation.config.settings.uses_cdi and observation.shapes.live and not observation.defined:
        problems = spec_warnings
    return "; ".join(problems) or None


def not_ready(
    findings: Findings, resources: tuple[ResourceReport, ...], settings: Settings, *, has_no_gpus: bool
) -> str | None:
    """A node without GPUs is ready, so that one DaemonSet can cover nodes with and without them."""
    if findings.problem and not has_no_gpus:
        return findings.problem
    unwatched = (f"the kubelet is not watching {resource.name}" for resource in resources if not resource.registered)
    return next(unwatched, None) if settings.kubelet_socket else None


def _not_offered(observation: Observation, listed: set[str]) -> dict[str, str]:
    """The GPUs that are the plugin's and not excluded, and of which the kubelet has no device, with the reason."""
    settings, shapes = observation.config.settings, observation.shapes.offered
    reasons = {}
    for gpu in observation.inventory.gpus:
        if (
            gpu.id in listed
            or is_named(gpu, settings.exclude_devices)
            or not observation.owners.may_offer(Atom(gpu.id))
        ):
            continue
        if gpu.id not in shapes:
            reasons[gpu.id] = "on a Jetson, only the integrated GPU is offered"
        elif shapes[gpu.id] and settings.uses_cdi:
            reasons[gpu.id] = "no CDI spec defines it; `gpuplug doctor` says why"
        elif gpu.mig_enabled and not gpu.instances:
            reasons[gpu.id] = "it has MIG on and no instance"
    return reasons
