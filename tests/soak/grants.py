"""What the node's CDI specs would give a container now, against the hardware. It imports nothing of gpuplug's.

A spec's device grants the GPUs behind its nodes, unless a path that it needs is missing, since a runtime then fails.
"""

import json
import os
import threading
import time
from itertools import combinations
from typing import NamedTuple

from tests.soak.hardware import behind_nodes

FOLDERS = "/etc/cdi", "/run/cdi"
KINDS = {"gpuplug.dev/gpu": "hold", "k8s.gpu.nvidia.com/claim": "claim", "k8s.device-plugin.nvidia.com/gpu": "plugin"}
_BINDINGS = {"kubernetes": "plugin", "dra": "claim"}
_POLL_SECONDS = 0.25
# A plugin that is killed while NVML hangs learns late that a GPU has left it. The kubelet gives that GPU to no pod.
_PLUGIN_SECONDS = 45
_START_SECONDS = 20  # from a boot, for specs in a CDI folder that the reboot should have emptied


class Grant(NamedTuple):
    kind: str
    file: str
    name: str
    owner: str  # the spec of an assignment to the plugin or to DRA is that front end's own
    meant: frozenset  # UUIDs
    slots: frozenset


class Grants:
    def __init__(self, node_path, hardware, accuse):
        """`node_path` tells where this process finds a file of the node."""
        self.seen = set()  # each device that has granted a GPU, as (kind, name, slots)
        self.longest_stale = 0.0  # after a boot
        self.paused = threading.Lock()  # held while the hardware is rebuilt
        self._root, self._hardware, self.accuse = node_path("/"), hardware, accuse
        self._claimed, self._since, self._reported, self._booted = {}, {}, set(), float("-inf")
        self._names_by_card = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def expect_stale_specs(self):
        """The node has booted, and still has the plugin's and the claims' specs of the boot before."""
        self._booted = time.monotonic()

    def close(self):
        self._closing.set()
        self._thread.join()

    def faults(self):
        """Each thing that is wrong now, with the kinds of the specs that it is about."""
        cards = self._hardware.cards()
        grants = [grant for path in self._paths() for grant in self._read(path, cards) if grant.slots]
        self.seen |= {(grant.kind, grant.name, grant.slots) for grant in grants}
        found = {}
        for grant in grants:
            if others := sorted(slot for slot in grant.slots if not self._names(cards[slot]) & grant.meant):
                found[f"wrong node: {grant.name} of {grant.file} grants GPU {others}"] = {grant.kind}
        for one, other in combinations(grants, 2):
            if _are_rivals(one, other) and (both := sorted(one.slots & other.slots)):
                found[f"two specs: {one.file} and {other.file} grant GPU {both}"] = {one.kind, other.kind}
        return found

    def _names(self, card):
        """An instance that is gone still counts, since its spec grants nothing of any other GPU."""
        names = self._names_by_card.setdefault(card.uuid, {card.uuid})
        names.update(card.instances or ())
        return names

    def _watch(self):
        try:
            while not self._closing.wait(_POLL_SECONDS):
                with self.paused:
                    self._judge(self.faults(), time.monotonic())
        except Exception as error:
            self.accuse(f"the witness of the specs went blind: {error!r}")

    def _judge(self, faults, now):
        self._since = {text: self._since.get(text, now) for text in faults}
        for text, kinds in faults.items():
            if now < self._booted + _START_SECONDS and kinds != {"hold"}:
                self.longest_stale = max(self.longest_stale, now - self._booted)
                continue
            # The files are not read at one instant, so a fault has to show twice.
            allowed = _PLUGIN_SECONDS if text.startswith("two specs") and "plugin" in kinds else 0
            if now - self._since[text] > allowed and text not in self._reported:
                self._reported.add(text)
                self.accuse(text)

    def _paths(self):
        return sorted(path for folder in FOLDERS for path in self._root.glob(f"{folder[1:]}/*.json"))

    def _read(self, path, cards):
        try:
            with path.open("rb") as file:
                spec, written = json.load(file), os.fstat(file.fileno()).st_mtime_ns
        except FileNotFoundError:
            return
        kind = KINDS[spec["kind"]]
        if not self._is_usable(spec.get("containerEdits", {})):
            return
        for device in (device for device in spec["devices"] if self._is_usable(device["containerEdits"])):
            name, edits = device["name"], (spec.get("containerEdits", {}), device["containerEdits"])
            slots = behind_nodes(cards, [node for part in edits for node in _nodes(part)])
            if kind == "claim":  # `<UID>-gpu-<minor>`, for the GPU that had the minor when the spec was written
                now = frozenset(card.uuid for card in cards if name.endswith(f"-gpu-{card.minor}"))
                meant = self._claimed.setdefault((name, written), now)
            else:
                meant = frozenset(device.get("annotations", {}).get("gpuplug.dev/device-id", name).split(","))
            yield Grant(kind, path.name, name, _owner(kind, spec), meant, slots)

    def _is_usable(self, edits):
        paths = *_nodes(edits), *(mount["hostPath"] for mount in edits.get("mounts", ()))
        return all(os.path.lexists(f"{self._root}{path}") for path in paths)


def _owner(kind, spec):
    allocation = json.loads(spec.get("annotations", {}).get("gpuplug.dev/allocation", "{}"))
    return _BINDINGS.get(allocation.get("assignment", {}).get("binding"), kind)


def _are_rivals(one, other):
    return one.file != other.file and (one.owner != other.owner or one.kind == other.kind)


def _nodes(edits):
    return [node.get("hostPath", node["path"]) for node in edits.get("deviceNodes", ())]
