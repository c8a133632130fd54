"""What forbids clearing a node. Whatever cannot be read forbids it too."""

from collections.abc import Iterator

from deviceplugin.agent.assignments import read_desired_state
from deviceplugin.agent.privileged.hold_files import HoldFiles
from deviceplugin.agent.status_file import announcement
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.host.files import list_folder
from deviceplugin.host.live import read_live
from deviceplugin.host.view import HostView
from deviceplugin.kubelet import evidence
from deviceplugin.kubelet.pod_cgroups import pods_with_cgroups
from deviceplugin.model.assignments import OWN_SOURCE
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.ledger import Releases
from deviceplugin.model.owners import Owner
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.mps_files import mps_gpus, mps_lock_file, mps_status_file
from deviceplugin.state import stored
from deviceplugin.state.claims import read_prepared
from deviceplugin.state.ledger_client import LedgerClient
from deviceplugin.state.paths import Paths
from deviceplugin.state.reports import reports_folder
from deviceplugin.uninstall.leftovers import claim_specs, plugin_specs

_NEEDS_US = "has a GPU, and needs gpuplug's CDI spec or MPS daemon; delete it"


def obstacles(settings: Settings) -> list[str]:
    found: list[str] = []
    for check in (_holds, _releases, _claims, _pods, _mps):
        try:
            found.extend(check(settings))
        except (GpuplugError, OSError) as error:
            found.append(f"cannot tell whether a GPU is in use: {describe(error)}")
    return list(dict.fromkeys(found))


def running_daemons(settings: Settings) -> list[str]:
    """Each would write its files again. An idle lock file or a dead daemon's status does not count."""
    paths = Paths(settings)
    signs = {
        "agent": [paths.agent_lock, paths.status, announcement(paths.status)],
        "serve": list_folder(reports_folder(settings), "*.json"),
        "dra": [paths.dra_lock],
        "mps": [mps_status_file(settings), mps_lock_file(settings)],
    }
    return [f"`gpuplug {name}`" for name, files in signs.items() if any(read_live(f) is not None for f in files)]


def _holds(settings: Settings) -> Iterator[str]:
    """The ledger is asked first, and then the files from which the agent would rebuild it."""
    paths = Paths(settings)
    ledger = LedgerClient(settings, "uninstall").ledger()
    desired = read_desired_state(paths)
    states = {a.id: "asked for" for a in desired.assignments if a.binding == Owner.HOLD}
    states |= {key: "bound" for key, allocation in HoldFiles(paths).described().items() if allocation.is_hold}
    agents_own = set()
    if ledger:
        states |= {key: allocation.state for key, allocation in ledger.allocations.items() if allocation.is_hold}
        agents_own = {key for key, one in ledger.allocations.items() if one.assignment.source == OWN_SOURCE}
        yield from (f"{old.allocation.id} is still being released" for old in ledger.terminating)
        yield from (f"the fabric has attached {gpu}; wait until it is detached" for gpu in ledger.fabric)
    for key, state in states.items():
        remedy = "it is the agent's own, so let the agent finish that work" if key in agents_own else "release it"
        yield f"the hold {key} is {state}; {remedy}"
    yield from (f"cannot tell whether a hold is asked for: {why}" for why in desired.unreadable.values())


def _releases(settings: Settings) -> Iterator[str]:
    paths = Paths(settings)
    if paths.safe_mode.exists():
        yield "the agent is in safe mode, so a GPU's last owner may still be using it"
    for release in (stored.load(paths.releases, Releases) or Releases(1, ())).releases:
        yield f"{', '.join(release.atoms)} is still leaving {release.source}; `gpuplug status` says why"


def _claims(settings: Settings) -> Iterator[str]:
    """A reboot ends a claim and its spec. While a spec is left, no record is dismissed for its boot ID."""
    boot_id = "" if claim_specs(settings) else HostView(settings).boot_id()
    for claim in read_prepared(Paths(settings).claims, boot_id).values():
        yield f"the claim {claim.name} is prepared; delete its pods"


def _pods(settings: Settings) -> Iterator[str]:
    """A container that restarts is given the same CDI names again, and an MPS client ends with its daemon."""
    if not plugin_specs(settings) and not mps_gpus(settings):
        return
    checkpoint = evidence.checkpoint_view(settings.plugin_dir)
    if not isinstance(checkpoint, Unknown) and not checkpoint.grants:
        return
    listing = evidence.pod_resources_view(settings.pod_resources_socket)  # The checkpoint also keeps ended pods.
    if isinstance(listing, Unknown):
        raise GpuplugError(listing.why)
    for grant in listing.grants:
        yield f"the pod {grant.pod} {_NEEDS_US}"
    if listing.grants:
        return
    # Pod-resources shows no init container, and no pod at all for a while after the kubelet starts.
    with_cgroups = pods_with_cgroups(HostView(settings).host.local("/sys/fs/cgroup"))
    if not listing.pods and not with_cgroups:
        raise GpuplugError("the kubelet lists no pod, as when it has just started", "try again while any pod runs here")
    if isinstance(checkpoint, Unknown):
        raise GpuplugError(checkpoint.why)
    for uid in sorted(with_cgroups & {grant.pod for grant in checkpoint.grants}):
        yield f"the pod with the UID {uid} {_NEEDS_US}"


def _mps(settings: Settings) -> Iterator[str]:
    """While `gpuplug mps` runs, its records are no obstacle, because it undoes them when it is stopped."""
    if isinstance(gpus := mps_gpus(settings), Unknown):
        raise GpuplugError(gpus.why)
    if gpus and read_live(mps_status_file(settings)) is None:
        yield f"MPS is still set up on {', '.join(sorted(gpus))}; start `gpuplug mps`, and stop it with SIGTERM"
