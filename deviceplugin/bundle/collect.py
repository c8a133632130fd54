"""Gathers the parts of a bundle, and takes the secrets out of them."""

import importlib.metadata
import platform
import threading
from collections.abc import Callable

import msgspec

from deviceplugin.bundle import documents, logs
from deviceplugin.bundle.contents import Contents
from deviceplugin.bundle.secrets import Censor, stored_secrets, without_variables
from deviceplugin.settings.resolve import Resolved
from deviceplugin.settings.table import Settings

_DOCTOR_SECONDS = 60
_PARTS = {
    "statuses": documents.add_statuses,
    "state": documents.add_state,
    "events.jsonl": documents.add_journal,
    "assignments.json": documents.add_assignments,
    "cdi": documents.add_specs,
    "the containers' logs": logs.add_container_logs,
    "the systemd units' logs": logs.add_unit_logs,
}


def collect(settings: Settings, resolved: Resolved, diagnose: Callable[[], object]) -> Contents:
    """The result has no secrets. `settings` differs from those of `resolved` where the hardware is simulated."""
    contents = Contents()
    for name, add in _PARTS.items():
        with contents.attempt(name):
            add(contents, settings)
    with contents.attempt("versions.json"):
        contents.documents["versions.json"] = {
            "gpuplug": importlib.metadata.version("gpuplug"),
            "python": platform.python_version(),
            "platform": platform.platform(),
        }
    with contents.attempt("settings.json"):
        contents.documents["settings.json"] = {
            "settings": resolved.lines(),
            "sharing": msgspec.to_builtins(settings.sharing),
            "problems": list(filter(None, (resolved.file.error, *resolved.file.mistakes, *resolved.file.notes))),
        }
    _add_diagnosis(contents, diagnose)
    return _without_secrets(contents, stored_secrets(settings))


def _add_diagnosis(contents: Contents, diagnose: Callable[[], object]) -> None:
    """On a thread that can be left behind, since a hung driver is a good reason to want a bundle."""
    name, own = "doctor.json", Contents()

    def run() -> None:
        with own.attempt(name):
            own.documents[name] = msgspec.to_builtins(diagnose())

    thread = threading.Thread(target=run, name="doctor", daemon=True)
    thread.start()
    thread.join(_DOCTOR_SECONDS)
    if thread.is_alive():
        contents.omissions[name] = f"the doctor has not ended in {_DOCTOR_SECONDS:g} s"
    else:
        contents.documents |= own.documents
        contents.omissions |= own.omissions


def _without_secrets(contents: Contents, secrets: set[str]) -> Contents:
    """Every variable is known before any text is searched for one."""
    bare, clean = Contents(), Contents()
    for name, document in contents.documents.items():
        with contents.attempt(name):
            bare.documents[name] = without_variables(document, secrets)
    for name, records in contents.records.items():
        with contents.attempt(name):
            bare.records[name] = without_variables(records, secrets)
    censor = Censor(secrets)
    clean.documents = {name: censor.hide(document) for name, document in bare.documents.items()}
    clean.records = {name: censor.hide(records) for name, records in bare.records.items()}
    clean.omissions = censor.hide(contents.omissions)
    return clean
