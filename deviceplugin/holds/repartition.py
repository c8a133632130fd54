"""Plans a MIG config for this node from a command, and applies it under a hold, or alone where no agent runs."""

import contextlib
import os
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.agent import client
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.gpu.daemons import has_fabric_manager
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.errors import NvmlError
from deviceplugin.gpu.scanner import Scan
from deviceplugin.holds.files import FileStore
from deviceplugin.holds.requests import attributed, require_maintenance
from deviceplugin.host.files import make_folder
from deviceplugin.host.live import try_lock
from deviceplugin.kubelet.checkpoint import FILE_NAME
from deviceplugin.maintenance.blockers import reset_blockers
from deviceplugin.maintenance.mig.apply import apply_changes
from deviceplugin.maintenance.mig.changes import is_named, plan_change, with_shifted_index
from deviceplugin.maintenance.mig.config_file import read_configs
from deviceplugin.maintenance.mig.layouts import wanted_layouts
from deviceplugin.maintenance.mig.placement import Usage
from deviceplugin.maintenance.mig.serving import check_servable, strategy_warning
from deviceplugin.maintenance.peers import reset_peers
from deviceplugin.maintenance.scan import scanned
from deviceplugin.model.assignments import OWN_SOURCE, Action, Assignment
from deviceplugin.model.atoms import Atom, any_overlap, atom
from deviceplugin.model.inventory import Gpu
from deviceplugin.model.ledger import Ledger
from deviceplugin.model.maintenance import Failure, LayoutChange
from deviceplugin.model.owners import Owner
from deviceplugin.model.status import Status
from deviceplugin.settings.table import Settings
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths
from deviceplugin.state.reports import live_reports

_Users = list[tuple[Atom, str]]  # each part of a GPU that is in use, with its user's name


class Step(Struct, frozen=True):
    """What a config means for one GPU."""

    gpu: Gpu
    change: LayoutChange | None = None  # None: the GPU is left alone
    note: str = ""  # why it is left alone
    obstacle: str = ""  # what prevents the change, with the remedy
    users: tuple[str, ...] = ()  # the pods and processes that have to leave first


class Survey(Struct, frozen=True):
    scan: Scan
    steps: tuple[Step, ...]
    warning: str = ""

    @property
    def changes(self) -> list[LayoutChange]:
        return [step.change for step in self.steps if step.change and step.change.is_needed]


def survey(name: str, settings: Settings, discovery: Discovery, status: Status | None) -> Survey:
    """Raises if the config cannot fit. `status` is None where no agent runs."""
    configs = read_configs(settings)
    discovery.nvml.with_attributes = True
    with scanned(settings, discovery) as scan:
        assert scan.inventory is not None
        inventory, users = scan.inventory, [*_pods(status), *_processes(discovery, scan)]
    absent = _absent(status)
    named = [gpu.id for gpu in absent if is_named(gpu, configs.get(name))]
    if gone := [*named, *with_shifted_index([*inventory.gpus, *absent], configs.get(name, ())).values()]:
        problem = f"{gone[0]} does not answer, and the config names it or an index that may have shifted"
        raise GpuplugError(problem, f"mend it, or if it is gone for good, use `gpuplug health clear {gone[0]}`")
    layouts = wanted_layouts(name, configs, inventory.gpus)
    peers = reset_peers(inventory, fabric_manager=has_fabric_manager(scan.view))
    held, left_alone = _assigned(settings, status), _left_alone(settings, status)
    steps = []
    for gpu in (gpu for gpu in inventory.gpus if gpu.id in layouts):
        if note := left_alone.get(gpu.id):
            steps.append(Step(gpu, note=note))
            continue
        usage = Usage(pinned=_instances(gpu, held), busy=_instances(gpu, users))
        change = plan_change(gpu, layouts[gpu.id], usage, inventory, peers)
        steps.append(_step(gpu, change, held, users))
    if (plugin := next((report for report in live_reports(settings) if report.mig_strategy), None)) is None:
        return Survey(scan, tuple(steps))
    layouts = {gpu_id: layout for gpu_id, layout in layouts.items() if gpu_id not in left_alone}
    check_servable(layouts, [gpu for gpu in inventory.gpus if gpu.id in plugin.gpus], plugin)
    return Survey(scan, tuple(steps), strategy_warning(layouts, plugin))


def _absent(status: Status | None) -> list[Gpu]:
    return [Gpu(id=gpu.id, index=gpu.index, fault="missing") for gpu in (status.gpus if status else ()) if gpu.missing]


def _step(gpu: Gpu, change: LayoutChange | None, held: _Users, users: _Users) -> Step:
    atoms = [atom(name) for name in change.atoms] if change else [Atom(gpu.id)]
    # Whoever holds the whole GPU has its free room too.
    holds = [name for where, name in held if any_overlap([where], atoms) or where == Atom(gpu.id, slot=where.slot)]
    if change is None or (change.is_needed and holds):
        return Step(gpu, change, obstacle=f"{', '.join(dict.fromkeys(holds))} is in the way; release it first")
    return Step(gpu, change, users=tuple(dict.fromkeys(name for where, name in users if any_overlap([where], atoms))))


def _instances(gpu: Gpu, users: _Users) -> frozenset[int]:
    return frozenset(where.gi for where, _ in users if where.gpu == gpu.id and where.gi is not None)


def _pods(status: Status | None) -> Iterator[tuple[Atom, str]]:
    for gpu in status.gpus if status else ():
        if gpu.pods is None:
            yield Atom(gpu.id), "its pods, which the agent cannot list now"
        yield from ((atom(name), f"pod {pod.name}") for pod in gpu.pods or () for name in pod.atoms)


def _processes(discovery: Discovery, scan: Scan) -> Iterator[tuple[Atom, str]]:
    gpu_ids = [gpu.id for gpu in (scan.inventory.gpus if scan.inventory else ()) if gpu.mig_capable]
    for gpu_id, found in discovery.nvml.processes_of_each(gpu_ids).items():
        if isinstance(found, NvmlError):
            yield Atom(gpu_id), "its processes, which the driver does not list"
        else:
            yield from ((Atom(gpu_id, process.gi), f"process {process.pid}") for process in found)


def _assigned(settings: Settings, status: Status | None) -> _Users:
    """The atoms of holds, and the instances that any assignment names. The ledger has them even without an agent."""
    ledger = stored.load(Paths(settings).ledger, Ledger)
    allocations = [*ledger.allocations.values(), *(old.allocation for old in ledger.terminating)] if ledger else []
    return [
        (held, f"{one.binding} {one.id}")
        for one in allocations
        for held in one.parsed
        if (one.is_hold or held.gi is not None) and not (status and one.assignment.source == OWN_SOURCE)
    ]


def _left_alone(settings: Settings, status: Status | None) -> dict[str, str]:
    if status is None:
        return {}
    notes = {gpu.id: "it is excluded" for gpu in status.gpus if gpu.excluded}
    notes |= {fabric.id: "it is the fabric's" for fabric in status.fabric}
    if any(report.dynamic_mig for report in live_reports(settings, Owner.DRA)):
        of_dra = (gpu.id for gpu in status.gpus if gpu.owners.get(gpu.id) == Owner.DRA)
        notes |= dict.fromkeys(of_dra, "DRA makes its instances on demand")
    return notes


def check_unblocked(found: Survey, settings: Settings) -> None:
    """Raises for whatever would stop the work half-way."""
    obstacles = [f"GPU {step.gpu.index}: {step.obstacle}" for step in found.steps if step.obstacle]
    for change in (change for change in found.changes if change.plan.mode is not None):
        obstacles += (why for gpu in (change.gpu, *change.peers) for why in reset_blockers(settings, found.scan, gpu))
    if obstacles:
        raise GpuplugError("\n".join([*dict.fromkeys(obstacles), "Nothing was changed."]))


def apply_under_hold(
    found: Survey, request: Assignment, settings: Settings, discovery: Discovery, timeout: float | None
) -> dict[str, Failure]:
    store = FileStore(Paths(settings))
    require_maintenance(store)
    atoms = tuple(dict.fromkeys(name for change in found.changes for name in change.atoms))
    # A peer is held whole, and an assignment may not name one of its instances as well.
    atoms = tuple(name for name in atoms if atom(name).gi is None or atom(name).gpu not in atoms)
    request = attributed(store, replace(request, devices=atoms, action=Action.MAINTAIN), None)
    taken = (gpu for gpu in store.status.gpus if client.overlapping([gpu.id], atoms))
    if request.evicts and any(Owner.DRA in gpu.owners.values() for gpu in taken):  # A claim's pod is never evicted.
        request = replace(request, if_busy="wait")
    with store.borrowing(request, timeout) if atoms else contextlib.nullcontext(), client.interruptible():
        return apply_changes(settings, discovery.nvml, found.changes)


def apply_alone(found: Survey, settings: Settings, discovery: Discovery) -> dict[str, Failure]:
    """Call inside `without_agent`. Nothing can take a GPU from its users then, so there must be none."""
    if busy := next((step for step in found.steps if step.users), None):
        problem = f"GPU {busy.gpu.index} would have to be taken from {', '.join(busy.users)}"
        raise GpuplugError(problem, "end that first. Nothing was changed")
    with client.interruptible():
        return apply_changes(settings, discovery.nvml, found.changes)


@contextlib.contextmanager
def without_agent(settings: Settings) -> Iterator[None]:
    """Keeps an agent from starting, which could bind a hold to an instance that is about to go."""
    paths, checkpoint = Paths(settings), os.path.join(settings.plugin_dir, FILE_NAME)
    make_folder(paths.agent_lock.parent)
    if (lock := try_lock(paths.agent_lock)) is None:
        raise GpuplugError("an agent is starting, or another `gpuplug mig apply` runs", "try again")
    try:
        if os.path.lexists(checkpoint):
            problem = f"{checkpoint} shows a kubelet, and only an agent can tell whether a pod has a GPU"
            raise BadInputError(problem, "start `gpuplug agent`")
        yield
    finally:
        os.close(lock)
