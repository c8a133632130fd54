"""A fabric behind an operator's own program. docs/reference/fabric-backends.md has the contract."""

import codecs
import collections
import shlex
import shutil
import threading
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from deviceplugin.errors import BadInputError
from deviceplugin.fabric.backends import program
from deviceplugin.fabric.types import FabricError, FabricGpu, FabricRefusedError, nvml_uuid
from deviceplugin.parsing.text import output_text

_REFUSED = 3  # shells and interpreters exit 1 or 2 for mistakes of their own


class _Gpu(Struct, rename="camel", forbid_unknown_fields=True, kw_only=True):
    id: Annotated[str, Meta(pattern=r"\A[^\x00-\x1f]{1,253}\Z")]
    state: Literal["free", "attached", "busy", "failed"]
    uuid: str | None = None
    model: str | None = None
    memory_mib: Annotated[int, Meta(gt=0)] | None = None
    zones: tuple[str, ...] | None = None
    node: str | None = None

    def __post_init__(self) -> None:
        if self.uuid and nvml_uuid(self.uuid) is None:
            raise ValueError(f"{self.uuid!r:.80} is no GPU's UUID")
        if (self.state == "free" and self.node) or (self.state == "attached" and not self.node):
            raise ValueError("an attached GPU has a `node`, and a free one has none")


class _Listing(Struct, forbid_unknown_fields=True):
    version: Literal[1]
    gpus: tuple[_Gpu, ...]

    def __post_init__(self) -> None:
        for identity, count in collections.Counter(gpu.id for gpu in self.gpus).items():
            if count > 1:
                raise ValueError(f"the id {identity!r} appears {count} times")


class Command:
    """The back end that runs the program once for each list, attach and detach."""

    def __init__(self, argv: tuple[str, ...], *, move_seconds: float = 300, list_seconds: float = 120) -> None:
        if not argv or shutil.which(argv[0]) is None:
            fix = "write it as a list of words, such as [/opt/fabric/ctl, --rack, '7'], and make the first executable"
            raise BadInputError(f"command names no program that can be run ({argv[0] if argv else ''!r:.100})", fix)
        self._argv = argv
        self._move_seconds, self._list_seconds = move_seconds, list_seconds
        self._closed = threading.Event()
        self._running = 0
        self._changed = threading.Condition()

    def list(self) -> tuple[FabricGpu, ...]:
        output = self._run(self._list_seconds, "list").removeprefix(codecs.BOM_UTF8)
        try:
            listing = msgspec.json.decode(output, type=_Listing)
        except (msgspec.MsgspecError, ValueError, RecursionError) as error:
            fix = 'it must print {"version": 1, "gpus": [{"id": ..., "state": ...}]} and nothing else on stdout'
            raise FabricError(f"the output of {self._title('list')} is wrong: {error!s:.300}", fix) from None
        return tuple(
            FabricGpu(
                id=gpu.id,
                uuid=nvml_uuid(gpu.uuid),
                model=gpu.model or "",
                memory=gpu.memory_mib << 20 if gpu.memory_mib else None,
                zones=gpu.zones or (),
                state=gpu.state,
                node=gpu.node or None,
            )
            for gpu in listing.gpus
        )

    def attach(self, gpu_id: str, node: str) -> None:
        self._run(self._move_seconds, "attach", gpu_id, node)

    def detach(self, gpu_id: str, node: str) -> None:
        self._run(self._move_seconds, "detach", gpu_id, node)

    def close(self) -> None:
        """Ends the programs that still run."""
        with self._changed:
            self._closed.set()
            self._changed.wait_for(lambda: not self._running)

    def _title(self, *words: str) -> str:
        """The call's name in messages. It leaves out the configured arguments, which may hold a password."""
        return f"`{shlex.join((self._argv[0], *words))}`"

    def _run(self, seconds: float, *words: str) -> bytes:
        title = self._title(*words)
        with self._changed:
            if self._closed.is_set():
                raise FabricError(f"{title} was not started, because gpuplug is stopping")
            self._running += 1
        try:
            result = program.run((*self._argv, *words), title, seconds, self._closed)
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()
        if (code := result.returncode) == 0:
            return result.stdout
        reason = " ".join(output_text(result.stderr).split())[-300:] or "it printed no reason on stderr"
        if code == _REFUSED:
            raise FabricRefusedError(f"{title} refused: {reason}")
        how = f"exited {code}" if code > 0 else f"died of signal {-code}"
        raise FabricError(f"{title} {how}: {reason}")
