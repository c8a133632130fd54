"""The three processes of manifests/dra.yaml on the real node, with that file's rights and DeviceClasses."""

import json
import time
from pathlib import Path

from deviceplugin.simulation.machine import SharedState
from tests.e2e.cluster import wait_for
from tests.e2e.holds import GPUS, STATE, WITNESS, Host, pod
from tests.e2e.lab import MANIFESTS, documents

DRIVER = "gpu.nvidia.com"
GPU_CLASS, MIG_CLASS, VFIO_CLASS = DRIVER, "mig.nvidia.com", f"vfio.{DRIVER}"
EXAMPLE_IMAGE = "debian:bookworm-slim"
CDI_DIR = "/run/cdi"
_ACCOUNT = {"kind": "ServiceAccount", "name": "audited", "namespace": "default"}


def request(device_class=GPU_CLASS, *, name="gpu", where=None, **attributes):
    """For one device that has these attributes, and of which the CEL expression `where` is true."""
    tests = [f"device.attributes['{DRIVER}'].{key} == {json.dumps(value)}" for key, value in attributes.items()]
    selectors = [{"cel": {"expression": test}} for test in (*tests, where) if test]
    return {"name": name, "exactly": {"deviceClassName": device_class, "selectors": selectors}}


def on_bus(address):
    return f"device.attributes['resource.kubernetes.io'].pciBusID == '{address}'"


def claim(name, *requests, config=None):
    devices = {"requests": requests or [request()]}
    if config:
        parameters = {"apiVersion": "resource.nvidia.com/v1beta1", **config}
        devices["config"] = [{"opaque": {"driver": DRIVER, "parameters": parameters}}]
    kind = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim"}
    return kind | {"metadata": {"name": name}, "spec": {"devices": devices}}


def claimant(name, *, template=None, **spec):
    """A witness whose container uses the claim of its own name, or one from a template."""
    source = {"resourceClaimTemplateName": template} if template else {"resourceClaimName": name}
    manifest = pod(name, 0, resourceClaims=[{"name": "gpu", **source}], **{"terminationGracePeriodSeconds": 1} | spec)
    manifest["spec"]["containers"][0]["resources"] = {"claims": [{"name": "gpu"}]}
    return manifest


def attribute(device, name):
    """Of a published device; None if it has none."""
    return next(iter(device["attributes"].get(name, {}).values()), None)


def agent_rules():
    """Not those of the roles for people."""
    own = (one for one in documents("dra.yaml") if one["metadata"]["name"] == "gpuplug")
    return [rule for one in own for rule in one.get("rules", ())]


def _installed():
    """All but the DaemonSet. The rights go to the account whose requests are audited."""
    found = [one for one in documents("dra.yaml") if one["kind"] not in ("DaemonSet", "ServiceAccount")]
    return [one | {"subjects": [_ACCOUNT]} if "subjects" in one else one for one in found]


class UnservedDraHost(Host):
    """The processes and rights of dra.yaml, on a node where the DRA driver may be unable to serve."""

    def __init__(self, node, *driver_flags):
        super().__init__(node, "--unassigned", "dra", rules=agent_rules())
        self.start_driver(*driver_flags)

    def start_driver(self, *flags):
        self.driver = self.node.start("dra", "--simulate", self.simulated, "--kubeconfig", self.kubeconfig, *flags)

    def wait_kept(self, why):
        """Until the agent says that the plugin keeps every GPU for that reason, which the kubelet must confirm."""

        def kept():
            problems = (one for one in self.status()["problemDetails"] if one["kind"] == "DraUnavailable")
            return any(why in one["message"] and set(one["atoms"]) == set(self.uuids) for one in problems)

        wait_for(f"the agent to say {why!r}", kept)
        assert (self.advertised(), self.status()["releases"]) == (set(range(GPUS)), [])


class DraHost(Host):
    def __init__(self, node, simulated, driver_flags=(), env=None):
        node.apply(*_installed())
        self._driver_flags = driver_flags
        self._drivers = []
        flags = "--unassigned", "dra", "--labels", "node"
        super().__init__(node, *flags, env=env, simulated=str(simulated), rules=[])
        self._hardware = SharedState(node.path(f"{STATE}/simulated/{Path(simulated).stem}"))
        self._as_found = self._settings_of_gpus()
        self._all = wait_for("every GPU to be published", self._everything)

    def report(self):
        claims = self.node.kubectl("get", "resourceclaims,resourceslices", "--all-namespaces", check=False)
        return "\n".join([claims, self.node.report()])

    def clear(self):
        for name in self.witnesses():
            self.quit(name)
        if not self.driver.running:
            self.start_driver()
            self._wait_registered()
            self.retry_now("--all")
        # Pods first: 1.34 never frees an extended resource's claim that is deleted before its pod.
        self.node.delete_pods(namespace=None)
        self.node.kubectl("delete", "resourceclaims,resourceclaimtemplates", "--all", "--all-namespaces")
        self.node.sh(f"rm -f /etc/gpuplug/assignments.yaml /etc/gpuplug/assignments.d/* {WITNESS}/*")
        # A shared claim outlasts its Unprepare until the API server shows that all its pods have ended.
        assert all(record["unprepared"] and len(record["pods"]) > 1 for record in self.prepared().values())
        wait_for("no claim to be left", lambda: (self.prepared(), self.specs()) == ({}, set()))
        assert self._settings_of_gpus() == self._as_found
        wait_for("every GPU to be published again", lambda: self._everything() == self._all)

    def uninstall(self):
        refused = [line for one in (self.agent, *self._drivers) for line in one.log.splitlines() if "forbidden" in line]
        self.node.reset()
        self.node.delete(*_installed())
        self.node.kubectl("delete", "resourceslices", "--all")
        self.node.sh(f"rm -rf /var/lib/kubelet/plugins/{DRIVER} /var/lib/kubelet/plugins_registry/{DRIVER}*")
        assert not refused

    # The driver

    def _before_agent(self):
        self.start_driver()

    def start_driver(self, *flags):
        """With the module's flags, unless others are given."""
        own = "--simulate", self.simulated, "--kubeconfig", self.kubeconfig, *(flags or self._driver_flags)
        self.driver, self._has_other_flags = self.node.start("dra", *own, env=self._env), bool(flags)
        self._drivers.append(self.driver)

    def restore_driver(self):
        if self._has_other_flags:
            assert self.driver.stop() == 0
            self.start_driver()
            self._wait_registered()

    def _wait_registered(self):
        wait_for("the driver to register", lambda: "is registered" in self.driver.log)

    def prepared(self):
        """The driver's checkpoint, by claim UID."""
        path = self._state / "claims.json"
        return json.loads(path.read_text())["claims"] if path.exists() else {}

    def spec_path(self, claim_uid):
        return self.node.path(f"{CDI_DIR}/k8s.{DRIVER}-claim_{claim_uid}.json")

    def specs(self):
        return set(self.node.path(CDI_DIR).glob(self.spec_path("*").name))

    def explain(self, name):
        done = self.node.gpuplug("explain", name, "-o", "json", check=False)
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    def doctor(self):
        """The findings of its step for DRA, by code, under the agent's account."""
        flags = "--simulate", self.simulated, "--kubeconfig", self.kubeconfig, "-o", "json"
        done = self.node.gpuplug("doctor", *flags, check=False)
        assert done.stdout, done.stderr
        return {finding["code"]: finding for finding in json.loads(done.stdout)["steps"]["DRA"]}

    # The simulated hardware

    def cards(self):
        return self._hardware.read_uncached().gpus

    def sysfs_link(self, gpu, name):
        return (self._hardware.root / f"sys/bus/pci/devices/{self.cards()[gpu].pci}/{name}").readlink().name

    def capabilities_of(self, gpu, gi):
        """The device nodes that open a MIG instance, as the driver's files name them."""
        folder = self._hardware.root / f"proc/driver/nvidia/capabilities/gpu{self.cards()[gpu].minor}/mig/gi{gi}"
        minors = [path.read_text().split("DeviceFileMinor:")[1].split()[0] for path in folder.rglob("access")]
        assert len(minors) == 2
        return {f"/dev/nvidia-caps/nvidia-cap{minor}" for minor in minors}

    def capabilities(self, name, container=None):
        return set(
            self.node.kubectl(
                "exec", name, "-c", container or name, "--", "find", "/dev/nvidia-caps", "-type", "c"
            ).split()
        )

    def _settings_of_gpus(self):
        return [
            (card.mig, card.bare_mig, card.compute_mode, card.time_slice, self.sysfs_link(gpu, "driver"))
            for gpu, card in enumerate(self.cards())
        ]

    # The cluster

    def slices(self):
        return self.node.items("resourceslice", f"spec.driver={DRIVER},spec.nodeName=node")

    def devices(self):
        """What the scheduler sees, by name. Nothing while the pool is being rewritten."""
        specs = [found["spec"] for found in self.slices()]
        newest = max((spec["pool"]["generation"] for spec in specs), default=0)
        specs = [spec for spec in specs if spec["pool"]["generation"] == newest]
        if any(spec["pool"]["resourceSliceCount"] != len(specs) for spec in specs):
            return {}
        return {device["name"]: device for spec in specs for device in spec.get("devices", ())}

    def _everything(self):
        """The devices' names, once they cover every GPU and none is tainted."""
        assert self.driver.running, self.driver.log
        devices = self.devices()
        covered = {attribute(device, key) for device in devices.values() for key in ("uuid", "parentUUID")}
        healthy = not any("taints" in device for device in devices.values())
        return healthy and covered >= set(self.uuids) and not self.status()["releases"] and set(devices)

    def wait_published(self, *, without=()):
        expected = self._all - set(without)
        wait_for(f"all devices but {list(without)} to be published", lambda: set(self.devices()) == expected)

    def apply_example(self, name):
        self.node.kubectl("apply", "-f", MANIFESTS / f"examples/dra/{name}.yaml")

    def ask(self, name, *requests, config=None, **spec):
        """Creates a claim and its claimant."""
        self.node.apply(claim(name, *requests, config=config), claimant(name, **spec))

    def claim_of(self, name):
        """The one claim of a pod."""

        def named():
            found = self.node.get("pod", name)
            (source,) = found["status"].get("resourceClaimStatuses") or found["spec"]["resourceClaims"]
            return source.get("resourceClaimName")

        return self.node.get("resourceclaim", wait_for(f"the claim of {name}", named))

    def results(self, name):
        """Waits until the pod's claim is allocated."""
        allocation = wait_for(f"devices for {name}", lambda: self.claim_of(name)["status"].get("allocation"))
        return allocation["devices"]["results"]

    def allocated(self, name):
        return [result["device"] for result in self.results(name)]

    def is_placed(self, name):
        """Waits for the scheduler's verdict on the pod's claims."""

        def verdict():
            conditions = self.node.get("pod", name)["status"].get("conditions", ())
            placing = (condition for condition in conditions if condition["type"] == "PodScheduled")
            return next((c for c in placing if c["status"] == "True" or "cannot allocate" in c["message"]), None)

        return wait_for(f"the scheduler to judge {name}", verdict)["status"] == "True"

    def wait_event(self, name, text):
        uid = self.node.get("pod", name)["metadata"]["uid"]

        def found():
            events = self.node.items("event", f"involvedObject.uid={uid}")
            return next((said for e in events if text in (said := f"{e['reason']}: {e['message']}")), None)

        return wait_for(f"an event of {name} with {text!r}", found)

    def retry_now(self, pods):
        """The kubelet repeats a failed Prepare in up to 90 s and an Unprepare in 10, or else when the pod changes."""
        self.node.kubectl("annotate", "pods", pods, "--overwrite", f"retry={time.time()}")
