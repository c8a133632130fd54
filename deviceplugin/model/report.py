"""The report of a running kubelet plugin. It feeds status, labels, metrics and maintenance, but no test for free."""

from typing import Literal

from deviceplugin.model.assignments import Record


class ResourceReport(Record, frozen=True):
    """The device counts of one resource, and whether the kubelet watches it."""

    name: str
    healthy: int
    unhealthy: int
    registered: bool


class PluginReport(Record, frozen=True, kw_only=True):
    """The live file of one process of `serve` or `dra`."""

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
    not_offered: dict[str, str] = {}  # by GPU, why the kubelet has no device of it, unless its owner explains that
    needs_reset: tuple[str, ...] = ()  # the GPUs whose faults a reset may end
    mig_strategy: str = ""  # only the device plugin says
    uses_mps: bool = False
    dynamic_mig: bool | None = None  # whether it makes MIG instances on demand; only the DRA driver says
