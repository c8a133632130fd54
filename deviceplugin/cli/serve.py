"""`gpuplug serve`."""

import os

import click

from deviceplugin.cli.wiring import Resolver, discovery_for, run_daemon, with_settings
from deviceplugin.daemon.process import defer_imports
from deviceplugin.daemon.reconciler import Reconciler
from deviceplugin.daemon.reload import Reloader
from deviceplugin.daemon.wake import Waker

# Until the first list, the node has no GPUs. gRPC, protobuf and pynvml import these modules, which would add a quarter
# to that time, and most starts use none of them.
_SELDOM_USED = ("asyncio", "grpc.aio", "hashlib", "pkgutil", "random", "shutil", "subprocess", "tempfile")
_SELDOM_USED_BY_PROTOBUF = ("google.protobuf.internal.python_message", "google.protobuf.text_format")


class _GoFlags(click.Command):
    """Also takes a long flag with one dash, as NVIDIA's plugin and every Go program do."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        known = {flag for parameter in self.get_params(ctx) for flag in parameter.opts}
        return super().parse_args(ctx, [f"-{arg}" if f"-{arg.partition('=')[0]}" in known else arg for arg in args])


@click.command(cls=_GoFlags)
@with_settings("driver", "cdi", "kubelet", "plugin", "files", "service")
def serve(resolver: Resolver) -> None:
    """Run the device plugin.

    Takes the flags, variables and config file of NVIDIA's plugin. SIGHUP reloads.

    \b
    Example:
      gpuplug serve --device-list-strategy cdi-cri --exclude-devices 0
    """
    defer_imports(*_SELDOM_USED, *_SELDOM_USED_BY_PROTOBUF)
    run_daemon(resolver, _build)


def _build(config: Reloader, waker: Waker) -> Reconciler:
    from deviceplugin.daemon.gpus import GpuObserver
    from deviceplugin.model.owners import Owner

    # The scanner starts NVML on its own thread, which takes a real driver long, while this thread loads gRPC.
    gpus = GpuObserver(config.settings, discovery_for(config.settings), waker, Owner.KUBERNETES, os.urandom(4).hex())
    from deviceplugin.plugin.run import Plugin

    return Plugin(config, waker, gpus)
