"""Brings each GPU to the MIG layout that the node's label names, and says how far that has got.

Every GPU is planned before any is touched, so a config that cannot fit changes nothing. Each GPU then has a hold of its
own, for just the instances that have to go, and so waits for no other GPU's pods. The plan is made anew in each
reconcile, and follows the pods as they end.
"""

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.agent.planner.draft import TIMER_SLACK, Draft
from deviceplugin.agent.planner.holders import grants_by_uid, is_active
from deviceplugin.agent.planner.maintenance.own_holds import (
    any_left,
    ask_for_blockers,
    is_managed,
    is_ready,
    others_on,
    own_hold,
    requested,
)
from deviceplugin.agent.planner.observation import Observation
from deviceplugin.errors import BadInputError
from deviceplugin.maintenance.mig.changes import is_named, plan_change, with_shifted_index
from deviceplugin.maintenance.mig.layouts import wanted_layouts
from deviceplugin.maintenance.mig.placement import Usage
from deviceplugin.maintenance.mig.serving import check_servable, strategy_warning
from deviceplugin.model.assignments import Action, Assignment
from deviceplugin.model.atoms import any_overlap, atom, atom_of
from deviceplugin.model.evidence import Unknown, known_or
from deviceplugin.model.inventory import Gpu, Inventory
from deviceplugin.model.ledger import EventType
from deviceplugin.model.maintenance import LayoutChange, LayoutFailure, LayoutJob, MigRecord
from deviceplugin.model.mig import CONFIG_LABEL, Layout
from deviceplugin.model.owners import Owner
from deviceplugin.model.report import PluginReport
from deviceplugin.parsing.text import one_line

_RETRY_SECONDS = 300


class _Progress(Struct):
    """What is left to do, as one reconcile works it out."""

    changes: list[LayoutChange] = []
    holds: list[Assignment] = []
    waits: list[str] = []
    failures: dict[str, LayoutFailure] = {}


def request(draft: Draft, *, paused: bool) -> tuple[list[Assignment], list[LayoutChange]]:
    observed = draft.observed
    if (record := _record(draft)) is None:
        draft.mig = None
        return [], []
    record = _with_outcome(draft, record)
    progress = _Progress()
    if observed.job or observed.scan_outdated or not (observed.inventory and any(g.responds for g in observed.gpus)):
        # The hardware may not be what the scan shows. The holds stay, but may be outdated, so they evict nobody.
        progress.holds = [replace(hold, if_busy="wait") for hold in requested(draft, Action.REPARTITION)]
    elif not paused:
        try:
            record = _plan(draft, record, observed.inventory, progress)
        except BadInputError as error:
            progress = _Progress()
            record = replace(record, state="failed", message=one_line(str(error)))
    _announce(draft, record)
    draft.mig = record
    return ([], []) if paused else (progress.holds, progress.changes)


def next_job(draft: Draft, changes: list[LayoutChange]) -> LayoutJob | None:
    ready = [change for change in changes if _may_start(draft, change)]
    holds = tuple(_hold_id(change.gpu) for change in ready if change.atoms)
    return LayoutJob(holds, tuple(ready)) if ready else None


def _may_start(draft: Draft, change: LayoutChange) -> bool:
    if not change.atoms:
        return not _hold_in_the_way(draft, change.gpu, [change.gpu.id])
    hold = draft.allocations.get(_hold_id(change.gpu))
    is_own = hold is not None and hold.assignment.action == Action.REPARTITION and hold.atoms == change.atoms
    return is_own and is_ready(draft, _hold_id(change.gpu))


def _hold_id(gpu: Gpu) -> str:
    return f"gpuplug.mig.{gpu.index}"


def _record(draft: Draft) -> MigRecord | None:
    """While the Node is unknown, the last label counts."""
    labels = draft.observed.node_labels
    if not draft.observed.capabilities.mig_if_busy:
        return None
    if isinstance(labels, Unknown):
        return draft.mig
    if not (name := labels.get(CONFIG_LABEL)):
        return None
    if draft.mig is None:
        return MigRecord(config=name)
    is_new = name != draft.mig.config
    return replace(draft.mig, config=name, state="pending", message="", failures={}) if is_new else draft.mig


def _with_outcome(draft: Draft, record: MigRecord) -> MigRecord:
    observed, state = draft.observed, draft.observed.job
    if not (state and state.done and isinstance(state.job, LayoutJob)):
        return record
    failures = dict(record.failures)
    for change in state.job.changes:
        if failure := state.failures.get(change.gpu.id):
            failures[change.gpu.id] = LayoutFailure(
                layout=change.layout,
                message=one_line(failure.message),
                time=observed.now,
                boot_id=observed.inventory.boot_id if observed.inventory else "",
                needs_reboot=failure.needs_reboot,
            )
        else:
            message = f"GPU {change.gpu.index} now has {change.layout}"
            draft.emit(EventType.MIG_LAYOUT_CHANGED, message, None, (change.gpu.id,))
    return replace(record, failures=failures)


def _plan(draft: Draft, record: MigRecord, inventory: Inventory, progress: _Progress) -> MigRecord:
    """Raises if the config cannot be read, or cannot fit."""
    observed, configs = draft.observed, draft.observed.mig_configs
    if isinstance(configs, Unknown):
        raise BadInputError(configs.why)
    layouts = wanted_layouts(record.config, configs, [gpu for gpu in inventory.gpus if gpu.responds])
    managed = [gpu for gpu in inventory.gpus if is_managed(draft, gpu)]
    layouts = {gpu.id: layouts[gpu.id] for gpu in managed if gpu.id in layouts}
    if plugin := _device_plugin(observed):
        check_servable(layouts, [gpu for gpu in inventory.gpus if gpu.id not in draft.fabric], plugin)
    shifted = with_shifted_index(inventory.gpus, configs.get(record.config, ()))
    placements, changing = {}, []
    for gpu in managed:
        if gpu.id in record.placements and (gpu.id in layouts or gpu.id in shifted or not gpu.responds):
            placements[gpu.id] = record.placements[gpu.id]
        if not gpu.responds and is_named(gpu, configs.get(record.config)):
            progress.waits.append(f"GPU {gpu.index} does not answer")
        elif gone := shifted.get(gpu.id):
            remedy = f"if it is gone for good, use `gpuplug health clear {gone}`"
            progress.waits.append(f"the index of GPU {gpu.index} may have shifted, since {gone} is away; {remedy}")
        elif gpu.id in layouts and not _is_left_to_dra(draft, gpu, layouts[gpu.id], progress):
            usage = _usage(draft, gpu, record)
            change = plan_change(gpu, layouts[gpu.id], usage, inventory, observed.reset_peers)
            if change is None or change.is_needed:
                changing.append(gpu.id)
                _pursue(draft, record, gpu, change, progress)
            elif gpu.mig_enabled:
                placements[gpu.id] = tuple(partition.placement for partition in gpu.attributes.partitions)
            else:
                placements.pop(gpu.id, None)
    state, message = _state(draft, progress)
    if state == "success":
        message = _warning(draft, layouts)
    return MigRecord(
        config=record.config,
        state=state,
        message=one_line(message),
        placements=placements,
        changing=tuple(changing),
        failures=progress.failures,
    )


def _device_plugin(observed: Observation) -> PluginReport | None:
    return next((report for report in observed.reports if report.mig_strategy), None)


def _warning(draft: Draft, layouts: dict[str, Layout]) -> str:
    """Why a config that is applied may not do what was meant."""
    if not layouts:
        return "it names none of this node's GPUs that have MIG"
    of_plugin = {unit.gpu for unit, entry in draft.units.items() if entry.owner == Owner.KUBERNETES}
    plugin = _device_plugin(draft.observed)
    return strategy_warning({key: layouts[key] for key in of_plugin & layouts.keys()}, plugin) if plugin else ""


def _is_left_to_dra(draft: Draft, gpu: Gpu, layout: Layout, progress: _Progress) -> bool:
    """With DynamicMIG, the DRA driver offers a GPU's free room, and turns its MIG mode on and off."""
    entry = draft.before.units.get(gpu.id)
    if entry is None or (entry.taken_from if entry.owner == Owner.HOLD else entry.owner) != Owner.DRA:
        return False
    is_dynamic = next((report.dynamic_mig for report in draft.observed.reports if report.dynamic_mig is not None), None)
    if is_dynamic is None:
        progress.waits.append(f"GPU {gpu.index} is DRA's, and `gpuplug dra` does not report")
    elif is_dynamic and layout.enabled:
        problem = f"GPU {gpu.index} is DRA's, which makes its MIG instances on demand"
        raise BadInputError(problem, "leave it out of the config, or turn the gate DynamicMIG off")
    return is_dynamic is not False


def _usage(draft: Draft, gpu: Gpu, record: MigRecord) -> Usage:
    """An assignment that names an instance pins it, whatever its binding."""
    named = (held for other in others_on(draft, [gpu.id], _hold_id(gpu)) for held in other.parsed)
    own = draft.allocations.get(_hold_id(gpu))
    return Usage(
        pinned=frozenset(held.gi for held in named if held.gpu == gpu.id and held.gi is not None),
        busy=_busy_instances(gpu, draft.observed),
        taken=frozenset(held.gi for held in (own.parsed if own else ()) if held.gi is not None),
        remembered=frozenset(record.placements.get(gpu.id, ())),
    )


def _busy_instances(gpu: Gpu, observed: Observation) -> frozenset[int]:
    """This only guides the plan. The move decides whether an instance is free."""
    if not gpu.instances:
        return frozenset()
    granted = (
        atom_of(g.device_id, observed.inventory) for g in grants_by_uid(observed) if is_active(g.pod, observed.pods)
    )
    of_pods = {placed.gi for placed in granted if placed and placed.gpu == gpu.id}
    of_processes = {process.gi for process in known_or(observed.gpu_processes.get(gpu.id, ()), ())}
    return frozenset(gi for gi in of_pods | of_processes if gi is not None)


def _hold_in_the_way(draft: Draft, gpu: Gpu, gpu_ids: list[str]) -> str | None:
    """The id of a hold that has the free room of one of these GPUs, or any part of a peer."""
    for other in others_on(draft, gpu_ids, _hold_id(gpu)):
        on_gpus = [held for held in other.parsed if held.gpu in gpu_ids]
        if other.is_hold and any(held.gi is None or held.gpu != gpu.id for held in on_gpus):
            return other.id
    return None


def _pursue(draft: Draft, record: MigRecord, gpu: Gpu, change: LayoutChange | None, progress: _Progress) -> None:
    """Asks for what the change needs, unless something is in its way. None stands for one that a hold prevents."""
    if change is None:
        ids = ", ".join(other.id for other in others_on(draft, [gpu.id], _hold_id(gpu)))
        progress.waits.append(f"GPU {gpu.index} has instances in the way that are assigned to {ids}")
        return
    if failure := _standing_failure(draft, record, change):
        progress.failures[gpu.id] = failure
        if failure.needs_reboot:
            return
        if (left := failure.time + _RETRY_SECONDS - draft.observed.now) > 0:
            draft.requeue(left + TIMER_SLACK)
            return
    gpu_ids, atoms = [gpu.id, *(peer.id for peer in change.peers)], [atom(name) for name in change.atoms]
    # A claim's pod is never evicted. Neither is any pod for a change that has failed before, or that the device plugin
    # may yet turn out not to serve.
    has_claims = any(entry.owner == Owner.DRA for unit, entry in draft.units.items() if unit.gpu in gpu_ids)
    is_unchecked = _device_plugin(draft.observed) is None
    evict = draft.observed.capabilities.mig_if_busy == "evict" and not (failure or has_claims or is_unchecked)
    in_the_way = _hold_in_the_way(draft, gpu, gpu_ids) or next(
        (hold.id for hold in progress.holds if any_overlap(map(atom, hold.devices), atoms)), None
    )
    obstacles = [f"hold {in_the_way} has it"] if in_the_way else []
    can_be_blocked = change.needs_reset or (evict and change.plan.mode is not None)
    own = draft.allocations.get(_hold_id(gpu))
    if not obstacles and can_be_blocked and not (own and own.atoms == change.atoms):
        obstacles = ask_for_blockers(draft, gpu_ids)
    if obstacles:
        progress.waits.append(f"GPU {gpu.index}: {obstacles[0]}")
        return
    progress.changes.append(change)
    if change.atoms:
        reason = f"MIG config {record.config}"
        progress.holds.append(own_hold(_hold_id(gpu), Action.REPARTITION, change.atoms, evict=evict, reason=reason))


def _standing_failure(draft: Draft, record: MigRecord, change: LayoutChange) -> LayoutFailure | None:
    failure, inventory = record.failures.get(change.gpu.id), draft.observed.inventory
    if not (failure and inventory) or (failure.layout, failure.boot_id) != (change.layout, inventory.boot_id):
        return None
    return None if failure.needs_reboot and not change.gpu.attributes.mig_pending else failure


def _state(draft: Draft, progress: _Progress) -> tuple[str, str]:
    """The value of the state label, and why. A second try does not take `failed` back before it has worked."""
    changing = [change.gpu.index for change in progress.changes if change.gpu.id not in progress.failures]
    if failed := [failure.message for failure in progress.failures.values() if not failure.needs_reboot]:
        return "failed", "; ".join(failed)
    if changing or progress.waits:
        return "pending", "; ".join([*([f"changing GPU {', '.join(changing)}"] if changing else []), *progress.waits])
    if any_left(draft, Action.REPARTITION):
        return "pending", "giving the GPUs back"
    if progress.failures:
        return "rebooting", "; ".join(failure.message for failure in progress.failures.values())
    return "success", ""


def _announce(draft: Draft, record: MigRecord) -> None:
    name, before = record.config, draft.before.mig
    if record.state == "failed":
        message = f"the MIG config {name} has failed: {record.message}"
        draft.alarm(f"mig {name} {record.message}", EventType.MIG_CONFIG_FAILED, "MigConfigFailed", message)
    elif record.state == "rebooting":
        message = f"the MIG config {name} needs a reboot, which gpuplug leaves to you: {record.message}"
        draft.alarm(f"mig reboot {name}", EventType.REBOOT_REQUIRED, "RebootRequired", message)
    elif record.state == "success" and (before is None or (before.config, before.state) != (name, "success")):
        warning = f"; {record.message}" if record.message else ""
        draft.emit(EventType.MIG_CONFIG_APPLIED, f"the MIG config {name} is applied{warning}", None, ())
