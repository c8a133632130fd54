"""Runs `probe.py` on one device of a CDI spec, and judges the result. The spec must have no hooks."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.cdi.spec import Edits, Spec
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import TEGRA, WSL
from deviceplugin.parsing.text import output_text

_TIMEOUT = 120  # seconds
_TRITON_VARIABLE = "TRITON_LIBCUDA_PATH"


class Trial(Struct, frozen=True):
    """The result of running a CUDA kernel on one device, as `probe.py` prints it."""

    isolated: bool = False
    problem: str | None = None
    uuids: tuple[str, ...] = ()  # the devices that CUDA saw
    outside: tuple[str, ...] = ()  # files that it used, and that the spec lacks


def try_device(spec: Spec, name: str, view: HostView, *, isolate: bool) -> Trial:
    """`name` is a UUID, or the name of the single device of a Jetson or of WSL."""
    edits = [spec.container_edits, *(device.container_edits for device in spec.devices if device.name == name)]
    sources = {mount.container_path: mount.host_path for one in edits for mount in one.mounts}
    sources |= {node.path: node.host_path or node.path for one in edits for node in one.device_nodes}
    mounts = {inside: _local(view, source) for inside, source in sources.items()}
    env = _variables(edits) | {"CUDA_CACHE_DISABLE": "1"}
    visible = "0" if name in (TEGRA, WSL) else name
    with tempfile.TemporaryDirectory() as root:
        job = json.dumps({"root": root, "mounts": mounts, "visible": visible, "isolate": isolate}).encode()
        command = [sys.executable, "-I", str(Path(__file__).with_name("probe.py"))]
        try:
            done = subprocess.run(command, input=job, env=env, capture_output=True, timeout=_TIMEOUT, check=False)
        except subprocess.TimeoutExpired:
            return Trial(problem=f"CUDA has not answered after {_TIMEOUT} s")
    try:
        trial = msgspec.json.decode((done.stdout.splitlines() or [b""])[-1], type=Trial)
    except msgspec.MsgspecError:
        return Trial(problem=f"the trial ended with {done.returncode}: {output_text(done.stderr)[-300:]}")
    if trial.problem:
        return trial
    if trial.outside:
        return replace(trial, problem=f"CUDA used files that the spec lacks: {', '.join(trial.outside)}")
    if name not in (TEGRA, WSL) and trial.uuids != (name.partition("-")[2],):
        return replace(trial, problem=f"CUDA sees {', '.join(trial.uuids) or 'no device'}, not this one alone")
    return trial


def triton_problem(spec: Spec) -> str | None:
    """Triton compiles against the folder that its variable names. The kernel's trial loads libcuda from there."""
    folder = _variables([spec.container_edits]).get(_TRITON_VARIABLE)
    if folder is None:
        return f"the spec does not set {_TRITON_VARIABLE}"
    mounted = {mount.container_path for mount in spec.container_edits.mounts}
    missing = [path for name in ("libcuda.so.1", "libcuda.so") if (path := f"{folder}/{name}") not in mounted]
    return f"the spec does not mount {' or '.join(missing)}" if missing else None


def _variables(edits: list[Edits]) -> dict[str, str]:
    return dict(pair.split("=", 1) for one in edits for pair in one.env)


def _local(view: HostView, host_path: str) -> str:
    tree = next((tree for tree in (view.driver, view.dev) if tree.has_host_path(host_path)), view.host)
    return tree.local(host_path[len(tree.on_host.rstrip("/")) :])
