"""`gpuplug demo`."""

import shlex
import time
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table

from deviceplugin.agent.events import journal
from deviceplugin.cdi.folders import read_spec, spec_paths
from deviceplugin.cli.completion import complete_host
from deviceplugin.cli.wiring import discovery_for
from deviceplugin.errors import GpuplugError
from deviceplugin.host.view import HostView
from deviceplugin.model.ledger import EventType
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.faults import inject
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.simulation.node import SimulatedNode


@click.command()
@click.option(
    "--simulate",
    "host",
    default="a100",
    show_default=True,
    shell_complete=complete_host,
    help="A name from `gpuplug simulate list`.",
)
def demo(host: str) -> None:
    """Show gpuplug at work on a simulated node. Needs no GPU, root or cluster.

    \b
    Example:
      gpuplug demo --simulate orin
    """
    with SimulatedNode.temporary(host) as node:
        _Demo(node, host).play()


class _Demo:
    """Plays the scenes, one after the other, on a simulated node."""

    def __init__(self, node: SimulatedNode, host: str) -> None:
        self._node = node
        self._settings = node.host.apply(Settings(simulate=host, simulate_root=str(node.host.root)))
        self._console = Console(highlight=False, markup=False, soft_wrap=True)

    def play(self) -> None:
        scenes = {
            "Discovery": self._discovery,
            "Registration": self._registration,
            "A pod asks for nvidia.com/gpu: 1": self._allocation,
            "The kubelet restarts": self._restart,
            "The pod works on its GPU": self._usage,
            "A job on the host borrows the pod's GPU": self._hand_over,
            "A hold expires": self._expiry,
        }
        for number, (title, scene) in enumerate(scenes.items(), 1):
            self._console.print(f"\n{number}. {title}", style="bold")
            scene()

    def _print(self, text: str) -> None:
        for line in text.replace(str(self._node.folder), "…").splitlines():
            self._console.print(f"   {line}")

    def _discovery(self) -> None:
        inventory = discovery_for(self._settings).scan(HostView(self._settings), self._settings)
        self._print(f"Simulated: {self._node.host.state.read().description}. Found through {inventory.platform}:")
        table = Table("  GPU", "ID", "Name", "NUMA", box=None)
        for gpu in inventory.gpus:
            table.add_row(f"  {gpu.index}", gpu.id, gpu.name, "-" if gpu.numa is None else str(gpu.numa))
        self._console.print(table)

    def _registration(self) -> None:
        self._node.kubelet.start()
        self._node.start("serve", DEVICE_LIST_STRATEGY="envvar,cdi-cri")
        plugin = self._node.kubelet.plugin()
        self._print(f"`gpuplug serve` registered {plugin.request.resource_name} on {plugin.request.endpoint}.")
        self._print(f"The kubelet counts {len(plugin.healthy)} healthy.")

    def _allocation(self) -> None:
        plugin = self._node.kubelet.plugin()
        response = self._node.kubelet.run_pod("ml/train-0", plugin.prefer(plugin.healthy, 1)).response
        name = response.cdi_devices[0].name
        self._print("\n".join(f"env     {key}={value}" for key, value in response.envs.items()))
        self._print(f"CDI     {name}\nThe runtime looks that name up in the plugin's CDI spec, and adds:")
        spec = wait_for(lambda: read_spec(spec_paths(self._node.cdi_dir)[0]).spec, "the CDI spec")
        edits = [d.container_edits for d in spec.devices if name.endswith(f"={d.name}")] + [spec.container_edits]
        mounts = [mount.container_path for part in edits for mount in part.mounts]
        cuda = next(path for path in mounts if path.endswith("/libcuda.so.1"))
        self._print("nodes   " + " ".join(node.path for part in edits for node in part.device_nodes))
        self._print(f"mounts  {cuda} and {len(mounts) - 1} more")
        self._print(f"hooks   {sum(len(part.hooks) for part in edits) or 'none, so no container toolkit is needed'}")

    def _restart(self) -> None:
        self._node.kubelet.stop()
        started = time.monotonic()
        self._node.kubelet.start()
        self._node.kubelet.plugin()
        self._print(f"The plugin registered again after {(time.monotonic() - started) * 1000:.0f} ms.")

    def _usage(self) -> None:
        (pod,) = self._node.kubelet.pods.values()
        gpu = pod.ids[0] if pod.ids[0].startswith("GPU-") else "0"  # A Jetson's has no UUID.
        with self._node.host.changing() as machine:
            if machine.gpus:  # WSL shows none.
                inject(machine, "work", (gpu, str(pod.pid), "85", "3072"))
        self._node.start_agent()
        self._run("top")

    def _hand_over(self) -> None:
        plugin = self._node.kubelet.plugin()
        count = len(plugin.healthy)
        self._run("borrow", "--gpu", self._node.status().gpus[0].index, "--", "printenv", "CUDA_VISIBLE_DEVICES")
        wait_for(lambda: len(plugin.healthy) == count, "the GPU to return")
        self._print(f"The job has ended, and the kubelet counts {count} healthy again.")
        self._run("events")

    def _expiry(self) -> None:
        plugin = self._node.kubelet.plugin()
        count = len(plugin.healthy)
        path = Path(self._node.env["GPUPLUG_STATE_DIR"], "events.jsonl")
        earlier = len(list(journal.read(path)))

        def has_ended() -> bool:
            return any((e.type, e.allocation) == (EventType.ALLOCATION_RELEASED, "debug") for e in journal.read(path))

        gpu = self._node.status().gpus[0].index
        self._run("hold", "debug", "--gpu", gpu, "--for", "3s", "--reason", "a slow kernel", "--no-wait")
        wait_for(has_ended, "the hold to expire")
        wait_for(lambda: len(plugin.healthy) == count, "the GPU to return")
        self._print("Nobody releases it, and the journal goes on:")
        self._print("\n".join(self._node.run("events").stdout.splitlines()[earlier:]))
        self._print(f"Nothing was killed, and the kubelet counts {count} healthy again.")

    def _run(self, *arguments: str) -> None:
        self._print(f"$ gpuplug {shlex.join(arguments)}")
        done = self._node.run(*arguments)
        if done.returncode != 0:
            raise GpuplugError(done.stderr)
        self._print(done.stderr + done.stdout)
