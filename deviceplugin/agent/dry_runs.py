"""Answers `hold --dry-run`: asks the API server whether it would let some pods be evicted."""

import contextlib
from collections.abc import Sequence

from deviceplugin.agent.dry_run_files import DryRunAnswers, DryRunRequest, EvictionRefusal
from deviceplugin.agent.planner.holders import pods_by_name
from deviceplugin.host.files import list_folder
from deviceplugin.host.live import LiveFile, read_live
from deviceplugin.kube.api import Api
from deviceplugin.kube.client import ApiError
from deviceplugin.model.evidence import Pods, Unknown
from deviceplugin.state import stored
from deviceplugin.state.paths import Paths


class DryRuns:
    """Serves the request files of `hold --dry-run`, a command that has no kubeconfig of its own."""

    def __init__(self, paths: Paths, api: Api) -> None:
        self._folder, self._api = paths.dry_runs, api
        self._file = LiveFile(paths.dry_run_answers)
        self._answers: dict[str, dict[str, EvictionRefusal]] = {}

    def answer(self, pods: Pods) -> None:
        """Tries each request once, and keeps its answer while its command runs. An error makes it time out."""
        with contextlib.suppress(OSError):
            requests = self._requests()
            self._answers = {name: answer for name, answer in self._answers.items() if name in requests}
            for name in requests.keys() - self._answers.keys():
                self._answers[name] = self._try(requests[name].pods, pods)
            self._file.write(stored.encode(DryRunAnswers(1, self._answers)))

    def _requests(self) -> dict[str, DryRunRequest]:
        requests = {}
        for path in list_folder(self._folder, "*.json"):
            with contextlib.suppress(stored.DamagedError, PermissionError):
                if (data := read_live(path)) is None:
                    path.unlink(missing_ok=True)
                else:
                    requests[path.name] = stored.decode(data, DryRunRequest, path)
        return requests

    def _try(self, names: Sequence[str], pods: Pods) -> dict[str, EvictionRefusal]:
        if isinstance(pods, Unknown):
            return dict.fromkeys(names, EvictionRefusal(pods.why))
        by_name = pods_by_name(pods)
        refusals = {}
        for position, name in enumerate(names):
            try:
                if name in by_name:  # Otherwise the pod has gone since the command read the status.
                    self._api.evict(by_name[name], dry_run=True)
            except ApiError as error:
                refusals[name] = EvictionRefusal.of(str(error))
                if error.code is None:  # The server did not respond, and each further pod would cost another timeout.
                    return refusals | dict.fromkeys(names[position:], refusals[name])
        return refusals
