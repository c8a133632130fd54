"""Divides a GPU's figures among its pods and holds.

A holder's figure is the sum over its processes. The driver cannot always give that: under MIG and on a Jetson it has no
utilization by process, under MPS it counts the clients' work for the server, and in a nested PID namespace it hides
processes. Then a holder that has the device to itself gets the device's figure, and all holders of a device that does
nothing get 0. Otherwise the figure is unknown. It is never the whole GPU's figure for each of several holders.
"""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.agent.stats.holdings import Holding, HoldingKey, Holdings
from deviceplugin.model.evidence import HIDDEN, Process
from deviceplugin.model.stats import Figures, GpuSample, ProcessSample

_BUSY_PERCENT = 1


class Share(Struct, frozen=True):
    """One holder's part of a reading."""

    holding: Holding
    processes: tuple[ProcessSample, ...] = ()
    memory_bytes: int | None = None
    utilization: float | None = None
    active: bool | None = None


class Shares(Struct, frozen=True):
    holders: tuple[Share, ...]
    others: tuple[ProcessSample, ...]  # the processes of no holder


class _Device(Struct, frozen=True, kw_only=True):
    """What the holders of one GPU or GPU instance have in common."""

    figures: Figures
    lists_processes: bool  # An empty list does not count while the device is busy.
    has_one_user: bool
    unidentified: list[ProcessSample]  # Each may be any holder's. One that only draws is here only while it works.
    mps_servers: list[ProcessSample]
    lists_mps_clients: bool


def divide(gpu_id: str, sample: GpuSample, holdings: Holdings) -> Shares:
    holders = holdings.by_gpu.get(gpu_id, [])
    by_instance: dict[int | None, dict[str, Holding]] = defaultdict(dict)
    for holding in holders:
        by_instance[holding.unit.gi][holding.id] = holding
    processes = _with_hidden(gpu_id, sample, holdings)
    there = {gi: {**by_instance.get(None, {}), **by_instance.get(gi, {})} for gi in {p.gi for p in processes}}
    own: dict[HoldingKey, list[ProcessSample]] = defaultdict(list)
    others = []
    for process in processes:
        if owner := _owner(process, there[process.gi], holdings):
            own[owner.key].append(process)
        else:
            others.append(process)
    whole = sample if sample.processes is None else replace(sample, processes=tuple(processes))
    devices = {gi: _device(gi, whole, holders, others, holdings) for gi in by_instance}
    return Shares(tuple(_share(one, own[one.key], devices[one.unit.gi]) for one in holders), tuple(others))


def _with_hidden(gpu_id: str, sample: GpuSample, holdings: Holdings) -> list[ProcessSample]:
    """An older driver lists a hidden process by a PID that means nothing here, and a newer one does not list it."""
    if sample.processes is None:
        return []
    listed = {process.gi for process in sample.processes if process.pid not in holdings.processes}
    hidden = (unit.gi for unit in holdings.hidden if unit.gpu == gpu_id and unit.gi not in listed)
    return [*sample.processes, *(ProcessSample(pid=HIDDEN, gi=gi) for gi in hidden)]


def _owner(sample: ProcessSample, holders: dict[str, Holding], holdings: Holdings) -> Holding | None:
    """`holders` are those of the process's device, by their ids."""
    process = holdings.processes.get(sample.pid)
    if process and (owner := _marked_owner(process, holders)):
        return owner
    if len(holders) != 1 or not holdings.complete or not sample.compute:
        return None
    (only,) = holders.values()
    return only if _may_belong(process, [only]) else None


def _may_belong(process: Process | None, holders: list[Holding]) -> bool:
    """Whether a process that nothing ties to one of these holders may still be theirs. None is one that is not known.

    A job may be started on a held GPU without the hold's marks. On a pod's GPU, a host process is an intruder.
    """
    return process is None or (not (process.pod_uid or process.is_mps) and any(one.hold for one in holders))


def _marked_owner(process: Process, holders: dict[str, Holding]) -> Holding | None:
    if process.marks or process.slice:
        for holding in holders.values():
            if holding.hold and (process.slice == holding.hold.id or process.marks & holding.hold.marks):
                return holding
    return holders.get(process.pod_uid or "")


def _device(
    gi: int | None, sample: GpuSample, holders: list[Holding], others: list[ProcessSample], holdings: Holdings
) -> _Device:
    known = holdings.processes
    others = [process for process in others if gi in (None, process.gi)]
    computing = [process for process in others if process.compute]
    servers = [process for process in computing if process.pid in known and known[process.pid].is_mps]
    drawing = [process for process in others if process.active and not process.compute and process.pid not in known]
    sharing = [holding for holding in holders if gi is None or holding.unit.gi in (None, gi)]
    figures = sample.figures if gi is None else sample.instances.get(gi, Figures())
    has_processes = any(gi in (None, process.gi) for process in sample.processes or ())
    return _Device(
        figures=figures,
        lists_processes=has_processes or (sample.processes is not None and not _is_busy(figures)),
        has_one_user=holdings.complete and len(sharing) == 1 and computing == servers,
        unidentified=[*(process for process in computing if _may_belong(known.get(process.pid), sharing)), *drawing],
        mps_servers=servers,
        lists_mps_clients=any(process.mps_client for process in sample.processes or ()),
    )


def _share(holding: Holding, own: list[ProcessSample], device: _Device) -> Share:
    # The processes that may work for this holder without being its own. Before Volta, no MPS client is listed.
    uses_mps = not device.lists_mps_clients or any(process.mps_client for process in (*own, *device.unidentified))
    proxies = [*device.unidentified, *(device.mps_servers if uses_mps else ())]
    memory = utilization = active = None
    if device.lists_processes:
        if not device.unidentified and (device.lists_mps_clients or not device.mps_servers):
            memory = _total(process.memory_bytes for process in own)
        if all(process.utilization == 0 for process in proxies):
            utilization = _total(process.utilization for process in own)
        if any(process.active for process in own):
            active = True
        elif all(process.active is False for process in (*own, *proxies)):
            active = False

    figures = device.figures
    if memory is None and device.has_one_user:
        memory = figures.memory_used_bytes
    if utilization is None and (device.has_one_user or figures.compute == 0):
        utilization = figures.compute
    if active is None:
        busy = True if any(process.active for process in proxies) else _is_busy(figures)
        active = busy if device.has_one_user or not busy else None
    return Share(
        holding,
        tuple(own),
        memory_bytes=None if memory is None else int(memory),
        utilization=None if utilization is None else min(utilization, 100),
        active=active,
    )


def _total(values: Iterable[float | None]) -> float | None:
    total: float = 0
    for value in values:
        if value is None:
            return None
        total += value
    return total


def _is_busy(figures: Figures) -> bool | None:
    if figures.compute is None:
        return None
    engines = (figures.compute, figures.encoder_utilization, figures.decoder_utilization)
    return any(percent >= _BUSY_PERCENT for percent in engines if percent)
