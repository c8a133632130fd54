"""The short-lived pod that checks or clears one node. It needs no shell there, no token and no `kubectl exec`."""

from msgspec import Struct

from deviceplugin.model.claims import Json

RUN_LABEL = "gpuplug.dev/uninstall"
STILL_RUNNING = 3  # the exit status of `uninstall --this-node` where only gpuplug's own daemons are in the way
_FOLDER_VARIABLES = (
    *(f"GPUPLUG_{name}_DIR" for name in ("STATE", "RUN", "CONFIG", "CDI", "CDI_STATIC")),
    *("GPUPLUG_POD_RESOURCES_SOCKET", "KUBELET_PLUGINS_DIRECTORY_PATH", "KUBELET_REGISTRAR_DIRECTORY_PATH"),
)
# These volumes are not mounted at the host's path, so the DaemonSet's variables do not tell where they are.
_SOCKET_VOLUMES = {"device-plugins": "KUBELET_SOCKET", "pod-resources": "GPUPLUG_POD_RESOURCES_SOCKET"}
_WILL_NOT_START = ("ErrImageNeverPull", "ImagePullBackOff", "InvalidImageName", "CreateContainerConfigError")


class Outcome(Struct, frozen=True):
    """How a pod has ended."""

    exit_code: int | None  # None if the command never ran
    message: str


def node_pod(daemon_set: Json, node: str, run: str, *, dry_run: bool) -> Json:
    """It has the image and the folders of the DaemonSet."""
    template = daemon_set["spec"]["template"]["spec"]
    given = (variable for container in template["containers"] for variable in container.get("env", ()))
    env = {v["name"]: v["value"] for v in given if v["name"] in _FOLDER_VARIABLES and "value" in v}
    volumes = template.get("volumes", ())
    folders = {volume["name"]: volume["hostPath"]["path"] for volume in volumes if "hostPath" in volume}
    env |= {variable: f"{folders[name]}/kubelet.sock" for name, variable in _SOCKET_VOLUMES.items() if name in folders}
    env |= {"GPUPLUG_HOST_ROOT": "/host", "NVIDIA_VISIBLE_DEVICES": "void"}
    container = {
        "name": "uninstall",
        **{key: value for key, value in template["containers"][0].items() if key in ("image", "imagePullPolicy")},
        "command": ["gpuplug", "uninstall", "--this-node", *(["--dry-run"] if dry_run else [])],
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "securityContext": {"privileged": True, "runAsUser": 0},  # SELinux keeps other containers from these folders.
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": "host", "mountPath": "/host", "readOnly": dry_run}],
    }
    inherited = ("serviceAccountName", "imagePullSecrets", "priorityClassName")
    spec = {key: value for key, value in template.items() if key in inherited} | {
        "nodeName": node,
        "tolerations": [{"operator": "Exists"}],
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "containers": [container],
        "volumes": [{"name": "host", "hostPath": {"path": folders.get("host", "/"), "type": "Directory"}}],
    }
    metadata = {"generateName": "gpuplug-uninstall-", "labels": {RUN_LABEL: run}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def outcome_of(pod: Json) -> Outcome | None:
    """None while the pod may still end by itself. Its phase is awaited, because only then does it go at once."""
    status = pod.get("status", {})
    for container in status.get("containerStatuses", ()):
        state = container.get("state", {})
        if (ended := state.get("terminated")) and status.get("phase") in ("Succeeded", "Failed"):
            return Outcome(ended["exitCode"], ended.get("message", "").strip() or f"exit status {ended['exitCode']}")
        if (waiting := state.get("waiting", {})).get("reason") in _WILL_NOT_START:
            return Outcome(None, f"the pod cannot start: {waiting.get('message') or waiting['reason']}")
    if status.get("phase") == "Failed":
        return Outcome(None, f"the kubelet refuses the pod: {status.get('message', 'it gives no reason')}")
    return None
