"""An observation of one GPU with its holders and processes, built from a few words."""

from deviceplugin.agent.planner.observation import Capabilities, Observation
from deviceplugin.model.assignments import Assignment, DesiredState
from deviceplugin.model.evidence import CheckpointView, Grant, Pod, Process
from deviceplugin.model.inventory import Gpu, GpuProcess, Inventory, MigInstance
from deviceplugin.model.ledger import Allocation, Ledger
from deviceplugin.model.workload import root_mark

GPU = "GPU-a"
INSTANCES = tuple(MigInstance(uuid=f"MIG-{gi}", index=f"0:{gi}", gi=gi, ci=0, profile="1c.3g.20gb") for gi in (1, 2))
INVENTORY = Inventory(platform="nvml", gpus=(Gpu(id=GPU, index="0", instances=INSTANCES),))


def hold(name, atom=GPU, bind="a" * 14, **more):
    assignment = Assignment(id=name, devices=(atom,), binding="hold", **more)
    return Allocation(assignment, (atom,), (GPU,), state="bound", binds=(bind,))


def in_pod(pid, name):
    return Process(pid=pid, command="python", pod_uid=name)


def in_hold(pid, name):
    return Process(pid=pid, command="train", marks=frozenset({root_mark(name)}))


def on_host(pid, command="python"):
    return Process(pid=pid, command=command)


def observation(grants=None, holds=(), processes=(), **changes):
    """`grants` has a device ID for each pod, whose name is also its UID."""
    grants = grants or {}
    fields = {
        "now": 0,
        "clock": 0,
        "random_id": "",
        "capabilities": Capabilities(),
        "inventory": INVENTORY,
        "pci_on_vfio": frozenset(),
        "desired": DesiredState(),
        "ledger": Ledger(version=1, epoch="e", sequence=1, units={}, allocations={one.id: one for one in holds}),
        "releases": (),
        "safe_mode": False,
        "journaled": 0,
        "hold_specs": {},
        "files_present": frozenset(),
        "files_current": frozenset(),
        "offers": (),
        "checkpoint": CheckpointView(tuple(Grant(pod, device, "main") for pod, device in grants.items()), frozenset()),
        "pods": {name: Pod(name, f"team-a/{name}", "Running") for name in grants},
        "usage": None,
        "gpu_processes": {GPU: tuple(GpuProcess(process.pid) for process in processes)},
        "processes": tuple(processes),
    }
    return Observation(**fields | changes)
