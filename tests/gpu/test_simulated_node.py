import contextlib
import subprocess
import sys

from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.simulation.node import SimulatedNode

WRITER = "import itertools, sys\nfor number in itertools.count(): open(f'{sys.argv[1]}/{number % 200}', 'w').close()"


def test_the_folder_goes_although_a_program_still_writes_to_it():
    """A killed command leaves its `nvidia-smi` running, as on a real host."""
    with contextlib.ExitStack() as stack:
        with SimulatedNode.temporary("t4") as node:
            command = [sys.executable, "-c", WRITER, node.host.root]
            writer = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(writer.kill)
            wait_for((node.host.root / "199").exists, "the writer")
        assert not node.folder.exists()
