"""A fabric behind a Redfish composition service."""

from deviceplugin.fabric.backends.redfish.backend import Redfish

__all__ = ["Redfish"]
