"""The agent's ledger on disk: `owners.json`, and beside it the values that not everybody may read."""

import logging
import time

from deviceplugin.agent import hold_env
from deviceplugin.host import files
from deviceplugin.model.ledger import Allocation, Ledger
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths

log = logging.getLogger(__name__)


class LedgerFile:
    """Loads and saves the ledger. The values of the holds' variables go into `hold-env.json`, which is private."""

    def __init__(self, paths: Paths) -> None:
        self._path = paths.ledger
        self._private = paths.ledger.with_name("hold-env.json")

    def load(self) -> Ledger | None:
        """Returns None if there is no ledger, or if it was damaged and has been set aside."""
        try:
            found = stored.load(self._path, Ledger)
        except stored.NewerFormatError:
            raise
        except stored.DamagedError as error:
            log.error("%s; kept as %s, and rebuilt", error, stored.set_aside(self._path, time.time()))
            return None
        if found is None:
            return None
        ledger = hold_env.whole_ledger(found, hold_env.load(self._private))
        if hold_env.variables_of(found):  # An earlier release wrote the values into the public file.
            self.save(ledger)
        return ledger

    def save(self, ledger: Ledger) -> None:
        """Until the new ledger is in place, the private file has to keep the old one's values too."""
        variables = hold_env.variables_of(ledger)
        hold_env.save(self._private, hold_env.load(self._private) | variables)
        files.write_if_changed(self._path, stored.encode(hold_env.public_ledger(ledger)))
        hold_env.save(self._private, variables)

    def with_variables(self, hold_specs: dict[str, Allocation]) -> dict[str, Allocation]:
        """Adds the private values to the allocations that the hold specs describe."""
        variables = hold_env.load(self._private)
        return {key: hold_env.whole_allocation(allocation, variables) for key, allocation in hold_specs.items()}
