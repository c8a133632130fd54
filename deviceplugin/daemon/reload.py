"""Settings that follow their files."""

import logging
import time
from collections.abc import Callable

from deviceplugin.errors import GpuplugError
from deviceplugin.host.files import folders_to_watch, identity
from deviceplugin.settings.choice import choice_file
from deviceplugin.settings.table import Settings

log = logging.getLogger(__name__)

_CLOCK_TICK_NANOSECONDS = 10_000_000  # by which a file's time can lag


class Reloader:
    """Holds a daemon's last good settings, and loads them again when their files change."""

    def __init__(self, load: Callable[[], Settings], reload: Callable[[], Settings] | None = None) -> None:
        began = time.time_ns() - _CLOCK_TICK_NANOSECONDS
        self.settings = load()
        self.problem: str | None = None
        self._load = reload or load
        versions = self._file_versions()
        # A file that was saved while it was being read is read again.
        self._versions = [] if any(file and file[1] >= began for file in versions) else versions

    def folders(self) -> list[str]:
        settings = self.settings
        own = folders_to_watch(settings.config_file) if settings.config_file else []
        return own + ([settings.config_choices, settings.state_dir] if settings.config_choices else [])

    def reload_if_due(self, *, forced: bool) -> bool:
        """Returns whether it read the files again. A bad file leaves the last good settings in force."""
        versions = self._file_versions()
        # An editor that saves in place leaves the file empty for a moment, and empty is valid.
        being_saved = versions[0] is not None and versions[0][2] == 0 and versions[1:] == self._versions[1:]
        if not forced and (versions == self._versions or being_saved):
            return False
        self._versions = versions
        try:
            loaded = self._load()
            # The daemons talk through these folders, so one that moved alone would lose the others.
            if (loaded.state_dir, loaded.run_dir) != (self.settings.state_dir, self.settings.run_dir):
                raise GpuplugError("the state or run folder has changed", "restart every gpuplug process of the node")
            self.settings, self.problem = loaded, None
        except GpuplugError as error:
            self.problem = f"keeping the last good config: {error}"
            log.error("%s", self.problem)
        return True

    def _file_versions(self) -> list[tuple[int, int, int] | None]:
        settings = self.settings
        choices = [settings.config_choices, choice_file(settings)] if settings.config_choices else []
        return [identity(path) for path in (settings.config_file, *choices)]
