"""What the commands share: settings as flags, and the choice between real and simulated hardware."""

import functools
import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from deviceplugin.cli.completion import complete_host, complete_value
from deviceplugin.cli.help import RareOption, help_all_option
from deviceplugin.daemon.process import prepare_process
from deviceplugin.daemon.reload import Reloader
from deviceplugin.errors import BadInputError
from deviceplugin.host import logs
from deviceplugin.settings.kinds import BOOLEAN
from deviceplugin.settings.resolve import Resolved, as_text, resolve
from deviceplugin.settings.table import DEFAULTS, SETTINGS, Group, Settings

if TYPE_CHECKING:
    from deviceplugin.agent.systemd import SliceManager
    from deviceplugin.daemon.reconciler import Reconciler
    from deviceplugin.daemon.singleton import Singleton
    from deviceplugin.daemon.wake import Waker
    from deviceplugin.gpu.discovery import Discovery

log = logging.getLogger(__name__)

Resolver = Callable[[], Resolved]


output_option = click.option(
    "-o", "--output", type=click.Choice(["text", "json"]), default="text", show_default=True, help="For whom to print."
)


def with_settings(*groups: Group) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command the flags of `groups`, and as its first argument a function that resolves them."""
    chosen = {name: s for name, s in SETTINGS.items() if s.is_for(groups)}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            flags = {name: arguments.pop(name) for name in chosen}
            command(lambda: resolve(groups, flags, os.environ), **arguments)

        decorated: Callable[..., None] = help_all_option(run)
        for name, setting in reversed(chosen.items()):
            default = as_text(DEFAULTS[name])
            words = f" A{setting.kind.allowed[1:]}." if setting.kind.metavar == "LIST" else ""
            metavar = setting.kind.allowed.replace(", ", "|") if setting.kind.metavar == "WORD" else None
            # As in Go, a boolean flag stands alone or takes a value.
            bare: dict[str, Any] = {"is_flag": False, "flag_value": "true"} if setting.kind is BOOLEAN else {}
            decorated = click.option(
                *setting.flags,
                name,
                cls=RareOption,
                multiple=True,
                metavar=metavar or setting.kind.metavar,
                help=f"{setting.help}{words} [${setting.variables[0]}{f'; default: {default}' if default else ''}]",
                shell_complete=complete_host if name == "simulate" else functools.partial(complete_value, setting.kind),
                **bare,
            )(decorated)
        return decorated

    return decorate


def load(resolver: Resolver, *, announce: bool = False, strict: bool = False) -> Settings:
    """`strict` refuses to go on without a config file that was chosen and cannot be read."""
    resolved = resolver()
    if strict and resolved.file.error:
        raise BadInputError(resolved.file.error)
    settings = resolved.settings
    logs.configure(settings.log_level, settings.log_format)
    for warning in (*resolved.file.mistakes, *resolved.file.notes):
        log.warning("%s", warning)
    if announce:
        log.info("settings: %s", "; ".join(resolved.lines()) or "all defaults")
    if not settings.simulate:
        return settings
    from deviceplugin.simulation.host import SimulatedHost

    host = SimulatedHost.of(settings)
    if announce:
        log.warning("the hardware is simulated, in %s", host.root)
    return host.apply(settings)


def discovery_for(settings: Settings) -> "Discovery":
    from deviceplugin.gpu.discovery import Discovery

    return Discovery(loader_for(settings))


def loader_for(settings: Settings) -> Callable[[str], Any]:
    """What loads NVML."""
    if not settings.simulate:
        from deviceplugin.host.library import load_library

        return load_library
    from deviceplugin.simulation.host import SimulatedHost

    return functools.partial(SimulatedHost.of(settings).load_library, proc_root=settings.proc_root)


def slices_for(settings: Settings) -> "SliceManager":
    from deviceplugin.agent.systemd import SystemdSlices

    if not settings.simulate:
        return SystemdSlices(settings.proc_root)
    from deviceplugin.simulation.host import SimulatedHost
    from deviceplugin.simulation.slices import RecordedSlices

    return RecordedSlices(SimulatedHost.of(settings).state, settings.proc_root)


def run_daemon(
    resolver: Resolver,
    build: "Callable[[Reloader, Waker], Reconciler]",
    singleton: "Callable[[Settings], Singleton] | None" = None,
) -> None:
    """Runs a long-running command. `build` does its own imports, so that it decides what is loaded first."""
    prepare_process()
    from deviceplugin.daemon.runner import Runner

    config = Reloader(lambda: load(resolver, announce=True), lambda: load(resolver, announce=True, strict=True))
    address = config.settings.metrics_address or config.settings.mps_metrics_address
    Runner(config, build, address, singleton(config.settings) if singleton else None).run()
