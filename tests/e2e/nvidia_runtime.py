"""What nvidia-container-runtime 1.19 does to a container on a Jetson: `nvidia_runtime.py RUNC_ARGUMENTS`.

It edits the bundle, or exits 1 where the real one refuses the container. It shares no code with the doctor.
test_doctor.py also runs against the real programs, which is how this is kept true.
"""

import glob
import json
import os
import shutil
import sys
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MOUNTS = "/var/run/nvidia-container-devices/"
LISTS = "/etc/nvidia-container-runtime/host-files-for-container.d"


def requested(container, config):
    mounts = [mount["destination"] for mount in container["mounts"] if mount.get("source") == "/dev/null"]
    names = [path.removeprefix(MOUNTS) for path in mounts if path.startswith(MOUNTS)]
    if names and config.get("accept-nvidia-visible-devices-as-volume-mounts", False):
        return names
    value = dict(entry.split("=", 1) for entry in container["process"]["env"]).get("NVIDIA_VISIBLE_DEVICES", "void")
    if value != "void" and config.get("accept-nvidia-visible-devices-envvar-when-unprivileged", True):
        return value.split(",")
    return []


def inject(container, lists):
    folders, files = set(), [*Path(lists).glob("*.csv")] or Path(LISTS).glob("*.csv")
    for line in (line for file in files for line in file.read_text().splitlines()):
        kind, pattern = line.split(", ")
        for path in glob.glob(pattern):
            if kind == "dev":
                number = os.stat(path).st_rdev
                node = {"type": "c", "major": os.major(number), "minor": os.minor(number)}
                container["linux"].setdefault("devices", []).append({"path": path, **node})
                container["linux"]["resources"]["devices"].append({"allow": True, "access": "rwm", **node})
            elif os.path.isfile(path):
                folders.add(os.path.dirname(path))
                container["mounts"].append({"source": path, "destination": path, "options": ["bind", "ro"]})
    container["process"]["env"].append(f"LD_LIBRARY_PATH={':'.join(sorted(folders))}")


def main(arguments):
    config = tomllib.loads(Path("/etc/nvidia-container-runtime/config.toml").read_text())
    own = config.get("nvidia-container-runtime", {})
    mode = own.get("mode", "auto")
    if mode not in ("auto", "csv", "jit-cdi", "cdi"):
        sys.exit(f"invalid mode {mode}")
    if not any(map(shutil.which, own.get("runtimes", ["runc"]))):
        sys.exit("no runtime binary found")
    if not config.get("nvidia-container-cli", {}).get("ldconfig", "@").startswith("@"):
        sys.exit("ldconfig is not host-relative")
    bundle = Path(arguments[arguments.index("--bundle") + 1], "config.json")
    container = json.loads(bundle.read_text())
    if names := requested(container, config):
        if mode == "cdi":  # the tests have no spec of the kind nvidia.com/gpu
            sys.exit(f"unresolvable CDI devices {names}")
        if not set(names) <= {"0", "all"}:
            sys.exit(f"unsupported device id: {names}")
        inject(container, own.get("modes", {}).get("csv", {}).get("mount-spec-path", LISTS))
        bundle.write_text(json.dumps(container))


if __name__ == "__main__":
    main(sys.argv[1:])
