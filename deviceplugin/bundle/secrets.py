"""Removes the variables from a bundle's documents, and hides every known secret wherever else it turns up."""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from deviceplugin.bundle.documents import read_json
from deviceplugin.errors import GpuplugError
from deviceplugin.model.assignments import BIND_VARIABLE, OWN_VARIABLES
from deviceplugin.model.limits import SLICE_VARIABLE
from deviceplugin.parsing.files import MAX_SMALL_BYTES, read_file
from deviceplugin.parsing.redaction import HIDDEN, map_text, redacted
from deviceplugin.settings.table import Settings
from deviceplugin.state.paths import Paths

_SHORTEST_SECRET = 8  # Hiding a value such as `1` or `INFO` wherever it occurs would leave nothing to read.
_ALLOCATION = "gpuplug.dev/allocation"  # A spec's annotation, with JSON in it. The first release left `env` there.
# The variables that gpuplug itself puts into a spec.
_SPEC_VARIABLES = (
    *OWN_VARIABLES,
    BIND_VARIABLE,
    SLICE_VARIABLE,
    "GPUPLUG_CDI",
    "NVIDIA_CTK_LIBCUDA_DIR",
    "CUDA_MPS_PIPE_DIRECTORY",
)


def without_variables(value: Any, removed: set[str]) -> Any:
    """A document with no variable at any depth, whatever its format. The holds' values are added to `removed`."""
    if isinstance(value, list | tuple):
        return [without_variables(item, removed) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: without_variables(item, removed) for key, item in value.items()}
    if isinstance(env := kept.get("env"), list):
        kept["env"] = [pair if str(pair).partition("=")[0] in _SPEC_VARIABLES else HIDDEN for pair in env]
    elif env:
        removed.update(_texts(env))
        kept["env"] = {}
    if _ALLOCATION in kept:
        try:
            kept[_ALLOCATION] = json.dumps(without_variables(json.loads(kept[_ALLOCATION]), removed))
        except (ValueError, TypeError, RecursionError):
            kept[_ALLOCATION] = HIDDEN
    return kept


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from _texts(item)


def stored_secrets(settings: Settings) -> set[str]:
    """From the private files, which are read only to know what to hide."""
    paths, found = Paths(settings), set[str]()
    with contextlib.suppress(GpuplugError, OSError):
        found.update(_texts(read_json(paths.ledger.with_name("hold-env.json"))))
    token_files = [paths.given_file(settings.events_token_file)] if settings.events_token_file else []
    for path in (paths.node_key, *token_files):
        with contextlib.suppress(OSError):
            found.update(read_file(path, MAX_SMALL_BYTES).decode(errors="replace").splitlines())
    return found


class Censor:
    """Hides secrets in text."""

    def __init__(self, secrets: Iterable[str]) -> None:
        long_enough = {secret.strip() for secret in secrets if len(secret.strip()) >= _SHORTEST_SECRET}
        # A log can have one as Python or JSON quotes it, and `redacted` leaves the start of one that is an address.
        spellings = {form for one in long_enough for form in (one, repr(one)[1:-1], json.dumps(one)[1:-1])}
        spellings |= set(map(redacted, spellings))
        self._secrets = sorted(spellings, key=len, reverse=True)  # One can be a part of another.
        self._hide = functools.cache(self._hide_in_text)  # The journal repeats itself.

    def hide(self, value: Any) -> Any:
        return map_text(value, self._hide)

    def _hide_in_text(self, text: str) -> str:
        text = redacted(text)
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        return text
