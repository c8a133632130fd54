"""A simulated node and fabric, with the controller, and the test in the place of the scheduler."""

import json
import time

from deviceplugin.kube.client import timestamp
from deviceplugin.simulation.fabric.switch import System
from deviceplugin.simulation.kubelet import wait_for
from tests.support.dra import DraRig
from tests.support.fabric import ObservedFabric

POOL = "fabric.rack"


class FabricRig(DraRig):
    def __init__(self, folder, host, **options):
        super().__init__(folder, host)
        self.fabric = ObservedFabric(folder / "fabric", [System("node", self.host.root)], **options)
        self.uuids = list(self.fabric.uuids.values())
        self.names = [gpu.lower() for gpu in self.uuids]
        redfish = {"url": self.fabric.config.url, "credentials": self.fabric.config.credentials}
        file = folder / "fabric.yaml"
        file.write_text(json.dumps({"redfish": redfish, "pools": [{"name": "rack", "nodeSelector": {"rack": "1"}}]}))
        self.env |= {"GPUPLUG_FABRIC": "true", "GPUPLUG_FABRIC_FILE": str(file), "GPUPLUG_FABRIC_IDLE": "0.2"}

    def start_node(self):
        self.kubelet.start()
        self.start("serve")
        self.start("agent")
        self.start_driver()

    def allocate(self, number, **options):
        claim = self.claim(
            self.names[number], pool=POOL, node="node", bindingConditions=["FabricDeviceReady"], **options
        )
        stamp = {"status": {"allocation": {"allocationTimestamp": timestamp(time.time())}}}
        self.edit("resourceclaims", lambda objects: objects.patch("ml", claim.name, stamp))
        return claim

    def condition(self, claim):
        status = self.edit("resourceclaims", lambda objects: objects.get("ml", claim.name))[1]["status"]
        return next((c for entry in status.get("devices", ()) for c in entry["conditions"]), {})

    def wait_condition(self, claim, kind, status="True", words=""):
        def is_so():
            found = self.condition(claim)
            has_status = (found.get("type"), found.get("status")) == (f"FabricDevice{kind}", status)
            return has_status and words in found["message"]

        wait_for(is_so, f"{kind}={status} {words}")

    def phases(self):
        maps = self.edit("configmaps", lambda objects: list(objects.items.values()))
        return {record["gpu"]: record["phase"] for record in (json.loads(m["data"]["attachment.json"]) for m in maps)}

    def moves(self):
        return [(move.action, move.gpu, move.outcome, move.bound_to) for move in self.fabric.log()]

    def at_rest(self):
        wait_for(lambda: not (self.phases() or self.fabric.attached() or self.status().fabric), "every detach")
        wait_for(lambda: not [key for key in self.api.node["annotations"] if "fabric" in key], "the annotations to go")

    def close(self):
        super().close()
        self.fabric.close()
