"""A simulated host: its description, and the state that every process shares."""

import contextlib
import ctypes
import fcntl
import functools
import os
import re
import select
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from deviceplugin.errors import BadInputError, describe
from deviceplugin.host.files import identity, write_if_changed
from deviceplugin.model.inventory import PCI_ADDRESS
from deviceplugin.model.stats import ThrottleReason
from deviceplugin.parsing.documents import MAX_BYTES, parse_document
from deviceplugin.parsing.files import MAX_STORED_BYTES, read_file

if TYPE_CHECKING:
    from deviceplugin.simulation.recording.format import Recording

HOSTS = Path(__file__).with_name("hosts")
_STATE_FILE = "simulation.json"
_MAX_GPUS = 252  # the minors from here on are the driver's own nodes
_NODE_PATH = r"/?[\w-]{1,99}(/\w[\w.:-]{0,99}){1,16}"
_IN_MOVED_TO = 0x80
_POLL_SECONDS = 0.1
_STALL_SECONDS = 0.02

_Percent = Annotated[int, Meta(ge=0, le=100)]
_Count = Annotated[int, Meta(ge=0, lt=1 << 31)]


class _Record(Struct, rename="camel", forbid_unknown_fields=True):
    pass


class Readings(Struct, frozen=True, kw_only=True, rename="camel", forbid_unknown_fields=True, omit_defaults=True):
    """What a GPU's sensors and counters say. A figure that is None follows the GPU's processes (`figures.py`)."""

    utilization: _Percent | None = None
    memory_utilization: _Percent | None = None
    tensor_active: _Percent | None = None
    temperature: _Count | None = None  # in degrees Celsius, like the next two
    memory_temperature: _Count | None = None
    slowdown_temperature: _Count = 89
    power_watts: _Count | None = None
    power_limit_watts: _Count = 400
    energy_joules: _Count = 5000
    sm_clock_mhz: _Count | None = None
    memory_clock_mhz: _Count = 1215
    throttled_by: tuple[ThrottleReason, ...] = ()
    pcie_replays: _Count = 0
    pcie_sent_kib: _Count = 0  # in each second, like the next
    pcie_received_kib: _Count = 0
    nvlink_kib: _Count = 0  # so far, in each direction
    vgpu_licensed: bool | None = None  # None: it is no vGPU
    correctable_remapped_rows: _Count = 0
    uncorrectable_remapped_rows: _Count = 0


class Instance(_Record, kw_only=True):
    """A MIG compute instance, or in `Card.bare_mig` a GPU instance that has none."""

    uuid: str
    gi: int
    slices: int
    memory_mib: int
    ci: int = 0
    compute_slices: int | None = None
    suffix: str = ""
    made: bool = False  # through NVML, so a reset destroys it
    readings: Readings = Readings()  # only `utilization`, `memory_utilization` and `tensor_active` count


class Process(_Record, omit_defaults=True):
    """A process that uses a GPU."""

    pid: int
    kind: Literal["compute", "graphics", "mps", "mps-server"] = "compute"
    gi: int | None = None
    ci: int | None = None
    outside: bool = False  # of the caller's PID namespace; it runs until it is taken from this list
    memory_mib: _Count | None = 400  # None: the driver does not tell, as under WSL
    utilization: _Percent = 0  # of the SMs of its GPU or GPU instance
    encoder: _Percent = 0
    decoder: _Percent = 0
    stopped_at: float | None = None  # the Unix time at which it stopped that work; None: it still works


class Incident(_Record):
    """An event that NVML reports."""

    xid: int | None  # None: a double-bit ECC error
    gi: int | None = None
    ci: int | None = None


class Companion(_Record, kw_only=True):
    """A PCI device beside a GPU. Audio and USB are NVIDIA's, as the other functions of a card are."""

    pci: str
    kind: Literal["audio", "usb", "bridge", "network"]
    bound_to: str | None = None
    driver_override: str | None = None
    own_group: bool = False  # it is not in the GPU's IOMMU group
    usb_devices: Annotated[int, Meta(ge=0, le=9)] = 0  # how many are plugged in


COMPANION_DRIVERS = {"audio": "snd_hda_intel", "usb": "xhci_hcd", "bridge": "pcieport", "network": "mlx5_core"}


class Card(_Record, kw_only=True):
    """One GPU, as a host file describes it and as faults have changed it."""

    uuid: str
    name: str
    minor: int | None = None
    pci: str | None = None
    numa: int = -1
    memory_mib: int | None = None
    compute_capability: tuple[int, int] = (8, 0)
    mig: list[Instance] | None = None  # None: MIG is off
    bare_mig: list[Instance] = []  # GPU instances without a compute instance
    mig_pending: bool = False  # the next reset changes the mode
    bound_to: str | None = "nvidia"
    driver_override: str | None = None
    virtual_functions: int = 0
    vfio_variant: str | None = None  # the module that lists this GPU's model in modules.alias
    iommu_group: _Count | None = None  # None: one of its own
    companions: list[Companion] = []
    persistent: bool = False
    time_slice: int = 0
    nvswitch_links: int = 0
    nvlinks: list[int] = []  # the index of the GPU at the far end of each direct link
    switch: str | None = None  # GPUs with the same name here share a PCIe switch
    fabric: Literal["none", "joining", "ready", "unprobed"] = "none"
    compute_mode: int = 0
    uncorrected_ecc: int = 0
    remapping_failed: bool = False
    recovery_action: int = 0
    wedged: bool = False  # answers RESET_REQUIRED
    keeps_failing: bool = False  # each reset leaves it asking for another
    incidents: list[Incident] = []  # only ever appended to
    condition: Literal["ok", "lost", "hung", "gone"] = "ok"
    unsupported: list[str] = []  # NVML functions that answer NOT_SUPPORTED
    processes: list[Process] = []
    readings: Readings = Readings()
    hot_plug: int = 0  # which of the host's hot-plugs brought it; 0: it is built in


class Machine(_Record, kw_only=True):
    """A host file, which once laid out is also the state in `simulation.json`."""

    description: str
    platform: Literal["discrete", "jetson", "wsl"] = "discrete"
    version: Literal[1] = 1
    driver: str = "570.124.06"
    module: str | None = None  # the kernel module's version, where it is not the driver's
    cuda: int = 12080
    driver_loaded: bool = True
    boots: int = 0
    hot_plugs: int = 0
    systemd: bool = True  # on cgroup v2
    memory_gib: int = 256
    gigantic_pages: int = 16  # of 1 GiB, on each NUMA node
    uvm: bool = True
    iommu: bool = True
    iommufd: bool = True
    vfio: bool = True  # the module vfio_pci is loaded
    unloaded_drivers: list[str] = []  # of the GPUs' VFIO variants and their companions' drivers
    persistenced: bool = False
    fabric_manager: bool = True  # it runs, if a GPU has links to an NVSwitch
    passed_through: bool = False  # the host is a virtual machine that has its GPUs by PCI pass-through
    profiles_need_mig: bool = False  # the driver reports a GPU's MIG profiles only in MIG mode
    troubled_calls: dict[str, Literal["before", "after"] | int] = {}  # when each stalls, or its error code
    slow_calls: dict[str, float] = {}  # how many seconds each takes
    mig_held_by_clients: bool = False  # no instance can be destroyed while another process has NVML open
    toolkit: str | None = None
    extra_nodes: list[str] = []
    gpus: list[Card] = []
    recorded: bool = False  # then only the description counts, and the recording answers

    @property
    def runs_fabric_manager(self) -> bool:
        return self.fabric_manager and any(card.nvswitch_links for card in self.gpus)


# The first release refuses a key that it does not know, and counts on those that it does know. Never add to these.
_FIRST_RELEASE_FIELDS: dict[type[Struct], str] = {
    Instance: "uuid gi slices memory_mib ci compute_slices suffix made",
    Card: "uuid name minor pci numa memory_mib compute_capability mig bare_mig mig_pending bound_to driver_override "
    "virtual_functions persistent time_slice nvswitch_links nvlinks switch fabric compute_mode uncorrected_ecc "
    "remapping_failed recovery_action wedged incidents condition unsupported processes hot_plug",
    Machine: "description platform version driver module cuda driver_loaded boots hot_plugs systemd memory_gib "
    "gigantic_pages uvm iommu iommufd vfio persistenced troubled_calls toolkit extra_nodes gpus",
}


@functools.cache
def _later_defaults(kind: type[Struct]) -> dict[str, object]:
    """The default of each field that has come since the first release."""
    first = _FIRST_RELEASE_FIELDS[kind].split()
    later = (field for field in msgspec.structs.fields(kind) if field.name not in first)
    return {
        field.name: field.default_factory() if callable(field.default_factory) else field.default for field in later
    }


def _as_stored(value: Any) -> object:
    """The value for the state file, in which a later field appears only where it differs from its default."""
    if isinstance(value, list):
        return [_as_stored(item) for item in value]
    if type(value) not in _FIRST_RELEASE_FIELDS:
        return value
    kind: type = type(value)
    defaults = _later_defaults(kind)
    return {
        key: _as_stored(getattr(value, name))
        for name, key in zip(value.__struct_fields__, value.__struct_encode_fields__, strict=True)
        if name not in defaults or getattr(value, name) != defaults[name]
    }


def host_names() -> list[str]:
    return sorted(name.removesuffix(".yaml") for name in os.listdir(HOSTS) if name.endswith(".yaml"))


def host_file(host: str) -> Path:
    path = HOSTS / f"{host}.yaml" if host in host_names() else Path(host)
    if not path.is_file():
        allowed = f"allowed: {', '.join(host_names())}, or the path of a host file or a recording"
        raise BadInputError(f"simulate is {host!r}", allowed)
    return path


def describe_host(host: str) -> Machine:
    described = read_host(host)
    return described if isinstance(described, Machine) else Machine(description=described.description, recorded=True)


def read_host(host: str) -> "Machine | Recording":
    # These are slow to import, and a host is laid out only once.
    from deviceplugin.parsing.structs import convert
    from deviceplugin.simulation.recording.format import Recording, problems

    path, what = host_file(host), "host file"
    described: Machine | Recording
    try:
        document = parse_document(read_file(path, MAX_BYTES), str(path))
        if isinstance(document, dict) and "recording" in document:
            what = "sound recording"
            described = convert(document, Recording)
        else:
            described = convert(document, Machine)
    except (OSError, msgspec.ValidationError) as error:
        raise BadInputError(f"{path} is no {what}: {describe(error)}") from None
    problems_found = _problems(described) if isinstance(described, Machine) else problems(described)
    if problem := next(problems_found, None):
        raise BadInputError(f"{path} is no {what}: {problem}")
    return described


def _problems(machine: Machine) -> Iterator[str]:
    """What could not be laid out as files."""
    if machine.recorded:
        yield "`recorded` is for the simulation's own state; remove it"
    if len(machine.gpus) > _MAX_GPUS:
        yield f"it has more than {_MAX_GPUS} GPUs"
    if not re.fullmatch(r"[0-9][0-9.]{0,30}", machine.driver):
        yield f"driver is {machine.driver!r:.80}; allowed: a version like 570.124.06"
    for path in machine.extra_nodes:
        if not re.fullmatch(_NODE_PATH, path):
            yield f"extraNodes has {path!r:.80}; allowed: a path like /dev/gdrdrv"
    for number, card in enumerate(machine.gpus):
        if card.pci and not PCI_ADDRESS.fullmatch(card.pci):
            yield f"gpus[{number}].pci is {card.pci!r:.80}; allowed: an address like 0000:3b:00.0"
        if card.minor not in (None, *range(_MAX_GPUS)):
            yield f"gpus[{number}].minor is {card.minor}; allowed: 0 to {_MAX_GPUS - 1}"
        drivers = {"boundTo": card.bound_to, "vfioVariant": card.vfio_variant}
        for place, companion in enumerate(card.companions):
            drivers[f"companions[{place}].boundTo"] = companion.bound_to
            if not PCI_ADDRESS.fullmatch(companion.pci):
                yield f"gpus[{number}].companions[{place}].pci is {companion.pci!r:.80}; allowed: a PCI address"
        for key, driver in drivers.items():
            if driver and not re.fullmatch(r"[\w-]{1,63}", driver):
                yield f"gpus[{number}].{key} is {driver!r:.80}; allowed: a kernel driver's name"
        if not set(card.nvlinks) <= set(range(len(machine.gpus))):
            yield f"gpus[{number}].nvlinks must have positions in gpus, from 0 to {len(machine.gpus) - 1}"


class StateWatch:
    """Wakes a thread when the state is written, as the driver does for an event. Without inotify, it polls."""

    def __init__(self, root: Path) -> None:
        libc = ctypes.CDLL(None)
        self._descriptor: int = libc.inotify_init1(os.O_CLOEXEC)
        self._poll = select.poll()
        self._watching = libc.inotify_add_watch(self._descriptor, bytes(root), _IN_MOVED_TO) >= 0
        if self._watching:
            self._poll.register(self._descriptor, select.POLLIN)

    def wait(self, seconds: float) -> None:
        if self._poll.poll(1000 * (seconds if self._watching else min(seconds, _POLL_SECONDS))):
            os.read(self._descriptor, 4096)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)


class SharedState:
    """The state file of a simulated host, through which all processes see the same hardware."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.path = root / _STATE_FILE
        self._nvml_lock: int | None = None
        self._cached: tuple[object, Machine] | None = None

    def read(self) -> Machine:
        current = identity(self.path)
        if self._cached is None or (current and self._cached[0] != current):
            self._cached = current, self.read_uncached()
        return self._cached[1]

    def read_uncached(self) -> Machine:
        try:
            return msgspec.json.decode(read_file(self.path, MAX_STORED_BYTES), type=Machine)
        except msgspec.MsgspecError as error:
            raise BadInputError(f"{self.path} is damaged ({error})", f"remove {self.root} to start afresh") from None

    def write(self, machine: Machine) -> None:
        write_if_changed(self.path, msgspec.json.encode(_as_stored(machine)))

    def stall(self, call: str, when: str) -> None:
        while self.read().troubled_calls.get(call) == when and self.path.exists():
            time.sleep(_STALL_SECONDS)

    def note_nvml(self, *, is_open: bool) -> None:
        """Stands for the device files that the real library keeps open."""
        with contextlib.suppress(OSError):
            if self._nvml_lock is None:
                self._nvml_lock = os.open(self.root / ".nvml", os.O_RDONLY | os.O_CREAT, 0o644)
            fcntl.flock(self._nvml_lock, fcntl.LOCK_SH if is_open else fcntl.LOCK_UN)

    def others_have_nvml_open(self) -> bool:
        """For a process that has it open itself."""
        self.note_nvml(is_open=False)
        try:
            return self.nvml_is_open()
        finally:
            self.note_nvml(is_open=True)

    def nvml_is_open(self) -> bool:
        with open(self.root / ".nvml", "ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def note_proc_root(self, folder: str) -> None:
        """Tells the stand-ins, which have no settings, of a simulated /proc. In a real one, `self` is a link."""
        if os.path.isdir(f"{folder}/self") and not os.path.islink(f"{folder}/self"):
            with contextlib.suppress(OSError):
                write_if_changed(self.root / ".proc", os.fsencode(folder))

    def proc_root(self) -> str:
        try:
            return os.fsdecode((self.root / ".proc").read_bytes())
        except FileNotFoundError:
            return "/proc"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with open(self.root / ".lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
