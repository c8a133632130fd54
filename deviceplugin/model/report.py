"""What a running plugin says of itself. The promises never depend on it."""

from typing import Literal

from deviceplugin.model.assignments import Record


class ResourceReport(Record, frozen=True):
    name: str
    healthy: int
    unhealthy: int
    registered: bool


class PluginReport(Record, frozen=True, kw_only=True):
    version: Literal[1]
    instance: str
    list_strategies: tuple[str, ...] = ()
    id_strategy: str = "uuid"
    pass_device_specs: bool = False
    resources: tuple[ResourceReport, ...] = ()
    warnings: tuple[str, ...] = ()
    not_ready: str | None = "starting"
    gpus: dict[str, str] = {}  # each GPU's index
    labels: dict[str, str] | None = None  # None: not known yet
    faults: dict[str, str] = {}  # by atom
    old_shapes: dict[str, str] = {}  # by GPU, why it keeps one
    node: str = ""
    missing: tuple[str, ...] = ()  # GPUs that are listed only because they were here before
    excluded: tuple[str, ...] = ()
    not_offered: dict[str, str] = {}  # by GPU, why the kubelet has no device of it, where no owner's wish explains that
