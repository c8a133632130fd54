"""How the figures of a simulated GPU follow from its processes."""

import os

from msgspec.structs import replace

from deviceplugin.simulation.machine import Card, Instance, Process, Readings

_IDLE_MIB = 1
_RESERVED_MIB = 512
_HIDES_FROM_DRIVER = 545


def runs(process: Process, proc_root: str) -> bool:
    """As in the driver, a process leaves the list when it ends."""
    return process.outside or os.access(f"{proc_root}/{process.pid}", os.F_OK)


def is_listed(process: Process, driver: str) -> bool:
    """A newer driver hides the processes of other PID namespaces."""
    return not process.outside or int(driver.partition(".")[0]) < _HIDES_FROM_DRIVER


def memory_mib(card: Card, instance: Instance | None, running: list[Process]) -> tuple[int, int, int]:
    """The total, what the driver reserves of it, and what is used. An instance's reserve is outside its total."""
    total = (instance or card).memory_mib or 0
    reserved = 0 if instance else min(_RESERVED_MIB, total // 8)
    used = _IDLE_MIB + sum(
        process.memory_mib or 0 for process in running if instance is None or process.gi == instance.gi
    )
    return total, reserved, min(used, total - reserved)


def load(running: list[Process], engine: str = "utilization") -> int:
    """How busy these processes keep an engine now, in percent."""
    return min(sum(getattr(process, engine) for process in running if process.stopped_at is None), 100)


def readings(given: Readings, running: list[Process]) -> Readings:
    """The same readings, with none left at None."""
    busy = _given_or(given.utilization, load(running))
    temperature = _given_or(given.temperature, 30 + busy * 2 // 5)
    return replace(
        given,
        utilization=busy,
        memory_utilization=_given_or(given.memory_utilization, busy // 2),
        tensor_active=_given_or(given.tensor_active, busy // 4),
        temperature=temperature,
        memory_temperature=_given_or(given.memory_temperature, temperature + 5),
        power_watts=_given_or(given.power_watts, 50 + 3 * busy),
        sm_clock_mhz=_given_or(given.sm_clock_mhz, 1410 if busy else 210),
    )


def _given_or(given: int | None, usual: int) -> int:
    return usual if given is None else given
