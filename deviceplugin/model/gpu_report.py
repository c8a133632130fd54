"""A GPUReport asks a node's agent for the doctor's result, a support bundle or its status, so that none needs `exec`.

A command creates one, the agent answers in its status, and the command reads the answer and deletes it.
"""

from typing import Literal

from deviceplugin.model.assignments import Record

ReportType = Literal["Doctor", "SupportBundle", "Status"]

# Base64 makes this a third larger, and etcd takes 1.5 MiB in one request unless it is told otherwise.
MAX_DATA_BYTES = 960 * 1024
ANSWER_SECONDS = 120  # for the agent to make one answer


class ReportSpec(Record, frozen=True, kw_only=True):
    """It is immutable. It has no options, since the agent answers with more rights than the asker has."""

    node_name: str
    type: ReportType


class ReportStatus(Record, frozen=True, kw_only=True, omit_defaults=True):
    phase: Literal["Running", "Succeeded", "Failed"] | None = None  # None until the agent has seen the report
    message: str = ""  # why it failed
    data: bytes = b""  # the archive, or the output of `doctor -o json` or `status -o json`; base64 in JSON
