"""Which resource blocks are GPUs, and what state each is in."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from deviceplugin.fabric.backends.redfish.availability import card_restriction, restriction, state_of
from deviceplugin.fabric.backends.redfish.collection import Collection, canonical, read_each
from deviceplugin.fabric.backends.redfish.schema import Block, Composition, Link, Processor, Resource
from deviceplugin.fabric.backends.redfish.session import Session
from deviceplugin.fabric.backends.redfish.systems import Systems
from deviceplugin.fabric.backends.redfish.transport import Deadline
from deviceplugin.fabric.types import FabricError, FabricGpu, nvml_uuid
from deviceplugin.host.logs import ChangeLog

log = logging.getLogger(__name__)

_CARD_SECONDS = 600  # a card can be swapped between two listings


class Blocks:
    """Reads resource blocks, and caches what rarely changes: their processors and zones."""

    def __init__(self, session: Session, systems: Systems) -> None:
        self._session, self._systems = session, systems
        self._path = ""
        self.collection = Collection(session, Block, self._locate)
        self._processors: dict[str, tuple[Processor, float]] = {}  # with the time at which it expires
        self._zones: dict[str, str] = {}
        self._listed: dict[str, FabricGpu | None] = {}  # by path; None: no usable GPU
        self._warnings = ChangeLog(log)

    def _locate(self, deadline: Deadline) -> str:
        if not self._path:
            if (service := self._session.root(deadline).composition_service) is None:
                raise FabricError("the Redfish service has no CompositionService", "use the back end `command`")
            self._path = self._session.read(service.path, Composition, deadline).resource_blocks.path
        return self._path

    def only_gpu(self, block: Block, deadline: Deadline) -> Processor | None:
        """The block's card, read just now. None unless the block is a single GPU."""
        for link in block.processors or ():
            self._processors.pop(link.path, None)
        return None if block.holds_more_than_a_processor else self._first_gpu(block, deadline)

    def _first_gpu(self, block: Block, deadline: Deadline) -> Processor | None:
        for link in block.processors or ():
            processor, until = self._processors.get(link.path, (None, 0))
            if processor is None or time.monotonic() > until:
                processor = self._session.read(link.path, Processor, deadline, wait_if_busy=False)
                self._processors[link.path] = processor, time.monotonic() + _CARD_SECONDS
            if block.fault or card_restriction(processor):  # A repair may bring another card, and an update ends.
                self._processors.pop(link.path, None)
            if processor.processor_type == "GPU":
                return processor
        return None

    def gpus(self, deadline: Deadline) -> tuple[FabricGpu, ...]:
        blocks = self.collection.all(deadline)
        nodes: dict[str, str] = {}  # by the path of its system
        warnings: list[str] = []

        def describe(block: Block | FabricError) -> FabricGpu | FabricError | None:
            return self._describe(block, nodes, warnings, deadline) if isinstance(block, Block) else block

        described = dict(zip(blocks, read_each(describe, blocks.values()), strict=True))
        deadline.left()  # raises if the errors are only because the time is over
        errors = [gpu for gpu in described.values() if isinstance(gpu, FabricError)]
        if errors and len(errors) == len(described):
            raise errors[0]
        if errors:
            warnings.append(f"{len(errors)} block(s) count as busy until they can be read; the first: {errors[0]}")
        self._warnings.log([*warnings, *_restricted(gpu for gpu in described.values() if isinstance(gpu, FabricGpu))])
        self._listed = {
            path: self._unreadable(path, blocks[path]) if isinstance(gpu, FabricError) else gpu
            for path, gpu in described.items()
        }
        return tuple(filter(None, self._listed.values()))

    def _unreadable(self, path: str, block: Block | FabricError) -> FabricGpu | None:
        unknown = FabricGpu(id=block.id if isinstance(block, Block) else path.rpartition("/")[2], uuid=None)
        last = self._listed.get(path, unknown)
        return replace(last, state="busy") if last else None

    def _describe(
        self, block: Block, nodes: dict[str, str], warnings: list[str], deadline: Deadline
    ) -> FabricGpu | None:
        if (processor := self._first_gpu(block, deadline)) is None:
            return None
        if block.holds_more_than_a_processor:
            warnings.append(f"the block {block.id} is left out, because it holds more than a single GPU")
            return None
        holder = canonical(block.holders[0].path) if block.holders else None
        if holder and holder not in nodes:
            nodes[holder] = self._systems.node_at(block.holders[0].path, deadline)
        return FabricGpu(
            id=block.id,
            uuid=nvml_uuid(processor.uuid) or nvml_uuid(processor.serial_number),
            model=(processor.model or "").strip(),
            memory=processor.memory,
            zones=tuple(self._zone(link, deadline) for link in block.links.zones or ()),
            state=state_of(block, processor, self._session.client),
            restriction=restriction(block, processor, self._session.client),
            node=nodes[holder] if holder else None,
        )

    def _zone(self, link: Link, deadline: Deadline) -> str:
        if link.path not in self._zones:
            self._zones[link.path] = self._session.read(link.path, Resource, deadline, wait_if_busy=False).id
        return self._zones[link.path]


def _restricted(gpus: Iterable[FabricGpu]) -> Iterator[str]:
    """One line for each reason, since another client can have hundreds of blocks."""
    blocks: dict[str, list[str]] = defaultdict(list)
    for gpu in gpus:
        if gpu.state == "busy" and gpu.restriction:
            blocks[gpu.restriction].append(gpu.id)
    for why, names in blocks.items():
        yield f"{len(names)} block(s) are not offered; the first, {names[0]}, is {why}"
