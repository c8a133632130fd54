"""What a check can say."""

from typing import Literal

from deviceplugin.model.assignments import Record

Level = Literal["ok", "unchecked", "warning", "failure"]


class Finding(Record, frozen=True):
    level: Level
    code: str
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
