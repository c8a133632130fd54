"""Lists the doctor's steps and runs their checks. The package's docstring says how to add one."""

from collections.abc import Iterator

from deviceplugin.doctor.agent import check_agent
from deviceplugin.doctor.distribution import check_distribution
from deviceplugin.doctor.dra import check_dra
from deviceplugin.doctor.driver import check_driver, check_driver_files
from deviceplugin.doctor.facts import NodeFacts
from deviceplugin.doctor.finding import Diagnosis, Finding, ok, unchecked
from deviceplugin.doctor.plugin import check_capacity, check_plugin
from deviceplugin.doctor.runtime import check_runtime
from deviceplugin.doctor.specs import check_specs
from deviceplugin.errors import GpuplugError, describe

# In the order in which a GPU reaches a container, so that the first broken step is the one to fix first.
STEPS = {
    "driver": check_driver,
    "driver files": check_driver_files,
    "distribution": check_distribution,
    "plugin": check_plugin,
    "DRA": check_dra,
    "runtime": check_runtime,
    "CDI specs": check_specs,
    "capacity": check_capacity,
    "holds": check_agent,
}
_ONLY_FOR_PODS = ("distribution", "plugin", "DRA", "runtime", "capacity")


def diagnose(facts: NodeFacts) -> Diagnosis:
    steps = {name: list(_run_step(name, facts)) or [ok("nothing is amiss")] for name in STEPS}
    broken = (name for name, findings in steps.items() if any(finding.level == "failure" for finding in findings))
    return Diagnosis(1, next(broken, None), steps)


def _run_step(name: str, facts: NodeFacts) -> Iterator[Finding]:
    if facts.settings.no_kubernetes and name in _ONLY_FOR_PODS:
        yield unchecked("--no-kubernetes is set")
        return
    try:
        yield from STEPS[name](facts)
    except (GpuplugError, OSError) as error:
        yield unchecked(describe(error))
