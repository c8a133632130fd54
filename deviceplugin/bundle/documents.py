"""Reads the node's stored files. This is the list of all that a bundle may have of them."""

import os
from pathlib import Path
from typing import Any

import msgspec

from deviceplugin.agent.assignments import read_desired_state
from deviceplugin.bundle.contents import Contents
from deviceplugin.cdi.folders import read_spec, spec_paths
from deviceplugin.errors import GpuplugError
from deviceplugin.host.files import list_folder
from deviceplugin.host.live import read_live
from deviceplugin.parsing.files import MAX_STORED_BYTES, read_file
from deviceplugin.settings.table import Settings
from deviceplugin.state.paths import HOLD_KIND, Paths

_STATE_FILES = (
    "owners.json",
    "releasing.json",
    "journal.json",
    "claims.json",
    "shapes.json",
    "faults.json",
    "dra-faults.json",
    "cleared.json",
    "mps.json",
    "config-choice.json",
)
_GPU_FILES = ("gpus", "exclusions")  # their names depend on the hardware
_LIVE_FILES = {"offers": "*.json", "plugins": "*.json", "dra": "*.json", "mps": "status.json"}  # by folder
_JOURNAL = "events.jsonl"


def read_json(path: Path) -> Any:
    return _parsed(read_file(_unlinked(path.parent, path), MAX_STORED_BYTES))


def _parsed(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data, type=dict[str, Any])
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise GpuplugError(f"its {len(data)} bytes are damaged, so secrets cannot be found in them: {error}") from None


def _unlinked(top: Path, path: Path) -> Path:
    """An agent without root owns these folders, and must not get root to read another file for it."""
    if Path(os.path.realpath(path)) != Path(os.path.realpath(top)) / path.relative_to(top):
        raise GpuplugError("it is behind a link, which is not followed")
    return path


def add_state(contents: Contents, settings: Settings) -> None:
    folder = Paths(settings).ledger.parent
    wanted = {*_STATE_FILES, *(f"{name}{settings.gpu_files_suffix}.json" for name in _GPU_FILES)}
    for path in list_folder(folder, "*"):
        name = f"state/{path.name}"
        if path.name in wanted:
            with contents.attempt(name):
                contents.documents[name] = read_json(path)
        elif ".unreadable" in path.name:
            contents.omissions[name] = "it exists, and shows that the agent has found a file damaged"
    if not os.path.lexists(folder / "owners.json"):
        contents.omissions["state/owners.json"] = f"{folder} has no ledger"


def add_journal(contents: Contents, settings: Settings) -> None:
    path = Paths(settings).journal
    events = contents.records[_JOURNAL] = []
    for line in contents.read_tail(_JOURNAL, str(_unlinked(path.parent, path))):
        with contents.attempt(f"a line of {_JOURNAL}"):
            events.append(_parsed(line))


def add_statuses(contents: Contents, settings: Settings) -> None:
    status = Paths(settings).status
    top = status.parent
    others = [path for folder, pattern in _LIVE_FILES.items() for path in list_folder(top / folder, pattern)]
    for name, path in {status.name: status, **{f"run/{path.relative_to(top)}": path for path in others}}.items():
        with contents.attempt(name):
            if (data := read_live(_unlinked(top, path))) is None:
                raise GpuplugError("no agent runs" if path == status else "its writer has ended")
            contents.documents[name] = _parsed(data)


def add_assignments(contents: Contents, settings: Settings) -> None:
    """As the agent understands the files. Their text is never copied, since a comment can hold anything."""
    desired = read_desired_state(Paths(settings))
    contents.documents["assignments.json"] = msgspec.to_builtins(desired.assignments)
    contents.omissions |= desired.unreadable


def add_specs(contents: Contents, settings: Settings) -> None:
    """Ours and NVIDIA's, since they can conflict. Only the fields that gpuplug knows are kept."""
    paths = Paths(settings)
    for place, folder in {"static": paths.specs, "dynamic": paths.fallback_specs}.items():
        if os.path.isdir(folder) and not os.access(folder, os.R_OK | os.X_OK):
            contents.omissions[f"cdi/{place}"] = f"{folder} is closed to this user"
        for path in spec_paths(folder):
            name = f"cdi/{place}/{path.name}"
            if (spec := read_spec(path).spec) is None:
                contents.omissions[name] = "it cannot be read as a CDI spec"
            elif spec.is_ours or spec.kind == HOLD_KIND or spec.kind.partition("/")[0].endswith("nvidia.com"):
                contents.documents[name] = msgspec.to_builtins(spec)
            else:
                contents.omissions[name] = f"it is another vendor's, of the kind {spec.kind}"
