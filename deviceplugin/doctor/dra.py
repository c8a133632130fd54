"""Checks the DRA driver on this node. `gpuplug explain` checks the cluster's side."""

from collections.abc import Iterator

from deviceplugin.doctor.facts import NodeFacts
from deviceplugin.doctor.finding import Finding, failure, ok, warning
from deviceplugin.doctor.gpu_name import check_gpu_name
from deviceplugin.doctor.plugin import registered
from deviceplugin.model.owners import Owner
from deviceplugin.model.status import ProblemKind
from deviceplugin.state.reports import live_reports

_LOG = "read the log of `gpuplug dra`"
_START = "apply manifests/dra.yaml, or give them to the plugin with `unassigned: kubernetes`"


def check_dra(facts: NodeFacts) -> Iterator[Finding]:
    gpus = facts.status.gpus if facts.status else ()
    owned = [gpu.index for gpu in gpus if Owner.DRA in gpu.owners.values()]
    reports = live_reports(facts.settings, Owner.DRA)
    problems = facts.status.detailed_problems() if facts.status else ()
    kept = next((problem.message for problem in problems if problem.kind == ProblemKind.DRA_UNAVAILABLE), None)
    if owned and not reports:
        yield failure("dra-not-running", f"DRA owns GPU {', '.join(owned)}, and no `gpuplug dra` runs", _START)
    elif kept and not reports:
        yield failure("dra-not-running", kept, _START)
    elif not reports:
        yield ok("no DRA driver runs, which only claims need")
    elif facts.runtime and facts.runtime.cdi is False:
        evidence = "CDI is off in containerd, so pods with claims start without their GPU"
        yield failure("cdi-off", evidence, facts.runtime.enable_cdi_fix)
    for report in reports:
        if report.not_ready:
            yield failure("dra-not-ready", report.not_ready, _LOG)
        yield from (registered(resource) for resource in report.resources if resource.registered)
        yield from (warning("dra-warning", text, _LOG) for text in report.warnings if text != report.not_ready)
    if owned and reports:
        yield from check_gpu_name(facts)
