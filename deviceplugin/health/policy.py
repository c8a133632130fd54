"""Health, with a reason and a way back. Pure.

| A fault from                      | Lasts                                                           |
| a reading (ECC, rows, recovery)   | while the reading does, or until it is cleared                  |
| the NVLink fabric                 | until it is ready, or until it is cleared                       |
| a lost GPU, or a passing Xid      | until a quiet period has passed, which doubles for each relapse |
| a hang                            | until a quiet period has passed, which never grows              |
| an Xid that needs a reset, a DBE  | until a reset, a reboot, or `gpuplug health clear`              |
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.health import ClearRequest, Fault, GpuEvent, HealthMemory, History
from deviceplugin.model.inventory import Gpu, Inventory
from deviceplugin.settings.table import Settings

_APPLICATION = {8, 11, 13, 25, 31, 32, *range(39, 42), 60, *range(68, 73), *range(75, 78), 80, *range(82, 87), 88, 89}
_APPLICATION |= {94, *range(96, 106), *range(126, 136), 139}
_APPLICATION |= {109}  # NVIDIA's catalogue wants a reset for it, but it comes on sound GPUs under load
_HARMLESS = {14, 37, 38, 43, 44, 45, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161}
_NEEDS_RESET = {46, 48, 54, 62, 64, 74, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158}
_NEEDS_REBOOT = {79, 151}
_CONTAINED_ECC = 94
_CONTAINED_SECONDS = 30  # for the probe that follows the event to see the counter rise
_EVENT_LAG_SECONDS = 3  # a probe can see the counter rise before the event arrives
_EVERY = {"all", "xids", "0"}
_RECOVERY = ("", "a reset", "a reboot", "draining P2P", "a drain and reset", "IMEX recovery", "a bus reset", "a reboot")
_ENDED_BY_A_RESET = {1, 2, 4, 6, 7}  # the other recovery actions end without one
_REQUEST_SECONDS = 60
_RELAPSE_SECONDS = 3600
_MAX_DOUBLINGS = 6
_WAY_BACK = "`gpuplug reset`, a reboot or `gpuplug health clear` brings it back"
_WHILE_MISSING = (
    "it is listed until it answers again, another GPU takes its place, or `gpuplug health clear` forgets it"
)


def assess(
    memory: HealthMemory,
    inventory: Inventory,
    events: Sequence[GpuEvent],
    cleared: Mapping[str, ClearRequest],
    settings: Settings,
    now: float,
) -> HealthMemory:
    known = memory.gpus
    if memory.boot_id != inventory.boot_id:
        known = {gpu_id: History(cleared=history.cleared) for gpu_id, history in known.items()}
    histories = dict(known)
    for gpu in inventory.gpus:
        history = _cleared(known.get(gpu.id, History()), gpu, cleared.get(gpu.id), now)
        own = [replace(e, atom=str(_atom_of_event(atom(e.atom), gpu))) for e in events if is_about(e, gpu)]
        if not gpu.fault:  # else its readings are old
            history = _after_probe(history, gpu, own, now)
        histories[gpu.id] = _with_faults(history, gpu, own, settings, now)
    return HealthMemory(
        1, inventory.boot_id, {key: history for key, history in histories.items() if history != History()}
    )


def is_about(event: GpuEvent, gpu: Gpu) -> bool:
    """Events carry NVML's UUID, which is not the ID of a Jetson's GPU."""
    return atom(event.atom).gpu in (gpu.id, gpu.uuid)


def _atom_of_event(named: Atom, gpu: Gpu) -> Atom:
    """An event that names an instance that does not exist, such as 0 on a GPU without MIG, is about the parent."""
    existing = [Atom(gpu.id, instance.gi, instance.ci) for instance in gpu.instances]
    for candidate in (Atom(gpu.id, named.gi, named.ci), Atom(gpu.id, named.gi)):
        if any(map(candidate.overlaps, existing)):
            return candidate
    return Atom(gpu.id)


def reasons(memory: HealthMemory, inventory: Inventory, settings: Settings) -> dict[Atom, str]:
    """Why each unhealthy GPU or instance is out, and how it comes back. The most lasting cause is named."""
    found: dict[Atom, str] = {}
    for gpu in inventory.gpus:
        history = memory.gpus.get(gpu.id, History())
        for fault in (fault for fault in history.faults if fault.kind == "reset"):
            way_back = "a reboot or `gpuplug health clear` brings it back" if fault.xid in _NEEDS_REBOOT else _WAY_BACK
            found.setdefault(_atom_of_fault(fault, gpu), f"{fault.reason}; {way_back}")
        if not (_checks_off(settings) or gpu.fault):
            # A GPU on VFIO joins its fabric in the virtual machine, if at all.
            checks_fabric = settings.check_nvlink_fabric and not gpu.passed_through
            for key, reason in _readings(gpu).items():
                if key not in history.accepted and (checks_fabric or not key.startswith("fabric:")):
                    found.setdefault(Atom(gpu.id), reason)
        if gpu.missing:
            found.setdefault(Atom(gpu.id), f"{gpu.fault}; {_WHILE_MISSING}")
        for fault in history.faults:
            way_back = f"it returns by itself after {_quiet(history, fault, settings):g} s without a fault"
            found.setdefault(_atom_of_fault(fault, gpu), f"{fault.reason}; {way_back}")
    return found


def with_faults_of_peer(
    memory: HealthMemory, peer: HealthMemory, cleared: Mapping[str, ClearRequest], settings: Settings
) -> HealthMemory:
    """Adds the lasting faults that the other front end has heard of. Their events are not sent a second time."""
    histories = dict(memory.gpus)
    for gpu_id, theirs in peer.gpus.items() if peer.boot_id == memory.boot_id else ():
        if gpu_id in cleared and cleared[gpu_id].token != theirs.cleared:  # it has not applied the last clear
            continue
        own = histories.get(gpu_id, History())
        lasting = [fault for fault in theirs.faults if fault.kind == "reset" and _is_checked(fault, settings)]
        histories[gpu_id] = replace(own, faults=(*own.faults, *lasting))
    return replace(memory, gpus=histories)


def _atom_of_fault(fault: Fault, gpu: Gpu) -> Atom:
    """With MIG off, a fault that is remembered of an instance is the whole GPU's."""
    return atom(fault.atom) if gpu.mig_enabled else Atom(gpu.id)


def next_return(memory: HealthMemory, after: float) -> float | None:
    times = (fault.returns_at or 0 for history in memory.gpus.values() for fault in history.faults)
    return min((due for due in times if due > after), default=None)


def _checks_off(settings: Settings) -> bool:
    return bool(_EVERY & set(settings.disabled_checks)) and not _EVERY & set(settings.enabled_checks)


def _quiet(history: History, fault: Fault, settings: Settings) -> float:
    if fault.xid is None and _checks_off(settings):
        return 0
    if fault.timed_out:
        return settings.health_quiet
    return settings.health_quiet * (1 << min(max(history.flaps, 0), _MAX_DOUBLINGS))


def _readings(gpu: Gpu) -> dict[str, str]:
    """What an operator may accept, by a key that is stored: it changes when the reading gets worse."""
    health, found = gpu.health, {}
    if health.remapping_failed:
        found["remap"] = "remapping a memory row failed; have the GPU serviced, or run `gpuplug health clear`"
    if action := health.recovery_action:
        wish = _RECOVERY[action] if action < len(_RECOVERY) else f"recovery action {action}"
        found[f"recovery:{action}"] = f"the driver asks for {wish}; that, or `gpuplug health clear`, brings it back"
    if count := health.uncorrected_ecc:
        found[f"ecc:{count}"] = f"{count} uncorrected ECC error(s) since the driver loaded; {_WAY_BACK}"
    if problem := health.fabric_problem:
        found[f"fabric:{problem}"] = (
            f"{problem}; check nvidia-fabricmanager, it returns once that is ready; "
            "where this is normal, set --check-nvlink-fabric=false"
        )
    return found


def _is_insisted(xid: int | None, settings: Settings) -> bool:
    return xid is not None and bool({str(xid), *_EVERY} & set(settings.enabled_checks))


def _is_ignored(xid: int | None, settings: Settings) -> bool:
    return not _is_insisted(xid, settings) and (str(xid) in settings.disabled_checks or _checks_off(settings))


def _fault_of(event: GpuEvent, gpu: Gpu, settings: Settings, now: float) -> Fault | None:
    xid = event.xid
    if _is_ignored(xid, settings):
        return None
    if xid is None:
        return Fault(atom=event.atom, reason="a double-bit ECC error", kind="reset", at=now)
    if xid in _NEEDS_RESET:
        return Fault(atom=event.atom, reason=f"Xid {xid}", kind="reset", xid=xid, at=now)
    # For the others the driver's recovery action decides, where it tells one: the event starts a probe.
    if _is_insisted(xid, settings) or (xid not in _APPLICATION | _HARMLESS and gpu.health.recovery_action is None):
        return Fault(atom=event.atom, reason=f"Xid {xid}", kind="passing", xid=xid)
    return None


def _cleared(history: History, gpu: Gpu, request: ClearRequest | None, now: float) -> History:
    if request is None or request.token == history.cleared:
        return history
    if request.cause == "reset":  # what the GPU still reports after its reset is still true
        return History(accepted=history.accepted, cleared=request.token)
    if abs(now - request.at) > _REQUEST_SECONDS:
        # A late request ends only the faults that are known to be older, and accepts no reading of today. Its token
        # is stored all the same, because the other front end believes our faults only once we have applied it.
        later = tuple(fault for fault in history.faults if fault.at is None or fault.at > request.at)
        return replace(history, faults=later, cleared=request.token)
    return History(accepted=tuple(_readings(gpu)), cleared=request.token)


def _after_probe(history: History, gpu: Gpu, events: list[GpuEvent], now: float) -> History:
    action, count = gpu.health.recovery_action, gpu.health.uncorrected_ecc
    if history.wanted_reset and action == 0:  # somebody has reset it
        history = replace(history, faults=tuple(fault for fault in history.faults if fault.kind != "reset"))
    if action is not None:
        history = replace(history, wanted_reset=action in _ENDED_BY_A_RESET or (history.wanted_reset and action != 0))
    if any(event.xid == _CONTAINED_ECC for event in events):
        history = replace(history, contained_at=now)

    untold = tuple(name for name, value in (("ecc:", count), ("recovery:", action)) if value is None)
    accepted = tuple(key for key in history.accepted if key in _readings(gpu) or key.startswith(untold))
    since = history.ecc_since if count is None else 0
    if count and f"ecc:{count}" not in accepted:
        since = history.ecc_since or now
        # A contained error excuses the rise that comes with it, not the errors from before.
        if history.contained_at and -_EVENT_LAG_SECONDS <= since - history.contained_at < _CONTAINED_SECONDS:
            accepted, since = (*accepted, f"ecc:{count}"), 0
    return replace(history, accepted=accepted, ecc_since=since)


def _is_checked(fault: Fault, settings: Settings) -> bool:
    if fault.kind == "reset" and fault.xid in _APPLICATION:  # stored by a release that judged this Xid harder
        return False
    return (fault.kind, fault.xid) == ("passing", None) or not _is_ignored(fault.xid, settings)


def _with_faults(history: History, gpu: Gpu, events: list[GpuEvent], settings: Settings, now: float) -> History:
    faults = {(fault.atom, fault.kind, fault.xid): fault for fault in history.faults if _is_checked(fault, settings)}
    new = [fault for event in events if (fault := _fault_of(event, gpu, settings, now))]
    if gpu.fault and not gpu.remembered:  # a driver that starts later than we do earns no quiet period
        new.append(Fault(atom=gpu.id, reason=gpu.fault, kind="passing", timed_out=gpu.timed_out))
    if _has_error(new) and not _has_error(faults.values()):
        relapse = history.last_fault > 0 and now - history.last_fault < _RELAPSE_SECONDS
        history = replace(history, flaps=history.flaps + 1 if relapse else 0)
    for fault in new:
        key = fault.atom, fault.kind, fault.xid
        if not (fault.timed_out and key in faults):  # a lost GPU that then hangs stays a lost one
            faults[key] = fault

    kept = []
    for fault in faults.values():
        if fault.kind == "reset" or gpu.fault:
            kept.append(replace(fault, returns_at=None))
            continue
        latest = now + _quiet(history, fault, settings)  # also when the clock was set back
        if (due := min(fault.returns_at or latest, latest)) > now:
            kept.append(replace(fault, returns_at=due))
    recovered = _has_error(faults.values()) and not _has_error(kept)
    return replace(history, faults=tuple(kept), last_fault=now if recovered else history.last_fault)


def _has_error(faults: Iterable[Fault]) -> bool:
    """A hang is no relapse and makes no later fault one, because load alone can cause it."""
    return any(not fault.timed_out for fault in faults)
