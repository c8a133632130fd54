"""A stand-in for libnvidia-ml below pynvml: C calling conventions in, status codes out."""

import contextlib
import ctypes
import re
import time
from collections.abc import Callable, Iterator
from functools import partial, partialmethod
from typing import Any

import pynvml

from deviceplugin.host.processes import own_proc
from deviceplugin.model.inventory import pci_address
from deviceplugin.simulation import mig
from deviceplugin.simulation.machine import Card, Instance, Machine, SharedState, StateWatch
from deviceplugin.simulation.nvml_figures import FigureFunctions, put, supported

_NO_INSTANCE = 0xFFFFFFFF
_MIG_SLOTS = 7
_GPM_OF_A_GPU = ("nvmlGpmQueryDeviceSupport", "nvmlGpmSampleGet", "nvmlGpmMigSampleGet")
_NOT_AVAILABLE = (1 << 64) - 1
_XID, _DOUBLE_BIT_ECC = pynvml.nvmlEventTypeXidCriticalError, pynvml.nvmlEventTypeDoubleBitEccError
_ARCHITECTURES = {(7, 0): 5, (7, 5): 6, (8, 0): 7, (8, 9): 8, (9, 0): 9, (10, 0): 10}  # by the first compute capability


def _point(pointer: Any, table: list[Any], target: object) -> None:
    """Writes a handle, which is the position of its target in `table`, plus 1."""
    if target not in table:
        table.append(target)
    ctypes.c_void_p.from_buffer(pointer).value = table.index(target) + 1


def _position(pointer: Any) -> int:
    return (ctypes.c_void_p.from_buffer(pointer).value or 0) - 1


def _point_each(array: Any, count: Any, table: list[Any], targets: list[Any]) -> None:
    for position, target in enumerate(targets):
        _point(ctypes.c_void_p.from_buffer(array, position * ctypes.sizeof(ctypes.c_void_p)), table, target)
    put(count, len(targets))


class SimulatedLibrary(FigureFunctions):
    """Answers NVML's calls from the simulated host's state.

    To add a function, add a method with its name in snake case: `nvmlDeviceGetName_v2` is `_device_get_name`. In place
    of a handle it gets the Card, and then the MIG Instance or None if it has a parameter named `instance`. It writes
    its results through the other arguments, and fails by raising one of pynvml's errors.
    """

    def __init__(self, state: SharedState, proc_root: str) -> None:
        super().__init__(own_proc(proc_root), state.read().driver)
        self._state = state
        self._users = 0
        self._delivered: dict[str, int] = {}  # for each GPU with events registered, how many of its incidents are past
        self._watch: StateWatch | None = None
        self._handles: list[tuple[str, str | None]] = []
        self._gpu_instances: list[tuple[str, int]] = []
        self._compute_instances: list[tuple[str, int, int]] = []
        self._unattached: set[str] = set()  # GPUs that had another driver at the start
        self._hot_plugs = 0  # at the start: later ones go unnoticed

    def __getattr__(self, symbol: str) -> Callable[..., Any]:
        if symbol == "nvmlErrorString":
            return lambda _code: b"Simulated error"
        if (method := _method(symbol)) is None:
            raise AttributeError(symbol)
        return partial(self._call, unversioned(symbol), method)

    def _call(self, name: str, method: Callable[..., None], *arguments: Any) -> int:
        machine = self._state.read()
        if seconds := machine.slow_calls.get(name):
            time.sleep(seconds)
        trouble = machine.troubled_calls.get(name)
        if isinstance(trouble, int):
            return trouble
        if trouble:
            self._state.stall(name, "before")
            machine = self._state.read()
        try:
            if name not in ("nvmlInitWithFlags", "nvmlShutdown", "nvmlEventSetFree"):
                if not self._users:
                    raise pynvml.NVMLError_Uninitialized
                if not machine.driver_loaded:
                    raise pynvml.NVMLError_DriverNotLoaded
            if name.startswith(("nvmlDevice", *_GPM_OF_A_GPU)) and isinstance(arguments[0], ctypes._Pointer):
                card, instance = self._target(arguments[0], machine)
                if name in map(unversioned, card.unsupported):
                    raise pynvml.NVMLError_NotSupported
                subject = (card, instance) if "instance" in method.__annotations__ else (card,)
                arguments = (*subject, *arguments[1:])
            elif name.startswith("nvmlGpuInstance"):
                uuid, gi = self._gpu_instances[_position(arguments[0])]
                card = self._working(uuid, machine)
                arguments = (card, mig.gpu_instance(card, gi), *arguments[1:])
            method(self, *arguments)
        except pynvml.NVMLError as error:
            return int(error.value)
        if trouble:
            self._state.stall(name, "after")
        return 0

    def _cards(self) -> list[Card]:
        return [card for card in self._state.read().gpus if self._sees(card) and card.uuid not in self._unattached]

    def _sees(self, card: Card) -> bool:
        return card.condition != "gone" and card.bound_to == "nvidia" and card.hot_plug <= self._hot_plugs

    @contextlib.contextmanager
    def _changing(self, uuid: str) -> Iterator[Card]:
        from deviceplugin.simulation.tree import changing

        with changing(self._state) as machine:
            yield next(card for card in machine.gpus if card.uuid == uuid)

    def _working(self, uuid: str, machine: Machine | None = None) -> Card:
        while True:
            card = next((card for card in (machine or self._state.read()).gpus if card.uuid == uuid), None)
            if card is None or card.condition == "lost" or not self._sees(card):
                raise pynvml.NVMLError_GpuIsLost
            if card.wedged:
                raise pynvml.NVMLError_ResetRequired
            if card.condition == "ok":
                return card
            machine = None
            time.sleep(0.1)

    def _hand_out(self, reference: Any, card: Card, instance: Instance | None) -> None:
        _point(reference._obj, self._handles, (card.uuid, instance.uuid if instance else None))

    def _target(self, handle: Any, machine: Machine | None = None) -> tuple[Card, Instance | None]:
        uuid, instance_uuid = self._handles[_position(handle)]
        card = self._working(uuid, machine)
        instance = next((i for i in card.mig or () if i.uuid == instance_uuid), None) if instance_uuid else None
        if instance_uuid and instance is None:
            raise pynvml.NVMLError_InvalidArgument
        return card, instance

    def _init_with_flags(self, _flags: int) -> None:
        machine = self._state.read()
        needs_a_gpu = machine.gpus or machine.platform == "discrete"
        if not machine.driver_loaded or (needs_a_gpu and all(card.bound_to != "nvidia" for card in machine.gpus)):
            raise pynvml.NVMLError_DriverNotLoaded
        if (machine.module or machine.driver) != self._driver:
            raise pynvml.NVMLError_LibRmVersionMismatch
        if not self._users:
            self._unattached = {card.uuid for card in machine.gpus if card.bound_to != "nvidia"}
            self._hot_plugs = machine.hot_plugs
        self._users += 1
        self._state.note_nvml(is_open=True)

    def _shutdown(self) -> None:
        self._users = max(self._users - 1, 0)
        if not self._users:
            self._event_set_free(None)
        self._state.note_nvml(is_open=self._users > 0)

    def _system_get_driver_version(self, buffer: Any, _size: Any) -> None:
        buffer.value = self._driver.encode()

    def _system_get_cuda_driver_version(self, version: Any) -> None:
        put(version, self._state.read().cuda)

    def _device_get_count(self, count: Any) -> None:
        put(count, len(self._cards()))

    def _device_get_handle_by_index(self, index: Any, handle: Any) -> None:
        cards = self._cards()
        if index.value >= len(cards):
            raise pynvml.NVMLError_InvalidArgument
        self._hand_out(handle, self._working(cards[index.value].uuid), None)

    def _device_get_uuid(self, card: Card, instance: Instance | None, buffer: Any, _size: Any) -> None:
        buffer.value = (instance or card).uuid.encode()

    def _device_get_name(self, card: Card, instance: Instance | None, buffer: Any, _size: Any) -> None:
        profile = f" MIG {mig.name(card, instance.slices, instance.memory_mib, instance.suffix)}" if instance else ""
        buffer.value = (card.name + profile).encode()

    def _device_get_brand(self, card: Card, brand: Any) -> None:
        put(brand, pynvml.NVML_BRAND_TESLA if card.name.startswith("Tesla V") else pynvml.NVML_BRAND_NVIDIA)

    def _device_get_architecture(self, card: Card, architecture: Any) -> None:
        reached = (number for first, number in _ARCHITECTURES.items() if first <= card.compute_capability)
        put(architecture, supported(max(reached, default=None)))

    def _device_get_addressing_mode(self, card: Card, mode: Any) -> None:
        mode._obj.value = supported(1 if card.compute_capability >= (9, 0) else None)  # HMM

    def _device_get_virtualization_mode(self, card: Card, mode: Any) -> None:
        if card.readings.vgpu_licensed is not None:
            put(mode, pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU)
        elif self._state.read().passed_through:
            put(mode, pynvml.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH)
        else:
            put(mode, pynvml.NVML_GPU_VIRTUALIZATION_MODE_NONE)

    def _device_get_minor_number(self, card: Card, minor: Any) -> None:
        put(minor, supported(card.minor))

    def _device_get_pci_info(self, card: Card, info: Any) -> None:
        info._obj.busId = "0000" + pci_address(supported(card.pci)).upper()

    def _device_get_cuda_compute_capability(self, card: Card, major: Any, minor: Any) -> None:
        put(major, card.compute_capability[0])
        put(minor, card.compute_capability[1])

    def _device_get_mig_mode(self, card: Card, current: Any, pending: Any) -> None:
        if not mig.is_capable(card):
            raise pynvml.NVMLError_NotSupported
        put(current, card.mig is not None)
        put(pending, (card.mig is not None) != card.mig_pending)

    def _device_set_mig_mode(self, card: Card, mode: int, activation: Any) -> None:
        with self._changing(card.uuid) as changed:
            kept_open = changed.persistent and self._state.read().persistenced
            put(activation, mig.set_mode(changed, bool(mode), busy=bool(self._running(changed)), kept_open=kept_open))

    def _device_get_gpu_instance_profile_info_v(self, card: Card, number: int, info: Any) -> None:
        if card.mig is None and self._state.read().profiles_need_mig:
            raise pynvml.NVMLError_NotSupported
        profile = supported(mig.profiles(card).get(number) if mig.is_capable(card) and card.memory_mib else None)
        result = info._obj
        result.id, result.sliceCount, result.copyEngineCount = profile.id, profile.slices, profile.slices
        result.instanceCount = 1 if profile.suffix else len(profile.starts)
        result.multiprocessorCount = mig.multiprocessors(card, profile.slices)
        result.decoderCount, result.jpegCount, result.ofaCount = mig.engines(card, profile)
        result.memorySizeMB = mig.memory_mib(card, profile)
        result.name = f"MIG {mig.name(card, profile.slices, result.memorySizeMB, profile.suffix)}"

    def _device_get_gpu_instance_possible_placements(
        self, card: Card, profile_id: int, places: Any, count: Any
    ) -> None:
        profile = mig.profile_by_id(card, profile_id)
        for place, start in zip(places, profile.starts, strict=False):
            place.start, place.size = start, profile.size
        put(count, len(profile.starts))

    def _device_get_gpu_instances(self, card: Card, profile_id: int, handles: Any, count: Any) -> None:
        found = [gi for gi, one in mig.gpu_instances(card).items() if mig.profile_of(card, one).id == profile_id]
        _point_each(handles, count, self._gpu_instances, [(card.uuid, gi) for gi in found])

    def _device_get_gpu_instance_by_id(self, card: Card, gi: int, handle: Any) -> None:
        _point(handle._obj, self._gpu_instances, (card.uuid, mig.gpu_instance(card, gi).gi))

    def _device_create_gpu_instance_with_placement(self, card: Card, profile_id: int, place: Any, handle: Any) -> None:
        profile = mig.profile_by_id(card, profile_id)
        with self._changing(card.uuid) as changed:
            gi = mig.create_gpu_instance(changed, profile, place._obj.start, place._obj.size)
        _point(handle._obj, self._gpu_instances, (card.uuid, gi))

    def _gpu_instance_get_info(self, card: Card, instance: Instance, info: Any) -> None:
        slices = mig.memory_slices(card, instance)
        info._obj.id, info._obj.profileId = instance.gi, mig.profile_of(card, instance).id
        info._obj.placement.start, info._obj.placement.size = slices.start, len(slices)

    def _gpu_instance_get_compute_instance_profile_info_v(
        self, card: Card, instance: Instance, number: int, _engines: int, info: Any
    ) -> None:
        if not mig.has_compute_profile(card, instance, number):
            raise pynvml.NVMLError_NotSupported
        info._obj.id, info._obj.sliceCount = number, mig.COMPUTE_SLICES[number]
        info._obj.multiprocessorCount = mig.multiprocessors(card, info._obj.sliceCount)

    def _gpu_instance_get_compute_instances(
        self, card: Card, instance: Instance, profile_id: int, handles: Any, count: Any
    ) -> None:
        wanted = instance.gi, mig.COMPUTE_SLICES[profile_id]
        found = [one for one in card.mig or () if (one.gi, one.compute_slices or one.slices) == wanted]
        _point_each(handles, count, self._compute_instances, [(card.uuid, one.gi, one.ci) for one in found])

    def _gpu_instance_create_compute_instance(
        self, card: Card, instance: Instance, profile_id: int, handle: Any
    ) -> None:
        with self._changing(card.uuid) as changed:
            ci = mig.create_compute_instance(changed, instance.gi, mig.COMPUTE_SLICES[profile_id])
        _point(handle._obj, self._compute_instances, (card.uuid, instance.gi, ci))

    def _compute_instance_destroy(self, handle: Any) -> None:
        uuid, gi, ci = self._compute_instances[_position(handle)]
        with self._changing(uuid) as card:
            busy = any(process.gi in (None, gi) and process.ci in (None, ci) for process in self._running(card))
            held = self._state.read().mig_held_by_clients and self._state.others_have_nvml_open()
            mig.destroy_compute_instance(card, gi, ci, busy=busy or held)

    def _gpu_instance_destroy(self, card: Card, instance: Instance) -> None:
        with self._changing(card.uuid) as changed:
            mig.destroy_gpu_instance(changed, instance.gi)

    def _device_get_max_mig_device_count(self, _card: Card, count: Any) -> None:
        put(count, _MIG_SLOTS)

    def _device_get_mig_device_handle_by_index(self, card: Card, index: Any, handle: Any) -> None:
        instances = card.mig or []
        if index.value >= len(instances):
            raise pynvml.NVMLError_NotFound
        self._hand_out(handle, card, instances[index.value])

    def _device_get_gpu_instance_id(self, _card: Card, instance: Instance | None, number: Any) -> None:
        put(number, supported(instance).gi)

    def _device_get_compute_instance_id(self, _card: Card, instance: Instance | None, number: Any) -> None:
        put(number, supported(instance).ci)

    def _device_get_attributes(self, card: Card, instance: Instance, attributes: Any) -> None:
        result = attributes._obj
        result.gpuInstanceSliceCount = result.sharedCopyEngineCount = supported(instance).slices
        result.computeInstanceSliceCount = instance.compute_slices or instance.slices
        result.memorySizeMB = instance.memory_mib
        result.multiprocessorCount = mig.multiprocessors(card, result.computeInstanceSliceCount)
        engines = mig.engines(card, mig.profile_of(card, instance))
        result.sharedDecoderCount, result.sharedJpegCount, result.sharedOfaCount = engines

    def _device_get_total_ecc_errors(self, card: Card, _kind: Any, _span: Any, count: Any) -> None:
        put(count, card.uncorrected_ecc)

    def _device_get_gpu_fabric_info_v(self, card: Card, info: Any) -> None:
        info._obj.state = {"none": 0, "joining": 2, "ready": 3, "unprobed": 3}[card.fabric]
        info._obj.status = pynvml.NVML_ERROR_NOT_SUPPORTED if card.fabric == "unprobed" else 0
        info._obj.clusterUuid[0], info._obj.cliqueId = 1, 7

    def _device_get_compute_mode(self, card: Card, mode: Any) -> None:
        put(mode, card.compute_mode)

    def _device_set_compute_mode(self, card: Card, mode: Any) -> None:
        with self._changing(card.uuid) as changed:
            changed.compute_mode = mode.value

    def _device_get_topology_common_ancestor(self, card: Card, handle: Any, level: Any) -> None:
        other = self._target(handle)[0]
        if card.switch and card.switch == other.switch:
            put(level, pynvml.NVML_TOPOLOGY_SINGLE)
        else:
            put(level, pynvml.NVML_TOPOLOGY_NODE if card.numa == other.numa else pynvml.NVML_TOPOLOGY_SYSTEM)

    def _device_get_nv_link_state(self, card: Card, link: int, state: Any) -> None:
        if link >= len(card.nvlinks) + card.nvswitch_links:
            raise pynvml.NVMLError_InvalidArgument
        put(state, 1)

    def _device_get_nv_link_remote_device_type(self, card: Card, link: int, kind: Any) -> None:
        put(kind, 0 if link < len(card.nvlinks) else pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH)

    def _device_get_nv_link_remote_pci_info(self, card: Card, link: int, info: Any) -> None:
        far_end = card.nvlinks[link] if link < len(card.nvlinks) else None
        self._device_get_pci_info(self._state.read().gpus[supported(far_end)], info)

    def _event_set_create(self, event_set: Any) -> None:
        self._event_set_free(event_set)
        self._watch = StateWatch(self._state.root)

    def _event_set_free(self, _event_set: Any) -> None:
        watch, self._watch, self._delivered = self._watch, None, {}
        if watch:
            watch.close()

    def _device_get_supported_event_types(self, _card: Card, kinds: Any) -> None:
        put(kinds, _XID | _DOUBLE_BIT_ECC)

    def _device_register_events(self, card: Card, kinds: Any, _event_set: Any) -> None:
        if kinds.value & ~(_XID | _DOUBLE_BIT_ECC):
            raise pynvml.NVMLError_NotSupported
        self._delivered.setdefault(card.uuid, len(card.incidents))  # earlier events are lost

    def _event_set_wait(self, _event_set: Any, reference: Any, milliseconds: Any) -> None:
        data, end = reference._obj, time.monotonic() + milliseconds.value / 1000
        while True:
            cards = [card for card in self._cards() if card.uuid in self._delivered]
            if card := next((card for card in cards if len(card.incidents) > self._delivered[card.uuid]), None):
                incident = card.incidents[self._delivered[card.uuid]]
                self._delivered[card.uuid] += 1
                self._hand_out(ctypes.byref(data.device), card, None)
                data.eventType, data.eventData = (_DOUBLE_BIT_ECC, 0) if incident.xid is None else (_XID, incident.xid)
                data.gpuInstanceId = _NO_INSTANCE if incident.gi is None else incident.gi
                data.computeInstanceId = _NO_INSTANCE if incident.ci is None else incident.ci
                return
            if any(card.condition == "lost" for card in cards):
                raise pynvml.NVMLError_GpuIsLost
            if (left := end - time.monotonic()) <= 0:
                raise pynvml.NVMLError_Timeout
            supported(self._watch).wait(left)

    def _processes(self, kinds: tuple[str, ...], card: Card, count: Any, rows: Any) -> None:
        running = [p for p in card.processes if p.kind in kinds and self._shows(p) and self._runs(p)]
        room = count._obj.value
        put(count, len(running))
        if len(running) > room:
            raise pynvml.NVMLError_InsufficientSize
        for row, process in zip(rows or (), running, strict=False):
            row.pid = process.pid
            row.usedGpuMemory = _NOT_AVAILABLE if process.memory_mib is None else process.memory_mib << 20
            row.gpuInstanceId = _NO_INSTANCE if process.gi is None else process.gi
            row.computeInstanceId = _NO_INSTANCE if process.ci is None else process.ci

    _device_get_compute_running_processes = partialmethod(_processes, ("compute", "mps-server"))
    _device_get_graphics_running_processes = partialmethod(_processes, ("graphics",))
    _device_get_mpscompute_running_processes = partialmethod(_processes, ("mps",))


def unversioned(symbol: str) -> str:
    return re.sub(r"_v\d$", "", symbol)


def is_function(symbol: str) -> bool:
    return _method(symbol) is not None


def is_gpu_query(symbol: str) -> bool:
    """Whether the library has this function, and it asks about one GPU."""
    per_gpu = unversioned(symbol) not in ("nvmlDeviceGetCount", "nvmlDeviceGetHandleByIndex")
    return symbol.startswith(("nvmlDeviceGet", *_GPM_OF_A_GPU)) and per_gpu and is_function(symbol)


def _method(symbol: str) -> Callable[..., None] | None:
    name = "_" + re.sub("(?<=[a-z])([A-Z])", r"_\1", unversioned(symbol)[4:]).lower()
    return getattr(SimulatedLibrary, name, None) if symbol.startswith("nvml") else None
