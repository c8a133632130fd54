"""Reads the assignments files. A file that is not wholly understood changes nothing."""

import contextlib
import hashlib
import os
import re
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from deviceplugin.errors import BadInputError, describe
from deviceplugin.host.etc import HostEtc
from deviceplugin.host.live import read_live
from deviceplugin.model.assignments import IF_BUSY, MAX_COUNT, MAX_DEVICES, MAX_TEXT_BYTES, Assignment, DesiredState
from deviceplugin.model.limits import parse_limits
from deviceplugin.model.owners import KUBELET_PLUGINS, Owner
from deviceplugin.parsing.documents import MAX_BYTES, fields_of, parse_document, refuse_cut_values, text_of, word_of
from deviceplugin.parsing.files import read_file
from deviceplugin.parsing.quantities import whole_number
from deviceplugin.parsing.text import MAX_LABEL, one_line, shortened
from deviceplugin.parsing.times import parse_duration, parse_time
from deviceplugin.settings.kinds import BOOLEAN
from deviceplugin.state.paths import Paths

MAX_ASSIGNMENTS = 1000
MAX_DROP_INS = 2000  # in each folder
COMMAND_HEADER = b"# Written by `gpuplug hold`. The agent removes this file if the hold expires.\n"
_TOP_KEYS = ("version", "generation", "unassigned", "assignments")
_KEYS = (
    *("id", "binding", "reservation", "devices", "count", "ifBusy", "queue", "cordon", "env", "limits", "force"),
    *("expiresAfter", "reason", "requestedBy", "requestedAt", "changedBy", "action"),
)
_SUFFIXES = (".yaml", ".yml")
# Names that were probably meant to be read, unlike those of backups, notes and editors' temporary files.
_MEANT_AS_DROP_IN = re.compile(r"(?i)(?!readme$)[^.#~]+|[^.].*\.(ya?ml|json)(\.txt)?\s*")
_MEANT_AS_MAIN = re.compile(r"(?i)assignments\.(ya?ml|json)(\.txt)?\s*")
_MAX_MISNAMED = 10  # Each raises an alarm.


def read_desired_state(paths: Paths) -> DesiredState:
    """The main file, then the holds and the live borrows, oldest first."""
    assignments: dict[str, Assignment] = {}
    etc = paths.etc()
    unreadable = _misnamed(paths, etc)
    unassigned = None
    files = [] if _is_absent(etc.entry(paths.assignments)) else [paths.assignments]
    for folder in (*paths.hold_folders, paths.borrows):
        try:
            listed = [folder / path.name for path in drop_ins(etc.target(folder))]
        except OSError as error:
            unreadable[str(folder)] = f"cannot read {describe(error)}"
            continue
        if len(listed) > MAX_DROP_INS:
            unreadable[str(folder)] = f"{folder} has more than {MAX_DROP_INS} files, so none is read; remove some"
        else:
            files += listed
    # A link to a folder that is not mounted yet is missing too: its holds were not released.
    missing = frozenset(str(folder) for folder in paths.hold_folders if not os.path.exists(etc.target(folder)))
    if paths.assignments not in files:
        missing |= {str(paths.assignments)}
    for path in files:
        if (shown := os.fsencode(path).decode(errors="replace")) != str(path):  # No ledger could store it.
            unreadable[shown] = f"the name of {shown} is not UTF-8; rename the file"
            continue
        try:
            data = (read_live if path.parent == paths.borrows else read_file)(etc.target(path), MAX_BYTES)
            if data is None:
                continue
            found, default = parse_assignments(data, str(path), main=path == paths.assignments)
            if used := next((assignments[a.id] for a in found if a.id in assignments), None):
                raise BadInputError(f"{path}: the id {used.id} is already used in {used.source}", "rename one")
        except (BadInputError, OSError) as error:
            entry = etc.entry(path)
            was_released = path != paths.assignments and _is_absent(entry) and entry.parent.is_dir()
            if not was_released:
                unreadable[str(path)] = describe(error)
            continue
        assignments |= {assignment.id: assignment for assignment in found}
        unassigned = unassigned if default is None else default
    reasons = {path: one_line(reason) for path, reason in unreadable.items()}
    return DesiredState(tuple(assignments.values()), unassigned, str(paths.assignments), reasons, missing)


def _misnamed(paths: Paths, etc: HostEtc) -> dict[str, str]:
    """Files that are not read because of their names. They are not guessed at, since reading one can evict pods."""
    main, found = paths.assignments, {}
    for name in _files_in(etc.target(main.parent)):
        if name != main.name and _MEANT_AS_MAIN.fullmatch(name):
            found[main.with_name(name)] = f"rename it to {main.name}"
    for folder in paths.hold_folders:
        for name in _files_in(etc.target(folder)):
            if not name.endswith(_SUFFIXES) and _MEANT_AS_DROP_IN.fullmatch(name):
                found[folder / name] = "give it a name that ends in .yaml"
    shown = {one_line(str(path)): fix for path, fix in list(found.items())[:_MAX_MISNAMED]}
    return {path: f"{path} is not read; {fix} (JSON may stay JSON), or remove it" for path, fix in shown.items()}


def _files_in(folder: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if not os.path.isdir(folder / name))
    except OSError:  # Reading the assignments themselves reports it.
        return []


def drop_ins(folder: Path) -> list[Path]:
    """The folder's assignments files, oldest first."""
    dated = []
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(folder):
            if name.endswith(_SUFFIXES) and not name.startswith("."):
                with contextlib.suppress(FileNotFoundError):
                    dated.append((os.lstat(folder / name).st_mtime_ns, folder / name))
    return [path for _, path in sorted(dated)]


def _is_absent(path: Path) -> bool:
    """False also where that is unknown."""
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def parse_assignments(data: bytes, path: str, *, main: bool = True) -> tuple[list[Assignment], str | None]:
    """The assignments and, for the main file, who gets the GPUs that they do not name."""
    document = parse_document(data, path)
    if document is None:
        raise BadInputError(f"{path} is empty, so nothing changes", "to release all, write `assignments: []`")
    top = fields_of(document, _TOP_KEYS if main else tuple(set(_TOP_KEYS) - {"unassigned"}), path)
    word_of(top, "version", ("v1",), path)
    listed = top.get("assignments")
    if not isinstance(listed, list):
        raise BadInputError(f"{path}: assignments must be a list", "to release all, write `assignments: []`")
    if len(listed) > MAX_ASSIGNMENTS:
        raise BadInputError(f"{path} has more than {MAX_ASSIGNMENTS} assignments", "check that it is the right file")
    unassigned = text_of(top, "unassigned", path) and word_of(top, "unassigned", (*KUBELET_PLUGINS, Owner.NOBODY), path)
    generation = text_of(top, "generation", path)
    if len(generation) > MAX_TEXT_BYTES:  # Each assignment, even a refused one, is stored with a copy.
        raise BadInputError(f"{path}: generation is larger than {MAX_TEXT_BYTES >> 10} KiB", "shorten it")
    digest = digest_of(data)
    assignments: dict[str, Assignment] = {}
    for number, entry in enumerate(listed):
        assignment = _assignment(entry, f"{path}: assignments[{number}]")
        if assignment.id in assignments:
            raise BadInputError(f"{path}: the id {assignment.id!r:.80} is used twice", "rename one")
        assignments[assignment.id] = replace(assignment, generation=generation, source=path, digest=digest)
    if b"!" in data or any("" in assignment.env.values() for assignment in assignments.values()):
        refuse_cut_values(data, path)  # This parses again, so it runs only where YAML may have cut a value.
    return list(assignments.values()), unassigned if main else None


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _assignment(entry: Any, where: str) -> Assignment:
    fields = fields_of(entry, _KEYS, where)
    if not text_of(fields, "id", where):
        raise BadInputError(f"{where} has no id", "add one")
    devices, env = fields.get("devices") or [], fields.get("env") or {}
    devices = devices.split(",") if isinstance(devices, str) else devices
    if not isinstance(devices, list) or len(devices) > MAX_DEVICES or not all(isinstance(d, str) for d in devices):
        raise BadInputError(f"{where}: devices must be a list of up to {MAX_DEVICES} IDs")
    if not isinstance(env, dict) or not all(isinstance(value, str | None) for value in env.values()):
        raise BadInputError(f"{where}: env must be a mapping of `NAME: value`")
    if len({name.strip() for name in env}) < len(env):
        raise BadInputError(f"{where}: env has a name twice", "keep one")
    length, time = text_of(fields, "expiresAfter", where), text_of(fields, "requestedAt", where)
    try:
        limits = parse_limits(fields.get("limits"))
        expires_after = parse_duration(length, "expiresAfter") if length else None
        requested_at = parse_time(time, "requestedAt") if time else None
    except ValueError as error:
        raise BadInputError(f"{where}: {error}") from None
    return Assignment(
        # An id that is this long will be refused. It is cut because the ledger and the status list the refusal by id.
        id=shortened(text_of(fields, "id", where), MAX_LABEL),
        devices=tuple(device.strip() for device in devices),
        binding=text_of(fields, "binding", where).lower() or "hold",
        reservation=text_of(fields, "reservation", where),
        if_busy=word_of(fields, "ifBusy", IF_BUSY, where),
        env={key.strip(): value or "" for key, value in env.items()},
        force=_boolean(fields, "force", where),
        limits=limits,
        count=_count(text_of(fields, "count", where), where),
        queue=_boolean(fields, "queue", where),
        cordon=_boolean(fields, "cordon", where),
        expires_after=expires_after,
        reason=text_of(fields, "reason", where),
        requested_by=text_of(fields, "requestedBy", where),
        requested_at=requested_at,
        changed_by=text_of(fields, "changedBy", where),
        action=text_of(fields, "action", where) and word_of(fields, "action", ("maintain",), where).title(),
    )


def _boolean(fields: dict[str, Any], key: str, where: str) -> bool:
    try:
        return bool(BOOLEAN.parse(text_of(fields, key, where)))
    except ValueError:
        raise BadInputError(f"{where}: {key} is {fields[key]!r:.80}", f"allowed: {BOOLEAN.allowed}") from None


def _count(text: str, where: str) -> int:
    count = whole_number(text) or 0
    if text and not 0 < count <= MAX_COUNT:
        raise BadInputError(f"{where}: count is {text!r:.80}", f"allowed: a whole number from 1 to {MAX_COUNT}")
    return count
