"""Reads and writes GPUReports."""

from urllib.parse import quote

import msgspec

from deviceplugin.kube.client import FullMetadata
from deviceplugin.model.assignments import Record
from deviceplugin.model.claims import Json
from deviceplugin.model.gpu_report import ReportSpec, ReportStatus
from deviceplugin.model.objects import API_VERSION

PATH = f"apis/{API_VERSION}/gpureports"


class GpuReport(Record, frozen=True):
    """The spec is decoded on demand, so that a type from a later release cannot spoil a list."""

    metadata: FullMetadata
    spec: Json = {}
    status: ReportStatus = ReportStatus()

    def typed_spec(self) -> ReportSpec:
        """Raises msgspec.ValidationError."""
        return msgspec.convert(self.spec, ReportSpec)


def report_path(name: str) -> str:
    return f"{PATH}/{quote(name, safe='')}"
