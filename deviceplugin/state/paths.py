"""Where the shared files are."""

from pathlib import Path

from deviceplugin.settings.table import Settings

HOLD_KIND = "gpuplug.dev/gpu"


class Paths:
    """The files and folders that the processes of a node share. docs/reference/files.md describes them."""

    def __init__(self, settings: Settings) -> None:
        config, state, run = (Path(p).absolute() for p in (settings.config_dir, settings.state_dir, settings.run_dir))
        self.assignments = config / "assignments.yaml"
        self.holds = config / "assignments.d"
        self.borrows = run / "assignments.d"
        self.ledger = state / "owners.json"
        self.releases = state / "releasing.json"
        self.safe_mode = state / "releasing.unreadable"  # while it exists, the agent is in safe mode
        self.claims = state / "claims.json"
        self.journal = state / "events.jsonl"
        self.journal_cursor = state / "journal.json"
        self.node_key = state / "node.key"
        self.agent_lock = state / "agent.lock"
        self.offers = run / "offers"
        self.members = run / "members.json"
        self.forced = run / "forced"  # requests for `release --force`
        self.dry_runs = run / "dry-runs"
        self.dry_run_answers = run / "dry-runs.json"
        self.status = run / "status.json"
        self.env_files = run / "allocations"
        self.specs = Path(settings.cdi_static_dir)

    def spec(self, allocation_id: str) -> Path:
        return self.specs / f"gpuplug-{allocation_id}.json"

    def env_file(self, allocation_id: str) -> Path:
        return self.env_files / f"{allocation_id}.env"
