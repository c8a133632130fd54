"""The driver's rules for resetting a GPU and for unloading the kernel module."""

from deviceplugin.errors import GpuplugError
from deviceplugin.simulation import figures, mig
from deviceplugin.simulation.machine import Card, Machine, SharedState
from deviceplugin.simulation.mps import running_daemons

_RECOVER_BY_RESET = 1


def is_attached(card: Card) -> bool:
    return card.condition == "ok" and card.bound_to == "nvidia"


def _forget(card: Card) -> None:
    """Drops what only the running driver knows of a GPU."""
    card.uncorrected_ecc = card.compute_mode = card.time_slice = 0
    mig.forget_instances(card)


def reset(card: Card, *, reboot: bool = False) -> None:
    _forget(card)
    card.wedged = False
    card.recovery_action = _RECOVER_BY_RESET if card.keeps_failing else 0
    mig.apply_pending_mode(card)
    if reboot:
        mig.forget_mode(card)


def why_no_reset(machine: Machine, state: SharedState, cards: list[Card]) -> str | None:
    """Why the driver refuses to reset these GPUs together."""
    if machine.passed_through:
        return f"GPU Reset couldn't run because GPU {cards[0].uuid} is passed through to a virtual machine"
    for card in cards:
        if card.compute_capability < (8, 0) or not machine.runs_fabric_manager:
            missing = [peer.uuid for peer in _nvlink_peers(machine, card) if peer not in cards]
            if missing:
                return f"GPU {card.uuid} must be reset together with its NVLink peers: {', '.join(missing)}"
    for card in cards:
        kept_open = machine.persistenced and card.persistent
        if kept_open or _has_processes(card, state) or state.nvml_is_open():
            return f"GPU {card.uuid} is in use by another client"
    return None


def _has_processes(card: Card, state: SharedState) -> bool:
    return any(figures.runs(process, state.proc_root()) for process in card.processes)


def _nvlink_peers(machine: Machine, card: Card) -> list[Card]:
    """The GPUs that this one reaches through any number of direct links and NVSwitches, and itself."""
    gpus = machine.gpus

    def are_linked(one: int, other: int) -> bool:
        share_a_switch = gpus[one].nvswitch_links > 0 and gpus[other].nvswitch_links > 0
        return share_a_switch or other in gpus[one].nvlinks or one in gpus[other].nvlinks

    attached = [position for position, other in enumerate(gpus) if is_attached(other)]
    reached = [gpus.index(card)]
    for position in reached:  # The list grows as it is walked.
        reached += [other for other in attached if other not in reached and are_linked(position, other)]
    return [gpus[position] for position in sorted(reached)]


def remove_module(machine: Machine, state: SharedState) -> None:
    if not machine.driver_loaded:
        raise GpuplugError("Module nvidia is not currently loaded")
    users = [f"a process on {card.uuid}" for card in machine.gpus if _has_processes(card, state)]
    if state.nvml_is_open():
        users.append("a process with NVML open")
    if machine.persistenced:
        users.append("nvidia-persistenced")
    users += [f"the MPS daemon in {pipe}" for pipe in running_daemons(state.root)]
    if users:
        raise GpuplugError(f"Module nvidia is in use by {', '.join(users)}")
    machine.driver_loaded = False
    for card in machine.gpus:
        _forget(card)
        mig.forget_mode(card)
        card.persistent = False
