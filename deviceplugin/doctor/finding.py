"""The findings that a check can yield."""

from typing import Literal

from deviceplugin.model.assignments import Record


class Finding(Record, frozen=True):
    """One result of a check. Only a failure makes its step broken."""

    level: Literal["ok", "unchecked", "warning", "failure"]
    code: str  # the id under which the manual lists it
    evidence: str
    fix: str = ""


def ok(evidence: str) -> Finding:
    return Finding("ok", "ok", evidence)


def unchecked(evidence: str, fix: str = "") -> Finding:
    return Finding("unchecked", "unchecked", evidence, fix)


def warning(code: str, evidence: str, fix: str) -> Finding:
    return Finding("warning", code, evidence, fix)


def failure(code: str, evidence: str, fix: str) -> Finding:
    return Finding("failure", code, evidence, fix)
