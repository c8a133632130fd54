"""`gpuplug config`."""

import contextlib
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import get_args

import click
from msgspec.structs import replace

from deviceplugin.cli.completion import complete_file, complete_host
from deviceplugin.cli.wiring import discovery_for
from deviceplugin.errors import BadInputError
from deviceplugin.gpu.discovery import NoGpuError
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import Inventory
from deviceplugin.plugin.policy.effective_config import effective_config
from deviceplugin.settings.resolve import as_text, resolve
from deviceplugin.settings.table import SETTINGS, Group, Settings
from deviceplugin.simulation.host import SimulatedHost


@click.group()
def config() -> None:
    """Work with config files.

    \b
    Example:
      gpuplug config check config.yaml
    """


@config.command()
@click.argument("file", shell_complete=complete_file)
@click.option(
    "--simulate",
    "host",
    metavar="HOST",
    shell_complete=complete_host,
    help="Count the resources on this simulated host, not on this machine.",
)
def check(file: str, host: str | None) -> None:
    """Check a config file, and print what it sets and the resources that result.

    Resources are counted on this machine's GPUs, which are only read. Exits 2 for a wrong value, an unknown or
    misplaced key, and sharing that the GPUs cannot take; 1 if they lack what the MIG or IMEX settings need.

    \b
    Example:
      gpuplug config check config.yaml
    """
    if not file.strip():
        raise BadInputError("FILE is empty", "name a config file")
    resolved = resolve(get_args(Group), {"config_file": [file]}, {})
    if resolved.file.mistakes:
        raise BadInputError("\n".join(resolved.file.mistakes))
    for note in resolved.file.notes:
        click.echo(f"note: {note}", err=True)
    for name, setting in SETTINGS.items():
        if setting.key in resolved.file.values:
            click.echo(f"{setting.flags[0][2:]} = {as_text(getattr(resolved.settings, name))}  # {setting.key}")
    click.echo("\n".join(_resources(resolved.settings, host)))
    click.echo("The file is valid.")


def _resources(settings: Settings, host: str | None) -> Iterator[str]:
    inventory = _inventory(replace(settings, simulate=host or settings.simulate))
    if inventory is None:
        yield "Resources (no GPU is found here, so use --simulate to count them):"
        yield from (f"  {line}" for line in _rules(settings))
        return
    effective = effective_config(inventory, settings)
    yield "Resources:"
    kinds = Counter((s.resource, s.mode, s.replicas) for shape in effective.wanted.values() for s in shape)
    for (resource, mode, replicas), count in kinds.items():
        yield f"  {resource}: {count * (replicas or 1)}" + (f" ({count} x {replicas} by {mode})" if replicas else "")
    yield from (f"note: {warning}" for warning in effective.warnings)


def _inventory(settings: Settings) -> Inventory | None:
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(NoGpuError):
        if settings.simulate:  # The host gets a folder of its own, so that a check leaves nothing behind.
            settings = replace(settings, simulate_root=folder)
            settings = SimulatedHost.of(settings).apply(settings)
        discovery = discovery_for(settings)
        with contextlib.closing(discovery.nvml):  # While it is open, it is in the way of a reset.
            return discovery.scan(HostView(settings), settings)
    return None


def _rules(settings: Settings) -> Iterator[str]:
    sharing = settings.sharing
    each = "MIG instance, or without MIG each GPU" if settings.mig_strategy == "single" else "GPU"
    unless = " that no line below takes" if sharing.replications or sharing.gpu_names or sharing.mig_names else ""
    yield f"{settings.resource_name}: one for each {each}{unless}"
    if settings.mig_strategy == "mixed":
        yield "nvidia.com/mig-<profile>: one for each MIG instance, in place of its GPU"
    yield from (f"{name}: instead, for {pattern}" for pattern, name in (*sharing.gpu_names, *sharing.mig_names))
    for rule in sharing.replications:
        which = "each" if rule.devices is None else "each chosen"
        yield f"{sharing.shared_name(rule)}: {rule.replicas} by {sharing.mode}, in place of {which} {rule.resource}"
