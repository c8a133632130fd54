"""What is done to the node. Each fault undoes itself before it returns."""

import errno
import time

from deviceplugin.gpu.polling import HUNG_SECONDS
from tests.e2e.cluster import RESOURCE
from tests.soak.stage import CONFIG, DISK, PLAIN_CONFIG

_REBOOT = 2  # a recovery action for which the agent starts no repair, so it can befall any GPU


def _kill_component(name):
    def fault(stage, random):
        with stage.stopped(name):
            time.sleep(random.uniform(0.1, 2))

    return fault


def _kill_daemon(name):
    return lambda stage, _random: stage.kill_daemon(name)


def _uuids(stage):
    return [card.uuid for card in stage.hardware.cards()]


def _simulated(stage, fault, undo, seconds):
    stage.command("simulate", "fault", *fault)
    time.sleep(seconds)
    stage.command("simulate", "fault", *undo)


def _fail_gpu(stage, random):
    gpu, how = random.choice(_uuids(stage)), random.choice(("lose", "remove", "fail-remap", "recovery"))
    fault, undo = ((how, gpu, _REBOOT), (how, gpu, 0)) if how == "recovery" else ((how, gpu), ("mend", gpu))
    _simulated(stage, fault, undo, random.uniform(3, 8))


def _hang_nvml(stage, random):
    gpu, call = (
        random.choice(_uuids(stage)),
        random.choice(("nvmlDeviceGetCount", "nvmlDeviceGetComputeRunningProcesses")),
    )
    fault, undo = random.choice([(("hang", gpu), ("mend", gpu)), (("stall", call), ("resume", call))])
    _simulated(stage, fault, undo, random.uniform(7, HUNG_SECONDS + 8))  # slow, or long enough to count as hung


def _change_config(stage, random):
    entry = {"name": RESOURCE, "replicas": random.randint(2, 4), "devices": random.sample(_uuids(stage), 5)}
    sharing = {"timeSlicing": {"renameByDefault": True, "resources": [entry]}}
    stage.save(CONFIG, PLAIN_CONFIG | {"gpuplug": {"perDeviceConfig": True}, "sharing": sharing})
    time.sleep(random.uniform(10, 15))
    stage.save(CONFIG, {"version": "v1", "sharing": "wrong"})
    time.sleep(random.uniform(0, 2))
    stage.save(CONFIG, PLAIN_CONFIG)


def _fill_disk(stage, random):
    filler, end = stage.path(f"{DISK}/filler"), time.monotonic() + random.uniform(4, 8)
    with filler.open("wb", buffering=0) as file:
        while time.monotonic() < end:  # takes what others free, too
            try:
                file.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                time.sleep(0.05)
    filler.unlink()


FAULTS = {
    "kill the kubelet": _kill_component("kubelet"),
    "kill containerd": _kill_component("containerd"),
    "kill the API server": _kill_component("kube-apiserver"),
    "kill the plugin": _kill_daemon("serve"),
    "kill the agent": _kill_daemon("agent"),
    "kill the DRA driver": _kill_daemon("dra"),
    "fail a GPU": _fail_gpu,
    "hang NVML": _hang_nvml,
    "change the config": _change_config,
    "fill the state disk": _fill_disk,
}
