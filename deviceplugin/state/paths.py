"""Where the shared files are."""

from pathlib import Path

from deviceplugin.host.etc import HostEtc
from deviceplugin.model.claims import DRIVER
from deviceplugin.settings.table import Settings

HOLD_KIND = "gpuplug.dev/gpu"


class Paths:
    """The files and folders that the processes of a node share. docs/reference/files.md describes them.

    The assignments files have the host's names, because the ledger records them. Open those through `etc()`.
    """

    def __init__(self, settings: Settings) -> None:
        config, state, run = (Path(p).absolute() for p in (settings.config_dir, settings.state_dir, settings.run_dir))
        self._settings = settings
        self.assignments = config / "assignments.yaml"
        self.holds = config / "assignments.d"
        self.state_holds = state / "assignments.d"  # for nodes whose /etc is read-only, or is lost at a reboot
        self.hold_folders = tuple(dict.fromkeys((self.holds, self.state_holds)))
        self.new_holds = self.state_holds if settings.hold_store == "state" else self.holds
        self.borrows = run / "assignments.d"
        self.ledger = state / "owners.json"
        self.releases = state / "releasing.json"
        self.safe_mode = state / "releasing.unreadable"  # while it exists, the agent is in safe mode
        self.claims = state / "claims.json"
        self.persistence = state / "persistence"  # a file for each GPU whose persistence mode is to be restored
        self.journal = state / "events.jsonl"
        self.journal_cursor = state / "journal.json"
        self.node_key = state / "node.key"
        self.agent_lock = state / "agent.lock"
        self.dra_lock = state / "dra.lock"
        self.offers = run / "offers"
        self.members = run / "members.json"
        self.forced = run / "forced"  # requests for `release --force`
        self.release_requests = run / "releases"  # who ends a hold
        self.dry_runs = run / "dry-runs"
        self.dry_run_answers = run / "dry-runs.json"
        self.status = run / "status.json"
        self.stats_socket = run / "stats.sock"  # the agent answers `GET /stats` there, for `top`
        self.env_files = run / "allocations"
        # Claims' specs name these files, and the driver's pod has the kubelet's folder where the host has it.
        self.device_metadata = Path(settings.kubelet_plugins_dir, DRIVER, "device-metadata").absolute()
        self.specs = self.etc().target(Path(settings.cdi_static_dir))
        self.fallback_specs = Path(settings.cdi_dir)  # for holds' specs, where the static folder is read-only

    def etc(self) -> HostEtc:
        return HostEtc(self._settings)

    def given_file(self, path: str) -> Path:
        """Where to open a file that a setting names. One in the config folder is the host's, and others are ours."""
        given = Path(path)
        return self.etc().target(given) if given.is_relative_to(self.assignments.parent) else given

    def agent_folders(self) -> list[Path]:
        """Where this process finds the folders of the lasting assignments and of the holds' specs."""
        assignments = map(self.etc().target, (self.assignments.parent, *self.hold_folders))
        return [*assignments, self.specs, self.fallback_specs]

    def spec(self, allocation_id: str) -> Path:
        return self.specs / f"gpuplug-{allocation_id}.json"

    def spec_places(self, allocation_id: str) -> tuple[Path, ...]:
        """Everywhere that a hold's spec can be, the static folder first."""
        static = self.spec(allocation_id)
        return tuple(dict.fromkeys((static, self.fallback_specs / static.name)))

    def env_file(self, allocation_id: str) -> Path:
        return self.env_files / f"{allocation_id}.env"
