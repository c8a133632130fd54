"""`gpuplug helper`."""

import pwd

import click
from msgspec.structs import replace

from deviceplugin.cli.wiring import Resolver, discovery_for, load, slices_for, with_settings
from deviceplugin.daemon.process import finish_start, prepare_process, reexec
from deviceplugin.errors import BadInputError, DriverReplacedError

DEFAULT_SOCKET = "/run/gpuplug-helper/helper.sock"


@click.command(epilog=f"Without --helper-socket it listens on {DEFAULT_SOCKET}.")
@click.option("--agent-user", required=True, metavar="USER", help="The name or uid that alone may ask.")
@with_settings("driver", "cdi", "kubelet", "files", "helper")
def helper(resolver: Resolver, agent_user: str) -> None:
    """Do, as root, the few things that an unprivileged agent cannot.

    \b
    Example:
      sudo gpuplug helper --agent-user gpuplug
    """
    try:
        uid = int(agent_user) if agent_user.isascii() and agent_user.isdecimal() else pwd.getpwnam(agent_user).pw_uid
    except KeyError:
        raise BadInputError(f"--agent-user is {agent_user!r}, and this host has no such user") from None
    if uid >= 2**32 - 1:
        raise BadInputError(f"--agent-user is {agent_user}, which is too large for a uid")
    prepare_process()
    settings = load(resolver, announce=True)
    settings = replace(settings, helper_socket=settings.helper_socket or DEFAULT_SOCKET)
    from deviceplugin.agent.privileged.server import Helper

    server = Helper(settings, uid, discovery_for(settings), slices_for(settings))
    finish_start()
    try:
        server.run()
    except DriverReplacedError as error:
        reexec(error)
