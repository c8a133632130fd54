"""Another real node in the cluster of `Node`."""

import subprocess

from tests.e2e.cluster import HERE, Node, wait_for
from tests.e2e.holds import WITNESS

FIRST, SECOND = "node", "second"


class SecondNode(Node):
    """Runs commands on the node of second-node.sh."""

    def __init__(self, first, folder):
        self._first, self._folder, self._state = first, folder, folder
        self._processes, self._images = [], set()
        self.prefix = [HERE / "node.sh", "exec", folder]
        self.disk = folder / "lib"  # its /var/lib
        folder.mkdir()
        self.up()

    def up(self):
        """After `down`, this is a reboot: /var/lib is as it was, and /run is empty."""
        with (log := self._folder / "init.log").open("w") as output:
            command = HERE / "second-node.sh", self._first._state, self._folder, WITNESS
            self._unshare = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

        def is_ready():
            assert self._unshare.poll() is None, log.read_text()
            return (found := self._first.get("node", SECOND)) and not found["spec"].get("taints")

        wait_for("the second node", is_ready)

    def logs(self):
        return [process.log for process in self._processes]

    def is_whole(self):
        return all(process.running for process in self._processes)

    def down(self):
        self._unshare.kill()
        for process in (self._unshare, *self._processes):
            process.wait()
