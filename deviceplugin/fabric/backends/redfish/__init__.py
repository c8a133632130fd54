"""A fabric behind a Redfish composition service."""
