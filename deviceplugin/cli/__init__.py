"""The command line: parse, wire together, print."""

import gc
import importlib
import os
import sys
from typing import Any

import click

from deviceplugin.errors import GpuplugError, describe
from deviceplugin.host import logs

# gRPC reads this when it is imported. Its own notes repeat ours, in another format.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

# A command's module is imported only when it is used: until `serve` is up, the node has no GPUs.
_NAMES = (
    "serve",
    "agent",
    "hold",
    "release",
    "borrow",
    "status",
    "events",
    "doctor",
    "explain",
    "gpu-check",
    "health",
    "reset",
    "dra",
    "fabric",
    "mps",
    "labels",
    "helper",
    "cdi",
    "config",
    "simulate",
    "demo",
    "uninstall",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_NAMES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _NAMES:
            return None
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


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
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
