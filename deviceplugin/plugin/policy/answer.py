"""The answer to Allocate, as NVIDIA's plugin gives it."""

import posixpath
from collections.abc import Sequence

from msgspec import Struct

from deviceplugin.cdi.spec import class_device
from deviceplugin.errors import GpuplugError
from deviceplugin.model.inventory import CLASS_NODES, IMEX_NODE
from deviceplugin.model.sharing import mps_folder
from deviceplugin.plugin.policy.offer import Resource
from deviceplugin.settings.table import DEFAULT_ANNOTATION_PREFIX

# This is the vendor name of NVIDIA's plugin, because the kubelet replays that plugin's answers after a migration.
CDI_VENDOR = "k8s.device-plugin.nvidia.com"
_MOUNT_FOLDER = "/var/run/nvidia-container-devices"


class NotOfferedError(GpuplugError):
    """The kubelet has asked for devices that one container cannot have."""


class Answer(Struct, frozen=True):
    """What one container gets."""

    env: dict[str, str]
    mounts: dict[str, str]  # container path: host path
    nodes: dict[str, str]  # device nodes, likewise
    annotations: dict[str, str]
    cdi_devices: tuple[str, ...]


def answer(resource: Resource, ids: Sequence[str], response_id: str) -> Answer:
    """`response_id` is a fresh UUID, which keeps one container's annotations apart."""
    settings, strategies = resource.settings, resource.settings.device_list_strategy
    if unknown := [device_id for device_id in ids if device_id not in resource.devices]:
        raise NotOfferedError(f"{resource.name} does not offer {', '.join(unknown)}: unknown, or withdrawn")
    devices = [resource.devices[device_id] for device_id in ids]
    if len(devices) > 1 and any(device.one_at_a_time for device in devices):
        raise NotOfferedError(f"{len(ids)} of {resource.name} were asked for; failRequestsGreaterThanOne allows 1")
    on_mps = {device.atom.gpu for device in devices if device.mode == "mps"}
    if on_mps and len({device.id for device in devices}) > 1:
        raise NotOfferedError(f"no one GPU had {len(ids)} of {resource.name} free, and MPS serves one GPU at a time")
    names = list(dict.fromkeys(device.runtime_name for device in devices))
    imex = "imex-channel" in resource.classes

    env, mounts, nodes, annotations = {}, {}, {}, {}
    if "envvar" in strategies:
        env["NVIDIA_VISIBLE_DEVICES"] = ",".join(names)
        if imex:
            env["NVIDIA_IMEX_CHANNELS"] = "0"
    if "volume-mounts" in strategies:
        env["NVIDIA_VISIBLE_DEVICES"] = _MOUNT_FOLDER
        mounts = {f"{_MOUNT_FOLDER}/{name}": "/dev/null" for name in names}
        if imex:
            mounts[f"{_MOUNT_FOLDER}/imex/0"] = "/dev/null"
    if settings.pass_device_specs and env:  # env is empty when every strategy is CDI
        root = settings.dev_root or settings.driver_root or resource.dev_root
        own = [node for device in devices for node in device.nodes] + ([IMEX_NODE] if imex else [])
        nodes = {path: posixpath.normpath(root.rstrip("/") + path) for path in (*resource.control_nodes, *own)}
    for name in settings.enabled_classes - {"imex-channel"}:
        env[f"NVIDIA_{name.upper()}"] = "enabled"
    for gpu_id in on_mps:
        pipe = env["CUDA_MPS_PIPE_DIRECTORY"] = f"/mps/{resource.name}/pipe"
        mounts[pipe] = f"{mps_folder(settings.mps_root, gpu_id)}/pipe"
        mounts["/dev/shm"] = posixpath.join(settings.mps_root, "shm")

    cdi = list(dict.fromkeys(f"{CDI_VENDOR}/gpu={device.cdi_name}" for device in devices))
    cdi += [f"{CDI_VENDOR}/{name}={class_device(name)}" for name in CLASS_NODES if name in resource.classes]
    if "cdi-annotations" in strategies and cdi:
        prefix = settings.cdi_annotation_prefix or DEFAULT_ANNOTATION_PREFIX
        annotations[f"{prefix}nvidia-device-plugin_{response_id}"] = ",".join(cdi)
    return Answer(env, mounts, nodes, annotations, tuple(cdi) if "cdi-cri" in strategies else ())
