"""The faults and other changes that `gpuplug simulate fault` can inject into a simulated host."""

import re
import uuid
from collections.abc import Callable
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct

from deviceplugin.errors import BadInputError
from deviceplugin.model.stats import ThrottleReason
from deviceplugin.simulation.driver import remove_module, reset
from deviceplugin.simulation.machine import (
    COMPANION_DRIVERS,
    Card,
    Incident,
    Instance,
    Machine,
    Process,
    Readings,
    SharedState,
)
from deviceplugin.simulation.nvml import is_function, is_gpu_query, unversioned


class Fault(Struct, frozen=True):
    """One entry of `FAULTS`."""

    parameters: tuple[str, ...]
    help: str
    apply: Callable[..., Any]  # takes the GPU if that is the first parameter, else the machine
    needs_state: bool = False  # it also takes the SharedState, to see who has the driver open

    def usage(self, name: str) -> str:
        return " ".join((name, *self.parameters))


def _setting(field: str, value: object) -> Callable[[object], None]:
    return lambda target: setattr(target, field, value)


def _mend(card: Card) -> None:
    card.condition, card.processes = "ok", []
    card.remapping_failed = card.keeps_failing = False
    card.readings = Readings()
    card.fabric = "none" if card.fabric == "none" else "ready"


def _work(card: Card, pid: str, percent: str, mib: str) -> None:
    """A process that is new to a GPU with MIG runs in its first instance."""
    process = next((process for process in card.processes if process.pid == int(pid)), None)
    if process is None:
        process = Process(int(pid))
        if card.mig:
            process.gi, process.ci = card.mig[0].gi, card.mig[0].ci
        card.processes.append(process)
    process.utilization, process.memory_mib, process.stopped_at = int(percent), int(mib), None


def _set_reading(card: Card, name: str, text: str) -> None:
    if name not in Readings.__struct_encode_fields__:
        raise BadInputError(f"there is no reading {name!r}", f"allowed: {', '.join(Readings.__struct_encode_fields__)}")
    value: object = text
    if name == "throttledBy":
        value = [] if text == "none" else text.split(",")
    try:
        card.readings = msgspec.convert(msgspec.to_builtins(card.readings) | {name: value}, Readings, strict=False)
    except msgspec.ValidationError:
        forms = {"throttledBy": f"none, or some of {','.join(get_args(ThrottleReason))}", "vgpuLicensed": "true, false"}
        allowed = forms.get(name, "a whole number from 0, and up to 100 for a percentage")
        raise BadInputError(f"{name} is {text!r}", f"allowed: {allowed}") from None


def _support(card: Card, function: str) -> None:
    if not is_gpu_query(function):
        raise BadInputError(f"{function} is no query that the simulation answers", "name one like nvmlDeviceGetName")
    card.unsupported = [name for name in card.unsupported if unversioned(name) != unversioned(function)]


def _unsupport(card: Card, function: str) -> None:
    _support(card, function)
    card.unsupported.append(function)


def _upgrade(machine: Machine, version: str) -> None:
    machine.module, machine.driver = machine.module or machine.driver, version


def _reboot(machine: Machine) -> None:
    machine.boots += 1
    for card in machine.gpus:
        reset(card, reboot=True)
        card.bound_to, card.driver_override, card.persistent = "nvidia", None, machine.persistenced
        for companion in card.companions:
            companion.bound_to, companion.driver_override = COMPANION_DRIVERS[companion.kind], None


def _replace(card: Card) -> None:
    """The new card is sound and idle, and is split as the old one was."""
    _mend(card)
    reset(card, reboot=True)
    card.uuid, card.incidents = f"GPU-{uuid.uuid4()}", []
    for instance in card.mig or ():
        instance.uuid = f"MIG-{uuid.uuid4()}"


def _renumber(machine: Machine) -> None:
    """Each GPU takes the next one's minor, and the first GPU gets the last index."""
    cards = machine.gpus
    if machine.platform != "discrete" or len(cards) < 2:
        raise BadInputError("only a host with two or more discrete GPUs can be renumbered")
    _reboot(machine)
    minors = [card.minor for card in cards]
    for card, minor in zip(cards, minors[1:] + minors[:1], strict=True):
        card.minor = minor
        card.nvlinks = [(position - 1) % len(cards) for position in card.nvlinks]
    machine.gpus = cards[1:] + cards[:1]


def _xid(card: Card, number: str, gi: str | None = None) -> None:
    card.incidents.append(Incident(int(number), None if gi is None else int(gi)))


def _ecc(card: Card, xid: int | None = None) -> None:
    card.uncorrected_ecc += 1
    card.incidents.append(Incident(xid))


def _want_recovery(card: Card, action: str) -> None:
    card.recovery_action = int(action)
    card.incidents.append(Incident(154))


def _split(card: Card, count: str) -> None:
    instances = range(7, 7 + int(count))
    memory = (card.memory_mib or 0) * 19 // 160
    card.bare_mig, card.mig_pending = [], False
    card.mig = [Instance(uuid=f"MIG-{uuid.uuid4()}", gi=gi, slices=1, memory_mib=memory) for gi in instances]


def _join(card: Card) -> None:
    card.mig, card.bare_mig, card.mig_pending = None, [], False


def _trouble(machine: Machine, call: str, how: Literal["before", "after"] | int | None) -> None:
    if call.startswith("nvml") and not is_function(call):
        raise BadInputError(f"{call} is no function that the simulation has", "name one like nvmlGpuInstanceDestroy")
    if how is None:
        machine.troubled_calls.pop(unversioned(call), None)
        machine.slow_calls.pop(unversioned(call), None)
    else:
        machine.troubled_calls[unversioned(call)] = how


def _slow(machine: Machine, function: str, seconds: str) -> None:
    _trouble(machine, function, None)
    machine.slow_calls[unversioned(function)] = float(seconds)


def _bind(card: Card, driver: str) -> None:
    card.bound_to = None if driver == "none" else driver


def _persist(machine: Machine) -> None:
    machine.persistenced = True
    for card in machine.gpus:
        card.persistent = True


def _stop_persistenced(machine: Machine) -> None:
    machine.persistenced = False
    for card in machine.gpus:
        card.persistent = False


def _load(machine: Machine) -> None:
    machine.driver_loaded, machine.module = True, None


FAULTS = {
    "lose": Fault(("GPU",), "The GPU answers GPU_IS_LOST", _setting("condition", "lost")),
    "hang": Fault(("GPU",), "Calls for the GPU never return", _setting("condition", "hung")),
    "remove": Fault(("GPU",), "The GPU vanishes, and later indexes shift", _setting("condition", "gone")),
    "use": Fault(("GPU", "PID"), "A process gets a compute context", lambda c, p: c.processes.append(Process(int(p)))),
    "work": Fault(("GPU", "PID", "PERCENT", "MIB"), "A process has that utilization and memory", _work),
    "reading": Fault(("GPU", "NAME", "VALUE"), "A sensor or counter, such as temperature, says that", _set_reading),
    "stall-fabric": Fault(("GPU",), "The GPU has not joined its NVLink fabric", _setting("fabric", "joining")),
    "fail-remap": Fault(("GPU",), "Remapping a memory row fails", _setting("remapping_failed", True)),
    "keep-failing": Fault(("GPU",), "Each reset leaves the GPU asking for another", _setting("keeps_failing", True)),
    "mend": Fault(("GPU",), "Undo all of the above", _mend),
    "xid": Fault(("GPU", "NUMBER"), "The GPU reports an Xid", _xid),
    "instance-xid": Fault(("GPU", "NUMBER", "GI"), "One GPU instance reports an Xid", _xid),
    "ecc": Fault(("GPU",), "An uncorrected ECC error", _ecc),
    "contained-ecc": Fault(("GPU",), "An uncorrected ECC error that the GPU contains", lambda c: _ecc(c, 94)),
    "recovery": Fault(("GPU", "NUMBER"), "The driver asks for that recovery action; 0 is none", _want_recovery),
    "wedge": Fault(("GPU",), "The GPU answers RESET_REQUIRED until it is reset", _setting("wedged", True)),
    "split": Fault(("GPU", "COUNT"), "MIG is on, with that many new 1g instances", _split),
    "join": Fault(("GPU",), "MIG is off", _join),
    "reboot": Fault((), "A new boot ID, and every GPU is reset", _reboot),
    "renumber": Fault((), "A reboot, after which every GPU has another minor and index", _renumber),
    "replace": Fault(("GPU",), "A new GPU, with a new UUID, is in its slot", _replace),
    "unsupport": Fault(("GPU", "FUNCTION"), "An NVML function answers NOT_SUPPORTED", _unsupport),
    "support": Fault(("GPU", "FUNCTION"), "The function answers again", _support),
    "stall": Fault(("CALL",), "The call waits before it acts", lambda m, call: _trouble(m, call, "before")),
    "stall-after": Fault(("CALL",), "The call acts, then waits", lambda m, call: _trouble(m, call, "after")),
    "slow": Fault(("FUNCTION", "SECONDS"), "Each call of the NVML function takes that long", _slow),
    "fail": Fault(("CALL", "NUMBER"), "The call fails with that code", lambda m, call, n: _trouble(m, call, int(n))),
    "resume": Fault(("CALL",), "The call works again, and those that wait go on", lambda m, c: _trouble(m, c, None)),
    "bind": Fault(("GPU", "DRIVER"), "The GPU has that kernel driver, or `none`", _bind),
    "persist": Fault((), "nvidia-persistenced runs, and keeps every GPU open", _persist),
    "stop-persistenced": Fault((), "nvidia-persistenced ends", _stop_persistenced),
    "stop-fabric-manager": Fault((), "Fabric Manager ends", _setting("fabric_manager", False)),
    "start-fabric-manager": Fault((), "Fabric Manager runs, if there is an NVSwitch", _setting("fabric_manager", True)),
    "pass-through": Fault((), "The host is a virtual machine, and cannot reset", _setting("passed_through", True)),
    "bare-metal": Fault((), "The host is no virtual machine", _setting("passed_through", False)),
    "rmmod": Fault((), "Unload the kernel module, or fail if it is in use", remove_module, needs_state=True),
    "unload": Fault((), "The kernel module is not loaded", _setting("driver_loaded", False)),
    "upgrade": Fault(("VERSION",), "New libraries; the old module stays loaded", _upgrade),
    "load": Fault((), "The installed driver's module is loaded", _load),
    "remove-uvm": Fault((), "/dev/nvidia-uvm is missing", _setting("uvm", False)),
    "create-uvm": Fault((), "/dev/nvidia-uvm appears", _setting("uvm", True)),
}
_FORMS = {"GPU": r".+", "FUNCTION": r"nvml\w+", "PID": r"[0-9]{1,9}", "VERSION": r"[0-9]+(\.[0-9]+)+"}
_FORMS |= {"NUMBER": r"[0-9]{1,3}", "GI": r"[0-9]{1,2}", "COUNT": r"[0-7]", "SECONDS": r"[0-9]{1,3}(\.[0-9]{1,3})?"}
_FORMS |= {"PERCENT": r"[0-9]{1,2}|100", "MIB": r"[0-9]{1,7}", "NAME": r".+", "VALUE": r".+"}
_FORMS |= {"CALL": r"nvml\w+|[\w-]+/(bind|unbind)|nvidia-smi/reset", "DRIVER": r"[\w-]+"}
_HINTS = {
    "CALL": "an NVML function or a file such as nvidia/unbind, or nvidia-smi/reset",
    "PERCENT": "a whole number from 0 to 100",
}


def inject(machine: Machine, name: str, arguments: tuple[str, ...], state: SharedState | None = None) -> None:
    fault = FAULTS[name]
    if len(arguments) != len(fault.parameters) or not all(
        re.fullmatch(_FORMS[parameter], text) for parameter, text in zip(fault.parameters, arguments, strict=True)
    ):
        hints = "".join(f", where {key} is {_HINTS[key]}" for key in fault.parameters if key in _HINTS)
        raise BadInputError(f"wrong arguments for {name}", f"write `{fault.usage(name)}`{hints}")
    if fault.needs_state:
        assert state is not None, f"{name} needs the host's SharedState"
        fault.apply(machine, state, *arguments)
        return
    if fault.parameters[:1] != ("GPU",):
        fault.apply(machine, *arguments)
        return
    cards = {key: card for n, card in enumerate(machine.gpus) for key in (str(n), card.uuid)}
    if arguments[0] not in cards:
        remedy = f"name a UUID or an index below {len(machine.gpus)}"
        raise BadInputError(f"the host has no GPU {arguments[0]!r}", remedy)
    fault.apply(cards[arguments[0]], *arguments[1:])
