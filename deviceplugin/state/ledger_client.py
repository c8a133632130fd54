"""A kubelet plugin's half of the ownership protocol: following the ledger, and acknowledging it in an offer.

The agent gives a GPU to a new owner only after every live plugin has acknowledged the ledger in which it is leaving.
So in each reconcile a plugin calls `owners`, makes its handlers obey the result, and only then calls `acknowledge`.
The offer is a live file, so the agent never waits for a plugin that has died.

A plugin has to tell two cases apart. Where no agent has ever run there is no ledger, and `serve` offers every GPU.
Where the ledger is unreadable or lost, a GPU may be held, so the plugin keeps its last view, which at first is nothing.
A missing ledger counts as lost if any other file shows that GPUs are held, claimed or leaving. A pod that lacks the
mount of the state folder would mistake its node for the first case, so files are also sought through the host's root.

docs/dev/ownership.md has the whole protocol.
"""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from csvdiscovery import Root
from deviceplugin.errors import describe
from deviceplugin.host.files import list_folder
from deviceplugin.host.live import LiveFile, read_live
from deviceplugin.host.view import host_root
from deviceplugin.model.atoms import Atom
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.ledger import Ledger, Offer, OfferedDevice
from deviceplugin.model.owners import EVERYTHING, NOTHING, Owner, Owners
from deviceplugin.parsing.files import MAX_STORED_BYTES, read_file
from deviceplugin.settings.table import Settings
from deviceplugin.state import stored
from deviceplugin.state.paths import HOLD_KIND, Paths

_FIRST_LEDGER_SECONDS = 3


class _MissingLedgerError(stored.DamagedError):
    """There is no ledger, although other files show that there was one."""


class LedgerClient:
    """One plugin process's view of the ledger, and its offer. `problems` has what to report, by topic."""

    def __init__(self, settings: Settings, instance: str, kubelet_plugin: Owner = Owner.KUBERNETES) -> None:
        self._kubelet_plugin = kubelet_plugin
        self._paths = Paths(settings)
        self._host_root = host_root(settings)
        self._instance = instance
        self._file = LiveFile(self._paths.offers / f"{instance}.json")
        self._owners = NOTHING
        self._applied: tuple[str | None, int] = None, 0  # the epoch and sequence of the last ledger read
        self._missed_at: float | None = None
        self.problems: dict[str, str] = {}

    def folders(self) -> list[Path]:
        return [path.parent for path in self._locations(self._paths.ledger)]

    def ledger(self) -> Ledger | None:
        """None only where no agent has ever run."""
        ledger = next(filter(None, (stored.load(p, Ledger) for p in self._locations(self._paths.ledger))), None)
        if ledger is None and self._has_traces_of_owners():
            raise _MissingLedgerError(f"{self._paths.ledger} is missing, though GPUs are held, claimed or leaving")
        return ledger

    def owners(self) -> Owners:
        """What the plugin may offer now. Where the ledger cannot be read, that is the last view."""
        try:
            ledger = self.ledger()
        except (stored.DamagedError, OSError) as error:
            if not (isinstance(error, _MissingLedgerError) and self._first_ledger_is_due()):
                self.problems["ledger"] = f"{describe(error)}; nothing more is offered until the agent has rebuilt it"
            return self._owners
        self.problems.pop("ledger", None)
        without_agent = EVERYTHING if self._kubelet_plugin == Owner.KUBERNETES else NOTHING
        self._owners = ledger.view(self._kubelet_plugin) if ledger else without_agent
        self._applied = (ledger.epoch, ledger.sequence) if ledger else (None, 0)
        return self._owners

    def stranded(self, gpu_ids: Iterable[str]) -> dict[str, str]:
        """The GPUs that the ledger does not list while no agent runs to add them, each with a message."""
        listed = self._owners.offered | self._owners.leaving | self._owners.elsewhere
        unknown = [gpu_id for gpu_id in gpu_ids if Atom(gpu_id) not in listed]
        if not (unknown and self._applied[0]) or self._agent_runs():
            return {}
        why = (
            f"{self._paths.ledger} does not list it, and no agent is running to add it; start `gpuplug agent`, or, "
            "to go on without one, remove that file once no GPU is held or claimed"
        )
        return dict.fromkeys(unknown, why)

    def acknowledge(
        self,
        resources: dict[str, tuple[OfferedDevice, ...]],
        reshape: tuple[str, ...] = (),
        places: dict[str, str] | None = None,
        not_ready: str | None = None,
    ) -> None:
        """Writes the offer. Call it once the handlers obey the last `owners()`, and once before the first."""
        epoch, sequence = self._applied
        offer = Offer(
            version=1,
            instance=self._instance,
            epoch=epoch,
            sequence=sequence,
            resources=resources,
            reshape=reshape,
            kubelet_plugin=self._kubelet_plugin,
            places=places or {},
            not_ready=not_ready,
        )
        try:
            self._file.write(stored.encode(offer))
        except OSError as error:
            if self._applied[0]:  # with no agent, nobody reads it
                self.problems["offer"] = f"cannot write {describe(error)}, so no GPU can be handed over"
        else:
            self.problems.pop("offer", None)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._file.remove()

    def _agent_runs(self) -> bool:
        try:
            return any(read_live(place) is not None for place in self._locations(self._paths.status))
        except OSError:
            return False

    def _locations(self, path: Path) -> Iterator[Path]:
        """The path itself and, for a pod that lacks the mount, the same through the host's root."""
        yield path
        if self._host_root != "/":
            root = Root(self._host_root)
            yield Path(root.local(root.resolve(str(path.parent)) or str(path.parent)), path.name)

    def _first_ledger_is_due(self) -> bool:
        """An agent records its first moves a moment before it writes its first ledger."""
        if self._applied[0] or not any(map(os.path.lexists, self._locations(self._paths.releases))):
            return False
        if self._missed_at is None:
            self._missed_at = time.monotonic()
        return time.monotonic() - self._missed_at < _FIRST_LEDGER_SECONDS

    def _has_traces_of_owners(self) -> bool:
        traces = self._paths.releases, self._paths.safe_mode, self._paths.claims
        if any(os.path.lexists(place) for path in traces for place in self._locations(path)):
            return True
        patterns = [place for pattern in self._paths.spec_places("*") for place in self._locations(pattern)]
        specs = (spec for pattern in patterns for spec in list_folder(pattern.parent, pattern.name))
        return any(f'"{HOLD_KIND}"'.encode() in read_file(spec, MAX_STORED_BYTES) for spec in specs)


def live_offers(paths: Paths) -> tuple[Offer, ...] | Unknown:
    """The offers of the kubelet plugins that are running. Also removes the files of those that have died."""
    offers = []
    try:
        for path in list_folder(paths.offers, "*.json"):
            if (data := read_live(path)) is None:
                with contextlib.suppress(PermissionError):  # an unprivileged agent cannot remove it
                    path.unlink(missing_ok=True)
            else:
                offers.append(stored.decode(data, Offer, path))
    except (stored.DamagedError, OSError) as error:
        return Unknown(describe(error))
    return tuple(offers)


def other_plugins(paths: Paths, instance: str) -> list[Offer]:
    """The offers of the device plugins that run beside `instance`, as during a rolling update."""
    offers = live_offers(paths)
    known = () if isinstance(offers, Unknown) else offers
    return [offer for offer in known if offer.kubelet_plugin == Owner.KUBERNETES and offer.instance != instance]
