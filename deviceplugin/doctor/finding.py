"""The findings that a check can yield, and the diagnosis that they make up."""

from typing import Literal

from deviceplugin.model.assignments import Record


class Finding(Record, frozen=True):
    """One result of a check. Only a failure makes its step broken."""

    level: Literal["ok", "unchecked", "warning", "failure"]
    code: str  # the id under which the manual lists it
    evidence: str
    fix: str = ""


class Diagnosis(Record, frozen=True):
    """The findings of every step. This is the JSON output."""

    version: Literal[1]
    first_broken_step: str | None
    steps: dict[str, list[Finding]]

    @property
    def unchecked_steps(self) -> list[str]:
        return [name for name, found in self.steps.items() if any(one.level == "unchecked" for one in found)]


def ok(evidence: str) -> Finding:
    return Finding("ok", "ok", evidence)


def unchecked(evidence: str, fix: str = "") -> Finding:
    return Finding("unchecked", "unchecked", evidence, fix)


def warning(code: str, evidence: str, fix: str) -> Finding:
    return Finding("warning", code, evidence, fix)


def failure(code: str, evidence: str, fix: str) -> Finding:
    return Finding("failure", code, evidence, fix)
