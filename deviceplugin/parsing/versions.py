"""Reads the version that a Kubernetes component reports."""

import re


def kubernetes_version(text: str) -> tuple[int, int] | None:
    """The major and minor number of a text such as v1.34.3-eks-1."""
    match = re.match(r"v?(\d+)\.(\d+)", text)
    return (int(match[1]), int(match[2])) if match else None
