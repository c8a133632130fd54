"""Checks the agent: its pending releases, its problems, and the mounts and rights that holds need."""

import os
import time
from collections.abc import Iterator

from deviceplugin.agent.planner.reasons import UNREADABLE
from deviceplugin.doctor.facts import NodeFacts
from deviceplugin.doctor.finding import Finding, failure, ok, unchecked, warning
from deviceplugin.errors import GpuplugError
from deviceplugin.kubelet.evidence import hidden_processes
from deviceplugin.model.ledger import EventType
from deviceplugin.model.owners import KUBELET_PLUGINS
from deviceplugin.model.status import ProblemKind, Status

_LOG = "read the agent's log"
_ROLES = "apply the roles of manifests/gpuplug.yaml"
_STUCK = (EventType.KUBERNETES_RELEASE_STUCK, EventType.HOLD_RELEASE_STUCK)
_IN_THE_POD = "run this in the agent's container"


def check_agent(facts: NodeFacts) -> Iterator[Finding]:
    paths, status = facts.paths, facts.status
    if os.path.lexists(paths.safe_mode):
        fix = f"it clears once no pod holds a GPU that Kubernetes does not own; or remove {paths.safe_mode}"
        yield failure("releases-unreadable", "releasing.json was unreadable, so no hold can bind", fix)
    if status is None:
        if paths.ledger.exists():
            evidence = f"{paths.ledger} exists, so no GPU changes owner"
            yield warning("agent-not-running", evidence, "start `gpuplug agent`")
        else:
            yield ok("no agent runs; holds, DRA, labels and per-node config need one")
        return
    yield ok(f"the agent runs: {len(status.assignments)} assignment(s), {len(status.releases)} pending release(s)")
    yield from _releases(facts, status)
    yield from _reported_problems(facts, status)
    yield from (unchecked(f"the agent cannot see {spot}") for spot in status.blind_spots)
    if facts.plugin.id_strategy == "index" or facts.plugin.pass_device_specs:
        evidence = "answers name GPUs by index or minor, so after those shift, a restarted pod can get a held GPU"
        yield warning("index-answers", evidence, "use DEVICE_ID_STRATEGY=uuid and cdi-cri, without PASS_DEVICE_SPECS")
    if not facts.settings.no_kubernetes:
        yield from _mounts(facts)
        yield from _rights(facts)


def _releases(facts: NodeFacts, status: Status) -> Iterator[Finding]:
    for release in status.releases:
        age = time.time() - release.since
        # The agent's own alarm counts too, because its --stuck-after can differ from ours.
        alarmed = any(p.kind in _STUCK and p.atoms[:1] == release.atoms[:1] for p in status.detailed_problems())
        # A move from one kubelet plugin to the other may wait for as long as the pods run.
        between_plugins = release.source in KUBELET_PLUGINS and release.to in KUBELET_PLUGINS
        if alarmed or (age >= facts.settings.stuck_after and not between_plugins):
            why = "; ".join(blocker.message for blocker in release.waiting_for)
            evidence = f"{', '.join(release.atoms)} has been leaving {release.source} for {age:.0f} s: {why}"
            if release.source in KUBELET_PLUGINS:
                yield failure("release-stuck", evidence, "end what blocks it, or override with `gpuplug hold --force`")
            else:
                fix = f"end what blocks it, or use `gpuplug release {release.allocation} --force`"
                yield warning("release-stuck", evidence, fix)
        else:
            unreadable = [blocker for blocker in release.waiting_for if blocker.reason in UNREADABLE]
            yield from (warning("agent-problem", blocker.message, _LOG) for blocker in unreadable)


def _reported_problems(facts: NodeFacts, status: Status) -> Iterator[Finding]:
    """These come from the agent's status file, so they are valid wherever the doctor runs."""
    if status.gpus and "cdi" not in status.capabilities:
        evidence = "the agent cannot write a hold's files, so it refuses every hold"
        yield warning("gpu-binding", evidence, "run it as root or with `gpuplug helper`, and allow CDI 0.6.0")
    for problem in status.detailed_problems():
        if problem.kind in (*_STUCK, EventType.KUBERNETES_RELEASES_UNREADABLE):
            continue  # These have findings of their own.
        if problem.kind == ProblemKind.API_DENIED:
            yield failure("rbac", f"the agent says: {problem.message}", f"{_ROLES}; see docs/guides/security.md")
        else:
            yield warning("agent-problem", problem.message, _LOG)


def _mounts(facts: NodeFacts) -> Iterator[Finding]:
    socket = facts.settings.pod_resources_socket
    if not facts.in_agent_pod:
        yield unchecked("the agent's mounts and hostPID, and the rights that it has not used yet", _IN_THE_POD)
    elif not os.path.exists(socket):
        yield failure("privileges", f"{socket} does not exist", "mount its folder, or set --pod-resources-socket")
    elif hidden := hidden_processes(socket):
        yield failure("privileges", hidden.why, "compare the agent's pod with manifests/gpuplug.yaml")


def _rights(facts: NodeFacts) -> Iterator[Finding]:
    from deviceplugin.doctor.objects import check_definitions, check_object_rights
    from deviceplugin.kube.api import Inspector

    settings = facts.settings
    try:
        api = Inspector(settings.kubeconfig, settings.own_node, as_node=settings.impersonate_node)
        # A person's own ~/.kube/config says nothing about the agent's rights.
        may_be_agents = facts.in_agent_pod or settings.kubeconfig
        patches = settings.labels == "node"
        watches = patches or bool(settings.config_choices)
        needs = {"watches_node": watches, "patches_node": patches, "evicts": not settings.no_eviction}
        if may_be_agents and (missing := ", ".join(api.missing_rights(**needs))):
            if facts.in_agent_pod:
                yield failure("rbac", f"the agent's account may not: {missing}", _ROLES)
            else:
                yield warning("rbac", f"{settings.kubeconfig} may not: {missing}", f"if the agent uses it, {_ROLES}")
        yield from check_definitions(api.client)
        if may_be_agents:
            account = "the agent's account" if facts.in_agent_pod else settings.kubeconfig
            yield from check_object_rights(api, account, evicts=not settings.no_eviction)
        privileged = set(api.privileged_pods()) - {settings.own_pod}
    except GpuplugError as error:
        yield unchecked(f"RBAC and privileged pods: {error}", "" if facts.in_agent_pod else _IN_THE_POD)
        return
    # Nearly every node has some, such as kube-proxy, and a warning that is always there hides the others.
    system = {name for name in privileged if name.startswith("kube-system/")}
    if system:
        yield ok(f"privileged system pods, which holds do not keep out: {', '.join(sorted(system))}")
    if privileged - system:
        evidence = f"privileged pods can open any GPU, held or not: {', '.join(sorted(privileged - system))}"
        yield warning("privileged-pods", evidence, "nothing, if they do no GPU work")
