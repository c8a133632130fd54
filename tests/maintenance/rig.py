"""A simulated node with the real plugin and agent, and what the tests of maintenance ask of it."""

import contextlib
import json
from pathlib import Path

from deviceplugin.model.mig import CONFIG_LABEL, STATE_LABEL
from deviceplugin.simulation import mig
from deviceplugin.simulation.kubelet import wait_for
from tests.support.agent import Rig


def running_resets(pid):
    """The children of a command that are `nvidia-smi --gpu-reset`."""
    found = []
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with contextlib.suppress(OSError):
            if b"--gpu-reset" in Path(f"/proc/{child}/cmdline").read_bytes():
                found.append(child)
    return found


class MaintenanceRig(Rig):
    def start_node(self, **env):
        self.env |= {"MIG_STRATEGY": "mixed", "DEVICE_LIST_STRATEGY": "cdi-cri"} | env
        self.kubelet.start()
        self.plugin = self.start("serve")
        self.agent = self.start_agent()
        return self

    def mig(self, *arguments, code=0):
        """It runs in a process of its own, because pynvml keeps the functions of the first library that it loads."""
        done = self.run("mig", *arguments)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def card(self, position):
        return self.host.state.read().gpus[position]

    def instances(self, position):
        """Each instance's UUID, with its profile."""
        card = self.card(position)
        return {one.uuid: mig.name(card, one.slices, one.memory_mib, one.suffix) for one in card.mig or ()}

    def profiles(self, position):
        return sorted(self.instances(position).values())

    def write_configs(self, **configs):
        """Each config maps a GPU's index to its devices, or to None for MIG off. Returns the variable for the file."""
        entries = {
            name: [
                {"devices": [index], "mig-enabled": devices is not None, "mig-devices": devices or {}}
                for index, devices in layouts.items()
            ]
            for name, layouts in configs.items()
        }
        path = self.folder / "layouts/config.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"version": "v1", "mig-configs": entries}))
        return {"GPUPLUG_MIG_CONFIG_FILE": str(path)}

    def label(self, key, value):
        self.kubelet.api.patch_node({"labels": {key: value}})

    def choose(self, name, state):
        self.label(CONFIG_LABEL, name)
        return self.reaches(name, state)

    def reaches(self, name, state):
        def shown():
            node, status = self.kubelet.api.node, self.status().mig
            published = node["labels"].get(STATE_LABEL), node["annotations"].get("gpuplug.dev/mig-state")
            return status if status and published == (status.state, status.config) == (state, name) else None

        return wait_for(shown, f"the config {name} to be {state}")

    def run_on_instance(self, name, position, profile):
        uuid = next(uuid for uuid, found in self.instances(position).items() if found == profile)
        resource = f"nvidia.com/mig-{profile}"
        wait_for(lambda: uuid in self.kubelet.plugin(resource).healthy, f"the offer of {profile}")
        return self.kubelet.run_pod(name, [uuid], resource)

    def open_node(self, command, position, cgroup="/system.slice"):
        """Starts a process that has the GPU's device node open."""
        pid = self.kubelet.proc.spawn(command, cgroup)
        self.open_in(pid, f"/dev/nvidia{self.card(position).minor}")
        return pid

    def open_in(self, pid, node):
        folder = self.kubelet.proc.root / f"{pid}/fd"
        (folder / str(3 + len(list(folder.iterdir())))).symlink_to(node)

    def persistent(self):
        return [card.persistent for card in self.host.state.read().gpus]
