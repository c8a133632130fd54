"""The flags with which a command reaches another node, through the API server."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import click

from deviceplugin.cli import KUBECTL_PLUGIN
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.settings.kinds import NAME
from deviceplugin.settings.resolve import Resolved
from deviceplugin.settings.table import Settings

if TYPE_CHECKING:
    from deviceplugin.holds.store import HoldStore
    from deviceplugin.kube.client import Client

context_option = click.option("--context", metavar="NAME", default="", help="The kubeconfig's context to use.")


def _node_name(_context: click.Context, _parameter: click.Parameter, text: str | None) -> str | None:
    """An empty name is refused, since an unset shell variable must not make the command act on this machine."""
    try:
        if text is None or NAME.parse(text):
            return text
    except ValueError:
        pass
    raise BadInputError(f"--node is {text!r:.80}", "name a Node, as `kubectl get nodes` lists them")


def remote_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the arguments `node` and `context`. It gets --kubeconfig from the settings of `cluster`."""
    node_help = "Work on this node, through the API server."
    return click.option("--node", metavar="NAME", callback=_node_name, help=node_help)(context_option(command))


def connect(settings: Settings, context: str) -> "Client":
    from deviceplugin.kube.client import Client

    return Client(settings.kubeconfig, "set KUBECONFIG, or use --kubeconfig and --context", context=context)


def force_is_local() -> BadInputError:
    problem = "--force cannot go with --node: it can give a GPU two owners, so it takes root on the node"
    return BadInputError(problem, "run the command there")


def require_own_node() -> None:
    """For a command that is about to work on this machine."""
    if click.get_current_context().find_root().info_name == KUBECTL_PLUGIN:
        raise BadInputError("no node is named", "add --node NAME; `kubectl gpuplug status --all-nodes` lists them")
    if sys.platform != "linux":
        raise GpuplugError("only a Linux machine can be a node", "use --node NAME to reach one through the API server")


def check_target(resolved: Resolved, node: str | None, context: str) -> None:
    """A flag that was meant for another node must not let the command act on this one."""
    if resolved.origins.get("node_name") == "--node-name":
        raise BadInputError("--node-name does not choose the node to work on", "use --node")
    if not node and (context or resolved.origins.get("kubeconfig") == "--kubeconfig"):
        raise BadInputError("--context and --kubeconfig are for another node", "name it with --node")
    if not node:
        require_own_node()


def refuse_together(flags: dict[str, bool]) -> None:
    """`flags` says of each flag whether it was given."""
    if len(given := [flag for flag in flags if flags[flag]]) > 1:
        raise BadInputError(f"{given[0]} cannot go with {given[1]}", "leave one of them out")


def open_store(resolved: Resolved, node: str | None, context: str) -> "HoldStore":
    """The holds of `node`, or else of this machine."""
    check_target(resolved, node, context)
    if node:
        from deviceplugin.holds.objects import ObjectStore

        return ObjectStore(connect(resolved.settings, context), node)
    from deviceplugin.holds.files import FileStore
    from deviceplugin.state.paths import Paths

    return FileStore(Paths(resolved.settings))
