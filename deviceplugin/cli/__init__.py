"""The command line: parse, wire together, print."""

import gc
import importlib
import os
import sys
from typing import Any

import click

from deviceplugin.errors import BadInputError, GpuplugError, describe
from deviceplugin.host import logs

# gRPC reads this when it is imported. Its own notes repeat ours, in another format.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

# In the order of the help, each command with whether it can work through the API server, and so on any system.
# A command's module is imported only when it is used: until `serve` is up, the node has no GPUs.
_IS_REMOTE = {
    "serve": False,
    "agent": False,
    "hold": True,
    "release": True,
    "borrow": False,
    "cordon": True,
    "drain": True,
    "uncordon": True,
    "status": True,
    "top": True,
    "events": True,
    "doctor": True,
    "explain": True,
    "support-bundle": True,
    "gpu-check": False,
    "health": False,
    "reset": True,
    "mig": False,
    "maintain": False,
    "dra": False,
    "fabric": False,
    "mps": False,
    "labels": False,
    "helper": False,
    "cdi": False,
    "config": False,
    "simulate": False,
    "demo": False,
    "uninstall": False,
}
_NAMES = tuple(_IS_REMOTE)
_REMOTE = tuple(name for name in _NAMES if _IS_REMOTE[name])
KUBECTL_PLUGIN = "kubectl gpuplug"
_CONTEXT = {"help_option_names": ["-h", "--help"], "max_content_width": 110}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for name in _NAMES if name in _REMOTE or sys.platform == "linux"]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _NAMES:
            return None
        if cmd_name not in _REMOTE and sys.platform != "linux":
            raise BadInputError(f"{cmd_name} needs Linux", "run it on the node")
        name = cmd_name.replace("-", "_")
        gc.disable()  # Imports make no garbage, so looking for it would only delay the start.
        command: click.Command = getattr(importlib.import_module(f"{__name__}.{name}"), name)
        gc.freeze()
        gc.enable()
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (GpuplugError, OSError) as error:
            advice = "; run this as root (sudo)" if isinstance(error, PermissionError) else ""
            logs.log_fatal(f"{describe(error)}{advice}")
            sys.exit(getattr(error, "exit_code", 1))


class _RemoteCommands(_Commands):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_REMOTE)


@click.group(cls=_Commands, context_settings=_CONTEXT)
@click.version_option(package_name="gpuplug", prog_name="gpuplug")
def main() -> None:
    """A Kubernetes device plugin for NVIDIA GPUs, with a CDI writer.

    \b
    Example, which needs no GPU, root or cluster:
      gpuplug demo

    \b
    For completion, in bash (or zsh_source, fish_source):
      eval "$(_GPUPLUG_COMPLETE=bash_source gpuplug)"
    """


@click.group(cls=_RemoteCommands, context_settings=_CONTEXT)
@click.version_option(package_name="gpuplug", prog_name="gpuplug")
def _kubectl() -> None:
    """See and hold the GPUs of a cluster's nodes, through the API server.

    \b
    Examples:
      kubectl gpuplug status --all-nodes
      kubectl gpuplug hold debug --node gpu-7 --count 2 --for 2h
    """


def kubectl_plugin() -> None:
    """The program `kubectl-gpuplug`, which kubectl runs for `kubectl gpuplug`."""
    _kubectl(prog_name=KUBECTL_PLUGIN, windows_expand_args=False)
