"""Stand-ins for `nvidia-smi` and `nvidia-cuda-mps-control`, which answer as the real ones do.

`gpuplug mps` starts one of these every few seconds, so the rest of the simulation is imported only where needed.
"""

import json
import os
import re
import sys
from pathlib import Path

from deviceplugin.simulation.mps import note_daemon

_MEMORY_LIMIT = r"set_default_device_pinned_mem_limit (\S+) ([1-9]\d*)M"
_THREAD_LIMIT = r"set_default_active_thread_percentage ([1-9]\d?|100)"
_MPS_DEVICES = 16  # the real daemon keeps a limit for a small ordinal, whether or not it has that device


def _smi(root: Path, arguments: list[str]) -> str | None:
    from deviceplugin.simulation.smi_commands import run

    return run(root, arguments)


def _device_names(root: Path) -> set[str]:
    gpus = json.loads((root / "simulation.json").read_bytes())["gpus"]
    cards = [card for card in gpus if card.get("boundTo", "nvidia") == "nvidia"]
    instances = (instance for card in cards for instance in card["mig"] or ())
    return {*map(str, range(len(cards))), *(device["uuid"] for device in (*cards, *instances))}


def _mps_answer(command: str, history: list[str]) -> str | None:
    """What the daemon prints, given the commands that it has had, this one included."""
    threads = "100"
    memory: dict[str, int] = {}
    for earlier in history:
        if match := re.fullmatch(_THREAD_LIMIT, earlier):
            threads = match[1]
        elif (match := re.fullmatch(_MEMORY_LIMIT, earlier)) and not match[1].isdecimal():
            memory.pop("0", None)  # the real daemon reads a UUID as device 0, and then loses the size
        elif match and int(match[1]) < _MPS_DEVICES:
            memory[match[1]] = int(match[2])
    name, _, argument = command.partition(" ")
    if name in ("get_default_active_thread_percentage", "set_default_active_thread_percentage"):
        return f"{threads}.0"
    if name == "get_default_device_pinned_mem_limit" and (size := memory.get(argument)):
        return f"{size >> 10}G" if size >> 10 else f"{size}M"
    return None if name.endswith("_default_device_pinned_mem_limit") else f'Unknown command "{name}"'


def _mps_control(root: Path, arguments: list[str]) -> str | None:
    """The "daemon" is a file in the pipe folder, which lists its commands. Removing it kills the daemon."""
    pipe, log = (Path(os.environ.get(f"CUDA_MPS_{name}_DIRECTORY", "/absent")) for name in ("PIPE", "LOG"))
    daemon, visible = pipe / "control", os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if arguments in (["-d"], ["-d", "-M"]):
        if not (pipe.is_dir() and log.is_dir()) or daemon.exists():
            return "the pipe or log folder is missing, or a daemon is already running"
        if not _device_names(root).issuperset(visible.split(",")):
            return f"CUDA_VISIBLE_DEVICES={visible} names a device that the host lacks"
        daemon.write_text(f"started for {visible}{' multi-user' if '-M' in arguments else ''}\n")
        note_daemon(root, pipe)
        return None
    if arguments:
        return f"the simulation does not know {arguments}"
    command = sys.stdin.read().strip()
    try:
        if re.fullmatch(r"quit( -t \d+)?", command):
            daemon.unlink()
            return None
        if command.startswith("set_"):
            with open(os.open(daemon, os.O_WRONLY | os.O_APPEND), "w") as file:
                file.write(f"{command}\n")
        if answer := _mps_answer(command, daemon.read_text().splitlines()):
            print(answer)  # and exit 0 whatever it is, as the real one does
    except FileNotFoundError:
        return "Cannot find MPS control daemon process"
    return None


if __name__ == "__main__":
    program = Path(sys.argv[1])
    sys.exit((_smi if program.name == "nvidia-smi" else _mps_control)(program.parents[2], sys.argv[2:]))
