"""Sends the release's bytes to the `gpuplug helper` of a tree, and prints the form of each reply."""

import json
import os
import socket
import struct
import sys

import msgspec
from deviceplugin.helper import protocol
from shapes import shape
from stage import UUIDS, staged

from deviceplugin.model.assignments import Assignment
from deviceplugin.model.ledger import Allocation
from deviceplugin.model.limits import Limits
from deviceplugin.simulation.kubelet import wait_for

GPU = UUIDS[0]
LIMITS = Limits("0", 500, 1 << 30, "0", ((1 << 30, 1),))
TRAIN = Allocation(Assignment("train", (GPU,), reservation="rsv-17", env={"A": "b"}, limits=LIMITS), (GPU,), (GPU,))
MESSAGES = [
    protocol.ApplySlice("train", LIMITS),
    protocol.WriteFiles(TRAIN, rescan=True),
    protocol.RemoveFiles("train"),
    protocol.RemoveSlice("train"),
    protocol.ReadCheckpoint(),
    protocol.ReadPodResources(("gone",)),
    protocol.ReadProcesses(environments=True, active=frozenset()),
    protocol.ReadOpeners(GPU),
    protocol.RemoveFiles("not an id"),
]


def ask(path, request):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        connection.connect(str(path))
        connection.sendall(struct.pack(">I", len(request)) + request)
        with connection.makefile("rb") as stream:
            (size,) = struct.unpack(">I", stream.read(4))
            return stream.read(size)


tree, *further = sys.argv[1:]
with staged(tree) as stage:
    path = stage.folder / "helper/helper.sock"
    stage.start("serve")
    stage.start("helper", f"--agent-user={os.geteuid()}", f"--helper-socket={path}")
    stage.kubelet.run_pod("ml/train-0", [UUIDS[1]])
    stage.kubelet.proc.spawn("python", GPUPLUG_ALLOCATION_ID="train")
    wait_for(path.exists, "the helper")
    print(f"the folder has {sorted(file.name for file in path.parent.iterdir())}")
    print(f"the socket has mode {path.stat().st_mode & 0o777:04o}")
    for number, request in enumerate([*map(msgspec.json.encode, MESSAGES), *map(str.encode, further)], 1):
        reply = ask(path, request)
        msgspec.json.decode(reply, type=protocol.Reply)  # the release's agent can read it
        name = f"{number} {json.loads(request)['do']}"
        print(f"{name} is {request.decode()}")
        print("\n".join(shape(json.loads(reply), f"{name} reply ")))
        print(f"{name} is {'refused' if json.loads(reply).get('error') else 'served'}")
        print(f"{name} leaves spec={stage.paths.spec('train').exists()} env={stage.paths.env_file('train').exists()}")
