"""Reads and writes GPUReports."""

import contextlib
import time
from http import HTTPStatus
from urllib.parse import quote

import msgspec

from deviceplugin.errors import GpuplugError
from deviceplugin.kube.client import MERGE_PATCH, ApiError, Client, Metadata
from deviceplugin.kube.gpu_nodes import explained, require_agent
from deviceplugin.model.assignments import Record
from deviceplugin.model.claims import Json
from deviceplugin.model.gpu_report import ANSWER_SECONDS, ReportSpec, ReportStatus, ReportType
from deviceplugin.model.objects import API_VERSION
from deviceplugin.parsing.text import one_line

PATH = f"apis/{API_VERSION}/gpureports"

_TRANSFER_SECONDS = 30  # An answer can have a megabyte.
_POLL_SECONDS = 0.25
_NOTICE_SECONDS = 20  # An agent that has lost its watch tries again within half of this.
_PATIENCE_SECONDS = 2 * ANSWER_SECONDS  # Another report can be ahead of ours.
_PREFIXES = {"Doctor": "doctor-", "SupportBundle": "support-bundle-", "Status": "status-"}


class GpuReport(Record, frozen=True):
    """The spec and the status are decoded on demand, so that one from a later release cannot spoil a list."""

    metadata: Metadata
    spec: Json = {}
    status: Json = {}


def report_path(name: str) -> str:
    return f"{PATH}/{quote(name, safe='')}"


def write_status(client: Client, name: str, uid: str, status: ReportStatus) -> None:
    """The UID spares a successor of the same name."""
    body = {"metadata": {"uid": uid}, "status": msgspec.to_builtins(status)}
    path = f"{report_path(name)}/status"
    client.request("PATCH", path, msgspec.Raw, seconds=_TRANSFER_SECONDS, json=body, headers=MERGE_PATCH)


def delete_report(client: Client, name: str, uid: str) -> None:
    client.request("DELETE", report_path(name), msgspec.Raw, json={"preconditions": {"uid": uid}})


def ask_agent(client: Client, node: str, report_type: ReportType) -> bytes:
    """The answer of a node's agent. Raises GpuplugError if there is none."""
    require_agent(client, node)
    created = _create(client, ReportSpec(node_name=node, type=report_type)).metadata
    try:
        return _await_answer(client, node, created.name)
    finally:
        with contextlib.suppress(ApiError):  # The agent deletes what is left behind.
            delete_report(client, created.name, created.uid)


def _create(client: Client, spec: ReportSpec) -> GpuReport:
    metadata = {"generateName": _PREFIXES[spec.type]}
    body = {"apiVersion": API_VERSION, "kind": "GPUReport", "metadata": metadata, "spec": msgspec.to_builtins(spec)}
    try:
        return client.request("POST", PATH, GpuReport, json=body)
    except ApiError as error:
        if error.code == HTTPStatus.FORBIDDEN:
            remedy = "ask an admin to bind the ClusterRole gpuplug-operator to you"
            raise ApiError(one_line(error.problem), remedy, code=error.code) from error
        raise explained(error) from error


def _await_answer(client: Client, node: str, name: str) -> bytes:
    started = time.monotonic()
    while True:
        status = _read_status(client, name)
        waited = time.monotonic() - started
        if status.phase == "Succeeded":
            return status.data
        if status.phase == "Failed":
            raise GpuplugError(f"the agent of {node} could not answer: {one_line(status.message)}")
        if waited > (_PATIENCE_SECONDS if status.phase else _NOTICE_SECONDS):
            require_agent(client, node)  # It may be known by now why.
            remedy = "run `gpuplug doctor` in its pod; an agent that was just given its rights needs up to 5 minutes"
            raise GpuplugError(f"the agent of {node} has not answered in {waited:.0f} s", remedy)
        time.sleep(_POLL_SECONDS)


def _read_status(client: Client, name: str) -> ReportStatus:
    try:
        found = client.request("GET", report_path(name), GpuReport, seconds=_TRANSFER_SECONDS)
        return msgspec.convert(found.status, ReportStatus)
    except ApiError as error:
        raise GpuplugError(f"cannot read the GPUReport {name}: {one_line(error.problem)}", "try again") from error
    except msgspec.ValidationError as error:
        remedy = "use the same release of gpuplug as the agent"
        raise GpuplugError(f"the GPUReport {name} cannot be understood: {error}", remedy) from error
