"""The fleet's status, for people."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from deviceplugin.cli import hold_rows
from deviceplugin.cli.node_text import mig_line
from deviceplugin.cli.table import NONE, show, table
from deviceplugin.model.fleet import Filter, Fleet, FleetGpu, FleetNode, NodeView, Tally, filtered, fleet_of
from deviceplugin.model.status import Status
from deviceplugin.model.usage import Use, faults
from deviceplugin.parsing.text import printable

_COUNTS = ("FREE", "PODS", "HELD", "CORDONED", "UNHEALTHY", "BUSY", "EXCLUDED", "UNKNOWN")
_SELDOM = ("BUSY", "EXCLUDED", "UNKNOWN")
_MOST_NAMED = 3


def show_fleet(
    views: Sequence[NodeView], problems: Sequence[str], filters: Collection[Filter], now: float, width: int
) -> None:
    """A row for each node, or with `filters` for each GPU that matches. The summary comes last, where the eye is."""
    fleet = fleet_of(views, problems)
    nodes = filtered(fleet, filters).nodes
    statuses = {view.name: view.status for view in views}
    holds = []
    if not filters or "held" in filters:
        holds = [(node.name, *row) for node in nodes for row in hold_rows.hold_rows(statuses[node.name], now)]
    notes = [f"{node.name}: {note}" for node in nodes for note in _notes(node, statuses[node.name], filters)]
    show(
        _gpu_table(nodes, width) if filters else _node_table(nodes),
        table(("NODE", *hold_rows.HEADER), holds, optional=hold_rows.OPTIONAL, width=width) if holds else (),
        [printable(note) for note in (*notes, *_unchecked(fleet.nodes), *fleet.problems)],
        [_summary(fleet)],
    )


def _model(name: str | None) -> str:
    return (name or "unknown").removeprefix("NVIDIA ")


def _node_table(nodes: Sequence[FleetNode]) -> list[str]:
    rows = [_node_row(node) for node in nodes if node.agent != "absent"]
    return table(("NODE", "AGENT", "MODEL", "GPUS", *_COUNTS), rows, optional=_SELDOM) if rows else []


def _node_row(node: FleetNode) -> tuple[str, ...]:
    models = list(dict.fromkeys(_model(gpu.name) for gpu in node.gpus if gpu.name)) or [NONE]
    model = models[0] if len(models) == 1 else f"{models[0]} +{len(models) - 1}"
    if node.agent == "garbled":
        return node.name, node.agent, NONE, "?", *(NONE for _ in _COUNTS)
    counts = (str(getattr(node.summary, column.lower()) or NONE) for column in _COUNTS)
    return node.name, node.agent, model, str(node.summary.gpus), *counts


def _gpu_table(nodes: Sequence[FleetNode], width: int) -> list[str]:
    rows = [_gpu_row(node, gpu) for node in nodes for gpu in node.gpus]
    header = ("NODE", "GPU", "MODEL", "MEMORY", "HEALTH", "USE", "USED BY")
    return table(header, rows, optional=("MEMORY", "USED BY"), width=width) if rows else ["no GPU is known to match"]


def _gpu_row(node: FleetNode, gpu: FleetGpu) -> tuple[str, ...]:
    memory = f"{gpu.memory_bytes / (1 << 30):.0f} GiB" if gpu.memory_bytes else NONE
    users = ", ".join([*gpu.holds, *(gpu.pods or ())]) or NONE
    use = NONE if gpu.use == Use.UNHEALTHY else gpu.use
    return node.name, gpu.index, _model(gpu.name), memory, gpu.health, use, users


def _notes(node: FleetNode, status: Status, filters: Collection[Filter]) -> Iterator[str]:
    if node.message:
        yield f"its agent is gone ({node.message})" if node.agent == "gone" else node.message
    if not filters or "unhealthy" in filters:
        yield from faults(status)
    if not filters or "held" in filters:
        yield from (f"{hold.id} is refused: {hold.message}" for hold in node.holds if hold.state == "refused")
    if not filters and node.agent != "gone":
        if status.mig and status.mig.state != "success":
            yield mig_line(status.mig)
        yield from (f"problem: {problem}" for problem in node.problems)


def _unchecked(nodes: Sequence[FleetNode]) -> Iterator[str]:
    """One line for each cause, since a missing right concerns every node."""
    for cause, count in Counter(cause for node in nodes for cause in node.unchecked).items():
        names = ", ".join(node.name for node in nodes if cause in node.unchecked)
        yield f"{names if count <= _MOST_NAMED else f'{count:,} nodes'}: may be out of date: {cause}"


def _summary(fleet: Fleet) -> str:
    agents = Counter(node.agent for node in fleet.nodes if node.agent != "absent")
    if not agents:
        return "no agent has reported to this cluster; check that gpuplug's pods run"
    nodes = _counted(agents.total(), "node")
    if troubled := [f"{count:,} {state}" for state, count in sorted(agents.items()) if state != "ready"]:
        nodes += f" ({', '.join(troubled)})"
    return f"{nodes}, {_counted(fleet.summary.gpus, 'GPU')}: {', '.join(_shares(fleet.summary))}"


def _shares(tally: Tally) -> Iterator[str]:
    for column in _COUNTS:
        word = column.lower()
        if (count := getattr(tally, word)) or word in ("free", "unhealthy"):
            yield f"{count:,} {'with pods' if word == 'pods' else word}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
