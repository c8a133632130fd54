"""`gpuplug agent`."""

import functools
import os
import sys

import click
from msgspec.structs import replace

from deviceplugin.cli.wiring import Resolver, discovery_for, run_daemon, slices_for, with_settings
from deviceplugin.daemon.reconciler import Reconciler
from deviceplugin.daemon.reload import Reloader
from deviceplugin.daemon.singleton import Singleton
from deviceplugin.daemon.wake import Waker
from deviceplugin.errors import BadInputError
from deviceplugin.settings.resolve import Flags, Resolved
from deviceplugin.settings.table import SETTINGS, Settings


@click.command()
@with_settings("driver", "cdi", "kubelet", "files", "agent", "helper", "service")
def agent(resolver: Resolver) -> None:
    """Run the side process that turns assignments into holds.

    \b
    Example:
      sudo gpuplug agent --kubeconfig admin.conf --node-name gpu-1
    """
    run_daemon(lambda: _checked(resolver()), _build, _singleton)


def _checked(resolved: Resolved) -> Resolved:
    """A reload has to refuse what the re-executed agent would exit on."""
    from deviceplugin.agent.events.webhook import check_endpoint

    settings = resolved.settings
    for flag, is_on in (("--mig-manager", settings.mig_manager), ("--auto-repair", settings.auto_repair)):
        if is_on and settings.helper_socket:
            raise BadInputError(f"{flag} needs an agent that is root", "turn it off, or run without --helper-socket")
        if is_on and settings.no_kubernetes:
            remedy = "turn it off, and use `gpuplug mig apply` or `gpuplug reset`"
            raise BadInputError(f"{flag} cannot go with --no-kubernetes", remedy)
    if settings.events_url:
        check_endpoint(settings)
    return resolved


def _singleton(settings: Settings) -> Singleton:
    from deviceplugin.agent.run import singleton

    return singleton(settings)


def _build(config: Reloader, waker: Waker) -> Reconciler:
    from deviceplugin.agent.run import Agent
    from deviceplugin.host.processes import widest_proc
    from deviceplugin.host.view import host_root

    settings = config.settings
    settings = replace(settings, proc_root=widest_proc(settings.proc_root, host_root(settings)))
    built = Agent(settings, waker, discovery_for(settings), slices_for(settings))
    if not settings.no_kubernetes:
        _serve_reports(settings)
    return built


def _serve_reports(settings: Settings) -> None:
    """A child is started as this process was. It gets the agent's flags as variables, since it takes other flags."""
    from deviceplugin.agent.cluster.reports import ReportServer, answer
    from deviceplugin.kube.client import Client
    from deviceplugin.state.paths import Paths

    program = [sys.executable, *sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]]
    env = os.environ | as_variables(click.get_current_context().params)
    make_answer = functools.partial(answer, program, env, Paths(settings).status)
    ReportServer(Client(settings.kubeconfig), settings.own_node, make_answer).start()


def as_variables(flags: Flags) -> dict[str, str]:
    return {
        setting.variables[0]: ",".join(typed) if setting.kind.many else typed[-1]
        for name, setting in SETTINGS.items()
        if (typed := flags.get(name))
    }
