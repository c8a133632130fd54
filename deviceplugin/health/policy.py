"""Decides which GPUs are unhealthy, why, and how each becomes healthy again. `xids.py` has the table of Xids.

A GPU shows trouble in two ways. A *reading*, such as its count of ECC errors, can be taken again at every probe, so it
needs no memory, except that an operator has accepted it. An *event*, such as an Xid, comes once, so `assess` stores it
as a fault in the GPU's history, which outlives the process but not the boot. `reasons` puts both together.

No fault is for ever, and its text always says what ends it:

| A fault from                               | Lasts                                                           |
| a reading (ECC, rows, recovery action)     | while the reading does, or until it is cleared                  |
| the NVLink fabric                          | until the fabric is ready, or until it is cleared               |
| a lost GPU, or a passing Xid               | until a quiet period has passed, which doubles for each relapse |
| a hang                                     | until a quiet period has passed, which never grows              |
| an Xid that needs a reset, double-bit ECC  | until a reset, a reboot, or `gpuplug health clear`              |

Each reason has the form "cause; remedy". Its cause is a label of `gpuplug_gpu_unhealthy`, so keep that wording stable.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from deviceplugin.health.xids import APPLICATION, CONTAINED_ECC, RESET_REMEDY, classify
from deviceplugin.model.atoms import Atom, atom
from deviceplugin.model.health import ClearRequest, Fault, GpuEvent, HealthMemory, History
from deviceplugin.model.inventory import Gpu, Inventory
from deviceplugin.settings.table import Settings

_CONTAINED_SECONDS = 30  # how long after a contained error a rise of the ECC count is put down to it
_EVENT_LAG_SECONDS = 3  # a probe can see the counter rise before the event arrives
_EVERY = {"all", "xids", "0"}  # the words for every Xid, in the settings that enable and disable checks
# The driver's recovery actions, by their number.
_RECOVERY = ("", "a reset", "a reboot", "draining P2P", "a drain and reset", "IMEX recovery", "a bus reset", "a reboot")
_ENDED_BY_A_RESET = {1, 2, 4, 6, 7}  # the other recovery actions end without one
_MENDED_RECOVERIES = ("recovery:1", "recovery:4")  # those for which the reset of `gpuplug reset` is enough
_REQUEST_SECONDS = 60  # after which a request to clear counts as late
_RELAPSE_SECONDS = 3600
_MAX_DOUBLINGS = 6
_IF_MISSING = "it is listed until it answers again, another GPU takes its place, or `gpuplug health clear` forgets it"


def assess(
    memory: HealthMemory,
    inventory: Inventory,
    events: Sequence[GpuEvent],
    cleared: Mapping[str, ClearRequest],
    settings: Settings,
    now: float,
) -> HealthMemory:
    """Applies requests to clear, the latest probe and new events to each GPU's history."""
    known = memory.gpus
    if memory.boot_id != inventory.boot_id:
        known = {gpu_id: History(cleared=history.cleared) for gpu_id, history in known.items()}
    histories = dict(known)
    for gpu in inventory.gpus:
        history = _after_clear(known.get(gpu.id, History()), gpu, cleared.get(gpu.id), now)
        own = [replace(e, atom=str(_atom_of_event(atom(e.atom), gpu))) for e in events if is_about(e, gpu)]
        if not gpu.fault:  # A GPU that does not answer has only old readings.
            history = _after_probe(history, gpu, own, now)
        histories[gpu.id] = _with_faults(history, gpu, own, settings, now)
    return HealthMemory(1, inventory.boot_id, {key: one for key, one in histories.items() if one != History()})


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
        for fault in history.faults:
            if fault.kind == "reset":
                found.setdefault(_atom_of_fault(fault, gpu), f"{fault.reason}; {classify(fault.xid).remedy}")
        if not (_checks_off(settings) or gpu.fault):
            # A GPU on VFIO joins its fabric in the virtual machine, if at all.
            checks_fabric = settings.check_nvlink_fabric and not gpu.passed_through
            for key, reason in _readings(gpu).items():
                if key not in history.accepted and (checks_fabric or not key.startswith("fabric:")):
                    found.setdefault(Atom(gpu.id), reason)
        if gpu.missing:
            found.setdefault(Atom(gpu.id), f"{gpu.fault}; {_IF_MISSING}")
        for fault in history.faults:
            remedy = f"it returns by itself after {_quiet_period(history, fault, settings):g} s without a fault"
            found.setdefault(_atom_of_fault(fault, gpu), f"{fault.reason}; {remedy}")
    return found


def needing_reset(memory: HealthMemory, inventory: Inventory, settings: Settings) -> tuple[str, ...]:
    """The GPUs that a reset may mend. One that also needs a reboot or a service is left out."""
    found = []
    for gpu in inventory.gpus:
        history = memory.gpus.get(gpu.id, History())
        mended = [classify(fault.xid).remedy == RESET_REMEDY for fault in history.faults if fault.kind == "reset"]
        if gpu.fault:
            mended.append(gpu.reset_required)
        elif not _checks_off(settings):
            readings = (key for key in _readings(gpu) if key not in history.accepted and not key.startswith("fabric:"))
            mended += (key.startswith("ecc:") or key in _MENDED_RECOVERIES for key in readings)
        if mended and all(mended) and not gpu.passed_through:
            found.append(gpu.id)
    return tuple(found)


def left_by_reset(gpu: Gpu) -> str | None:
    """What a GPU reports that its reset should have ended."""
    causes = (reason for key, reason in _readings(gpu).items() if key.startswith(("ecc:", "recovery:")))
    return next((f"still unhealthy: {reason.partition(';')[0]}" for reason in causes), None)


def with_faults_of_peer(
    memory: HealthMemory, peer: HealthMemory, cleared: Mapping[str, ClearRequest], settings: Settings
) -> HealthMemory:
    """Adds the other kubelet plugin's lasting faults, because NVML does not repeat an event for a later listener."""
    if peer.boot_id != memory.boot_id:
        return memory
    histories = dict(memory.gpus)
    for gpu_id, theirs in peer.gpus.items():
        if gpu_id in cleared and cleared[gpu_id].token != theirs.cleared:  # The peer has not applied the last clear.
            continue
        own = histories.get(gpu_id, History())
        lasting = [fault for fault in theirs.faults if fault.kind == "reset" and _still_counts(fault, settings)]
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


def _quiet_period(history: History, fault: Fault, settings: Settings) -> float:
    if fault.xid is None and _checks_off(settings):
        return 0
    if fault.timed_out:
        return settings.health_quiet
    return settings.health_quiet * (1 << min(max(history.flaps, 0), _MAX_DOUBLINGS))


def _readings(gpu: Gpu) -> dict[str, str]:
    """The reason for each bad reading. An operator accepts a reading by its key, which changes when it gets worse."""
    health = gpu.health
    found = {}
    if health.remapping_failed:
        found["remap"] = "remapping a memory row failed; have the GPU serviced, or run `gpuplug health clear`"
    if action := health.recovery_action:
        request = _RECOVERY[action] if action < len(_RECOVERY) else f"recovery action {action}"
        found[f"recovery:{action}"] = f"the driver asks for {request}; that, or `gpuplug health clear`, brings it back"
    if count := health.uncorrected_ecc:
        found[f"ecc:{count}"] = f"{count} uncorrected ECC error(s) since the driver loaded; {RESET_REMEDY}"
    if problem := health.fabric_problem:
        found[f"fabric:{problem}"] = (
            f"{problem}; check nvidia-fabricmanager, it returns once that is ready; "
            "where this is normal, set --check-nvlink-fabric=false"
        )
    return found


def _is_enabled(xid: int | None, settings: Settings) -> bool:
    return xid is not None and bool({str(xid), *_EVERY} & set(settings.enabled_checks))


def _is_ignored(xid: int | None, settings: Settings) -> bool:
    return not _is_enabled(xid, settings) and (str(xid) in settings.disabled_checks or _checks_off(settings))


def _fault_of(event: GpuEvent, gpu: Gpu, settings: Settings, now: float) -> Fault | None:
    xid = event.xid
    if _is_ignored(xid, settings):
        return None
    kind = classify(xid).fault
    if kind == "reset":
        return Fault(atom=event.atom, reason=event.reason, kind="reset", xid=xid, at=now)
    # Where the driver reports recovery actions, the probe that follows each event decides instead.
    if _is_enabled(xid, settings) or (kind == "passing" and gpu.health.recovery_action is None):
        return Fault(atom=event.atom, reason=event.reason, kind="passing", xid=xid)
    return None


def _after_clear(history: History, gpu: Gpu, request: ClearRequest | None, now: float) -> History:
    if request is None or request.token == history.cleared:
        return history
    if request.cause == "reset":  # what the GPU still reports after its reset is still true
        return History(accepted=history.accepted, cleared=request.token)
    if abs(now - request.at) > _REQUEST_SECONDS:
        # A late request ends only the faults that are known to be older, and accepts no reading of today. Its token
        # is stored all the same, because the other kubelet plugin believes our faults only once we have applied it.
        later = tuple(fault for fault in history.faults if fault.at is None or fault.at > request.at)
        return replace(history, faults=later, cleared=request.token)
    return History(accepted=tuple(_readings(gpu)), cleared=request.token)


def _after_probe(history: History, gpu: Gpu, events: list[GpuEvent], now: float) -> History:
    """Notices a reset by somebody else, and brings the accepted readings up to date."""
    action, count = gpu.health.recovery_action, gpu.health.uncorrected_ecc
    if history.wanted_reset and action == 0:  # somebody has reset it
        history = replace(history, faults=tuple(fault for fault in history.faults if fault.kind != "reset"))
    if action is not None:
        history = replace(history, wanted_reset=action in _ENDED_BY_A_RESET or (history.wanted_reset and action != 0))
    if any(event.xid == CONTAINED_ECC for event in events):
        history = replace(history, contained_at=now)

    unreported = tuple(name for name, value in (("ecc:", count), ("recovery:", action)) if value is None)
    accepted = tuple(key for key in history.accepted if key in _readings(gpu) or key.startswith(unreported))
    since = history.ecc_since if count is None else 0
    if count and f"ecc:{count}" not in accepted:
        since = history.ecc_since or now
        # A contained error excuses the rise that comes with it, not the errors from before.
        if history.contained_at and -_EVENT_LAG_SECONDS <= since - history.contained_at < _CONTAINED_SECONDS:
            accepted, since = (*accepted, f"ecc:{count}"), 0
    return replace(history, accepted=accepted, ecc_since=since)


def _still_counts(fault: Fault, settings: Settings) -> bool:
    """Whether a stored fault is one under today's table and settings. A lost or hung GPU always is."""
    if fault.kind == "reset" and fault.xid in APPLICATION:  # An earlier release stored it, with a stricter table.
        return False
    return (fault.kind, fault.xid) == ("passing", None) or not _is_ignored(fault.xid, settings)


def _with_faults(history: History, gpu: Gpu, events: list[GpuEvent], settings: Settings, now: float) -> History:
    """Adds the new faults, and drops those whose quiet period is over."""
    faults = {(fault.atom, fault.kind, fault.xid): fault for fault in history.faults if _still_counts(fault, settings)}
    new = [fault for event in events if (fault := _fault_of(event, gpu, settings, now))]
    if gpu.fault and not gpu.remembered:  # A driver that merely starts after us costs no quiet period.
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
        latest = now + _quiet_period(history, fault, settings)  # This bounds the wait if the clock was set back.
        if (due := min(fault.returns_at or latest, latest)) > now:
            kept.append(replace(fault, returns_at=due))
    recovered = _has_error(faults.values()) and not _has_error(kept)
    return replace(history, faults=tuple(kept), last_fault=now if recovered else history.last_fault)


def _has_error(faults: Iterable[Fault]) -> bool:
    """Whether any fault is more than a hang. Load alone can cause a hang, so hangs never count toward a relapse."""
    return any(not fault.timed_out for fault in faults)
