"""The switch as Redfish resources. A system is its own compute block, plus the GPUs attached to it."""

import hashlib
from collections.abc import Iterable
from typing import Any

import msgspec

from deviceplugin.model.claims import Json
from deviceplugin.simulation.fabric.switch import MEMORY_MIB, MODEL, Block, Switch, Task

ROOT = "/redfish/v1"
SESSIONS, SYSTEMS = f"{ROOT}/SessionService/Sessions", f"{ROOT}/Systems"
BLOCKS, ZONES = f"{ROOT}/CompositionService/ResourceBlocks", f"{ROOT}/CompositionService/ResourceZones"
TASKS, MONITORS = f"{ROOT}/TaskService/Tasks", f"{ROOT}/TaskService/TaskMonitors"
_HEALTHY = {"State": "Enabled", "Health": "OK"}


def link(path: str) -> Json:
    return {"@odata.id": path}


def resource(path: str, kind: str, **properties: Any) -> Json:
    name = path.rpartition("/")[2]
    body = {"@odata.id": path, "@odata.type": f"#{kind}.v1_0_0.{kind}", "Id": name, "Name": kind, **properties}
    return body | {"@odata.etag": f'W/"{hashlib.sha256(msgspec.json.encode(body)).hexdigest()[:16]}"'}


def _links(collection: str, names: Iterable[str]) -> list[Json]:
    return [link(f"{collection}/{name}") for name in names]


class Resources:
    """Renders the JSON body for each path."""

    def __init__(self, switch: Switch) -> None:
        self._switch = switch
        self.nodes = {f"system-{n}": node for n, node in enumerate(switch.systems)}
        self._system_ids = {node: system for system, node in self.nodes.items()}
        self._collections: dict[str, tuple[str, Iterable[str]]] = {  # the kind and the names of the members
            BLOCKS: ("ResourceBlock", [*switch.blocks, *self.nodes]),
            SYSTEMS: ("ComputerSystem", self.nodes),
            ZONES: ("Zone", switch.zones),
            TASKS: ("Task", switch.tasks),
        }

    def get(self, path: str, skip: int = 0, *, expand: bool = False) -> Json | None:
        switch = self._switch
        if path in self._collections:
            return self._page(path, skip, expand)
        parent, _, name = path.rpartition("/")
        if parent == BLOCKS and name in switch.blocks:
            return self._gpu_block(switch.blocks[name])
        if parent == BLOCKS and name in self.nodes:
            return self._compute_block(name)
        if parent == SYSTEMS and name in self.nodes:
            return self.system(name)
        if parent == ZONES and name in switch.zones:
            return self._zone(name)
        if parent == TASKS and name in switch.tasks:
            return self.task(switch.tasks[name])
        owner = parent.removeprefix(f"{BLOCKS}/").removesuffix("/Processors")
        if owner in switch.blocks and path == f"{BLOCKS}/{owner}/Processors/GPU":
            memory, uuid = {"TotalMemorySizeMiB": MEMORY_MIB}, switch.blocks[owner].uuid.removeprefix("GPU-")
            return resource(path, "Processor", ProcessorType="GPU", Model=MODEL, UUID=uuid, MemorySummary=memory)
        if owner in self.nodes and path == f"{BLOCKS}/{owner}/Processors/CPU":
            return resource(path, "Processor", ProcessorType="CPU")
        return self._service(path)

    def _service(self, path: str) -> Json | None:
        options = self._switch.options
        if path == ROOT:
            return resource(
                path,
                "ServiceRoot",
                RedfishVersion="1.15.0",
                Systems=link(SYSTEMS),
                CompositionService=link(f"{ROOT}/CompositionService"),
                SessionService=link(f"{ROOT}/SessionService"),
                Tasks=link(f"{ROOT}/TaskService"),
                Links={"Sessions": link(SESSIONS)},
                ProtocolFeaturesSupported={"ExpandQuery": {"NoLinks": options.expand}},
            )
        services: dict[str, Json] = {
            "CompositionService": {"ResourceBlocks": link(BLOCKS), "ResourceZones": link(ZONES)},
            "SessionService": {"Sessions": link(SESSIONS), "SessionTimeout": int(options.session_seconds)},
            "TaskService": {"Tasks": link(TASKS)},
        }
        kind = path.removeprefix(f"{ROOT}/")
        if kind not in services:
            return None
        return resource(path, kind, ServiceEnabled=True, Status=_HEALTHY, **services[kind])

    def _page(self, path: str, skip: int, expand: bool) -> Json:
        kind, members = self._collections[path]
        names, end = list(members), skip + self._switch.options.page_size
        page: Json = {"@odata.id": path, "@odata.type": f"#{kind}Collection.{kind}Collection", "Name": f"{kind}s"}
        page["Members@odata.count"] = len(names)
        page["Members"] = [self._member(path, name, expand) for name in names[skip:end]]
        if end < len(names):
            page["Members@odata.nextLink"] = f"{path}?$skip={end}{'&$expand=.' if expand else ''}"
        return page

    def _member(self, collection: str, name: str, expand: bool) -> Json | None:
        path = f"{collection}/{name}"
        return self.get(path) if expand and not self._switch.folder.has("unavailable", name) else link(path)

    def _gpu_block(self, block: Block) -> Json:
        has, path = self._switch.folder.has, f"{BLOCKS}/{block.id}"
        settled = "Composed" if block.node else "Unused"
        state = "Composing" if block.composing else settled
        holders = [self._system_ids[block.node]] if block.node else []
        return resource(
            path,
            "ResourceBlock",
            ResourceBlockType=["Processor"],
            Status=_HEALTHY | {"Health": "Critical"} if has("break", block.id) else _HEALTHY,
            CompositionStatus={"CompositionState": state, "Reserved": has("reserve", block.id)},
            Processors=[link(f"{path}/Processors/GPU")],
            Links={"ComputerSystems": _links(SYSTEMS, holders), "Zones": _links(ZONES, [block.zone])},
        )

    def _compute_block(self, system: str) -> Json:
        zones = [zone for zone, nodes in self._switch.zones.items() if self.nodes[system] in nodes]
        return resource(
            f"{BLOCKS}/{system}",
            "ResourceBlock",
            ResourceBlockType=["Compute"],
            Status=_HEALTHY,
            CompositionStatus={"CompositionState": "Composed", "Reserved": False},
            Processors=[link(f"{BLOCKS}/{system}/Processors/CPU")],
            Links={"ComputerSystems": _links(SYSTEMS, [system]), "Zones": _links(ZONES, zones)},
        )

    def system(self, system: str) -> Json:
        path, node = f"{SYSTEMS}/{system}", self.nodes[system]
        gpus = [block.id for block in self._switch.blocks.values() if block.node == node]
        offered = ("AddResourceBlock", "RemoveResourceBlock") if self._switch.options.actions else ()
        return resource(
            path,
            "ComputerSystem",
            SystemType="Composed",
            HostName=node,
            PowerState="On",
            Status=_HEALTHY,
            Links={"ResourceBlocks": _links(BLOCKS, [system, *gpus])},
            Actions={f"#ComputerSystem.{a}": {"target": f"{path}/Actions/ComputerSystem.{a}"} for a in offered},
        )

    def _zone(self, zone: str) -> Json:
        gpus = [block.id for block in self._switch.blocks.values() if block.zone == zone]
        blocks = _links(BLOCKS, [*gpus, *(self._system_ids[node] for node in self._switch.zones[zone])])
        return resource(f"{ZONES}/{zone}", "Zone", Status=_HEALTHY, Links={"ResourceBlocks": blocks})

    def session(self, path: str) -> Json:
        return resource(path, "Session")

    def sessions(self, paths: Iterable[str]) -> Json:
        return {**link(SESSIONS), "Name": "Sessions", "Members": [link(path) for path in paths]}

    def task(self, task: Task) -> Json:
        state = "Completed" if task.ended.is_set() else "Running"
        return resource(
            f"{TASKS}/{task.id}",
            "Task",
            TaskState="Exception" if task.failure else state,
            TaskStatus="Critical" if task.failure else "OK",
            TaskMonitor=f"{MONITORS}/{task.id}",
            Messages=[{"MessageId": "Base.1.0.InternalError", "Message": task.failure}] if task.failure else [],
        )
