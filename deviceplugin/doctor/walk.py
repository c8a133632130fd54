"""The steps, in the order in which a GPU reaches a container."""

from typing import Literal

from deviceplugin.doctor.agent import check_agent
from deviceplugin.doctor.dra import check_dra
from deviceplugin.doctor.driver import check_driver, check_driver_files
from deviceplugin.doctor.facts import NodeFacts
from deviceplugin.doctor.finding import Finding, ok, unchecked
from deviceplugin.doctor.plugin import check_capacity, check_plugin
from deviceplugin.doctor.runtime import check_runtime
from deviceplugin.doctor.specs import check_specs
from deviceplugin.errors import GpuplugError, describe
from deviceplugin.model.assignments import Record

_STEPS = {
    "driver": check_driver,
    "driver files": check_driver_files,
    "plugin": check_plugin,
    "DRA": check_dra,
    "runtime": check_runtime,
    "CDI specs": check_specs,
    "capacity": check_capacity,
    "holds": check_agent,
}
_ONLY_FOR_PODS = ("plugin", "DRA", "runtime", "capacity")


class Diagnosis(Record, frozen=True):
    version: Literal[1]
    first_broken_step: str | None
    steps: dict[str, list[Finding]]

    @property
    def unchecked_steps(self) -> list[str]:
        return [name for name, found in self.steps.items() if any(one.level == "unchecked" for one in found)]


def walk(facts: NodeFacts) -> Diagnosis:
    steps: dict[str, list[Finding]] = {}
    for name, check in _STEPS.items():
        findings = steps[name] = []
        if facts.settings.no_kubernetes and name in _ONLY_FOR_PODS:
            findings.append(unchecked("--no-kubernetes is set"))
            continue
        try:
            for finding in check(facts):
                findings.append(finding)
        except (GpuplugError, OSError) as error:
            findings.append(unchecked(describe(error)))
        if not findings:
            findings.append(ok("nothing is amiss"))
    broken = (name for name, findings in steps.items() if any(finding.level == "failure" for finding in findings))
    return Diagnosis(1, next(broken, None), steps)
