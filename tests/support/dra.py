"""A simulated node with the DRA driver, and the test in the place of scheduler and kubelet."""

import json
import uuid

from deviceplugin.host.files import write_if_changed
from deviceplugin.kubelet.api import dra_pb2, registration_pb2
from deviceplugin.kubelet.channel import dial, listener_pid
from deviceplugin.model.ledger import Ledger, OwnerRecord
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.state import stored
from tests.support.agent import Rig

DRIVER = "gpu.nvidia.com"
ALL_GATES = "DynamicMIG,PassthroughSupport,MPSSupport,TimeSlicingSettings,NVMLDeviceHealthCheck"


def config(kind, *requests, source="FromClaim", **fields):
    parameters = {"apiVersion": "resource.nvidia.com/v1beta1", "kind": kind, **fields}
    return {"source": source, "requests": requests, "opaque": {"driver": DRIVER, "parameters": parameters}}


class DraRig(Rig):
    def __init__(self, folder, host):
        super().__init__(folder, host)
        self.api = self.kubelet.api
        self.socket = str(folder / "dra" / DRIVER / "dra.sock")
        self.registration = str(folder / "registry" / f"{DRIVER}-reg.sock")
        self.driver = None
        self.api.start()

    def own(self, owner="dra", *positions, leaving=None):
        """Stands in for the agent."""
        ledger = stored.load(self.paths.ledger, Ledger) or Ledger(version=1, epoch="epoch", sequence=0, units={})
        changed = {self.gpus[p]: OwnerRecord(owner, leaving) for p in positions or range(len(self.gpus))}
        write_if_changed(
            self.paths.ledger,
            stored.encode(Ledger(version=1, epoch="epoch", sequence=ledger.sequence + 1, units=ledger.units | changed)),
        )

    def start_driver(self, gates="", *, register=True, **env):
        self.driver = self.start("dra", FEATURE_GATES=gates, **env)
        wait_for(lambda: listener_pid(self.registration) == self.driver.pid, "the driver's sockets")
        if register:
            self.register()
        return self

    def register(self):
        status = registration_pb2.RegistrationStatus(plugin_registered=True).SerializeToString()
        with dial(self.registration) as channel:
            call = channel.unary_unary("/pluginregistration.Registration/NotifyRegistrationStatus")
            call(status, timeout=45, wait_for_ready=True)

    def kill_driver(self):
        self.driver.kill()
        self.driver.wait()

    def edit(self, kind, change):
        with self.api.changed:
            result = change(self.api.objects[kind])
            self.api.changed.notify_all()
        return result

    def slices(self):
        return self.edit("resourceslices", lambda objects: list(objects.items.values()))

    def devices(self):
        return {device["name"]: device for one in self.slices() for device in one["spec"].get("devices", ())}

    def publishes(self, *names):
        wait_for(lambda: sorted(self.devices()) == sorted(names), f"the devices {names}")

    def claim(self, *devices, configs=(), pods=("pod",), name=None, uid=None, pool="node", node="node", **result):
        uid = uid or str(uuid.uuid4())
        results = [
            {"request": f"r{n}", "driver": DRIVER, "pool": pool, "device": d} | result for n, d in enumerate(devices)
        ]
        selector = {"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "values": [node]}]}]}
        allocation = {"devices": {"results": results, "config": configs}, "nodeSelector": selector}
        claim = dra_pb2.Claim(namespace="ml", name=name or f"claim-{uid[:8]}", uid=uid)
        body = {
            "metadata": {"namespace": "ml", "name": claim.name, "uid": uid},
            "status": {"allocation": allocation, "reservedFor": [{"uid": pod} for pod in pods]},
        }
        self.delete(claim)
        self.edit("resourceclaims", lambda objects: objects.put(json.loads(json.dumps(body)), create=True))
        return claim

    def delete(self, claim):
        self.edit("resourceclaims", lambda objects: objects.delete("ml", claim.name))

    def ask(self, verb, *claims):
        request = getattr(dra_pb2, f"Node{verb}ResourcesRequest")(claims=claims).SerializeToString()
        with dial(self.socket) as channel:
            call = channel.unary_unary(f"/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/Node{verb}Resources")
            answers = getattr(dra_pb2, f"Node{verb}ResourcesResponse").FromString(call(request, timeout=45)).claims
        assert set(answers) == {claim.uid for claim in claims}
        return [answers[claim.uid] for claim in claims]

    def prepare(self, claim):
        (answer,) = self.ask("Prepare", claim)
        assert not answer.error, answer.error
        return answer.devices

    def refusal(self, claim):
        (answer,) = self.ask("Prepare", claim)
        assert not answer.devices
        assert not self.spec_file(claim).exists()
        return answer.error

    def unprepare(self, *claims):
        assert [answer.error for answer in self.ask("Unprepare", *claims)] == [""] * len(claims)

    def spec_file(self, claim):
        return self.cdi_dir / f"k8s.gpu.nvidia.com-claim_{claim.uid}.json"

    def edits(self, claim):
        """By device, with the spec's own under None."""
        spec = json.loads(self.spec_file(claim).read_bytes())
        own = {device["name"].removeprefix(f"{claim.uid}-"): device["containerEdits"] for device in spec["devices"]}
        return own | {None: spec["containerEdits"]}

    def nodes(self, claim, device):
        return [node["path"] for node in self.edits(claim)[device]["deviceNodes"]]

    def records(self):
        return json.loads(self.paths.claims.read_bytes())["claims"] if self.paths.claims.exists() else {}

    def card(self, position):
        return self.host.state.read().gpus[position]
